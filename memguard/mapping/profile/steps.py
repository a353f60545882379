"""The order of the probes, and the short ones. `timing.py` and `growth.py` hold the two long ones."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from memguard.core import clock
from memguard.core.process.failure import Failure
from memguard.core.process.pool import Pool
from memguard.core.process.workers import request
from memguard.forecast.sampling import Batch, Sample
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import policy_for
from memguard.mapping.profile import growth, scan, timing, tracing
from memguard.mapping.profile.behaviour import batch_dependence, with_state
from memguard.mapping.profile.effort import LONGEST_BUDGET, Effort
from memguard.mapping.profile.measurements import Device, Profile
from memguard.mapping.profile.observations import Observations
from memguard.mapping.profile.probe_client import Abort
from memguard.mapping.profile.probe_server import Probe
from memguard.mapping.profile.session import Bench
from memguard.mapping.profile.threads import as_in_the_kernel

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

    def __init__(self, bench: Bench) -> None:
        self._bench, self._prober, self._call = bench, bench.prober, bench.call

    @property
    def found(self) -> Profile:
        return self._bench.found

    def run(self, announce: Callable[[str], None]) -> None:
        bench = self._bench
        announce("Trying the first rows")
        began = clock.now()
        self._note_state()  # with no time limit, since a fresh interpreter has yet to start
        bench.note(start_seconds=clock.now() - began)
        if self._is_a_small_job():
            return
        self._warm_up()
        announce("Sizing every row")
        scanned = self._scan()
        announce("Timing ordinary rows")
        row_seconds = timing.time_ordinary_rows(bench, scanned.everywhere)
        timing.time_typical_batch(bench, scanned.typical, row_seconds)
        timing.time_rows_alike(bench, scanned.everywhere, row_seconds)
        self._note_state()
        growth.watch_state_grow(bench, scanned.everywhere, row_seconds)
        announce("Growing the costliest batch")
        growth.measure_memory(bench, scanned)
        self._note_state()
        announce("Checking whether the batch changes a row")
        self._check_batches(scanned, row_seconds)
        if (unspent := LONGEST_BUDGET - bench.budget) > 0 and growth.doubts_a_misfit(bench):
            growth.measure_memory(bench, scanned, unspent)
            self._note_state()
        self._observe(scanned, row_seconds)
        tracing.trace_lines(bench, scanned, row_seconds)
        timing.time_one_by_one(bench, scanned.everywhere, row_seconds)
        timing.time_the_fast_path(bench, scanned.everywhere)
        timing.time_many_batches(bench, scanned.everywhere)
        self._time_threads(scanned.everywhere)
        if not self.found.worst:
            bench.note(unmeasured="no probe of the function finished")

    def _is_a_small_job(self) -> bool:
        """A pure function's first rows show that. One that runs as written gets a trial of them all in their place."""
        bench, prober, pool = self._bench, self._prober, self._prober.pool
        is_pure = policy_for(self.found.traits, prober.terms).is_pure
        is_in_a_fork = isinstance(pool, Pool) and pool.forks
        if (
            is_pure
            or bench.effort is not Effort.BEFORE_RUN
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
        bench.note(
            whole_run=whole, observed=observed if isinstance(observed, Observations) else Observations()
        )
        return True

    def _note_state(self) -> None:
        self._bench.note(traits=with_state(self._prober, self.found.traits))

    def _warm_up(self) -> None:
        """Row 0 first, as a serial map would; then rows from all over, if that one fails."""
        number, split = next((number, split) for number, split in enumerate(self._call.splits) if split.rows)
        for row in np.unique(np.linspace(0, split.rows - 1, _MOST_FIRST_ROWS).astype(int)).tolist():
            first = self._prober.measure(Sample(number, range(row, row + 1)))
            if first is not None or self._prober.needs_its_batch:
                self._bench.note(warm_up_seconds=first.seconds if first else 0)
                break
        if self._prober.latest is not None and self.found.traits.on_gpu:
            gpus = self._prober.latest.gpus
            self._bench.note(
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
                self._bench.note(sizes=found.sizes)
                return found
        assert isinstance(found, Failure)
        raise Abort(replace(found, detail=f"could not be given rows: sizing them {found.detail}"))

    def _check_batches(self, scanned: scan.Scan, row_seconds: float) -> None:
        bench, most = self._bench, _MOST_CHECKED
        everywhere = bench.usable(scanned.everywhere)
        if self.found.worst:  # the longest row may pad all the others
            last = self.found.worst[0].points[-1]
            row_seconds = max(row_seconds, last.seconds / last.rows)
            most = min(most, max(last.rows, _CHECKED_ANYWAY))
        in_time = _CHECK_SHARE * bench.budget / (_CHECK_PASSES * max(row_seconds, timing.CHEAPEST_CALL))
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
        bench.note(telling_rows=tuple((sample.split, row) for sample in telling for row in sample.rows))
        bench.note(dependence=dependence, dependent_columns=columns, checked_rows=checked)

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
        in_time = _OBSERVING_SHARE * self._bench.budget / max(row_seconds, 1e-6)
        count = int(min(max(in_time, _FEWEST_OBSERVED), _MOST_OBSERVED, scanned.typical.rows))
        if self._bench.spares_rows:
            count = 1
        if self._call.batched and self.found.worst:
            count = min(count, max(self.found.worst[0].points[-1].rows, 2))
        sample = replace(self._bench.usable(scanned.typical), start=None).replica(count)
        found = self._prober.ask(request(Probe.observe, sample))
        self._prober.rows_called += count
        if isinstance(found, Observations):
            self._bench.note(observed=found)

    def _time_threads(self, everywhere: Batch) -> None:
        bench, found, cpus = self._bench, self.found, self._bench.machine.cpus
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
            or 2 * heavy * cpus > bench.meter.headroom
        )
        worthwhile = bench.effort.makes_every_check or (
            bench.effort is Effort.BEFORE_RUN and job > _WORTH_EVERY_CHECK
        )
        if worthwhile or found.kernel_threads > cpus or (job > _WORTH_THREADS and few_workers):
            timed = partial(timing.timed, bench, bench.usable(everywhere))
            cached = (
                worthwhile and job > _WORTH_HASHES and not any(map(self._call.in_memory, self._call.splits))
            )
            bench.found = as_in_the_kernel(self._prober, found, timed, row_seconds, cpus, with_hashes=cached)
