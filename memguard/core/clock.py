"""Tell the time that budgets and measurements go by. Tests replace `now` and `queued`, and a fork inherits that.

Other programs keep a probe off the CPU in lumps that are longer than many a sample. So probes are timed and budgeted
without that time, and a forecast adds the share of it that the whole profile saw.
"""

import time
from contextlib import suppress
from pathlib import Path

now = time.perf_counter
_lost_by_probes = 0.0


def queued(process: int | str = "thread-self") -> float:
    """Return the seconds that a thread has waited for a CPU, or 0 where the OS does not say.

    https://docs.kernel.org/scheduler/sched-stats.html
    """
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{process}/schedstat").read_text().split()[1]) / 1e9
    return 0.0


def unqueued() -> float:
    """Return a time that stands still while this thread waits for a CPU."""
    return now() - queued()


def note_lost(seconds: float) -> None:
    global _lost_by_probes
    _lost_by_probes += seconds


def for_budgets() -> float:
    """Return a time that stands still while a probe waits for a CPU."""
    return now() - _lost_by_probes
