"""The same rows were slower on the kernel's threads than on one.

In a container, libraries size their pools by the host's cores, and not by the quota.

Fix: one thread for each process. Floats may move by rounding.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Fix
from memguard.core.units import count_text, duration_text
from memguard.mapping.plan.snippet import THREAD_IMPORTS, thread_settings
from memguard.mapping.rules._evidence import Evidence

_CLEARLY_SLOWER = 1.6  # times; two short timings can differ by less on a busy machine


def check(evidence: Evidence) -> Advice | None:
    profile, cpus = evidence.profile, evidence.machine.cpus
    slowdown = 1 / (profile.thread_speedup or 1)
    lost = evidence.seconds * (1 - 1 / slowdown)
    if slowdown < _CLEARLY_SLOWER or profile.kernel_threads <= cpus or not evidence.is_slow(lost):
        return None
    return Advice(
        f"About {duration_text(lost)} is lost to threads: {profile.kernel_threads} of them share "
        f"{count_text(cpus, 'CPU')}, and rows took {slowdown:,.1f} times as long as on one thread, or more.",
        "Give each process one thread.",
        slowdown - 1,
        (Fix("Each process uses one thread.", helpers=THREAD_IMPORTS, settings=thread_settings(1)),),
    )
