"""The sentry's own process. It is run as a file and imports none of memguard, so that it starts in 15 ms.

Each line on stdin is the kernel's latest exact reading. Between readings it adds the workers' resident
growth, and freezes them past the threshold. Its sum is rough, so it leaves the killing to the kernel.
Only when the kernel has died does it end the workers, with all that they started.
"""

from __future__ import annotations

import json
import mmap
import os
import select
import signal
import sys
import time
from contextlib import suppress

_FASTEST_FILL = 8 * 10**9  # bytes a second that one process was seen to touch
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.1
_SEARCH_SECONDS = 0.005  # between looks for new grandchildren, which cost a read for each thread
_KERNEL_IS_BUSY = 0.25  # seconds without a reading, after which copied pages are ours to bound
_NICENESS = -10
_SAME_IMAGE = 0.9  # a new process this close to its parent's size is a fork, and shares those pages


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read(2**16)
    except OSError:
        return b""


def resident(pid: int) -> int:
    sizes = dict(
        line.split()[:2] for line in _read(f"/proc/{pid}/status").splitlines() if line.endswith(b" kB")
    )
    if b"RssAnon:" in sizes:
        return 1024 * (int(sizes[b"RssAnon:"]) + int(sizes[b"RssShmem:"]))
    with (
        suppress(OSError),
        open(f"/proc/{pid}/smaps", "rb") as file,
    ):  # gVisor, whose VmRSS includes mapped files
        return 1024 * sum(int(line.split()[1]) for line in file if line.startswith(b"Anonymous:"))
    return 0


def page_faults(pid: int) -> int:
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[7]) if fields else 0


def children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [
        int(child) for thread in threads for child in _read(f"/proc/{pid}/task/{thread}/children").split()
    ]


class Sentry:
    def __init__(self) -> None:
        self.room = 0  # below the threshold, at the latest reading
        self.workers: list[int] = []
        self.before: dict[int, int] = {}  # resident sizes at that reading, or at birth
        self.faults: dict[int, int] = {}
        self.copyable = 0
        self.family: list[int] = []
        self.frozen: set[int] = set()
        self.told_at = self.searched_at = 0.0

    def hear(self, line: bytes) -> None:
        reading = json.loads(line)
        self.room, self.workers, self.copyable = reading["room"], reading["workers"], reading["copyable"]
        self.before, self.faults = dict(reading["resident"]), dict(reading["faults"])
        self.told_at, self.searched_at = time.monotonic(), 0.0

    def search(self) -> None:
        self.family, self.searched_at = list(self.workers), time.monotonic()
        for parent in self.family:
            for pid in children(parent):
                self.family.append(pid)
                if pid not in self.before:
                    own, shared = resident(pid), resident(parent)
                    self.before[pid] = min(own, shared) if own > _SAME_IMAGE * shared else 0

    def room_left(self) -> int:
        now = time.monotonic()
        if now - self.searched_at > _SEARCH_SECONDS:
            self.search()
        growth = 0
        for pid in (os.getppid(), *self.family):
            size = resident(pid)
            if (
                pid not in self.faults
            ):  # it may since have started another program, and let its parent's pages go
                self.before[pid] = min(self.before.get(pid, size), size)
            growth += size - self.before.get(pid, size) if size else 0
        if now - self.told_at > _KERNEL_IS_BUSY and self.copyable > self.room - growth:
            faults = sum(max(page_faults(pid) - self.faults.get(pid, 0), 0) for pid in self.family)
            growth += min(faults * mmap.PAGESIZE, self.copyable)
        return self.room - growth

    def hold(self, pids: set[int]) -> None:
        for number, chosen in ((signal.SIGSTOP, pids - self.frozen), (signal.SIGCONT, self.frozen - pids)):
            for pid in chosen:
                with suppress(OSError):
                    os.kill(pid, number)
        self.frozen = pids


def _say(word: bytes) -> None:
    with suppress(BrokenPipeError):  # the kernel has died
        os.write(1, word)


def raise_priority() -> None:
    """Only root may. It helps where every core is busy."""
    with suppress(OSError):
        os.nice(_NICENESS)
        if (
            os.getsid(0) == os.getpid()
        ):  # Linux may share time by session, and then only that one's niceness counts
            with open("/proc/self/autogroup", "w") as file:
                file.write(str(_NICENESS))


def main() -> None:
    raise_priority()
    sentry, kernel, pause, unread = Sentry(), int(sys.argv[1]), _LONGEST_POLL, b""
    _say(b".")
    try:
        while (heard := bool(select.select([0], [], [], pause)[0])) or os.getppid() == kernel:
            if heard:
                if not (more := os.read(0, 2**16)):
                    break
                *lines, unread = (unread + more).split(b"\n")
                if lines:
                    sentry.hear(lines[-1])
            left, was_frozen = sentry.room_left(), bool(sentry.frozen)
            if left < 0 and sentry.family:
                sentry.hold(set(sentry.family))
                if heard or not was_frozen:
                    _say(b"!")
            elif heard:
                sentry.hold(set())
            pause = left / _FASTEST_FILL / max(len(sentry.family), 1) / 2
            pause = _LONGEST_POLL if sentry.frozen else min(max(pause, _SHORTEST_POLL), _LONGEST_POLL)
        for worker in sentry.workers:
            with suppress(OSError):
                os.killpg(worker, signal.SIGKILL)
    finally:
        sentry.hold(set())


if __name__ == "__main__":
    main()
