"""Measure how memory grows: with the rows of the costliest batches, and with the rows gone by."""

from __future__ import annotations

from dataclasses import replace

from memguard.core import clock
from memguard.core.process.workers import request
from memguard.core.units import MB
from memguard.forecast import curves
from memguard.forecast.batch_size_search import Bounds, Point, climb, could_reach
from memguard.forecast.sampling import Batch, Sample
from memguard.mapping.call.compare import Dependence
from memguard.mapping.profile.measurements import Device, Series
from memguard.mapping.profile.probe_server import Probe
from memguard.mapping.profile.scan import Scan
from memguard.mapping.profile.session import Bench, series_of
from memguard.mapping.profile.timing import EQUAL_RUNS

# One long run of a function with state. Longer ones show slower leaks, and cost more.
_LONG_RUN_SHARE = 1 / 20  # of the budget
_LONG_RUNS_IN_A_JOB = 30  # at the least, so that all the runs together redo a tenth of it at most
_MOST_LONG_RUN_ROWS = 12_000
_PLAIN_LEAK = 20 * MB  # so much would have shown in the short samples already

# Of the time left. A batched function needs more of the rest, to check whether its batch matters.
_SHARE_IF_BATCHED, _SHARE_IF_PER_ROW = 0.75, 0.9
_LEAST_SHARE = 0.45  # of the budget, even if timing overran: memory is what ends a kernel
_FIRST_BATCH_SHARE = 0.6  # the batches come likeliest first, so each takes most of what remains
_MOST_SEARCHES = 4  # of one batch; under on_error="skip", its longest rows may be among the bad ones
_COUNTED_ROWS = 4  # counting tensors is slow, but free of noise, so a few rows give the slope
_FAIR_PART = 0.01  # of the peak; less is not worth running each probe's rows twice

_OUTLIER = 8  # times its batch's mean; such a row may set the peak alone
_CLEAR_SPIKE = 16 * MB  # above an ordinary sample's peak; less may be the allocator's noise
_LONGEST_OF_THE_REST = 4  # times the mean; a longer row could be a second spike
_CLEARLY_LONGER = 1.2  # one row than another
_LIGHT_WRITE = 20 * MB  # of rows and results; as Python's objects they may be ten times that
_FAR_REACH = 16  # times the largest probe
_SHORT_SEARCH = 1 / 5  # of the RAM that a ladder aims at
_NEAR_A_MISFIT = 1 / 2  # of the headroom


def watch_state_grow(bench: Bench, everywhere: Batch, row_seconds: float) -> None:
    """A set that gains 100 bytes a row shows in no small sample, yet takes a GB in ten million."""
    plain, batch_size = bench.found.plain, bench.call.batch_size
    if not bench.found.traits.state or not plain:
        return
    in_time = _LONG_RUN_SHARE * bench.budget / row_seconds
    rows = (
        int(min(in_time, _MOST_LONG_RUN_ROWS, bench.call.rows // _LONG_RUNS_IN_A_JOB))
        // batch_size
        * batch_size
    )
    if rows < 2 * plain[0].rows or plain[-1].kept > _PLAIN_LEAK:
        return
    pool = bench.usable(everywhere)
    points = []
    for variant in range(EQUAL_RUNS):
        chosen = pool.ordinary(rows, variant).rows
        samples = [
            Sample(pool.split, chosen[start : start + batch_size]) for start in range(0, rows, batch_size)
        ]
        points.append(bench.prober.measure(*samples))
    bench.note(long_runs=tuple(point for point in points if point is not None))


def measure_memory(bench: Bench, scanned: Scan, extra_seconds: float = 0) -> None:
    bench.prober.ask(request(Probe.pin_heap))
    share = _SHARE_IF_BATCHED if bench.call.batched else _SHARE_IF_PER_ROW
    left, budget = bench.time_left() + extra_seconds, bench.budget + extra_seconds
    deadline = clock.now() + max(share * left, _LEAST_SHARE * budget)
    found = _from_one_row(bench, scanned)
    batches = [] if found else list(scanned.worst)
    while batches:
        batch = batches.pop(0)
        seconds = (deadline - clock.now()) * (_FIRST_BATCH_SHARE if batches else 1)
        series = (None if found else _lone_spike(bench, batch)) or _grow(
            bench, batch, scanned.typical, seconds
        )
        found += [series] if series.points else []
        # One row's own spike can hide the growth with the rows, so measure that without it.
        if len(found) == 1 and series.points and batch.rows > 1 and _is_all_spike(series, bench.found.plain):
            rest = scanned.heaviest
            longest = min(_LONGEST_OF_THE_REST * rest.mean, batch.longest / 2)
            batches = [other for other in batches if other.anchor != batch.anchor]
            batches.append(rest.without(rest.members[rest.sizes > longest].tolist()))
    if (real := bench.prober.real_batch) is not None:
        found.append(Series(real.rows, 0, 0, (real,)))
    bench.note(worst=tuple(found))
    bench.note(cut_short=is_cut_short(bench))
    _rank_devices(bench)
    if bench.options.gpu_memory_limit and bench.found.traits.weights and not bench.found.devices:
        _count_tensors(bench, bench.usable(scanned.worst[0]))


def _from_one_row(bench: Bench, scanned: Scan) -> list[Series]:
    """Where rows are dear and a whole write of their results is light, the longest row sets the peak alone."""
    point = bench.found.lone
    if point is None or not bench.spares_rows:
        return []
    batch = bench.usable(max(scanned.worst, key=lambda batch: batch.longest))
    if batch.longest > _CLEARLY_LONGER * point.longest:
        point = bench.prober.measure(batch.replica(1))
    if point is None or (point.output + point.longest) * bench.call.batch_size > _LIGHT_WRITE:
        return []
    return [Series(1, batch.longest, batch.longest, (point,))]


def doubts_a_misfit(bench: Bench) -> bool:
    """Where rows depend on their batch, a misfit stops the call or changes its result: no guess may decide that."""
    matters = bench.found.dependence is not Dependence.NONE and not bench.call.auto_batch
    return matters and any(_is_doubtful_misfit(bench, series) for series in bench.found.worst)


def _is_doubtful_misfit(bench: Bench, series: Series) -> bool:
    need = curves.extend([(point.rows, point.peak) for point in series.points], series.rows)
    return _has_hardly_grown(bench, series) and need > _NEAR_A_MISFIT * bench.meter.headroom


def _has_hardly_grown(bench: Bench, series: Series) -> bool:
    first, last = series.points[0], series.points[-1]
    return last.rows < series.rows and last.peak - first.peak < _SHORT_SEARCH * bench.search_ram()


def _rank_devices(bench: Bench) -> None:
    """The one that would fill first sets the batch."""
    if not bench.found.worst or len(bench.found.devices) < 2:
        return
    last = bench.found.worst[0].points[-1]

    def strain(device: Device) -> float:
        return (last.devices.get(device.index, (0, 0))[0] - device.held) / max(device.room - device.held, 1)

    bench.note(devices=tuple(sorted(bench.found.devices, key=strain, reverse=True)))


def _count_tensors(bench: Bench, batch: Batch) -> None:
    bounds = Bounds(min(batch.rows, _COUNTED_ROWS), 0, bench.search_ram())
    points = climb(lambda rows: bench.prober.measure(batch.replica(rows), count_tensors=True), bounds)
    bench.note(tensors=series_of(batch, points) if points else None)


def _lone_spike(bench: Bench, batch: Batch) -> Series | None:
    """In a per-row map, a row far larger than the rest need not be run again with them."""
    if bench.call.batch_size_argument == "batch_size" or batch.longest < _OUTLIER * batch.mean:
        return None
    point = bench.prober.measure(bench.usable(batch).replica(1))
    series = point and Series(1, batch.longest, batch.longest, (point,))
    return series if series and _is_all_spike(series, bench.found.plain) else None


def _grow(bench: Bench, batch: Batch, typical: Batch, seconds: float) -> Series:
    call, prober = bench.call, bench.prober
    for _ in range(_MOST_SEARCHES):
        known = len(prober.bad_rows)
        batch = bench.usable(batch)
        usual = replace(bench.usable(typical), split=batch.split)
        # What one batch leaves behind is still there during the next.
        follows = call.batched and call.splits[batch.split].rows > batch.rows
        follows = follows and batch.split == typical.split and _leaves_much_behind(bench.found.plain)

        def measure(
            rows: int, batch: Batch = batch, usual: Batch = usual, follows: bool = follows
        ) -> Point | None:
            lead = [replace(usual, start=None).replica(rows)] if follows and rows > 1 else []
            return prober.measure(*lead, batch.replica(rows))

        points = climb(
            measure, Bounds(batch.rows, seconds, bench.search_ram(), bench.gpu_room(), call.batched)
        )
        if len(prober.bad_rows) == known or len(points) > 2:
            break
    return series_of(batch, points)


def _leaves_much_behind(plain: tuple[Point, ...]) -> bool:
    """Whether a batch's own input and output are a fair part of its peak, as they are not for a model."""
    return any(p.output + p.mean * p.rows > _FAIR_PART * (p.peak - p.kept) for p in plain[-1:])


def _is_all_spike(series: Series, plain: tuple[Point, ...]) -> bool:
    first, last = series.points[0], series.points[-1]
    ordinary = plain[-1].peak if plain else 0
    return (
        (last.rows < series.rows or last.rows == 1)
        and first.peak > ordinary + _CLEAR_SPIKE
        and last.peak < 2 * first.peak
    )


def is_cut_short(bench: Bench) -> bool:
    """Whether a batch that matters is forecast from probes that time, and not memory, kept small."""
    for series in bench.found.worst:
        is_far = series.rows > _FAR_REACH * series.points[-1].rows
        most = could_reach(series.points, series.rows, noisy=bench.call.batched)
        if is_far and _has_hardly_grown(bench, series) and most > bench.search_ram():
            return True
    return False
