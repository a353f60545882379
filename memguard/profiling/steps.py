"""The order and budget of the probes."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from memguard.machine import Machine
from memguard.options import Options
from memguard.profiling import scan
from memguard.profiling.ladder import Bounds, climb
from memguard.profiling.probe_client import CALL_SECONDS, Abort, Prober
from memguard.profiling.probe_server import Probe
from memguard.profiling.sampling import Batch, Sample
from memguard.profiling.threads import as_in_the_kernel
from memguard.profiling.traits import batch_dependence, with_state, without_caches
from memguard.records.failure import Cause, Failure
from memguard.records.observations import Observations
from memguard.records.policy import policy_for
from memguard.records.profile import Point, Profile, Series
from memguard.records.traits import Reason, Why
from memguard.sandbox.pool import Pool
from memguard.sandbox.watchdog import Watchdog
from memguard.sandbox.workers import request
from memguard.units import MB

_LONGEST_BUDGET, _SHORTEST_BUDGET = 6.5, 0.5
_SHARE_OF_JOB = 0.03
_WORTH_EVERY_CHECK = 200  # seconds of work, on one thread
_LADDER_RAM = 400 * MB
_PLAIN_RUNS = 3
_SHORTEST_TIMING = 0.02
_MOST_TIMED_ROWS = 20_000
_WITH_LONGEST = -1  # the variant of a sample that keeps its batch's longest row
_LEAK_ROWS = 12_000


class Steps:
    def __init__(
        self,
        prober: Prober,
        found: Profile,
        options: Options,
        machine: Machine,
        watchdog: Watchdog,
        thorough: bool,
    ) -> None:
        self._prober, self._call, self.found = prober, prober.call, found
        self._options, self._machine, self._watchdog = options, machine, watchdog
        self._thorough = thorough
        self._began = time.monotonic()
        self._budget = _LONGEST_BUDGET

    def _note(self, **figures: Any) -> None:
        self.found = replace(self.found, **figures)

    def _time_left(self) -> float:
        return self._budget - (time.monotonic() - self._began - self.found.warm_up_seconds)

    def run(self, announce: Callable[[str], None]) -> None:
        announce("Trying the first rows")
        self._warm_up()
        announce("Sizing every row")
        scanned = self._scan()
        announce("Timing ordinary rows")
        seconds_a_row = self._time_ordinary_rows(scanned.everywhere)
        self._time_typical_batch(scanned.typical, seconds_a_row)
        self._note(traits=with_state(self._prober, self.found.traits))
        self._watch_state_grow(scanned.everywhere, seconds_a_row)
        announce("Growing the costliest batch")
        self._measure_memory(scanned)
        self._note(traits=with_state(self._prober, self.found.traits))
        announce("Checking whether the batch changes a row")
        self._check_batches(scanned, seconds_a_row)
        self._observe(scanned, seconds_a_row)
        self._time_threads(scanned.everywhere)
        if not self.found.worst:
            self._note(unmeasured="no probe of the function finished")

    def _warm_up(self) -> None:
        """Row 0 first, as a serial map would; then rows from all over, if that one fails."""
        number, split = next((number, split) for number, split in enumerate(self._call.splits) if split.rows)
        for row in np.unique(np.linspace(0, split.rows - 1, 32).astype(int)).tolist():
            first = self._prober.measure(Sample(number, range(row, row + 1)))
            if first is not None or self._prober.needs_its_batch:
                self._note(warm_up_seconds=first.seconds if first else 0)
                break
        if self._prober.latest is not None and (gpu := self._prober.latest.gpu):
            if isinstance(self._prober.pool, Pool):  # it started CUDA itself, as every worker would again
                raise Abort(Failure.because(Cause.NEEDS_KERNEL, Reason(Why.CUDA)))
            self._note(gpu_uuid=gpu.uuid, gpu_held=gpu.allocated)
        self._note(traits=with_state(self._prober, self.found.traits))

    def _scan(self) -> scan.Scan:
        columns = self._prober.latest.columns if self._prober.latest else None
        for most_rows in (scan.MOST_ROWS, 100_000):
            found = self._prober.ask(request(Probe.scan, columns, 2.0, most_rows), timeout=None)
            if isinstance(found, scan.Scan):
                self._note(sizes=found.sizes)
                return found
        assert isinstance(found, Failure)
        raise Abort(replace(found, detail=f"could not be given rows: sizing them {found.detail}"))

    def _time_ordinary_rows(self, everywhere: Batch) -> float:
        """Equal samples of other rows each time. What stays behind after each is a leak."""
        most = max(min(self._call.window, self._call.rows // _PLAIN_RUNS, _MOST_TIMED_ROWS), 1)
        rows, variant, row_seconds = 1, 0, self.found.warm_up_seconds
        points: list[Point] = []
        while len(points) < _PLAIN_RUNS and variant < 12:
            pool = everywhere.without(self._prober.bad_rows)
            point = self._timed(pool, variant, rows, row_seconds)
            variant += 1
            if point is None:
                rows, most = (
                    (min(2 * rows, most), most) if self._prober.needs_its_batch else (max(rows // 4, 1),) * 2
                )
                points = []
                continue
            row_seconds = point.seconds / rows
            if rows == 1:
                self._note(lone=point)
            if not self._thorough:
                job = row_seconds * self._call.rows / self._machine.cpus
                self._budget = min(max(_SHARE_OF_JOB * job, _SHORTEST_BUDGET), _LONGEST_BUDGET)
            in_time = (
                max(self._budget / (40 if self._has_lead(3, row_seconds) else 28), _SHORTEST_TIMING)
                / row_seconds
            )
            # A lone row's time is mostly the probe's own.
            most_now = 8 if rows == 1 and row_seconds < _SHORTEST_TIMING / 2 else min(in_time, 10 * rows)
            wanted = int(min(most_now, most, rows * self._times_larger_fits(point)))
            if wanted >= (4 if points else 2) * rows:  # an earlier point may have been slow by chance
                rows, points = wanted, []
            else:
                points.append(point)
        self._note(plain=tuple(points), warm_up_seconds=max(self.found.warm_up_seconds - row_seconds, 0))
        if isinstance(self._prober.pool, Pool) and points and self._prober.latest:
            self._watchdog.refresh()
            self._note(
                worker_overhead=max(self._watchdog.used - self._watchdog.baseline - points[-1].kept, 0)
            )
        return row_seconds

    def _has_lead(self, rows: int, row_seconds: float) -> bool:
        return (
            self._call.batched
            and self._call.rows > 2 * self._call.window
            and rows > 2
            and row_seconds < 0.005
        )

    def _timed(
        self, batch: Batch, variant: int, rows: int, row_seconds: float, timeout: float = CALL_SECONDS
    ) -> Point | None:
        """A batch that follows another reuses its memory, which makes quick rows much quicker."""
        lead = [batch.ordinary(rows, variant + 12)] if self._has_lead(rows, row_seconds) else []
        if variant == _WITH_LONGEST:
            lead = [replace(sample, rows=[*sample.rows[1:], batch.anchor]) for sample in lead]
        return self._prober.measure(
            *lead,
            batch.replica(rows) if variant == _WITH_LONGEST else batch.ordinary(rows, variant),
            timeout=timeout,
        )

    def _times_larger_fits(self, point: Point) -> float:
        times = self._ladder_ram() / 2 / max(point.peak - point.kept, 1)
        if (gpu_room := self._gpu_room()) is not None:
            held = self.found.gpu_held
            times = min(times, (gpu_room - held) / 4 / max(point.gpu_allocated - held, 1))
        return times

    def _watch_state_grow(self, everywhere: Batch, seconds_a_row: float) -> None:
        """A set that gains 100 bytes a row shows in no small sample, yet takes a GB in ten million."""
        plain, window = self.found.plain, self._call.window
        rows = (
            int(min(self._budget / 20 / seconds_a_row, _LEAK_ROWS, self._call.rows // 30)) // window * window
        )
        if not self.found.traits.state or not plain or rows < 2 * plain[0].rows or plain[-1].kept > 20 * MB:
            return
        pool = everywhere.without(self._prober.bad_rows)
        points = []
        for variant in range(_PLAIN_RUNS):
            chosen = pool.ordinary(rows, variant).rows
            samples = [Sample(pool.split, chosen[start : start + window]) for start in range(0, rows, window)]
            points.append(self._prober.measure(*samples))
        self._note(long_runs=tuple(point for point in points if point is not None))

    def _time_typical_batch(self, typical: Batch, seconds_a_row: float) -> None:
        """A batch's time and output can follow its longest row, which a small sample lacks."""
        plain = self.found.plain
        if not self._call.batched or not plain or typical.longest < 1.2 * plain[-1].longest:
            return
        if self._call.window == self._call.rows:
            return  # the job's one batch is grown next anyway
        typical = replace(typical.without(self._prober.bad_rows), start=None)
        bounds = Bounds(min(typical.rows, max(plain[-1].rows, 4)), self._budget / 12, self._ladder_ram())
        self._note(
            typical=_series(
                typical, climb(lambda rows: self._timed(typical, _WITH_LONGEST, rows, seconds_a_row), bounds)
            )
        )

    def _ladder_ram(self) -> float:
        return min(_LADDER_RAM, self._watchdog.headroom / 2)

    def _measure_memory(self, scanned: scan.Scan) -> None:
        self._prober.ask(request(Probe.pin_heap))
        estimates_gpu = (
            self._options.gpu_memory_limit and self.found.traits.weights and not self.found.gpu_uuid
        )
        seconds = max(self._time_left() * (0.75 if self._call.batched else 0.9), 0.45 * self._budget)
        deadline = time.monotonic() + seconds
        batches = list(scanned.worst)
        found: list[Series] = []
        while batches:
            batch = batches.pop(0)
            share = (deadline - time.monotonic()) * (0.6 if batches else 1)
            series = (None if found else self._lone_spike(batch)) or self._grow(batch, scanned.typical, share)
            found += [series] if series.points else []
            # One row's own spike can hide the growth with the rows, so measure that without it.
            if (
                len(found) == 1
                and series.points
                and batch.rows > 1
                and _is_all_spike(series, self.found.plain)
            ):
                rest = scanned.heaviest
                batches = [other for other in batches if other.anchor != batch.anchor]
                batches.append(
                    rest.without(rest.members[rest.sizes > min(4 * rest.mean, batch.longest / 2)].tolist())
                )
        if self._prober.real_batch is not None:
            found.append(Series(self._prober.real_batch.rows, 0, 0, (self._prober.real_batch,)))
        self._note(worst=tuple(found))
        if estimates_gpu:
            batch = scanned.worst[0].without(self._prober.bad_rows)
            bounds = Bounds(min(batch.rows, 4), 0, self._ladder_ram())
            points = climb(lambda rows: self._prober.measure(batch.replica(rows), count_tensors=True), bounds)
            self._note(tensors=_series(batch, points) if points else None)

    def _lone_spike(self, batch: Batch) -> Series | None:
        """In a per-row map, a row far larger than the rest need not be run again with them."""
        if self._call.window_argument == "batch_size" or batch.longest < 8 * batch.mean:
            return None
        point = self._prober.measure(batch.without(self._prober.bad_rows).replica(1))
        series = point and Series(1, batch.longest, batch.longest, (point,))
        return series if series and _is_all_spike(series, self.found.plain) else None

    def _grow(self, batch: Batch, typical: Batch, seconds: float) -> Series:
        for _ in range(4):  # under on_error="skip", the longest rows may be among the bad ones
            known = len(self._prober.bad_rows)
            batch = batch.without(self._prober.bad_rows)
            usual = replace(typical.without(self._prober.bad_rows), split=batch.split)
            # What one batch leaves behind is still there during the next.
            follows = self._call.batched and self._call.splits[batch.split].rows > batch.rows
            follows = follows and batch.split == typical.split and self._leaves_much_behind()

            def measure(
                rows: int, batch: Batch = batch, usual: Batch = usual, follows: bool = follows
            ) -> Point | None:
                lead = [replace(usual, start=None).replica(rows)] if follows and rows > 1 else []
                return self._prober.measure(*lead, batch.replica(rows))

            bounds = Bounds(batch.rows, seconds, self._ladder_ram(), self._gpu_room(), self._call.batched)
            points = climb(measure, bounds)
            if len(self._prober.bad_rows) == known or len(points) > 2:
                break
        return _series(batch, points)

    def _leaves_much_behind(self) -> bool:
        """Whether a batch's own input and output are a fair part of its peak, as they are not for a model."""
        plain = self.found.plain[-1:]
        return any(p.output + p.mean * p.rows > 0.01 * (p.peak - p.kept) for p in plain)

    def _gpu_room(self) -> float | None:
        device = self._machine.gpu(self.found.gpu_uuid)
        if self.found.gpu_uuid is None:
            return None
        room = min(
            device.free if device else np.inf,
            (self._options.gpu_memory_limit or np.inf) - self.found.gpu_held,
        )
        return self.found.gpu_held + room / 2

    def _check_batches(self, scanned: scan.Scan, seconds_a_row: float) -> None:
        everywhere = scanned.everywhere.without(self._prober.bad_rows)
        row_seconds, most = seconds_a_row, 48
        if self.found.worst:  # the longest row may pad all the others
            last = self.found.worst[0].points[-1]
            row_seconds, most = max(row_seconds, last.seconds / last.rows), min(most, max(last.rows, 4))
        allowed = self._budget / 10
        count = int(min(max(allowed / (3 * max(row_seconds, 0.003)), 5), most))
        sample = everywhere.mixture(count)
        self._note(traits=without_caches(self._prober, self.found.traits, everywhere.mixture(6)))
        dependence, columns = batch_dependence(self._prober, self.found.traits, sample, count > 6)
        self._note(dependence=dependence, dependent_columns=columns)

    def _observe(self, scanned: scan.Scan, seconds_a_row: float) -> None:
        """A usual batch in small, for the rules. The longest row has been seen already."""
        count = int(min(max(self._budget / 26 / max(seconds_a_row, 1e-6), 3), 12, scanned.typical.rows))
        if self._call.batched and self.found.worst:
            count = min(count, max(self.found.worst[0].points[-1].rows, 2))
        sample = replace(scanned.typical.without(self._prober.bad_rows), start=None).replica(count)
        found = self._prober.ask(request(Probe.observe, sample))
        self._prober.rows_called += count
        if isinstance(found, Observations):
            self._note(observed=found)

    def _time_threads(self, everywhere: Batch) -> None:
        found, cpus = self.found, self._machine.cpus
        if not isinstance(self._prober.pool, Pool) or not found.plain or found.warm_up_seconds > 3:
            return
        row_seconds = float(np.median([point.seconds / point.rows for point in found.plain]))
        job = row_seconds * self._call.rows
        # Threads matter to a run only where they are too many, or where workers cannot take every CPU.
        heavy = max((series.points[-1].peak for series in found.worst), default=0)
        few_workers = policy_for(found.traits).in_order or 2 * heavy * cpus > self._watchdog.headroom
        worthwhile = self._thorough or job > _WORTH_EVERY_CHECK
        if worthwhile or found.kernel_threads > cpus or (job > 2 and few_workers):
            timed = partial(self._timed, everywhere.without(self._prober.bad_rows))
            cached = worthwhile and job > 5 and not any(map(self._call.in_memory, self._call.splits))
            self.found = as_in_the_kernel(self._prober, found, timed, row_seconds, cpus, with_hashes=cached)


def _series(batch: Batch, points: tuple[Point, ...]) -> Series:
    return Series(batch.rows, batch.mean, batch.longest, points)


def _is_all_spike(series: Series, plain: tuple[Point, ...]) -> bool:
    first, last = series.points[0], series.points[-1]
    ordinary = plain[-1].peak if plain else 0
    return (
        (last.rows < series.rows or last.rows == 1)
        and first.peak > ordinary + 16 * MB
        and last.peak < 2 * first.peak
    )
