"""Send rows to a probe, and decide what it means when they fail."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from memguard.core import clock
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.inline import Inline
from memguard.core.process.pool import Pool
from memguard.core.process.workers import Reply, Request, Result, request
from memguard.forecast.sampling import Sample
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.host import failing_rows
from memguard.mapping.function.policy import Terms
from memguard.mapping.profile.measurements import Measurement, RowFailure
from memguard.mapping.profile.probe_server import Probe, ProbeReply

CALL_SECONDS = 30.0  # a first call may load a model
_REAL_BATCH_SECONDS = 10.0
_MOST_BAD_ROWS = 24
_NEIGHBOURS = 4  # on each side: enough company for a row that cannot be alone
_TRIES = 3  # a child can be killed from outside


class Abort(Exception):
    """Probing cannot go on."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Prober:
    """A prober is the kernel's side of a probe. It keeps the first real failure, and the rows known to be bad."""

    def __init__(self, call: MapCall, pool: Pool | Inline, skip_errors: bool, terms: Terms) -> None:
        self.call, self.pool, self.terms = call, pool, terms
        self._skip_errors = skip_errors
        self.rows_called = 0
        self.first_call_seconds = CALL_SECONDS
        self.longest_call = math.inf
        self.latest: ProbeReply | None = None
        self.failure: RowFailure | None = None
        self.bad_rows: set[int] = set()
        self.needs_its_batch = False  # it raised only when its rows were regrouped
        self.real_batch: Measurement | None = None
        self.in_any_order = True  # false once it is known to keep state
        self._queued: dict[int, float] = {}  # by a child's pid
        self._seconds = self._lost = 0.0

    @property
    def columns_read(self) -> tuple[str, ...] | None:
        return self.latest.columns if self.latest else None

    @property
    def crowding(self) -> float:
        """Returns how long the probes waited for a CPU, for each second that they did not."""
        return self._lost / (self._seconds - self._lost) if self._seconds > self._lost else 0.0

    def _call(self, asked: Request[Result], timeout: float | None) -> Reply[Result]:
        began, own = clock.now(), clock.queued()
        reply = self.pool.call(asked, timeout=timeout)
        if isinstance(self.pool, Pool) and self.pool.setup.threads > 1:  # they may wait for each other
            return reply
        if reply.worker is None:
            lost = clock.queued() - own
        else:
            before = self._queued.get(reply.worker.pid, 0)
            self._queued[reply.worker.pid] = after = max(clock.queued(reply.worker.pid), before)
            lost = after - before
        seconds = clock.now() - began
        clock.note_lost(lost := min(lost, seconds))
        self._seconds, self._lost = self._seconds + seconds, self._lost + lost
        return reply

    def ask(self, asked: Request[Result], timeout: float | None = CALL_SECONDS) -> Result | Failure:
        for _ in range(_TRIES):
            value = self._call(asked, timeout).value
            if not (isinstance(value, Failure) and value.cause is Cause.CRASH):
                break
        self._abort_if_final(value)
        return value

    def measure(self, *samples: Sample, timeout: float = CALL_SECONDS) -> Measurement | None:
        """Returns None where the samples failed in a way that leaves other rows worth trying."""
        outcome = self._try(list(samples), timeout)
        if isinstance(outcome, Measurement):
            return outcome
        if outcome.cause is not Cause.TIMEOUT:
            self._judge(samples[-1].split, [row for sample in samples for row in sample.rows], outcome)
        elif self.latest is None:
            raise Abort(outcome)
        return None

    def _try(self, samples: list[Sample], timeout: float) -> Measurement | Failure:
        if self.latest is None:
            timeout = max(timeout, self.first_call_seconds)
        timeout = min(timeout, self.longest_call)
        for _ in range(_TRIES):
            reply = self._call(request(Probe.measure, samples), timeout)
            if not (isinstance(reply.value, Failure) and reply.value.killed):
                break
        self._abort_if_final(reply.value)
        self.rows_called += sum(len(sample.rows) for sample in samples)
        if isinstance(reply.value, Failure):
            return reply.value
        measured: ProbeReply = reply.value
        for row, detail in measured.failed.items():
            self._record(
                samples[0].split, row, row + 1, Failure.of_skipped(detail), counts=self.latest is None
            )
        if len(measured.failed) == len(set(samples[-1].rows)):
            return Failure(Cause.TIMEOUT, "") if self.latest else Failure(Cause.EXCEPTION, "", start=-1)
        self.latest = measured
        if reply.worker is None or not reply.peak:  # a fork that has given memory back shows no growth
            return measured.point
        # The high-water mark reads low when files are mapped late; polling misses short spikes.
        return replace(
            measured.point, peak=max(measured.point.peak, reply.peak + reply.worker.inherited - measured.base)
        )

    def _abort_if_final(self, value: object) -> None:
        if not isinstance(value, Failure):
            return
        if value.cause is Cause.GPU_SPOILED:
            self.failure = RowFailure(0, value.start, max(value.stop, value.start + 1), value)
            raise Abort(value)
        hung_in_fork = value.cause is Cause.STALL and isinstance(self.pool, Pool) and self.pool.forks
        if hung_in_fork or value.cause in (Cause.NOT_PURE, Cause.DISK_FULL):
            raise Abort(value)

    def _judge(self, split: int, rows: Sequence[int], failure: Failure) -> None:
        """Finds the row that is to blame for a failure, or learns that the function needs its whole batch."""
        if failure.start < 0 or (not self.in_any_order and failure.cause is Cause.EXCEPTION):
            return  # skipped rows are already recorded; and state may need the rows before
        if failure.cause is Cause.REFUSED:
            self.failure = RowFailure(split, rows[0], rows[0] + 1, failure)
            raise Abort(failure)
        alone = len(rows) == 1
        if not alone and failure.cause.is_shortage:
            return
        if failure.inside and not self.call.batched:
            rows = [failure.start]
            if failure.cause is Cause.EXCEPTION:
                if not alone:  # once more on its own, so that the rules see what reached its extractor
                    self._try([Sample(split, rows)], CALL_SECONDS)
                self._record(split, rows[0], rows[0] + 1, failure)
                return
        if self.needs_its_batch and failure.cause is Cause.EXCEPTION:
            return
        # A worker can be killed for no fault of its row, so one failure is never enough.
        if len(rows) > 1 or failure.cause is Cause.CRASH:
            found = self._narrow(split, list(rows))
            if found is None:
                self.needs_its_batch |= (
                    self.call.batched and failure.inside and failure.cause is Cause.EXCEPTION
                )
                return
            rows, failure = [found[0]], found[1]
        if self.call.batched and failure.cause is Cause.EXCEPTION and self._passes_in_company(split, rows[0]):
            self.needs_its_batch = True
        else:
            self._record(split, rows[0], rows[0] + 1, failure)

    def _narrow(self, split: int, rows: list[int]) -> tuple[int, Failure] | None:
        def attempt(half: list[int]) -> Failure | None:
            outcome = self._try([Sample(split, half)], CALL_SECONDS)
            return outcome if isinstance(outcome, Failure) and outcome.cause is not Cause.TIMEOUT else None

        return next(failing_rows(rows, attempt), None)

    def _passes_in_company(self, number: int, row: int) -> bool:
        """Returns whether a row that fails alone passes among its neighbours, or in its real batch."""
        split = self.call.splits[number]
        start = row - row % split.batch_size
        stop = min(start + split.batch_size, split.rows)
        nearby = [
            other
            for other in range(max(row - _NEIGHBOURS, start), min(row + _NEIGHBOURS, stop))
            if other != row
        ]
        for group in ([*nearby, row], [row, *nearby], [*nearby[::-1], row]) if nearby else ():
            if isinstance(self._try([Sample(number, group)], CALL_SECONDS), Measurement):
                return True
        if self.bad_rows:
            return False
        outcome = self._try([Sample(number, range(start, stop))], _REAL_BATCH_SECONDS)
        if isinstance(outcome, Measurement):
            self.real_batch = outcome
        return isinstance(outcome, Measurement) or outcome.cause is Cause.TIMEOUT

    def _lengths(self, split: int, row: int) -> dict[str, int]:
        stored = self.call.splits[split].dataset.with_format("arrow")[row]
        values = {name: stored[name][0] for name in stored.column_names}
        return {
            name: len(value)
            for name, value in values.items()
            if isinstance(value, pa.ListScalar) and value.is_valid
        }

    def _record(self, split: int, start: int, stop: int, failure: Failure, counts: bool = True) -> None:
        """Notes a bad row, and aborts unless `on_error="skip"` may leave it out."""
        self.bad_rows.add(start)
        hopeless = (
            counts and self.latest is None and len(self.bad_rows) >= min(_MOST_BAD_ROWS, self.call.rows)
        )
        tolerated = self._skip_errors and not hopeless
        first = self.failure or RowFailure(split, start, stop, failure, lengths=self._lengths(split, start))
        self.failure = replace(first, tolerated=tolerated)
        if not tolerated:
            raise Abort(failure)
