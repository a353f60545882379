"""How long a run's first rows go on before anything is known of them, and what the run keeps of them.

A small job ends here, in one child under the meter, and needs no probe. For a larger one they go on
beside the probes, on a core that would idle, and their worker then stays for the run.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace

from memguard.core.process.failure import Failure
from memguard.core.process.pool import Pool
from memguard.core.process.workers import request
from memguard.core.units import GB
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import Traits
from memguard.mapping.plan.schedule import Regrouping
from memguard.mapping.profile.measurements import Measurement, Profile, RowFailure
from memguard.mapping.run.context import Context
from memguard.mapping.run.first_rows import FirstRows
from memguard.mapping.run.stored_work import StoredWork
from memguard.mapping.run.worker import Worker

ALONE_SECONDS = 0.3  # before probes start beside it; a job that ends sooner would only be slowed by them
# About what a profile costs: for a job that looks like ending by then, or with no room or core for both.
_WITHOUT_PROBES_SECONDS = 1.0
_ROOM_FOR_BOTH = 2 * GB  # so that the first rows cannot crowd out a probe
_WORTH_JUDGING, _PLAINLY_LONG = 0.05, 5.0  # seconds of rows seen, and of rows to come
_LOOK_SECONDS = 0.1  # between looks at its memory, beside the probes
_STEPS_FOR_A_REPLY = 2  # one takes it, and one hands out the next rows
_WORTH_TIMING = 0.2  # seconds of rows


class Finished(Exception):
    """Raised through the probes, once every row is done."""


class Opening:
    def __init__(self, context: Context, stored_work: StoredWork) -> None:
        self.context, self._stored_work = context, stored_work
        self._rows = FirstRows(context, stored_work)
        self._began = self._stepped_at = time.monotonic()
        self._first_seen: tuple[float, int] | None = None  # when, and how many rows were done
        self._is_singly = False

    @property
    def is_finished(self) -> bool:
        return self._rows.is_finished

    @property
    def traits(self) -> Traits:
        return self._rows.traits

    def run_alone(self) -> None:
        context = self.context
        beside = context.meter.headroom > _ROOM_FOR_BOTH and context.planned.machine.cpus > 1
        while self._rows.is_running:
            seconds = time.monotonic() - self._began
            is_worth_probes = beside and seconds * self._times_longer() > _WITHOUT_PROBES_SECONDS
            if seconds > (ALONE_SECONDS if is_worth_probes else _WITHOUT_PROBES_SECONDS):
                break
            if beside and self._is_plainly_long():
                break
            self._step()
        if self._rows.is_running and beside and self._will_likely_regroup():
            self._go_singly()
        if self._rows.is_running and self._rows.pool is not None and beside:
            self._rows.pool.is_beside_other_work, context.meter.spare_work = True, self.give_up
        else:
            self.give_up()

    def _times_longer(self) -> float:
        """How many times the rows so far the whole job has."""
        done, rows = self._rows.progress()
        done += self._rows.pool.rows_in_flight() if self._rows.pool is not None else 0
        return rows / done if done else math.inf

    def _will_likely_regroup(self) -> bool:
        """A model is still on the first of its batches, whose size was left to us. A lone one may end in time."""
        call, (done, rows) = self.context.call, self._rows.progress()
        is_ours = call.batched and self.context.traits.weights and "batch_size" not in call.named
        return bool(is_ours) and not done and rows > call.batch_size

    def _go_singly(self) -> None:
        """One row a batch needs no padding and no more memory than a probe. The plan has yet to allow it."""
        self.give_up()
        context = self.context
        schedule = replace(
            context.schedule, batch_size=1, dependence=Dependence.NONE, regrouping=Regrouping.ALLOWED
        )
        context.planned, context.is_serial = replace(context.planned, schedule=schedule), True
        self._is_singly = True
        self._rows.start()
        self._step()

    def _is_plainly_long(self) -> bool:
        """By rows that are under way, since the first of all also pays for imports."""
        done = self._rows.pool.rows_in_flight() if self._rows.pool is not None else 0
        if not done or self.context.call.batched:
            return False
        self._first_seen = self._first_seen or (time.monotonic(), done)
        then, done_then = self._first_seen
        before, rows = self._rows.progress()
        done += before
        seconds = time.monotonic() - then
        left = seconds / max(done - done_then, 1) * (rows - done)
        return seconds > _WORTH_JUDGING and left > _PLAINLY_LONG

    def go_on(self) -> None:
        """In passing, while the kernel waits for a probe."""
        for _ in range(_STEPS_FOR_A_REPLY):
            is_due = time.monotonic() - self._stepped_at > _LOOK_SECONDS
            if self._rows.pool is not None and (is_due or self._rows.pool.is_waiting_for_us):
                self._stepped_at = time.monotonic()
                self._step()
        if self.is_finished:
            raise Finished

    def as_profile(self, profile: Profile) -> Profile:
        """Stops it, and adds what its rows have shown."""
        self._rows.stop()
        timed = self.context.timed[1:]  # the first has the function's imports
        if self.is_finished:
            written = sum(
                chunk.size for done_rows in self._stored_work.done_by_split for chunk in done_rows.chunks
            )
            run = Measurement(
                self.context.call.rows,
                self._rows.peak,
                sum(span.seconds for span in self.context.timed),
                written,
            )
            return replace(profile, traits=self.context.traits, whole_run=run, failure=self._first_skipped())
        is_telling = not self._is_singly and sum(span.seconds for span in timed) > _WORTH_TIMING
        usable = tuple(timed) if is_telling else ()
        return replace(
            profile,
            first_rows=usable,
            rows_done=sum(done_rows.done for done_rows in self._stored_work.done_by_split),
        )

    def _first_skipped(self) -> RowFailure | None:
        for number, done_rows in enumerate(self._stored_work.done_by_split):
            for row, summary in done_rows.skipped().items():
                return RowFailure(number, row, row + 1, Failure.of_skipped(summary), tolerated=True)
        return None

    def hand_over(self, context: Context) -> Pool | None:
        """Its worker, if the plan can use it. Otherwise its rows go too: they would begin a history of their own."""
        self.context.meter.spare_work = lambda: False
        if not self.is_finished and not self._suits(context):
            self.give_up()
            return None
        if self._rows.pool is not None:
            self._rows.pool.flush()
            if self._rows.pool.busy and not _can_take_over(context, self._rows.pool):
                self.close()
        context.is_serial, context.changes = self.context.is_serial, self.context.changes
        context.alters_rows, context.departs = self.context.alters_rows, self.context.departs
        pool, self._rows.pool, threads = self._rows.pool, None, context.schedule.threads
        if pool is not None:
            pool.is_beside_other_work, context.task_in_hand = False, next(iter(pool.tickets_in_hand), None)
            pool.setup = replace(pool.setup, threads=threads, parallel_tokenizers=threads > 1)
            if threads > 1 and pool.size:
                pool.call(request(Worker.use_threads, threads))
        return pool

    def _suits(self, context: Context) -> bool:
        pool, schedule = self._rows.pool, context.schedule
        if pool is None or context.policy != self.context.policy or context.traits.set_up:
            return False
        regroups = context.call.batched and (
            bool(schedule.sort_by) or not schedule.keeps_batches(schedule.batch_size)
        )
        if self._is_singly:
            return regroups and schedule.dependence is Dependence.NONE
        # A row will soon be done, but a batch has to be one that the run would make in the same way.
        return not pool.busy or (_can_take_over(context, pool) and not regroups)

    def give_up(self) -> bool:
        return self._rows.give_up()

    def close(self) -> None:
        self._rows.close()

    def _step(self) -> None:
        self._rows.step()
        done, rows = self._rows.progress()
        if self._is_singly and 2 * done > rows:
            self._rows.stop()  # such rows must not end the job before the probes have checked them


def _can_take_over(context: Context, pool: Pool) -> bool:
    """A busy worker cannot be given more threads."""
    is_rows = [task.is_ordinary and not task.checks for task in pool.tickets_in_hand] == [True]
    return is_rows and context.schedule.threads == 1
