"""Read what /proc says of a process. One that is gone, or a system with no /proc, gives zeros and empty lists.

https://docs.kernel.org/filesystems/proc.html describes the files.
"""

from __future__ import annotations

import os
from collections.abc import MutableSequence
from contextlib import suppress
from typing import NamedTuple

_STATE, _PARENT, _FLAGS, _MINOR_FAULTS, _START_TIME = 0, 1, 6, 7, 19  # their places in stat, after the name
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
OWN, FILES = 0, 1  # their places in what `note_peaks` fills


class MemoryReading(NamedTuple):
    """A reading is what a process holds that the OS cannot take back."""

    share: int  # pages shared between processes are divided among them
    resident: int  # the same memory undivided, at the same moment
    own: int = 0  # shared with no other process


def read(pid: int, name: str) -> bytes:
    return _read(f"/proc/{pid}/{name}")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def _sizes_in(text: bytes) -> list[tuple[bytes, int]]:
    lines = (line.split() for line in text.splitlines() if line.endswith(b" kB"))
    return [
        (words[0][:-1], 1024 * int(words[1])) for words in lines if len(words) == 3 and words[1].isdigit()
    ]


def sizes(pid: int, name: str = "status") -> dict[bytes, int]:
    """Return the fields of one file that are sizes, in bytes."""
    return dict(_sizes_in(read(pid, name)))


def available() -> int:
    return dict(_sizes_in(_read("/proc/meminfo"))).get(b"MemAvailable", 0)


def resident(pid: int) -> int:
    """Return a process's resident size. This reading is cheap, but blind to the pages that a fork copies on write."""
    return resident_and_mapped(pid)[0]


def resident_and_mapped(pid: int) -> tuple[int, int]:
    """Return a process's resident size, and the size that RLIMIT_DATA counts."""
    status = sizes(pid)
    mapped = status.get(b"VmData", 0)
    if b"RssAnon" in status:
        return status[b"RssAnon"] + status[b"RssShmem"], mapped
    # gVisor's resident size includes mapped files.
    return sum(size for field, size in _sizes_in(read(pid, "smaps")) if field == b"Anonymous"), mapped


def note_peaks(pid: int, peaks: MutableSequence[int] | memoryview) -> None:
    """Raise `peaks` to what a process now has resident: its own memory, and its mapped files."""
    status = sizes(pid)
    if b"RssFile" in status:
        peaks[OWN] = max(peaks[OWN], status[b"RssAnon"] + status[b"RssShmem"])
        peaks[FILES] = max(peaks[FILES], status[b"RssFile"])


def exact(pid: int) -> MemoryReading | None:
    """Read a process's exact share of memory.

    This reading costs about 10 ms a GB, and is None where the OS does not give it.
    """
    rollup = sizes(pid, "smaps_rollup")
    if b"Pss_Anon" not in rollup:
        return None
    return MemoryReading(
        rollup[b"Pss_Anon"] + rollup[b"Pss_Shmem"],
        rollup[b"Anonymous"] + sizes(pid).get(b"RssShmem", 0),
        rollup.get(b"Private_Dirty", 0),
    )


def _stat(pid: int) -> list[bytes]:
    return read(pid, "stat").rpartition(b")")[2].split()


def _stat_number(pid: int, place: int) -> int:
    fields = _stat(pid)
    return int(fields[place]) if place < len(fields) else 0


def is_running(pid: int) -> bool:
    fields = _stat(pid)
    return bool(fields) and fields[_STATE] != b"Z"


def is_fork(pid: int) -> bool:
    """Tell whether a process has started no program of its own, and so shares its parent's pages."""
    return bool(_stat_number(pid, _FLAGS) & _FORKED_WITHOUT_EXEC)


def parent(pid: int) -> int:
    return _stat_number(pid, _PARENT)


def page_faults(pid: int) -> int:
    return _stat_number(pid, _MINOR_FAULTS)


def start_time(pid: int) -> int:
    """Return when a process started, in clock ticks since boot."""
    return _stat_number(pid, _START_TIME)


def children(pid: int) -> list[int]:
    """List a process's children, at the cost of one read for each thread."""
    with suppress(OSError):
        threads = os.listdir(f"/proc/{pid}/task")
        return [int(child) for thread in threads for child in read(pid, f"task/{thread}/children").split()]
    return []


def tree(root: int) -> list[int]:
    """Return a process and its descendants, each after its parent."""
    pids = [root]
    for pid in pids:
        pids += children(pid)
    return pids
