"""Start on the real rows before anything is known of them, since a small job ends sooner than its probes would.

They run in one sealed child. At the first trouble, or once the job shows itself to be no small one, they are
thrown away, and the probes start.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from datasets import Features

from memguard.core.log import log
from memguard.core.process.failure import Failure
from memguard.core.process.pool import Pool
from memguard.core.process.workers import Reply
from memguard.core.store.chunk import table_of
from memguard.core.units import MB
from memguard.mapping.function.policy import Traits
from memguard.mapping.profile.measurements import Measurement, Observations, Profile, RowFailure, Stored
from memguard.mapping.profile.observer import with_records
from memguard.mapping.profile.symptoms import describe_stored, padded_columns
from memguard.mapping.run.context import Context, Restart
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.scheduler import Scheduler
from memguard.mapping.run.stored_work import StoredWork
from memguard.mapping.run.tasks import Outcome, failure_of

# How long the rows go on: usually, and for a job that looks like ending soon.
_USUAL_SECONDS, _LONGEST_SECONDS = 0.3, 1.5
_SOON, _PLAINLY_LONG = 1.0, 5.0  # seconds of rows to come; the first is about what the probes would take
_WORTH_JUDGING = 0.05  # seconds since the first row, which also paid for imports
_SMALL_JOB_ROWS = 1000  # so few may end soon even if the first is slow
_FEW_ROWS = 4  # the probes would call the function as often, however slow it is
_FEW_ROWS_EACH = 16  # for each process that the call names; probes would add a third to so few
_TASK_SECONDS = 0.4  # short, since nothing yet says how much a row's result holds
_MOST_GROWTH, _GROWTH_SHARE = 300 * MB, 1 / 4  # past either, of the headroom, the job is no small one
_OBSERVED_ROWS = 64  # enough to show padding


class FirstRows:
    """This is one try at the whole job, within a limit of time and memory."""

    def __init__(self, context: Context, stored_work: StoredWork) -> None:
        self._context, self._stored_work = context, stored_work
        self.traits = context.traits  # with what stopped the rows, if the function is not pure
        self.are_few_and_slow = False  # the call's own processes would end sooner than ours after probes
        self._to_do = {
            number: done_rows
            for number, done_rows in enumerate(stored_work.done_by_split)
            if number not in stored_work.ready
        }
        self._began = 0.0
        self._first_seen: tuple[float, int] | None = None  # when, and how many rows were done by then
        self._peak, self._row_seconds = 0, 0.0
        self._printed: list[str] = []  # by native code

    def run(self) -> Profile | None:
        """Returns the profile of a job that has ended. Otherwise it returns None, and leaves no row behind."""
        observations = self._stored_work.folders[0] / "seen"
        try:
            self._run_rows(observations)
        except Exception as error:  # the probes or the run will meet it again, and explain it better
            log.debug("gave up the first rows: %r", error)
            # Only a probe can tell a model's set-up from state.
            if isinstance(error, Restart) and not (error.traits.state and error.traits.weights):
                self.traits = error.traits
            for done_rows in self._stored_work.done_by_split:
                done_rows.remove_all()
            return None
        except KeyboardInterrupt:  # its rows are kept, so this is their only chance to be heard
            for done_rows in self._to_do.values():
                self._context.hear(done_rows.take_said(past_gaps=True))
            raise
        if printed := "".join(self._printed):
            self._context.display.write(printed)
        written = sum(chunk.size for done_rows in self._to_do.values() for chunk in done_rows.chunks)
        return Profile(
            self._context.traits,
            whole_run=Measurement(self._context.call.rows, self._peak, self._row_seconds, written),
            failure=self._first_skipped(),
            observed=with_records(self._observed(), observations),
        )

    def _run_rows(self, observations: Path) -> None:
        context, has_ended = self._context, False
        context.folders, context.observations = self._stored_work.folders, observations
        context.pace = replace(context.pace, longest_task=_TASK_SECONDS)
        pool = context.engine.workers(context, self._printed.append)
        context.observations = None
        assert isinstance(pool, Pool)
        self._began = time.monotonic()
        try:
            for number, done_rows in self._to_do.items():
                _TrialScheduler(self, context, number, done_rows, pool).run()
            has_ended = True
        finally:
            # The OS takes a small job's fork apart while the result is put together.
            pool.close(in_haste=has_ended and not context.traits.on_gpu)

    def wait(self, pool: Pool) -> list[Reply[Outcome]]:
        """Returns the next replies, or raises to give the rows up."""
        replies: list[Reply[Outcome]] = []
        while not replies:
            if self._elapsed(pool) > self._time_limit(pool):
                self.are_few_and_slow = self._has_few_rows_each
                _give_up(self.traits, "they take too long for a small job")
            replies = pool.ready(measures=True)
            for reply in replies:
                self._accept(reply.value)
            self._peak = max(self._peak, pool.growth(), *(reply.peak for reply in replies))
            if self._peak > min(_MOST_GROWTH, _GROWTH_SHARE * self._context.meter.headroom):
                _give_up(self.traits, "they take too much memory for a small job")
        return replies

    def _elapsed(self, pool: Pool) -> float:
        """Leaves out the wait for a CPU, since on a busy machine the probes would be slower too."""
        return time.monotonic() - self._began - pool.seconds_queued()

    def _accept(self, outcome: Outcome | Failure) -> None:
        if isinstance(outcome, Outcome) and outcome.state:
            _give_up(self.traits.with_state(outcome.state), "the function keeps state")
        if failure := failure_of(outcome):
            traits = self.traits.with_reason(failure.reason) if failure.reason else self.traits
            _give_up(traits, f"the function {failure.detail}")
        assert isinstance(outcome, Outcome)
        self._row_seconds += outcome.seconds
        self._peak = max(self._peak, outcome.peak)

    @property
    def _has_few_rows_each(self) -> bool:
        call = self._context.call
        return not call.batched and call.processes > 1 and call.rows <= _FEW_ROWS_EACH * call.processes

    def _time_limit(self, pool: Pool) -> float:
        rows = sum(done_rows.split.rows for done_rows in self._to_do.values())
        done = sum(done_rows.done for done_rows in self._to_do.values()) + pool.rows_in_flight()
        if self._has_few_rows_each and done < _FEW_ROWS:
            return _USUAL_SECONDS
        if not self._context.call.batched and rows - done <= _FEW_ROWS:
            return math.inf
        seconds_left = self._seconds_left(done, rows, self._elapsed(pool))
        if seconds_left is None:
            return _LONGEST_SECONDS if rows <= _SMALL_JOB_ROWS else _USUAL_SECONDS
        if seconds_left > _PLAINLY_LONG:
            return 0
        return _LONGEST_SECONDS if seconds_left <= _SOON else _USUAL_SECONDS

    def _seconds_left(self, done: int, rows: int, elapsed: float) -> float | None:
        """Returns None while it is too soon to tell."""
        if not done:
            return None
        then, done_then = self._first_seen = self._first_seen or (elapsed, done)
        if elapsed - then < _WORTH_JUDGING:
            return None
        row_seconds = min(elapsed / done, (elapsed - then) / max(done - done_then, 1))
        return row_seconds * (rows - done)

    def _first_skipped(self) -> RowFailure | None:
        for number, done_rows in self._to_do.items():
            for row, summary in done_rows.skipped().items():
                return RowFailure(number, row, row + 1, Failure.of_skipped(summary), tolerated=True)
        return None

    def _observed(self) -> Observations:
        """Describes the result for the rules that find a wrong one. Those about waste ignore so small a job."""
        chunks = [(each.split, chunk) for each in self._to_do.values() for chunk in each.chunks]
        for split, chunk in chunks:
            if chunk.file and chunk.features and chunk.rows:
                table, rows = table_of(chunk).slice(0, _OBSERVED_ROWS), range(chunk.start, chunk.stop)
                stored = describe_stored(table, chunk.features, split.dataset, list(rows[:_OBSERVED_ROWS]))
                padded = padded_columns(table, split.dataset) if "attention_mask" in chunk.features else ()
                return Observations(columns=tuple(padded), stored=stored)
        is_empty = not any(chunk.rows or chunk.returned_none for _, chunk in chunks)
        return Observations(stored=Stored(Features(), 0) if is_empty else None)


def _give_up(traits: Traits, why: str) -> NoReturn:
    raise Restart(traits, why)


class _TrialScheduler(Scheduler):
    """Schedules rows that may yet be thrown away. No failure reaches it, and what they print is held back."""

    def __init__(
        self, first_rows: FirstRows, context: Context, number: int, done_rows: DoneRows, pool: Pool
    ) -> None:
        super().__init__(context, number, done_rows, pool)
        self._first_rows, self._pool = first_rows, pool

    def wait_for_replies(self) -> list[Reply[Outcome]]:
        return self._first_rows.wait(self._pool)

    def pass_on_output(self, *, is_last: bool = False) -> None:
        """Leaves that to the job, which follows if these were all of its rows."""
