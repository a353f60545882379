"""Measure how memory grows: with the rows of the costliest batches, and with the rows gone by."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from memguard.core import clock
from memguard.core.process.workers import request
from memguard.core.units import MB
from memguard.forecast import curves
from memguard.forecast.batch_size_search import Bounds, could_reach, search_batch_sizes
from memguard.forecast.sampling import Batch, Sample
from memguard.mapping.call.compare import Dependence
from memguard.mapping.profile.measurements import Device, Measurement, Series
from memguard.mapping.profile.probe_server import Probe
from memguard.mapping.profile.scan import Scan
from memguard.mapping.profile.session import Session, series_of
from memguard.mapping.profile.timing import EQUAL_RUNS

# One long run of a function with state. Longer ones show slower leaks, and cost more.
_LONG_RUN_SHARE = 1 / 20  # of the budget
_SHORTEST_LONG_RUN = 0.1  # seconds
_LONG_RUNS_IN_A_JOB = 30  # at the least, so that all the runs together redo a tenth of it at most
_MOST_LONG_RUN_ROWS = 12_000
_PLAIN_LEAK = 20 * MB  # so much would have shown in the short samples already

# Of the time left. A batched function needs more of the rest, to check whether its batch matters.
_SHARE_IF_BATCHED, _SHARE_IF_PER_ROW = 0.75, 0.9
_LEAST_SHARE = 0.45  # of the budget, even if timing overran: memory is what ends a kernel
_FIRST_BATCH_SHARE = 0.6  # the batches come likeliest first, so each takes most of what remains
_MOST_SEARCHES = 4  # of one batch; under on_error="skip", its longest rows may be among the bad ones
_TRACED_ROWS = 128  # more than the batches that `encode` and its like make for themselves
_FAIR_PART = 0.01  # of the peak; less is not worth running each probe's rows twice

_OUTLIER = 8  # times its batch's mean; such a row may set the peak alone
_CLEAR_SPIKE = 16 * MB  # above an ordinary sample's peak; less may be the allocator's noise
_LONGEST_OF_THE_REST = 4  # times the mean; a longer row could be a second spike
_CLEARLY_LONGER = 1.2  # one row than another
_LIGHT_WRITE = 20 * MB  # of rows and results; as Python's objects they may be ten times that
_FAR_REACH = 16  # times the largest probe
_SHORT_SEARCH = 1 / 5  # of the RAM that a search aims at
_NEAR_A_MISFIT = 1 / 2  # of the headroom


def watch_state_grow(session: Session, everywhere: Batch, row_seconds: float) -> None:
    """Measures a function's state over long runs.

    A set that gains 100 bytes a row shows in no small sample, yet takes a GB in ten million.
    """
    plain, batch_size = session.found.plain, session.call.batch_size
    if not session.found.traits.state or not plain:
        return
    in_time = max(_LONG_RUN_SHARE * session.budget, _SHORTEST_LONG_RUN) / row_seconds
    most = int(min(in_time, _MOST_LONG_RUN_ROWS, session.call.rows // _LONG_RUNS_IN_A_JOB))
    rows = most - most % batch_size or most
    if rows < 2 * plain[0].rows or plain[-1].kept > _PLAIN_LEAK:
        return
    pool = session.usable(everywhere)
    points = []
    for variant in range(EQUAL_RUNS):
        chosen = pool.ordinary(rows, variant).rows
        samples = [
            Sample(pool.split, chosen[start : start + batch_size]) for start in range(0, rows, batch_size)
        ]
        points.append(session.prober.measure(*samples))
    session.note(long_runs=tuple(point for point in points if point is not None))


def measure_memory(session: Session, scanned: Scan, extra_seconds: float = 0) -> None:
    """Grows each batch that could set the peak, always with its longest row."""
    session.prober.ask(request(Probe.pin_heap))
    share = _SHARE_IF_BATCHED if session.call.batched else _SHARE_IF_PER_ROW
    left, budget = session.time_left() + extra_seconds, session.budget + extra_seconds
    deadline = clock.for_budgets() + max(share * left, _LEAST_SHARE * budget)
    found = _from_one_row(session, scanned) or _grow_each(session, scanned, deadline)
    if (real := session.prober.real_batch) is not None:
        found.append(Series(real.rows, 0, 0, (real,)))
    session.note(worst=tuple(found))
    session.note(cut_short=is_cut_short(session))
    _rank_devices(session)
    if session.options.gpu_memory_limit and session.found.traits.weights and not session.found.devices:
        _trace_on_a_card(session, session.usable(scanned.worst[0]), session.options.gpu_memory_limit)


def _grow_each(session: Session, scanned: Scan, deadline: float) -> list[Series]:
    found: list[Series] = []
    batches = list(scanned.worst)
    while batches:
        batch = batches.pop(0)
        seconds = (deadline - clock.for_budgets()) * (_FIRST_BATCH_SHARE if batches else 1)
        spike = None if found else _lone_spike(session, batch)
        series = spike or _grow(session, batch, scanned.typical, seconds)
        if not series.points:
            continue
        found.append(series)
        # One row's own spike can hide the growth with the rows, so that is measured without it.
        if len(found) == 1 and batch.rows > 1 and _is_all_spike(series, session.found.plain):
            rest = scanned.heaviest
            longest = min(_LONGEST_OF_THE_REST * rest.mean, batch.longest / 2)
            batches = [other for other in batches if other.anchor != batch.anchor]
            batches.append(rest.without(rest.members[rest.sizes > longest].tolist()))
    return found


def _from_one_row(session: Session, scanned: Scan) -> list[Series]:
    """Measures the longest row alone, where that is enough.

    Where rows are dear and a whole write of their results is light, the longest row sets the peak alone.
    """
    point = session.found.lone
    if point is None or not session.spares_rows:
        return []
    batch = session.usable(max(scanned.worst, key=lambda batch: batch.longest))
    if batch.longest > _CLEARLY_LONGER * point.longest:
        point = session.prober.measure(batch.replica(1))
    if point is None or (point.output + point.longest) * session.call.batch_size > _LIGHT_WRITE:
        return []
    return [Series(1, batch.longest, batch.longest, (point,))]


def doubts_a_misfit(session: Session) -> bool:
    """Returns whether batches seem not to fit by probes that hardly grew, for a function whose rows depend on their batch.

    A misfit then stops the call or changes its result, and no guess may decide that.
    """
    matters = session.found.dependence is not Dependence.NONE and not session.call.auto_batch
    return matters and any(_is_doubtful_misfit(session, series) for series in session.found.worst)


def _is_doubtful_misfit(session: Session, series: Series) -> bool:
    need = curves.extend([(point.rows, point.peak) for point in series.points], series.rows)
    return _has_hardly_grown(session, series) and need > _NEAR_A_MISFIT * session.meter.headroom


def _has_hardly_grown(session: Session, series: Series) -> bool:
    first, last = series.points[0], series.points[-1]
    return last.rows < series.rows and last.peak - first.peak < _SHORT_SEARCH * session.search_ram()


def _rank_devices(session: Session) -> None:
    """Puts first the device that would fill first, since it sets the batch."""
    if not session.found.worst or len(session.found.devices) < 2:
        return
    last = session.found.worst[0].points[-1]

    def strain(device: Device) -> float:
        return (last.devices.get(device.index, (0, 0))[0] - device.held) / max(device.room - device.held, 1)

    session.note(devices=tuple(sorted(session.found.devices, key=strain, reverse=True)))


def _trace_on_a_card(session: Session, batch: Batch, limit: int) -> None:
    most_rows = batch.rows if session.call.batched else 1
    sample = batch.replica(min(most_rows, _TRACED_ROWS))
    points = session.prober.ask(request(Probe.on_a_card, sample, most_rows, limit))
    session.note(tensors=series_of(batch, tuple(points)) if isinstance(points, list) and points else None)


def _lone_spike(session: Session, batch: Batch) -> Series | None:
    """Measures an outlier alone. In a per-row map, a row far larger than the rest need not be run again with them."""
    if session.call.batch_size_argument == "batch_size" or batch.longest < _OUTLIER * batch.mean:
        return None
    point = session.prober.measure(session.usable(batch).replica(1))
    series = point and Series(1, batch.longest, batch.longest, (point,))
    return series if series and _is_all_spike(series, session.found.plain) else None


def _grow(session: Session, batch: Batch, typical: Batch, seconds: float) -> Series:
    """Measures growing replicas of the batch, and starts again without any row that is found to fail."""
    call, prober = session.call, session.prober
    # What one batch leaves behind is still there during the next, so a usual one goes first.
    follows_another = call.batched and call.splits[batch.split].rows > batch.rows
    has_lead = follows_another and batch.split == typical.split and _leaves_much_behind(session.found.plain)

    def measure(batch: Batch, usual: Batch, rows: int) -> Measurement | None:
        lead = [usual.replica(rows)] if has_lead and rows > 1 else []
        return prober.measure(*lead, batch.replica(rows))

    for _ in range(_MOST_SEARCHES):
        known = len(prober.bad_rows)
        batch, usual = session.usable(batch), replace(session.usable(typical), start=None)
        bounds = Bounds(batch.rows, seconds, session.search_ram(), session.gpu_room(), may_bend=call.batched)
        points = search_batch_sizes(partial(measure, batch, usual), bounds)
        if len(prober.bad_rows) == known or len(points) > 2:
            break
    return series_of(batch, points)


def _leaves_much_behind(plain: tuple[Measurement, ...]) -> bool:
    """Returns whether a batch's own input and output are a fair part of its peak, as they are not for a model."""
    return any(p.output + p.mean * p.rows > _FAIR_PART * (p.peak - p.kept) for p in plain[-1:])


def _is_all_spike(series: Series, plain: tuple[Measurement, ...]) -> bool:
    first, last = series.points[0], series.points[-1]
    ordinary = plain[-1].peak if plain else 0
    return (
        (last.rows < series.rows or last.rows == 1)
        and first.peak > ordinary + _CLEAR_SPIKE
        and last.peak < 2 * first.peak
    )


def is_cut_short(session: Session) -> bool:
    """Returns whether a batch that matters is forecast from far smaller probes, whose memory hardly grew."""
    for series in session.found.worst:
        is_far = series.rows > _FAR_REACH * series.points[-1].rows
        most = could_reach(series.points, series.rows, noisy=session.call.batched)
        if is_far and _has_hardly_grown(session, series) and most > session.search_ram():
            return True
    return False
