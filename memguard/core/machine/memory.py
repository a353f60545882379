"""RAM: what is allowed, and what processes hold that the OS cannot take back.

https://docs.kernel.org/filesystems/proc.html describes smaps_rollup and status.
"""

from __future__ import annotations

import glob
import os
import re
from contextlib import suppress
from dataclasses import dataclass

import psutil

from memguard.core.machine.cgroups import Cgroups
from memguard.core.units import GB, MB

_KILOBYTES = re.compile(rb"^(\w+):\s+(\d+) kB", re.MULTILINE)
# RAM that is never planned for: the Jupyter server, the file cache and the OS need some too.
_RESERVED_SHARE, _LEAST_RESERVE, _MOST_RESERVE = 1 / 20, 200 * MB, GB
_FLAGS, _MINOR_FAULTS = 6, 7  # their places in /proc/PID/stat, after the command's name
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC
_RESET_PEAK = "5"  # what /proc/PID/clear_refs takes for that


class Allowance:
    """The tighter of the host's RAM and every cgroup limit."""

    def __init__(self, groups: Cgroups) -> None:
        self._groups = groups
        self.host: int = psutil.virtual_memory().total
        self.total = min([self.host, *(group.limit for group in groups.memory_limits())])
        self.reserve = min(max(int(_RESERVED_SHARE * self.total), _LEAST_RESERVE), _MOST_RESERVE)

    def spare(self) -> int:
        free = [group.limit - group.used for group in self._groups.memory_limits()]
        return min([psutil.virtual_memory().available, *free]) - self.reserve


@dataclass(frozen=True)
class Reading:
    share: int  # pages shared between processes are divided among them
    resident: int  # the same memory undivided, at the same moment
    own: int = 0  # shared with no other process


def proc_fields(pid: int, name: str) -> dict[bytes, int]:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return {field: int(value) * 1024 for field, value in _KILOBYTES.findall(file.read())}
    except OSError:
        return {}


def resident(pid: int) -> int:
    """Cheap, but blind to the pages that a fork copies on write. 0 once the process is gone."""
    status = proc_fields(pid, "status")
    if b"RssAnon" in status:
        return status[b"RssAnon"] + status[b"RssShmem"]
    if status:  # gVisor, whose resident size includes mapped files
        with suppress(OSError), open(f"/proc/{pid}/smaps", "rb") as file:
            return 1024 * sum(
                int(size) for field, size in _KILOBYTES.findall(file.read()) if field == b"Anonymous"
            )
    with suppress(psutil.Error):
        info = psutil.Process(pid).memory_info()
        return int(getattr(info, "private", info.rss))
    return 0


def inheritable(pid: int) -> int:
    """What `resident` reads in a new fork, which starts with no shared page mapped."""
    return proc_fields(pid, "status").get(b"RssAnon") or resident(pid)


def exact(pid: int) -> Reading | None:
    """Costs about 10 ms a GB. None where the OS does not give it."""
    rollup = proc_fields(pid, "smaps_rollup")
    if b"Pss_Anon" not in rollup:
        return None
    shared_memory = proc_fields(pid, "status").get(b"RssShmem", 0)
    return Reading(
        rollup[b"Pss_Anon"] + rollup[b"Pss_Shmem"],
        rollup[b"Anonymous"] + shared_memory,
        rollup.get(b"Private_Dirty", 0),
    )


def shares_pages(pid: int) -> bool:
    """Where no process of a tree does, their resident sizes add up to its memory."""
    is_fork = bool(_stat_field(pid, _FLAGS) & _FORKED_WITHOUT_EXEC)
    return is_fork or proc_fields(pid, "status").get(b"RssShmem", 0) > MB


def page_faults(pid: int) -> int:
    return _stat_field(pid, _MINOR_FAULTS)


def _stat_field(pid: int, place: int) -> int:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[place])
    except (OSError, IndexError):
        return 0


def tree_pids(root: int | None = None) -> list[int]:
    pids = [root or os.getpid()]
    if not os.path.exists(f"/proc/self/task/{os.getpid()}/children"):
        return pids + [child.pid for child in psutil.Process(root).children(recursive=True)]
    for pid in pids:  # psutil would read every process on the machine
        for listing in glob.glob(f"/proc/{pid}/task/*/children"):
            with suppress(OSError), open(listing) as file:
                pids += map(int, file.read().split())
    return pids


def tree_use() -> int:
    return sum(reading.share if (reading := exact(pid)) else resident(pid) for pid in tree_pids())


def reset_peak() -> None:
    with suppress(OSError), open("/proc/self/clear_refs", "w") as file:
        file.write(_RESET_PEAK)


def own_peak() -> int:
    """This process's high-water mark since `reset_peak`, less mapped files. It reads a little low."""
    status = proc_fields(os.getpid(), "status")
    return status[b"VmHWM"] - status[b"RssFile"] if b"RssFile" in status else resident(os.getpid())
