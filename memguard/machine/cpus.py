"""How many CPUs this process can really keep busy."""

from __future__ import annotations

import math
import os

from memguard.machine.cgroups import Cgroups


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
