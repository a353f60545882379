"""The process that watches a guarded cell. Like the sentry it is run as a file, so that it starts in 15 ms.

It keeps the kernel's RLIMIT_DATA at what is mapped plus what is still free, so that one huge request is refused. Past
the threshold it signals the kernel, and holds the cap still, so that a loop in native code fails too.
"""

from __future__ import annotations

import mmap
import os
import select
import signal
import sys
import time
from contextlib import suppress

# The numbers in the page that it shares with the kernel. Whoever sets the cap holds a lock on that page.
THRESHOLD = 0  # of memory in use; 0 while no cell is guarded
LEAST, RESERVE = 1, 2  # the threshold's floor, and what the machine keeps, when other programs take memory
SLACK, STANDING, USUAL_CAP = 3, 4, 5  # the least room under the cap; whether to keep one; the process's own
LIFTS, LIFTED_UNTIL = 6, 7  # calls that are going on without a cap; the end of a brief lift
CELL, CHANGES, ANSWERS = 8, 9, 10  # counts, by which the watcher sees what the kernel has done
OTHERS, LATELY = 11, 12  # from the watcher: what the kernel's children hold, and a recent peak
PAGE_BYTES = 8 * 13
# What each signal asks of the kernel. Real-time ones are used by no library that we know of.
CHECK, DUMP_STACK = (getattr(signal, "SIGRTMIN", 0) + number for number in (7, 8))

_LAST_ROOM = 8 * 2**20  # past the threshold: enough for the kernel's other threads, and little else
_FASTEST_FILL, _POLLS_TO_FILL = 8 * 10**9, 6
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.05
_AROUND_SECONDS = 0.1  # between looks at the kernel's children and at other programs
_READING_COSTS = 100  # exact readings are this far apart, to keep them at 1% of a core
_STEPS, _SMALLEST_STEP = 16, 32 * 2**20  # of the room: growth that is worth a note
_ANSWER_SECONDS = 0.03  # a kernel that is silent for longer is in native code
_SIGNAL_SECONDS = _RISE_SECONDS = 0.05
_LATELY_SECONDS = 2.0  # for which a peak is kept: long enough for its error to reach the top of the cell


def sizes(path: str) -> dict[bytes, int]:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        lines = (line.split() for line in file.read(2**16).splitlines() if line.endswith(b" kB"))
        return {words[0][:-1]: 1024 * int(words[1]) for words in lines}
    return {}


def standing_cap(page: memoryview, mapped: int, used: int) -> int:
    """The slack is for libraries that abort or hang when a thread's stack or buffer is refused."""
    if (
        page[LIFTS]
        or time.monotonic_ns() < page[LIFTED_UNTIL]
        or not page[THRESHOLD]
        or not page[STANDING]
        or not mapped
    ):
        return page[USUAL_CAP]
    return _within_usual(page, mapped + max(page[THRESHOLD] - used, page[SLACK]))


def _within_usual(page: memoryview, cap: int) -> int:
    return cap if page[USUAL_CAP] < 0 else min(cap, page[USUAL_CAP])


class Watcher:
    def __init__(self, kernel: int, page_file: int, rise_file: int) -> None:
        import sentry_main  # beside this file

        self.kernel, self.page_file, self.rise_file, self.proc = kernel, page_file, rise_file, sentry_main
        self.page = memoryview(mmap.mmap(page_file, PAGE_BYTES)).cast("q")
        self.cell, self.read_at, self.reading_cost = -1, 0.0, 0.0

    def begin(self, used: int) -> None:
        self.cell, self.began, self.noted = self.page[CELL], time.monotonic(), used
        self.step = max((self.page[THRESHOLD] - used) // _STEPS, _SMALLEST_STEP)
        self.held_cap = self.answers = 0
        self.caps: list[tuple[int, float, int]] = []
        self.asked_at = self.signalled_at = self.looked_at = self.high_at = 0.0
        self.machine_bound = sys.maxsize

    def poll(self) -> float:
        """Returns how long to wait."""
        import fcntl

        page, now = self.page, time.monotonic()
        fcntl.flock(self.page_file, fcntl.LOCK_EX)
        try:
            status = sizes(f"/proc/{self.kernel}/status")
            own = (
                status[b"RssAnon"] + status[b"RssShmem"]
                if b"RssAnon" in status
                else self.proc.resident(self.kernel)
            )
            used = own + page[OTHERS]
            if not page[THRESHOLD]:
                return 0
            if page[CELL] != self.cell:
                self.begin(used)
            if used > page[LATELY] or now - self.high_at > _LATELY_SECONDS:
                page[LATELY], self.high_at = used, now
            room = min(page[THRESHOLD], self.machine_bound) - used
            self.cap(status.get(b"VmData", 0), used, room)
        finally:
            fcntl.flock(self.page_file, fcntl.LOCK_UN)
        self.tell(used, room, now)
        if now - self.looked_at > _AROUND_SECONDS:
            self.looked_at = now
            self.look_around(used, now)
        return min(max(room / _FASTEST_FILL / _POLLS_TO_FILL, _SHORTEST_POLL), _LONGEST_POLL)

    def cap(self, mapped: int, used: int, room: int) -> None:
        import resource

        page = self.page
        if room >= 0 or page[LIFTS] or page[ANSWERS] != self.answers:
            self.held_cap = 0
        elif mapped:
            self.held_cap = self.held_cap or _within_usual(page, mapped + _LAST_ROOM)
        cap = self.held_cap or self.slowly(standing_cap(page, mapped, used))
        with suppress(OSError, ValueError):
            hard = resource.prlimit(self.kernel, resource.RLIMIT_DATA)[1]
            resource.prlimit(self.kernel, resource.RLIMIT_DATA, (cap, hard))

    def slowly(self, cap: int) -> int:
        """Or many small blocks, all reserved before any is filled, would each raise the cap for the next."""
        now, changes = time.monotonic(), self.page[CHANGES]
        self.caps = [each for each in self.caps if now - each[1] < _RISE_SECONDS and each[2] == changes]
        self.caps.append((cap, now, changes))
        return min((each for each, _, _ in self.caps if each >= 0 and cap >= 0), default=cap)

    def tell(self, used: int, room: int, now: float) -> None:
        if self.page[ANSWERS] != self.answers:
            self.answers, self.asked_at = self.page[ANSWERS], 0.0
        if has_grown := used > self.noted + self.step:
            self.noted = used
            with suppress(OSError):
                os.write(self.rise_file, b"%.1f %d\n" % (now - self.began, used))
        if has_grown or (room < 0 and now - self.signalled_at > _SIGNAL_SECONDS):
            self.asked_at, self.signalled_at = self.asked_at or now, now
            os.kill(self.kernel, CHECK)
        elif self.asked_at and now - self.asked_at > _ANSWER_SECONDS:
            self.asked_at = 0.0
            os.kill(self.kernel, DUMP_STACK)

    def look_around(self, used: int, now: float) -> None:
        page, family = self.page, [self.kernel]
        if available := sizes("/proc/meminfo").get(b"MemAvailable"):
            self.machine_bound = max(used + available - page[RESERVE], page[LEAST])
        for parent in family:
            family += [pid for pid in self.proc.children(parent) if pid != os.getpid()]
        if not any(map(self.proc.resident, family[1:])):
            page[OTHERS] = 0
        elif now - self.read_at > _READING_COSTS * self.reading_cost:
            shares = [sizes(f"/proc/{pid}/smaps_rollup") for pid in family]
            total = sum(share.get(b"Pss_Anon", 0) + share.get(b"Pss_Shmem", 0) for share in shares)
            own = shares[0].get(b"Anonymous", 0) + sizes(f"/proc/{self.kernel}/status").get(b"RssShmem", 0)
            # A child that has yet to start its program shows the kernel's pages as its own.
            if not any(share and share == shares[0] for share in shares[1:]):
                page[OTHERS] = max(total - own, 0)
            self.read_at, self.reading_cost = now, time.monotonic() - now


def main() -> None:
    watcher, pause = Watcher(*map(int, sys.argv[1:])), 0.0
    watcher.proc.raise_priority()
    while os.getppid() == watcher.kernel:
        if select.select([0], [], [], pause or 1)[0] and not os.read(0, 2**16):
            break
        pause = watcher.poll()


if __name__ == "__main__":
    main()
