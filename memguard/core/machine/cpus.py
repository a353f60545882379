"""Find how many CPUs this process can really keep busy."""

from __future__ import annotations

import math
import os
import time

from memguard.core import clock
from memguard.core.machine.cgroups import Cgroups


def host_cpus() -> int:
    return os.cpu_count() or 1


def allowed_cpus(groups: Cgroups) -> int:
    limits = [host_cpus()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := groups.cpu_quota():
        limits.append(math.ceil(quota))
    if (pod := os.environ.get("RUNPOD_CPU_COUNT", "")).isdigit() and int(pod):
        limits.append(int(pod))
    return min(limits)


class Waits:
    """This tells a process that waits for files or sleeps from one that other programs keep off the CPU."""

    def __init__(self) -> None:
        self._began, self._busy = time.perf_counter(), _busy_seconds()

    def seconds(self) -> float:
        """Return the time spent waiting since this object was made."""
        return max(time.perf_counter() - self._began - (_busy_seconds() - self._busy), 0)


def _busy_seconds() -> float:
    """Count the time on a CPU, or queued for one."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system + clock.queued()
