"""Read how much RAM is allowed, and what processes hold that the OS cannot take back."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import MutableSequence
from contextlib import suppress
from typing import Any

import psutil

from memguard.core.machine.cgroups import Cgroups
from memguard.core.monitor import proc
from memguard.core.units import GB, MB

# RAM that is never planned for: the Jupyter server, the file cache and the OS need some too.
_RESERVED_SHARE, _LEAST_RESERVE, _MOST_RESERVE = 1 / 20, 200 * MB, GB
_RUSAGE_INFO_V0, _RUSAGE_WORDS, _FOOTPRINT_WORD = 0, 12, 9  # from sys/resource.h on macOS
_RESET_PEAK = "5"  # what /proc/PID/clear_refs takes for that

# In /proc/PID/pagemap, the last of a page's 8 bytes has a bit for being present, and one for belonging to a file.
_PRESENT, _OF_A_FILE = 0x80, 0x20
_SAMPLED_STRETCHES, _STRETCH_PAGES = 16, 32
_FEW_FILE_PAGES = 4 * MB

# Whoever polls this process, its parent or the monitor, fills these with `proc.note_peaks`.
polled_peaks: MutableSequence[int] | memoryview = [0, 0]


class Allowance:
    """This is the tighter of the host's RAM and every cgroup limit."""

    def __init__(self, groups: Cgroups) -> None:
        self._groups = groups
        self.host: int = psutil.virtual_memory().total
        self.total = min([self.host, *(group.limit for group in groups.memory_limits())])
        self.reserve = min(max(int(_RESERVED_SHARE * self.total), _LEAST_RESERVE), _MOST_RESERVE)

    def spare(self) -> int:
        free = [group.limit - group.used for group in self._groups.memory_limits()]
        return min([psutil.virtual_memory().available, *free]) - self.reserve


def resident(pid: int) -> int:
    """Return a process's resident size.

    This reading is cheap, but blind to the pages that a fork copies on write. It is 0 once the process is gone.
    """
    if sys.platform == "linux":
        return proc.resident(pid)
    if footprint := _physical_footprint(pid):
        return footprint
    with suppress(psutil.Error):
        info = psutil.Process(pid).memory_info()
        return int(getattr(info, "private", info.rss))
    return 0


@functools.cache
def _proc_pid_rusage() -> Any:
    return getattr(ctypes.CDLL(None), "proc_pid_rusage", None) if sys.platform == "darwin" else None


def _physical_footprint(pid: int) -> int:
    """Return a process's footprint.

    On macOS the resident size counts mapped Arrow files. This is what Activity Monitor shows instead.
    """
    usage = (ctypes.c_uint64 * _RUSAGE_WORDS)()
    read = _proc_pid_rusage()
    return usage[_FOOTPRINT_WORD] if read and read(pid, _RUSAGE_INFO_V0, usage) == 0 else 0


def inheritable(pid: int) -> int:
    """Return what `resident` reads in a new fork, which starts with no shared page mapped."""
    return proc.sizes(pid).get(b"RssAnon") or resident(pid)


def shares_pages(pid: int) -> bool:
    """Tell whether a process shares pages.

    Where no process of a tree does, their resident sizes add up to its memory.
    """
    return proc.is_fork(pid) or proc.sizes(pid).get(b"RssShmem", 0) > MB


def tree_pids(root: int | None = None) -> list[int]:
    root = root or os.getpid()
    if os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return proc.tree(root)  # psutil would read every process on the machine
    return [root, *(child.pid for child in psutil.Process(root).children(recursive=True))]


def tree_use() -> int:
    return sum(reading.share if (reading := proc.exact(pid)) else resident(pid) for pid in tree_pids())


def reset_peak() -> None:
    with suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write(_RESET_PEAK)
    polled_peaks[proc.OWN] = polled_peaks[proc.FILES] = 0


def own_peak() -> int:
    """Return this process's high-water mark since `reset_peak`, less mapped files. It reads a little low.

    Linux's mark counts files too, so once one has been unmapped, only the polls can tell what was the process's own.
    """
    status = proc.sizes(os.getpid())
    if b"RssFile" not in status:
        return resident(os.getpid())
    if polled_peaks[proc.FILES] > status[b"RssFile"] + _FEW_FILE_PAGES:
        return max(polled_peaks[proc.OWN], resident(os.getpid()))
    return status[b"VmHWM"] - status[b"RssFile"]


def filled_share(address: int, size: int) -> float:
    """Returns the share of a buffer that takes RAM: pages of a mapped file, and those never written, take none."""
    first, pages = address // mmap.PAGESIZE, max(size // mmap.PAGESIZE, 1)
    starts = range(first, first + pages, max(pages // _SAMPLED_STRETCHES, _STRETCH_PAGES))
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            entries = b"".join(
                os.pread(file.fileno(), 8 * min(_STRETCH_PAGES, first + pages - start), 8 * start)
                for start in starts
            )
    except OSError:
        return 1.0
    flags = entries[7::8]
    return sum(flag & (_PRESENT | _OF_A_FILE) == _PRESENT for flag in flags) / len(flags) if flags else 1.0
