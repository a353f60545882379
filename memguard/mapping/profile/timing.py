"""Time ordinary rows, in samples as large as the budget allows."""

from __future__ import annotations

from dataclasses import replace

from memguard.core.arrow import lazy_rows
from memguard.core.process.failure import Failure
from memguard.core.process.pool import Pool
from memguard.core.process.workers import request
from memguard.forecast.batch_size_search import Bounds, Point, climb
from memguard.forecast.sampling import Batch
from memguard.mapping.call.plain import Caller
from memguard.mapping.function.policy import policy_for
from memguard.mapping.profile.effort import Effort
from memguard.mapping.profile.probe_client import CALL_SECONDS
from memguard.mapping.profile.probe_server import Probe
from memguard.mapping.profile.session import Bench, series_of

EQUAL_RUNS = 3  # the fewest that give a median, and two gains to tell a leak from a cache
CHEAPEST_CALL = 0.003  # seconds; singly, even the quickest row costs a call of Dataset.map
_MOST_SAMPLES = 12  # so that failing rows or jumpy timings cannot keep the search going
_MOST_ROWS = 20_000  # in a sample; more would take longer to gather, and tell no more
_SHORTEST_TIMING = 0.02  # seconds; a shorter sample is mostly jitter
# One sample's share of the budget: small, since memory needs most of it. A lead runs as many rows again.
_SHARE, _SHARE_WITH_LEAD = 1 / 28, 1 / 40
_AFTER_A_QUICK_ROW = 8  # rows; a lone quick row's time is mostly the probe's own, so it cannot size the next
_MOST_GROWTH = 10  # from one sample to the next, in case cost outgrows the rows
_WORTH_GROWING = 2  # times the rows; less would hardly sharpen the timing
_WORTH_STARTING_OVER = 4  # the same, where runs would be thrown away; one may have been slow by chance
_RETREAT = 4  # after a failure the sample is this many times smaller, so as not to fail again
# What a sample may take of the ladder's room. Its need is a guess from a smaller one, and a GPU has no meter.
_RAM_SHARE, _GPU_SHARE = 1 / 2, 1 / 4

_QUICK_ROW = 0.005  # seconds; in a slower row, the cost of fresh memory does not show
_FEWEST_LED_ROWS = 3  # a smaller sample only sizes the next
_WITH_LONGEST = -1  # the variant of a sample that keeps its batch's longest row

_CLEARLY_LONGER = 1.2  # than the samples' longest row; short of this, they stand for a real batch
_FEWEST_TYPICAL_ROWS = 4  # enough for a slope, however small the samples were
_MANY_BATCHES = 20
_LONG_SAMPLE = 0.15  # seconds
_DWARFED_ROW = 0.001  # seconds; datasets' own cost is a small part of a slower row
_ONE_BY_ONE_SHARE, _MOST_ONE_BY_ONE = 1 / 25, 200  # of the budget, and rows
_FEWEST_ALIKE_ROWS = 6  # so that the cost of the call itself is spread as in a real batch
_TYPICAL_SHARE = 1 / 12  # of the budget: a few samples' worth


def time_ordinary_rows(bench: Bench, everywhere: Batch) -> float:
    """Seconds a row, from equal samples of other rows each time. What stays behind after each is a leak."""
    call, prober = bench.call, bench.prober
    most = max(min(call.batch_size, call.rows // EQUAL_RUNS, _MOST_ROWS), 1)
    rows, variant, row_seconds = 1, 0, bench.found.warm_up_seconds
    points: list[Point] = []
    while len(points) < EQUAL_RUNS and variant < _MOST_SAMPLES:
        point = timed(bench, bench.usable(everywhere), variant, rows, row_seconds)
        variant += 1
        if point is None:
            if prober.needs_its_batch:
                rows = min(2 * rows, most)
            else:
                rows = most = max(rows // _RETREAT, 1)
            points = []
            continue
        row_seconds = point.seconds / rows
        if rows == 1:
            bench.note(lone=point)
        bench.fit_budget(row_seconds)
        if bench.spares_rows and not Caller.is_async(call):
            points = [point]
            break
        in_time = _MOST_GROWTH * rows if _overlaps(bench, point) else _rows_in_time(bench, rows, row_seconds)
        wanted = int(min(in_time, most, rows * _times_larger_fits(bench, point)))
        if wanted >= (_WORTH_STARTING_OVER if points else _WORTH_GROWING) * rows:
            rows, points = wanted, []
        else:
            points.append(point)
    bench.note(plain=tuple(points), warm_up_seconds=max(bench.found.warm_up_seconds - row_seconds, 0))
    if isinstance(prober.pool, Pool) and points and prober.latest:
        bench.note(worker_overhead=max(prober.pool.own_memory() - points[-1].kept, 0))
    return row_seconds


def time_typical_batch(bench: Bench, typical: Batch, row_seconds: float) -> None:
    """A batch's time and output can follow its longest row, which a small sample lacks."""
    call, plain = bench.call, bench.found.plain
    if not call.batched or not plain or typical.longest < _CLEARLY_LONGER * plain[-1].longest:
        return
    if call.batch_size == call.rows:
        return  # the job's one batch is grown next anyway
    if (
        not bench.effort.makes_every_check
        and _FEWEST_TYPICAL_ROWS * row_seconds > _TYPICAL_SHARE * bench.budget
    ):
        return  # a run is waiting, and the costliest batch gives a rougher figure
    typical = replace(bench.usable(typical), start=None)
    most = min(typical.rows, max(plain[-1].rows, _FEWEST_TYPICAL_ROWS))
    bounds = Bounds(most, _TYPICAL_SHARE * bench.budget, bench.search_ram())
    points = climb(lambda rows: timed(bench, typical, _WITH_LONGEST, rows, row_seconds), bounds)
    bench.note(typical=series_of(typical, points))


def time_rows_alike(bench: Bench, everywhere: Batch, row_seconds: float) -> None:
    """A lone row overstates a model's time in sorted batches, and a mixed sample does too."""
    call, plain = bench.call, bench.found.plain
    if not (call.batched and bench.found.traits.weights and plain):
        return
    in_time = max(_SHARE * bench.budget / row_seconds, _FEWEST_ALIKE_ROWS)
    rows = int(min(in_time, call.batch_size, plain[-1].rows * _times_larger_fits(bench, plain[-1])))
    if rows > 1:
        bench.note(alike=bench.prober.measure(bench.usable(everywhere).alike(rows)))


def time_many_batches(bench: Bench, everywhere: Batch) -> None:
    """Where one batch, or one sample of rows, is so quick that its time is mostly that of the probe's own call."""
    call, plain = bench.call, bench.found.plain
    if not plain:
        return
    row_seconds = min(point.seconds / point.rows for point in plain)
    most = min(call.rows // EQUAL_RUNS, _MOST_ROWS)
    if call.batched:
        rows = min(_MANY_BATCHES * call.batch_size, most) // call.batch_size * call.batch_size
        is_needed = (
            rows >= EQUAL_RUNS * call.batch_size and row_seconds * call.batch_size < _SHORTEST_TIMING / 2
        )
    else:
        rows = int(min(_LONG_SAMPLE / row_seconds, most))
        is_needed = rows >= EQUAL_RUNS * plain[-1].rows and row_seconds < _DWARFED_ROW
    if is_needed:
        bench.note(many_batches=_in_batches(bench, everywhere, rows, call.batch_size))


def time_one_by_one(bench: Bench, everywhere: Batch, row_seconds: float) -> None:
    """For the what-if, whose smallest batches pay datasets' cost of a batch on every row."""
    in_time = _ONE_BY_ONE_SHARE * bench.budget / max(row_seconds, CHEAPEST_CALL)
    rows = int(min(in_time, _MOST_ONE_BY_ONE, bench.call.batch_size))
    if bench.effort is Effort.THOROUGH and bench.found.worst and rows > 1:
        bench.note(one_by_one=_in_batches(bench, everywhere, rows, 1))


def _in_batches(bench: Bench, everywhere: Batch, rows: int, batch_size: int) -> Point | None:
    sample = bench.usable(everywhere).ordinary(rows)
    found = bench.prober.ask(request(Probe.in_batches, sample, batch_size))
    bench.prober.rows_called += len(sample.rows)
    return None if isinstance(found, Failure) else found


def time_the_fast_path(bench: Bench, everywhere: Batch) -> None:
    """Where most of a row's time is datasets' own, the other samples say little of the run's."""
    call, found = bench.call, bench.found
    policy = policy_for(found.traits, bench.prober.terms)
    if call.batched or not found.plain or not policy.is_pure or policy.in_kernel:
        return
    last = found.plain[-1]
    if (
        last.seconds / last.rows < _DWARFED_ROW
        and all(map(call.is_simple, call.splits))
        and lazy_rows.usable()
    ):
        sample = bench.usable(everywhere).ordinary(last.rows)
        seconds = bench.prober.ask(request(Probe.on_the_fast_path, sample))
        bench.prober.rows_called += len(sample.rows)
        bench.note(fast_row_seconds=None if isinstance(seconds, Failure) else seconds)


def timed(
    bench: Bench, batch: Batch, variant: int, rows: int, row_seconds: float, timeout: float = CALL_SECONDS
) -> Point | None:
    """Where it matters, an untimed lead of other rows goes first."""
    led = rows >= _FEWEST_LED_ROWS and _needs_lead(bench, row_seconds)
    lead = [batch.ordinary(rows, variant + _MOST_SAMPLES)] if led else []
    if variant == _WITH_LONGEST:
        lead = [replace(sample, rows=[*sample.rows[1:], batch.anchor]) for sample in lead]
    sample = batch.replica(rows) if variant == _WITH_LONGEST else batch.ordinary(rows, variant)
    return bench.prober.measure(*lead, sample, timeout=timeout)


def _overlaps(bench: Bench, point: Point) -> bool:
    """An async function's rows wait together, so more of them take hardly longer."""
    lone = bench.found.lone
    if lone is None or bench.call.batched or not Caller.is_async(bench.call):
        return False
    return lone.seconds > _SHORTEST_TIMING / 2 and point.seconds < _WORTH_GROWING * lone.seconds


def _needs_lead(bench: Bench, row_seconds: float) -> bool:
    """A batch that follows another reuses its memory, which makes quick rows much quicker."""
    return bench.call.batched and bench.call.rows > 2 * bench.call.batch_size and row_seconds < _QUICK_ROW


def _rows_in_time(bench: Bench, rows: int, row_seconds: float) -> float:
    if rows == 1 and row_seconds < _SHORTEST_TIMING / 2:
        return _AFTER_A_QUICK_ROW
    share = _SHARE_WITH_LEAD if _needs_lead(bench, row_seconds) else _SHARE
    return min(max(share * bench.budget, _SHORTEST_TIMING) / row_seconds, _MOST_GROWTH * rows)


def _times_larger_fits(bench: Bench, point: Point) -> float:
    times = _RAM_SHARE * bench.search_ram() / max(point.peak - point.kept, 1)
    if (gpu_room := bench.gpu_room()) is not None:
        held = bench.found.devices[0].held
        times = min(times, _GPU_SHARE * (gpu_room - held) / max(point.gpu_allocated - held, 1))
    return times
