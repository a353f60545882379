"""The order of the probes, and the short ones. `timing.py` and `growth.py` hold the two long ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from memguard.core import clock
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.pool import Pool
from memguard.core.process.workers import request
from memguard.core.units import MB
from memguard.forecast.sampling import Batch, Sample
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import policy_for
from memguard.mapping.profile import growth, scan, timing
from memguard.mapping.profile.dependence import batch_dependence, with_state
from memguard.mapping.profile.line_costs import last_line
from memguard.mapping.profile.measurements import Device, Observations, Profile
from memguard.mapping.profile.probe_client import CALL_SECONDS, Abort, Prober
from memguard.mapping.profile.probe_server import LINE_FILE, Probe
from memguard.mapping.profile.scan import Scan
from memguard.mapping.profile.session import LONGEST_BUDGET, Effort, Session
from memguard.mapping.profile.timing import as_in_the_kernel
from memguard.report.report import Line

_MOST_FIRST_ROWS = 32  # tried in search of one that works; more than the prober needs to give up
_SMALL_JOB_SECONDS = 0.3
_HEADER_SECONDS = 2.0  # for reading media headers; rows that it leaves unread widen the forecast
_FEWER_SCANNED_ROWS = 100_000  # for a second try, where sizing them all ran out of memory

# The check of whether a row's batch matters. More rows catch rarer dependence, and cost more.
_CHECK_SHARE = 1 / 10  # of the budget
_CHECK_PASSES = 3  # its rows are mapped together, singly and in threes
_FEWEST_CHECKED, _MOST_CHECKED = 5, 48  # the fewest are the shortest, the longest, two others and a repeat
_CHECKED_ANYWAY = 4  # rows that are checked together even where the ladder stopped sooner
_SMALL_MIXTURE = 6  # rows: too few to be worth regrouping in threes

# The sample for the rules: enough rows to show padding, and no more than a timed sample costs.
_OBSERVING_SHARE = 1 / 26  # of the budget
_FEWEST_OBSERVED, _MOST_OBSERVED = 3, 12

_TELLING_ROWS = 8  # for a proof, where batches were not checked

# Timing the kernel's threads needs a fresh probe. These are seconds; a job's are on one thread.
_LONGEST_SECOND_WARM_UP = 3  # that probe would load its model again
_WORTH_THREADS = 2  # a shorter job could not win back the timing
_WORTH_HASHES = 5  # a shorter job loses little by missing datasets' cache
_WORTH_EVERY_CHECK = 200  # beside such a job, their cost does not show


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
        began = clock.now()
        self._note_state()  # with no time limit, since a fresh interpreter has yet to start
        session.note(start_seconds=clock.now() - began)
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
        self._check_batches(scanned, row_seconds)
        if (unspent := LONGEST_BUDGET - session.budget) > 0 and growth.doubts_a_misfit(session):
            growth.measure_memory(session, scanned, unspent)
            self._note_state()
        self._observe(scanned, row_seconds)
        trace_lines(session, scanned, row_seconds)
        timing.time_one_by_one(session, scanned.everywhere, row_seconds)
        timing.time_the_fast_path(session, scanned.everywhere)
        timing.time_many_batches(session, scanned.everywhere)
        self._time_threads(scanned.everywhere)
        if not self.found.worst:
            session.note(unmeasured="no probe of the function finished")

    def _is_a_small_job(self) -> bool:
        """A pure function's first rows show that. One that runs as written gets a trial of them all in their place."""
        session, prober, pool = self._session, self._prober, self._prober.pool
        is_pure = policy_for(self.found.traits, prober.terms).is_pure
        is_in_a_fork = isinstance(pool, Pool) and pool.forks
        if (
            is_pure
            or session.effort is Effort.PROFILE
            or session.is_repeat
            or self._call.stream is not None
            or not is_in_a_fork
        ):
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
        self._session.note(traits=with_state(self._prober, self.found.traits))

    def _warm_up(self) -> None:
        """Row 0 first, as a serial map would; then rows from all over, if that one fails."""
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
        columns = self._prober.latest.columns if self._prober.latest else None
        for most_rows in (scan.MOST_ROWS, _FEWER_SCANNED_ROWS):
            found = self._prober.ask(request(Probe.scan, columns, _HEADER_SECONDS, most_rows), timeout=None)
            if isinstance(found, scan.Scan):
                self._session.note(sizes=found.sizes)
                return found
        assert isinstance(found, Failure)
        raise Abort(replace(found, detail=f"could not be given rows: sizing them {found.detail}"))

    def _check_batches(self, scanned: scan.Scan, row_seconds: float) -> None:
        session, most = self._session, _MOST_CHECKED
        everywhere = session.usable(scanned.everywhere)
        if self.found.worst:  # the longest row may pad all the others
            last = self.found.worst[0].points[-1]
            row_seconds = max(row_seconds, last.seconds / last.rows)
            most = min(most, max(last.rows, _CHECKED_ANYWAY))
        in_time = _CHECK_SHARE * session.budget / (_CHECK_PASSES * max(row_seconds, timing.CHEAPEST_CALL))
        count = int(min(max(in_time, _FEWEST_CHECKED), most))
        samples = self._with_hollow_rows(everywhere.mixture(count)) if self._call.batched else []
        verdicts = [
            batch_dependence(self._prober, self.found.traits, s, [1, 3] if count > _SMALL_MIXTURE else [1])
            for s in samples
        ]
        verdicts += self._check_a_cap(count)
        dependence, columns = max(verdicts, key=lambda found: found[0].value, default=(Dependence.NONE, ()))
        checked = sum(len(set(sample.rows)) for sample in samples)
        telling = samples or [everywhere.mixture(_TELLING_ROWS)]
        session.note(telling_rows=tuple((sample.split, row) for sample in telling for row in sample.rows))
        session.note(dependence=dependence, dependent_columns=columns, checked_rows=checked)

    def _check_a_cap(self, checked: int) -> list[tuple[Dependence, tuple[str, ...]]]:
        """A function that keeps a batch's best so many rows keeps all of a small sample."""
        points = self.found.worst[0].points if self._call.batched and self.found.worst else ()
        if not points or not points[0].keeps_rows or points[-1].keeps_rows or points[-1].rows <= checked:
            return []
        rows = range(min(points[-1].rows, self._call.splits[0].rows))
        sample = Sample(0, [row for row in rows if row not in self._prober.bad_rows])
        return [batch_dependence(self._prober, self.found.traits, sample, [len(rows) // 2 + 1])]

    def _with_hollow_rows(self, mixture: Sample) -> list[Sample]:
        """Null, empty and NaN rows are the ones that get filled in from their neighbours."""
        prober, samples = self._prober, {mixture.split: list(mixture.rows)}
        found = prober.ask(
            request(Probe.hollow_rows, prober.latest.columns if prober.latest else None), timeout=None
        )
        for hollow in [] if isinstance(found, Failure) else found:
            company = samples.get(hollow.split) or range(
                min(_FEWEST_CHECKED, self._call.splits[hollow.split].rows)
            )
            rows = [*company, *hollow.rows]
            prober.measure(
                Sample(hollow.split, rows[-len(hollow.rows) - 1 :])
            )  # one that fails is no dependence
            samples[hollow.split] = [row for row in rows if row not in prober.bad_rows]
        return [Sample(split, rows) for split, rows in samples.items() if rows]

    def _observe(self, scanned: scan.Scan, row_seconds: float) -> None:
        """A usual batch in small, for the rules. The longest row has been seen already."""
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

    def _time_threads(self, everywhere: Batch) -> None:
        session, found, cpus = self._session, self.found, self._session.machine.cpus
        if not isinstance(self._prober.pool, Pool) or self._prober.pool.setup.fresh or not found.plain:
            return
        if found.traits.on_gpu:
            return
        if found.warm_up_seconds > _LONGEST_SECOND_WARM_UP:
            return
        row_seconds = float(np.median([point.seconds / point.rows for point in found.plain]))
        job = row_seconds * self._call.rows
        # Threads matter to a run only where they are too many, or where workers cannot take every CPU.
        heavy = max((series.points[-1].peak for series in found.worst), default=0)
        few_workers = (
            not policy_for(found.traits, self._prober.terms).is_pure
            or 2 * heavy * cpus > session.meter.headroom
        )
        worthwhile = session.effort is Effort.PROFILE or (not session.is_repeat and job > _WORTH_EVERY_CHECK)
        if worthwhile or found.kernel_threads > cpus or (job > _WORTH_THREADS and few_workers):
            timed = partial(timing.timed, session, session.usable(everywhere))
            cached = (
                worthwhile and job > _WORTH_HASHES and not any(map(self._call.in_memory, self._call.splits))
            )
            session.found = as_in_the_kernel(
                self._prober, found, timed, row_seconds, cpus, with_hashes=cached
            )


# MERGED: Choose the rows on which a probe charges each line its cost.

_SHARE = 1 / 25  # of the budget
_MOST_ROWS = 200  # tracing makes each line of Python many times slower
_WORTH_LINES, _WORTH_LINES_SECONDS = 100 * MB, 5


def trace_lines(session: Session, scanned: Scan, row_seconds: float) -> None:
    """On the costliest batch in small, if that is what takes the memory."""
    if not session.found.worst:
        return
    series, prober = session.found.worst[0], session.prober
    last = series.points[-1]
    heavy = (last.peak - series.points[0].peak) * series.rows / last.rows + last.peak > _WORTH_LINES
    if not (
        session.effort is Effort.PROFILE or heavy or row_seconds * session.call.rows >= _WORTH_LINES_SECONDS
    ):
        return
    if session.spares_rows and last.peak < session.meter.headroom / 2:
        return
    count = int(max(min(_SHARE * session.budget / max(row_seconds, 1e-6), last.rows, _MOST_ROWS), 1))
    sample = replace(session.usable(scanned.worst[0] if heavy else scanned.typical), start=None).replica(
        count
    )
    lines = prober.ask(request(Probe.trace, sample))
    prober.rows_called += count
    if not isinstance(lines, Failure):
        session.note(lines=lines, traced=count)
    if heavy and count > 1:
        alone = prober.ask(request(Probe.trace, Sample(sample.split, sample.rows[:1])))
        prober.rows_called += 1
        session.note(lines_alone=() if isinstance(alone, Failure) else alone)


def fatal_line(prober: Prober, folder: Path, headroom: int) -> tuple[Line, ...]:
    """The line at which one row alone ran out of memory. That row is called once more to find it."""
    failed = prober.failure
    if failed is None or not failed.failure.worker_lost or failed.failure.cause is not Cause.MEMORY:
        return ()
    sample = Sample(failed.split, range(failed.start, failed.stop))
    if not isinstance(prober.pool.call(request(Probe.trace, sample), CALL_SECONDS).value, Failure):
        return ()
    return last_line(folder / LINE_FILE, headroom)
