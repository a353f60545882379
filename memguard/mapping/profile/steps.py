"""Put the probes in order, and run the short ones. `timing`, `growth` and `dependence` hold the long ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from memguard.core import clock
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.pool import Pool
from memguard.core.process.workers import request
from memguard.core.units import MB
from memguard.forecast.sampling import Sample
from memguard.mapping.function.policy import policy_for
from memguard.mapping.profile import growth, scan, timing
from memguard.mapping.profile.dependence import check_batches
from memguard.mapping.profile.line_costs import last_line
from memguard.mapping.profile.measurements import Device, Observations, Profile
from memguard.mapping.profile.probe_client import CALL_SECONDS, Abort, Prober
from memguard.mapping.profile.probe_server import LINE_FILE, Probe
from memguard.mapping.profile.session import LONGEST_BUDGET, Effort, Session
from memguard.report.report import Line

_MOST_FIRST_ROWS = 32  # tried in search of one that works; more than the prober needs to give up
_SMALL_JOB_SECONDS = 0.3
_HEADER_SECONDS = 2.0  # for reading media headers; rows that it leaves unread widen the forecast
_FEWER_SCANNED_ROWS = 100_000  # for a second try, where sizing them all ran out of memory

# The sample for the rules: enough rows to show padding, and no more than a timed sample costs.
_OBSERVING_SHARE = 1 / 26  # of the budget
_FEWEST_OBSERVED, _MOST_OBSERVED = 3, 12

# The sample whose lines are traced.
_TRACING_SHARE = 1 / 25  # of the budget
_MOST_TRACED = 200  # rows; tracing makes each line of Python many times slower
_WORTH_LINES, _WORTH_LINES_SECONDS = 100 * MB, 5


class Steps:
    """Runs the probes of one call in order. `found` holds what they measured, even if one aborts."""

    def __init__(self, session: Session) -> None:
        self._session, self._prober, self._call = session, session.prober, session.call

    @property
    def found(self) -> Profile:
        return self._session.found

    def run(self, announce: Callable[[str], None]) -> None:
        session = self._session
        announce("Trying the first rows")
        began = clock.for_budgets()
        self._note_state()  # with no time limit, since a fresh interpreter has yet to start
        session.note(start_seconds=clock.for_budgets() - began)
        if self._is_a_small_job():
            return
        self._warm_up()
        announce("Sizing every row")
        scanned = self._scan()
        announce("Timing ordinary rows")
        row_seconds = timing.time_ordinary_rows(session, scanned.everywhere)
        timing.time_typical_batch(session, scanned.typical, row_seconds)
        timing.time_rows_alike(session, scanned.everywhere, row_seconds)
        self._note_state()
        growth.watch_state_grow(session, scanned.everywhere, row_seconds)
        announce("Growing the costliest batch")
        growth.measure_memory(session, scanned)
        self._note_state()
        announce("Checking whether the batch changes a row")
        check_batches(session, scanned.everywhere, row_seconds)
        if (unspent := LONGEST_BUDGET - session.budget) > 0 and growth.doubts_a_misfit(session):
            growth.measure_memory(session, scanned, unspent)
            self._note_state()
        self._observe(scanned, row_seconds)
        self._trace_lines(scanned, row_seconds)
        self._prober.ask(request(Probe.unpin_heap))  # only times are left, and a pinned heap is slow
        timing.time_one_by_one(session, scanned.everywhere, row_seconds)
        timing.time_the_fast_path(session, scanned.everywhere)
        timing.time_a_long_sample(session, scanned.everywhere)
        timing.time_threads(session, scanned.everywhere)
        if not self.found.worst:
            session.note(unmeasured="no probe of the function finished")

    def _is_a_small_job(self) -> bool:
        """Tries all the rows of a function that runs as written. For a pure one, the run's own first rows tell."""
        session, prober, pool = self._session, self._prober, self._prober.pool
        is_pure = policy_for(self.found.traits, prober.terms).is_pure
        is_in_a_fork = isinstance(pool, Pool) and pool.forks
        is_a_first_run = session.effort is Effort.BEFORE_RUN and not session.is_repeat
        if is_pure or not is_a_first_run or not is_in_a_fork or self._call.stream is not None:
            return False
        whole = prober.ask(request(Probe.whole_job), timeout=_SMALL_JOB_SECONDS)
        if isinstance(whole, Failure):
            pool.reset()
            return False
        self._note_state()
        number, split = next((number, split) for number, split in enumerate(self._call.splits) if split.rows)
        rows = range(min(split.batch_size, len(split.shards[0]), _MOST_OBSERVED))
        observed = prober.ask(request(Probe.observe, Sample(number, rows)))
        session.note(
            whole_run=whole, observed=observed if isinstance(observed, Observations) else Observations()
        )
        return True

    def _note_state(self) -> None:
        """Adds to the traits whatever the probes so far have changed."""
        traits, effects = self.found.traits, self._prober.ask(request(Probe.changes), timeout=None)
        if isinstance(effects, Failure):
            return
        labels = dict.fromkeys(traits.set_up + effects.set_up)
        traits = replace(
            traits,
            set_up=tuple(label for label in labels if label not in effects.changes),
            weights=max(traits.weights, effects.weights) if effects.set_up else traits.weights,
            rounding=effects.rounding,
        )
        self._prober.in_any_order &= not effects.changes
        self._session.note(traits=traits.with_state(tuple(effects.changes.values())))

    def _warm_up(self) -> None:
        """Calls row 0 first, as a serial map would; and then rows from all over, if that one fails."""
        number, split = next((number, split) for number, split in enumerate(self._call.splits) if split.rows)
        for row in np.unique(np.linspace(0, split.rows - 1, _MOST_FIRST_ROWS).astype(int)).tolist():
            first = self._prober.measure(Sample(number, range(row, row + 1)))
            if first is not None or self._prober.needs_its_batch:
                self._session.note(warm_up_seconds=first.seconds if first else 0)
                break
        if self._prober.latest is not None and self.found.traits.on_gpu:
            gpus = self._prober.latest.gpus
            self._session.note(
                devices=tuple(Device(use.device, use.name, use.allocated, use.room) for use in gpus)
            )
        self._note_state()
        if self.found.traits.set_up:  # which the same row does not do again, while a count of calls goes on
            self._prober.measure(Sample(number, range(row, row + 1)))
            self._note_state()

    def _scan(self) -> scan.Scan:
        columns = self._prober.columns_read
        for most_rows in (scan.MOST_ROWS, _FEWER_SCANNED_ROWS):
            found = self._prober.ask(request(Probe.scan, columns, _HEADER_SECONDS, most_rows), timeout=None)
            if isinstance(found, scan.Scan):
                self._session.note(sizes=found.sizes)
                return found
        assert isinstance(found, Failure)
        raise Abort(replace(found, detail=f"could not be given rows: sizing them {found.detail}"))

    def _observe(self, scanned: scan.Scan, row_seconds: float) -> None:
        """Watches a usual batch in small, for the rules. The longest row has been seen already."""
        in_time = _OBSERVING_SHARE * self._session.budget / max(row_seconds, 1e-6)
        count = int(min(max(in_time, _FEWEST_OBSERVED), _MOST_OBSERVED, scanned.typical.rows))
        if self._session.spares_rows:
            count = 1
        if self._call.batched and self.found.worst:
            count = min(count, max(self.found.worst[0].points[-1].rows, 2))
        sample = replace(self._session.usable(scanned.typical), start=None).replica(count)
        found = self._prober.ask(request(Probe.observe, sample))
        self._prober.rows_called += count
        if isinstance(found, Observations):
            self._session.note(observed=found)

    def _trace_lines(self, scanned: scan.Scan, row_seconds: float) -> None:
        """Traces the costliest batch in small if that is what takes the memory, and otherwise a usual one."""
        session, prober = self._session, self._prober
        if not self.found.worst:
            return
        series = self.found.worst[0]
        last = series.points[-1]
        is_heavy = (last.peak - series.points[0].peak) * series.rows / last.rows + last.peak > _WORTH_LINES
        is_slow = row_seconds * self._call.rows >= _WORTH_LINES_SECONDS
        if not (session.effort is Effort.PROFILE or is_heavy or is_slow):
            return
        if session.spares_rows and last.peak < session.meter.headroom / 2:
            return
        in_time = _TRACING_SHARE * session.budget / max(row_seconds, 1e-6)
        fewest = 2 if is_heavy and self._call.batched else 1  # one row alone cannot show growth
        count = int(min(max(in_time, fewest), last.rows, _MOST_TRACED))
        batch = session.usable(scanned.worst[0] if is_heavy else scanned.typical)
        sample = replace(batch, start=None).replica(count)
        lines = prober.ask(request(Probe.trace, sample))
        prober.rows_called += count
        if not isinstance(lines, Failure):
            session.note(lines=lines, traced=count)
        if is_heavy and count > 1:  # one row alone shows which lines grow with the batch
            alone = prober.ask(request(Probe.trace, Sample(sample.split, sample.rows[:1])))
            prober.rows_called += 1
            session.note(lines_alone=() if isinstance(alone, Failure) else alone)


def fatal_line(prober: Prober, folder: Path, headroom: int) -> tuple[Line, ...]:
    """Returns the line at which one row alone ran out of memory. That row is called once more to find it."""
    failed = prober.failure
    if failed is None or not failed.failure.worker_lost or failed.failure.cause is not Cause.MEMORY:
        return ()
    sample = Sample(failed.split, range(failed.start, failed.stop))
    if not isinstance(prober.pool.call(request(Probe.trace, sample), CALL_SECONDS).value, Failure):
        return ()
    return last_line(folder / LINE_FILE, headroom)
