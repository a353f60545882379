"""Time the function once more with the kernel's own threads, as plain datasets would run it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard.core import clock
from memguard.core.process.pool import Pool
from memguard.core.process.workers import request
from memguard.forecast.batch_size_search import Point
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.profile.probe_client import Prober
from memguard.mapping.profile.probe_server import Probe

_SLOWEST = 8  # times one thread's time; the verdict is plain by then, so the probe is stopped
_SHORTEST_TIMEOUT = 2.0  # seconds, for a fresh probe to start its pools

# Of a variant, its rows, their row_seconds and a timeout.
Timer = Callable[[int, int, float, float], Point | None]


def as_in_the_kernel(
    prober: Prober, found: Profile, timed: Timer, row_seconds: float, cpus: int, *, with_hashes: bool
) -> Profile:
    """In a fresh child, so that thread pools start as they would, and datasets' hashes are of unused objects."""
    assert isinstance(prober.pool, Pool)
    prober.pool.reset()
    prober.pool.setup = replace(prober.pool.setup, threads=found.kernel_threads, parallel_tokenizers=True)
    rows = found.plain[0].rows
    timeout = found.warm_up_seconds + max(_SLOWEST * row_seconds * rows, _SHORTEST_TIMEOUT)
    hashes = prober.ask(request(Probe.datasets_hashes)) if with_hashes else None
    threaded, times = False, []
    for variant, count in enumerate((min(rows, 2), rows, rows)):
        began = clock.now()
        point = timed(variant, count, row_seconds, timeout)
        if point is None or prober.latest is None:
            timed_out = clock.now() - began >= timeout
            return (
                replace(found, threaded=True, thread_speedup=row_seconds * count / timeout)
                if timed_out
                else found
            )
        threaded |= prober.latest.started_threads
        times.append(point.seconds)
        if variant and not threaded:
            break
    speedup = min(row_seconds * rows / min(times[1:]), cpus) if threaded else 1.0
    # Threads with a CPU each are not slower: that is another program's noise.
    if found.kernel_threads <= cpus:
        speedup = max(speedup, 1.0)
    observed = replace(
        found.observed, unstable=_unstable(hashes, hashes and prober.ask(request(Probe.datasets_hashes)))
    )
    return replace(found, threaded=threaded, thread_speedup=speedup, observed=observed)


def _unstable(before: Any, after: Any) -> dict[str, str]:
    if not isinstance(before, dict) or not isinstance(after, dict):
        return {}
    changing = {name: "changes when it is used" for name in before if after.get(name) != before[name]}
    return {**changing, **{name: "cannot be pickled" for name in before if before[name] is None}}
