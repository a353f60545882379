"""Time ordinary rows, in samples as large as the budget allows."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from memguard.core import clock
from memguard.core.arrow import lazy_rows
from memguard.core.process.failure import Failure
from memguard.core.process.pool import Pool
from memguard.core.process.workers import request
from memguard.forecast.batch_size_search import Bounds, search_batch_sizes
from memguard.forecast.sampling import Batch
from memguard.mapping.call.plain import Caller
from memguard.mapping.function.policy import policy_for
from memguard.mapping.profile.measurements import Measurement, Profile
from memguard.mapping.profile.probe_client import CALL_SECONDS, Prober
from memguard.mapping.profile.probe_server import Probe
from memguard.mapping.profile.session import Effort, Session, series_of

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
# What a sample may take of the search's room. Its need is a guess from a smaller one, and a GPU has no meter.
_RAM_SHARE, _GPU_SHARE = 1 / 2, 1 / 4

_QUICK_ROW = 0.005  # seconds; in a slower row, the cost of fresh memory does not show
_FEWEST_LED_ROWS = 3  # a smaller sample only sizes the next
_WITH_LONGEST = -1  # the variant of a sample that keeps its batch's longest row

_CLEARLY_LONGER = 1.2  # than the samples' longest row; short of this, they stand for a real batch
_FEWEST_TYPICAL_ROWS = 4  # enough for a slope, however small the samples were
# Each probe pays a few milliseconds for its own call of Dataset.map and its files, which no real row does.
_SHORT_SAMPLE = 0.05  # seconds; that is a tenth of it
_TIMES_OWN_COST, _LONG_SAMPLE, _LONGEST_SAMPLE = (
    20,
    0.1,
    0.3,
)  # a long sample's length, and its bounds in seconds
_DWARFED_ROW = 0.001  # seconds; datasets' own cost is a small part of a slower row
_ONE_BY_ONE_SHARE, _MOST_ONE_BY_ONE = 1 / 25, 200  # of the budget, and rows
_FEWEST_ALIKE_ROWS = 6  # so that the cost of the call itself is spread as in a real batch
_TYPICAL_SHARE = 1 / 12  # of the budget: a few samples' worth

# Timing the kernel's threads needs a fresh probe. These are seconds; a job's are on one thread.
_LONGEST_SECOND_WARM_UP = 3  # that probe would load its model again
_WORTH_THREADS = 2  # a shorter job could not win back the timing
_WORTH_HASHES = 5  # a shorter job loses little by missing datasets' cache
_WORTH_EVERY_CHECK = 200  # beside such a job, their cost does not show
_SHORTEST_TIMEOUT = 2.0  # for a fresh probe to start its pools
_SLOWEST = 8  # times one thread's time; the verdict is plain by then, so the probe is stopped

Timer = Callable[[int, int, float, float], Measurement | None]  # takes the last four arguments of `timed`


def time_ordinary_rows(session: Session, everywhere: Batch) -> float:
    """Returns the seconds of a row, from equal samples of other rows each time.

    What stays behind after each sample is a leak.
    """
    call, prober = session.call, session.prober
    most = max(min(call.batch_size, call.rows // EQUAL_RUNS, _MOST_ROWS), 1)
    rows, variant, row_seconds = 1, 0, session.found.warm_up_seconds
    points: list[Measurement] = []
    while len(points) < EQUAL_RUNS and variant < _MOST_SAMPLES:
        point = timed(session, session.usable(everywhere), variant, rows, row_seconds)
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
            session.note(lone=point)
        session.fit_budget(row_seconds)
        if session.spares_rows and not Caller.is_async(call):
            points = [point]
            break
        in_time = (
            _MOST_GROWTH * rows if _overlaps(session, point) else _rows_in_time(session, rows, row_seconds)
        )
        wanted = int(min(in_time, most, rows * _times_larger_fits(session, point)))
        if wanted >= (_WORTH_STARTING_OVER if points else _WORTH_GROWING) * rows:
            rows, points = wanted, []
        else:
            points.append(point)
    session.note(plain=tuple(points), warm_up_seconds=max(session.found.warm_up_seconds - row_seconds, 0))
    if isinstance(prober.pool, Pool) and points and prober.latest:
        session.note(worker_overhead=max(prober.pool.own_memory() - points[-1].kept, 0))
    return row_seconds


def time_typical_batch(session: Session, typical: Batch, row_seconds: float) -> None:
    """Times a batch whose longest row is of the usual length.

    A batch's time and output can follow its longest row, which a small sample lacks.
    """
    call, plain = session.call, session.found.plain
    if not call.batched or not plain or typical.longest < _CLEARLY_LONGER * plain[-1].longest:
        return
    if call.batch_size == call.rows:
        return  # the job's one batch is grown next anyway
    if (
        session.effort is Effort.BEFORE_RUN
        and _FEWEST_TYPICAL_ROWS * row_seconds > _TYPICAL_SHARE * session.budget
    ):
        return  # a run is waiting, and the costliest batch gives a rougher figure
    typical = replace(session.usable(typical), start=None)
    most = min(typical.rows, max(plain[-1].rows, _FEWEST_TYPICAL_ROWS))
    bounds = Bounds(most, _TYPICAL_SHARE * session.budget, session.search_ram())
    points = search_batch_sizes(
        lambda rows: timed(session, typical, _WITH_LONGEST, rows, row_seconds), bounds
    )
    session.note(typical=series_of(typical, points))


def time_rows_alike(session: Session, everywhere: Batch, row_seconds: float) -> None:
    """Times rows of about the mean size.

    A lone row overstates a model's time in sorted batches, and a mixed sample does too.
    """
    call, plain = session.call, session.found.plain
    if not (call.batched and session.found.traits.weights and plain):
        return
    in_time = max(_SHARE * session.budget / row_seconds, _FEWEST_ALIKE_ROWS)
    rows = int(min(in_time, call.batch_size, plain[-1].rows * _times_larger_fits(session, plain[-1])))
    if rows > 1:
        session.note(alike=session.prober.measure(session.usable(everywhere).alike(rows)))


def time_a_long_sample(session: Session, everywhere: Batch) -> None:
    """Times many batches in one call, where the usual samples were so short that the call's own cost shows."""
    call, found = session.call, session.found
    if not (found.plain and found.worst) or min(point.seconds for point in found.plain) > _SHORT_SAMPLE:
        return
    sampled, largest = found.plain[-1].rows, found.worst[0].points[-1]
    row_seconds = min(point.seconds / point.rows for point in (*found.plain, largest))
    if found.sizes is not None and found.plain[-1].mean:  # a longer sample has its share of the long rows
        row_seconds *= max(found.sizes.mean / found.plain[-1].mean, 1)
    # The call's own cost is at most the time of the quickest probe.
    own_cost = min(point.seconds for point in (*found.plain, *found.worst[0].points))
    seconds = min(max(_TIMES_OWN_COST * own_cost, _LONG_SAMPLE), _LONGEST_SAMPLE)
    rows = int(min(seconds / row_seconds, call.rows // EQUAL_RUNS, _MOST_ROWS))
    # Each batch is of a size that is known to fit. There are several, since the first pays for fresh memory.
    batch_size = max(min(call.batch_size, largest.rows, rows // EQUAL_RUNS), sampled)
    if rows >= _WORTH_GROWING * sampled:
        session.note(long_sample=_in_batches(session, everywhere, rows - rows % batch_size, batch_size))


def time_one_by_one(session: Session, everywhere: Batch, row_seconds: float) -> None:
    """Times batches of one row for the what-if, since they pay datasets' cost of a batch on every row."""
    in_time = _ONE_BY_ONE_SHARE * session.budget / max(row_seconds, CHEAPEST_CALL)
    rows = int(min(in_time, _MOST_ONE_BY_ONE, session.call.batch_size))
    if session.effort is Effort.PROFILE and not session.is_repeat and session.found.worst and rows > 1:
        session.note(one_by_one=_in_batches(session, everywhere, rows, 1))


def _in_batches(session: Session, everywhere: Batch, rows: int, batch_size: int) -> Measurement | None:
    sample = session.usable(everywhere).ordinary(rows)
    found = session.prober.ask(request(Probe.in_batches, sample, batch_size))
    session.prober.rows_called += len(sample.rows)
    return None if isinstance(found, Failure) else found


def time_the_fast_path(session: Session, everywhere: Batch) -> None:
    """Times ordinary rows on the fast path.

    Where most of a row's time is datasets' own, the other samples say little of the run's.
    """
    call, found = session.call, session.found
    policy = policy_for(found.traits, session.prober.terms)
    if call.batched or not found.plain or not policy.is_pure or policy.in_kernel:
        return
    last = found.plain[-1]
    if (
        last.seconds / last.rows < _DWARFED_ROW
        and all(map(call.is_simple, call.splits))
        and lazy_rows.usable()
    ):
        sample = session.usable(everywhere).ordinary(last.rows)
        seconds = session.prober.ask(request(Probe.on_the_fast_path, sample))
        session.prober.rows_called += len(sample.rows)
        session.note(fast_row_seconds=None if isinstance(seconds, Failure) else seconds)


def timed(
    session: Session, batch: Batch, variant: int, rows: int, row_seconds: float, timeout: float = CALL_SECONDS
) -> Measurement | None:
    """Times one sample of the batch. Where it matters, an untimed lead of other rows goes first."""
    led = rows >= _FEWEST_LED_ROWS and _needs_lead(session, row_seconds)
    lead = [batch.ordinary(rows, variant + _MOST_SAMPLES)] if led else []
    if variant == _WITH_LONGEST:
        lead = [replace(sample, rows=[*sample.rows[1:], batch.anchor]) for sample in lead]
    sample = batch.replica(rows) if variant == _WITH_LONGEST else batch.ordinary(rows, variant)
    return session.prober.measure(*lead, sample, timeout=timeout)


def _overlaps(session: Session, point: Measurement) -> bool:
    """Returns whether rows overlap in time.

    An async function's rows wait together, so more of them take hardly longer.
    """
    lone = session.found.lone
    if lone is None or session.call.batched or not Caller.is_async(session.call):
        return False
    return lone.seconds > _SHORTEST_TIMING / 2 and point.seconds < _WORTH_GROWING * lone.seconds


def _needs_lead(session: Session, row_seconds: float) -> bool:
    """Returns whether another batch should go before the timed one.

    A batch that follows another reuses its memory, which makes quick rows much quicker.
    """
    return (
        session.call.batched and session.call.rows > 2 * session.call.batch_size and row_seconds < _QUICK_ROW
    )


def _rows_in_time(session: Session, rows: int, row_seconds: float) -> float:
    if rows == 1 and row_seconds < _SHORTEST_TIMING / 2:
        return _AFTER_A_QUICK_ROW
    share = _SHARE_WITH_LEAD if _needs_lead(session, row_seconds) else _SHARE
    return min(max(share * session.budget, _SHORTEST_TIMING) / row_seconds, _MOST_GROWTH * rows)


def _times_larger_fits(session: Session, point: Measurement) -> float:
    times = _RAM_SHARE * session.search_ram() / max(point.peak - point.kept, 1)
    if (gpu_room := session.gpu_room()) is not None:
        held = session.found.devices[0].held
        times = min(times, _GPU_SHARE * (gpu_room - held) / max(point.gpu_allocated - held, 1))
    return times


def time_threads(session: Session, everywhere: Batch) -> None:
    """Times the function once more with the kernel's own threads, as plain datasets would run it.

    Before a short run this is left out, unless threads outnumber the CPUs, or workers cannot take every CPU.
    """
    call, found, pool, cpus = session.call, session.found, session.prober.pool, session.machine.cpus
    can_fork = isinstance(pool, Pool) and not pool.setup.fresh and not found.traits.on_gpu
    if not can_fork or not found.plain or found.warm_up_seconds > _LONGEST_SECOND_WARM_UP:
        return
    row_seconds = statistics.median(point.seconds / point.rows for point in found.plain)
    job_seconds = row_seconds * call.rows
    peak = max((series.points[-1].peak for series in found.worst), default=0)
    is_pure = policy_for(found.traits, session.prober.terms).is_pure
    has_few_workers = not is_pure or 2 * peak * cpus > session.meter.headroom
    is_long = job_seconds > _WORTH_EVERY_CHECK and not session.is_repeat
    makes_every_check = session.effort is Effort.PROFILE or is_long
    if makes_every_check or found.kernel_threads > cpus or (has_few_workers and job_seconds > _WORTH_THREADS):
        is_cached = not any(map(call.in_memory, call.splits))
        with_hashes = makes_every_check and is_cached and job_seconds > _WORTH_HASHES
        timer = partial(timed, session, session.usable(everywhere))
        session.found = as_in_the_kernel(
            session.prober, found, timer, row_seconds, cpus, with_hashes=with_hashes
        )


def as_in_the_kernel(
    prober: Prober, found: Profile, timed: Timer, row_seconds: float, cpus: int, *, with_hashes: bool
) -> Profile:
    """Uses a fresh child, so that thread pools start as they would, and datasets hashes unused objects."""
    assert isinstance(prober.pool, Pool)
    prober.pool.reset()
    prober.pool.setup = replace(prober.pool.setup, threads=found.kernel_threads, parallel_tokenizers=True)
    rows = found.plain[0].rows
    row_seconds *= 1 + prober.crowding  # as threads are timed, with their wait for a CPU
    timeout = found.warm_up_seconds + max(_SLOWEST * row_seconds * rows, _SHORTEST_TIMEOUT)
    hashes = prober.ask(request(Probe.datasets_hashes)) if with_hashes else None
    threaded, times = False, []
    for variant, count in enumerate((min(rows, 2), rows, rows)):
        began = clock.now()
        point = timed(variant, count, row_seconds, timeout)
        if point is None or prober.latest is None:
            if clock.now() - began < timeout:
                return found
            return replace(found, threaded=True, thread_speedup=row_seconds * count / timeout)
        threaded |= prober.latest.started_threads
        times.append(point.seconds)
        if variant and not threaded:
            break
    speedup = min(row_seconds * rows / min(times[1:]), cpus) if threaded else 1.0
    # Threads with a CPU each are not slower: that is another program's noise.
    if found.kernel_threads <= cpus:
        speedup = max(speedup, 1.0)
    hashes_after = prober.ask(request(Probe.datasets_hashes)) if hashes else None
    observed = replace(found.observed, unstable=_unstable(hashes, hashes_after))
    return replace(found, threaded=threaded, thread_speedup=speedup, observed=observed)


def _unstable(before: Any, after: Any) -> dict[str, str]:
    if not isinstance(before, dict) or not isinstance(after, dict):
        return {}
    changing = {name: "changes when it is used" for name in before if after.get(name) != before[name]}
    return {**changing, **{name: "cannot be pickled" for name in before if before[name] is None}}
