"""A run's first rows, done for real before anything is known of them.

A small job ends here, in one child under the watchdog, and needs no probe. For a larger one they go on
beside the probes, on a core that would idle, and their worker then stays for the run.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

from memguard.log import log
from memguard.planning.plan import Planned
from memguard.records.events import Listener
from memguard.records.failure import Failure
from memguard.records.profile import Dependence, Point, Profile, RowFailure
from memguard.running.context import Context, Restart
from memguard.running.pace import Pace
from memguard.running.scheduler import Scheduler
from memguard.running.shelf import Shelf
from memguard.running.state_return import carry_state
from memguard.running.tasks import Outcome
from memguard.running.worker import Worker
from memguard.sandbox.pool import Pool
from memguard.sandbox.workers import Reply, request
from memguard.units import GB, MB

ALONE_SECONDS = 0.3  # before probes start beside it; a job that ends sooner would only be slowed by them
# About what a profile costs: for a job that looks like ending by then, or with no room or core for both.
_WITHOUT_PROBES_SECONDS = 1.0
_TASK_SECONDS = 0.4  # short, since nothing yet says how much a row's result holds
_MOST_GROWTH, _GROWTH_SHARE = 300 * MB, 1 / 4  # past either, of the headroom, the job is no small one
_ROOM_FOR_BOTH = 2 * GB  # so that the first rows cannot crowd out a probe
_WORTH_JUDGING, _PLAINLY_LONG = 0.05, 5.0  # seconds of rows seen, and of rows to come
_LOOK_SECONDS = 0.1  # between looks at its memory, beside the probes
_STEPS_FOR_A_REPLY = 2  # one takes it, and one hands out the next rows
_WORTH_TIMING = 0.2  # seconds of rows


class Finished(Exception):
    """Raised through the probes, once every row is done."""


class Held(Listener):
    """Holds back what the function prints, since rows that are given up will print it again."""

    def __init__(self) -> None:
        super().__init__()
        self.text = ""

    def write(self, text: str) -> None:
        self.text += text


class Opening:
    def __init__(
        self, context: Context, shelf: Shelf, replan: Callable[[Profile], Planned], display: Listener
    ) -> None:
        self.context, self._shelf, self._replan, self._display = context, shelf, replan, display
        self._held = context.display = Held()
        context.recovers = False
        self._pool: Pool | None = None
        self._steps: Generator[None, None, None] | None = self._run()
        self._began, self._peak = time.monotonic(), 0
        self._stepped_at = self._began
        self._first_seen: tuple[float, int] | None = None  # when, and how many rows were done
        self.is_finished = False
        self._is_singly = False
        self._given_up_text = ""

    def run_alone(self) -> None:
        context = self.context
        beside = context.watchdog.headroom > _ROOM_FOR_BOTH and context.planned.machine.cpus > 1
        while self._steps is not None:
            beside = beside and not context.traits.state  # state would have to be carried back in the end
            seconds = time.monotonic() - self._began
            is_worth_probes = beside and seconds * self._times_longer() > _WITHOUT_PROBES_SECONDS
            if seconds > (ALONE_SECONDS if is_worth_probes else _WITHOUT_PROBES_SECONDS):
                break
            if beside and self._is_plainly_long():
                break
            self._step()
        if self._steps is not None and beside and self._will_likely_regroup():
            self._go_singly()
        if self._steps is not None and self._pool is not None and beside:
            self._pool.is_beside_other_work, context.watchdog.spare_work = True, self.give_up
        else:
            self.give_up()

    def _times_longer(self) -> float:
        """How many times the rows so far the whole job has."""
        done, rows = self._progress()
        done += self._pool.rows_in_flight() if self._pool is not None else 0
        return rows / done if done else math.inf

    def _will_likely_regroup(self) -> bool:
        """A model is still on the first of its batches, whose size was left to us. A lone one may end in time."""
        call, (done, rows) = self.context.call, self._progress()
        is_ours = call.batched and self.context.traits.weights and "batch_size" not in call.named
        return bool(is_ours) and not done and rows > call.window

    def _progress(self) -> tuple[int, int]:
        """The rows done and the rows in all, of the splits that need the function."""
        own = [ledger for number, ledger in enumerate(self._shelf.ledgers) if number not in self._shelf.ready]
        return sum(ledger.done for ledger in own), sum(ledger.split.rows for ledger in own)

    def _go_singly(self) -> None:
        """One row a batch needs no padding and no more memory than a probe. The plan has yet to allow it."""
        self.give_up()
        context = self.context
        schedule = replace(context.schedule, window=1, dependence=Dependence.NONE, regroups_freely=True)
        context.planned, context.is_serial = replace(context.planned, schedule=schedule), True
        self._is_singly, self._peak, self._steps = True, 0, self._run()
        self._step()

    def _is_plainly_long(self) -> bool:
        """By rows that are under way, since the first of all also pays for imports."""
        done = self._pool.rows_in_flight() if self._pool is not None else 0
        if not done or self.context.call.batched:
            return False
        self._first_seen = self._first_seen or (time.monotonic(), done)
        then, done_then = self._first_seen
        done += sum(ledger.done for ledger in self._shelf.ledgers)
        seconds = time.monotonic() - then
        left = seconds / max(done - done_then, 1) * (self.context.call.rows - done)
        return seconds > _WORTH_JUDGING and left > _PLAINLY_LONG

    def go_on(self) -> None:
        """In passing, while the kernel waits for a probe."""
        for _ in range(_STEPS_FOR_A_REPLY):
            is_due = time.monotonic() - self._stepped_at > _LOOK_SECONDS
            if self._pool is not None and (is_due or self._pool.is_waiting_for_us):
                self._stepped_at = time.monotonic()
                self._step()
        if self.is_finished:
            raise Finished

    def as_profile(self, profile: Profile) -> Profile:
        """Stops it, and adds what its rows have shown."""
        self._stop()
        timed = self.context.timed[1:]  # the first has the function's imports
        if self.is_finished:
            written = sum(part.size for ledger in self._shelf.ledgers for part in ledger.parts)
            run = Point(
                self.context.call.rows, self._peak, sum(span.seconds for span in self.context.timed), written
            )
            return replace(profile, traits=self.context.traits, whole_run=run, failure=self._first_skipped())
        is_telling = not self._is_singly and sum(span.seconds for span in timed) > _WORTH_TIMING
        usable = tuple(timed) if is_telling else ()
        return replace(
            profile, first_rows=usable, rows_done=sum(ledger.done for ledger in self._shelf.ledgers)
        )

    def _first_skipped(self) -> RowFailure | None:
        for number, ledger in enumerate(self._shelf.ledgers):
            for row, summary in ledger.skipped().items():
                return RowFailure(number, row, row + 1, Failure.of_skipped(summary), tolerated=True)
        return None

    def hand_over(self, context: Context) -> Pool | None:
        """Its worker, if the plan can use it. Otherwise its rows go too: they would begin a history of their own."""
        self.context.watchdog.spare_work = lambda: False
        if not self.is_finished and not self._suits(context):
            self.give_up()
            return None
        if self._pool is not None:
            self._pool.flush()
            if self._pool.busy and not _can_take_over(context, self._pool):
                self.close()
        self._display.output(self._held.text)
        context.is_serial, context.changes = self.context.is_serial, self.context.changes
        context.alters_rows = self.context.alters_rows
        pool, self._pool, threads = self._pool, None, context.schedule.threads
        if pool is not None:
            pool.is_beside_other_work, context.task_in_hand = False, next(iter(pool.tickets_in_hand), None)
            pool.setup = replace(pool.setup, threads=threads, parallel_tokenizers=threads > 1)
            if threads > 1 and pool.size:
                pool.call(request(Worker.use_threads, threads))
        return pool

    def _suits(self, context: Context) -> bool:
        pool, schedule = self._pool, context.schedule
        if pool is None or context.policy != self.context.policy:
            return False
        regroups = context.call.batched and (
            bool(schedule.sort_by) or not schedule.keeps_batches(schedule.window)
        )
        if self._is_singly:
            return regroups and context.policy.repeats and schedule.dependence is Dependence.NONE
        # A row will soon be done, but a batch has to be one that the run would make in the same way.
        return not pool.busy or (_can_take_over(context, pool) and not regroups)

    def show_output(self) -> None:
        """When no run follows, these lines are all that the user has to go on."""
        self._display.output(self._held.text or self._given_up_text)

    def give_up(self) -> bool:
        """Returns whether that freed a worker."""
        had_worker = self._pool is not None
        if not self.is_finished and (had_worker or self._steps is not None):
            self.close()
            self._given_up_text, self._held.text, self.context.timed = self._held.text, "", []
            for ledger in self._shelf.ledgers:
                ledger.remove_all()
        return had_worker

    def close(self) -> None:
        pool, self._pool = self._pool, None
        self.context.watchdog.spare_work = lambda: False
        if pool is not None:
            pool.close(in_haste=self.is_finished and not self.context.traits.on_gpu)
        self._stop()

    def _stop(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()
            if self._pool is not None and not self.context.is_serial:
                self.give_up()

    def _step(self) -> None:
        if self._steps is None:
            return
        try:
            next(self._steps)
        except StopIteration:
            self.is_finished, self._steps = True, None
            self.close()
        except Exception as error:
            log.debug("gave up the first rows: %r", error)
            self.give_up()
        except BaseException:
            self._steps = None  # or its next step would look like the end of the rows
            raise
        else:
            done, rows = self._progress()
            if self._peak > min(_MOST_GROWTH, _GROWTH_SHARE * self.context.watchdog.headroom):
                log.debug("gave up the first rows, which take too much memory for a small job")
                self.give_up()
            elif self._is_singly and 2 * done > rows:
                self._stop()  # such rows must not end the job before the probes have checked them

    def _run(self) -> Generator[None, None, None]:
        context = self.context
        try:
            yield from self._splits()
        except Restart as restart:
            if (
                restart.traits != replace(context.traits, state=restart.traits.state)
                or self._pool is None
                or self._pool.is_beside_other_work
            ):
                raise
            self._pool.close()
            context.planned = self._replan(Profile(restart.traits))
            for ledger, split in zip(self._shelf.ledgers, context.call.splits):
                ledger.remove_all()
                ledger.split = split
            yield from self._splits()

    def _replies(self, pool: Pool) -> list[Reply[Outcome]]:
        replies = pool.ready()
        self._peak = max(self._peak, pool.growth(), *(reply.peak for reply in replies))
        return replies

    def _splits(self) -> Generator[None, None, None]:
        context, ledgers = self.context, self._shelf.ledgers
        context.pace, context.timed, self._held.text = (
            replace(Pace.of(context.schedule), longest_task=_TASK_SECONDS),
            [],
            "",
        )
        pool = context.engine.workers(context, self._held.output)
        assert isinstance(pool, Pool)
        self._pool = pool
        for number, ledger in enumerate(ledgers):
            if number not in self._shelf.ready:
                yield from Scheduler(context, number, ledger, pool, lambda: None).steps(
                    partial(self._replies, pool)
                )
        if context.changed:
            carry_state(context, pool, ledgers[0].attempt.scratch, final=True)


def _can_take_over(context: Context, pool: Pool) -> bool:
    """A busy worker cannot be given more threads."""
    is_rows = [task.is_ordinary and not task.checks for task in pool.tickets_in_hand] == [True]
    return is_rows and context.policy.repeats and context.schedule.threads == 1
