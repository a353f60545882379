"""The process that watches guarded code. It is run as a file, so that it starts in 15 ms.

It keeps the kernel's RLIMIT_DATA at what is mapped plus what is still free, so that one huge request is refused.
Past the soft level it ends a child that is taking the memory, or else signals the kernel. Past the hard level it also
holds the cap still, so that a loop in native code fails too.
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
SOFT, HARD = 0, 1  # levels of memory in use; HARD is 0 while nothing is guarded
LEAST, RESERVE = 2, 3  # the levels' floor, and what the machine keeps, when other programs take memory
CAP_AT, MAY_HOLD = 4, 5  # the level that the standing cap allows, or 0; whether the cap may be held still
SLACK, USUAL_CAP = 6, 7  # the least room under the cap; the process's own cap
LIFTS, LIFTED_UNTIL = 8, 9  # calls that are going on without a cap; the end of a brief lift
HELD, EASINGS = 10, 11  # the cap while it is held still, or 0; calls that get a little more than that
BLOCK, CHANGES, ANSWERS = 12, 13, 14  # counts, by which the watcher sees what the kernel has done
BEGAN, OWED = 15, 16  # when the block began, in clock ticks since boot; whether a stop has yet to arrive
OTHERS, LATELY, IS_OVER = 17, 18, 19  # from the watcher: what children hold; a recent peak; its verdict
ENDED, ENDED_SIZE, ENDED_AT = 20, 21, 22  # a child that it ended; what that held; what all held then
NAME_START, PAGE_BYTES = 8 * 23, 8 * 23 + 256  # that child's command follows the numbers
# What each signal asks of the kernel. Real-time ones are used by no library that we know of.
CHECK, DUMP_STACK = (getattr(signal, "SIGRTMIN", 0) + number for number in (7, 8))

_LAST_ROOM = 8 * 2**20  # past the hard level: enough for the kernel's other threads, and little else
_EASED_ROOM = 16 * 2**20
_FASTEST_FILL, _POLLS_TO_FILL = 8 * 10**9, 6
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.05
_AROUND_SECONDS = 0.1  # between looks at other programs
_STEPS, _SMALLEST_STEP = 16, 32 * 2**20  # of the room: growth that is worth a note
_ANSWER_SECONDS = 0.03  # a kernel that is silent for longer is in native code
_SIGNAL_SECONDS = _RISE_SECONDS = 0.05
_SIGNAL_GROWTH = 4 * 2**20  # past the soft level, growth that is worth a signal before its time
_LATELY_SECONDS = 2.0  # for which a peak is kept: long enough for its error to be heard of


def sizes(path: str) -> dict[bytes, int]:
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        lines = (line.split() for line in file.read(2**16).splitlines() if line.endswith(b" kB"))
        return {words[0][:-1]: 1024 * int(words[1]) for words in lines}
    return {}


def cap_for(page: memoryview, mapped: int, used: int) -> int:
    """The slack is for libraries that abort or hang when a thread's stack or buffer is refused."""
    if _is_lifted(page) or not page[HARD] or not mapped:
        return page[USUAL_CAP]
    if page[HELD]:
        return within_usual(page, page[HELD] + (_EASED_ROOM if page[EASINGS] else 0))
    if not page[CAP_AT]:
        return page[USUAL_CAP]
    return within_usual(page, mapped + max(page[CAP_AT] - used, page[SLACK]))


def _is_lifted(page: memoryview) -> bool:
    return bool(page[LIFTS]) or time.monotonic_ns() < page[LIFTED_UNTIL]


def within_usual(page: memoryview, cap: int) -> int:
    return cap if page[USUAL_CAP] < 0 else min(cap, page[USUAL_CAP])


class Watcher:
    def __init__(self, kernel: int, page_file: int, rise_file: int) -> None:
        import sentry_main  # both are beside this file
        import watcher_family

        self.kernel, self.page_file, self.rise_file, self.proc = kernel, page_file, rise_file, sentry_main
        self.family = watcher_family.Family(kernel, sentry_main, sizes)
        self.bytes = mmap.mmap(page_file, PAGE_BYTES)
        self.page = memoryview(self.bytes).cast("q")
        self.block = -1

    def begin(self, used: int) -> None:
        self.block, self.began, self.noted = self.page[BLOCK], time.monotonic(), used
        self.step = max((self.page[SOFT] - used) // _STEPS, _SMALLEST_STEP)
        self.answers = self.signalled_use = 0
        self.caps: list[tuple[int, float, int]] = []
        self.asked_at = self.signalled_at = self.looked_at = self.high_at = 0.0
        self.machine_bound = sys.maxsize
        self.family.forget_growth()

    def poll(self) -> float:
        """Returns how long to wait, or 0 while nothing is guarded."""
        import fcntl

        page = self.page
        if not page[HARD]:
            return 0
        # An exact reading is slow, so it is taken before the lock, which the kernel may be waiting for.
        page[OTHERS] = self.family.read(page[SOFT])
        fcntl.flock(self.page_file, fcntl.LOCK_EX)
        try:
            # The kernel changes its signal handler only after it has cleared this level under the lock.
            return self.act(time.monotonic()) if page[HARD] else 0
        finally:
            fcntl.flock(self.page_file, fcntl.LOCK_UN)

    def act(self, now: float) -> float:
        page, status = self.page, sizes(f"/proc/{self.kernel}/status")
        own = status.get(b"RssAnon", 0) + status.get(b"RssShmem", 0) or self.proc.resident(self.kernel)
        used = own + page[OTHERS]
        if page[BLOCK] != self.block:
            self.begin(used)
        if used > page[LATELY] or now - self.high_at > _LATELY_SECONDS:
            page[LATELY], self.high_at = used, now
        if now - self.looked_at > _AROUND_SECONDS:
            self.looked_at = now
            if available := sizes("/proc/meminfo").get(b"MemAvailable"):
                self.machine_bound = max(used + available - page[RESERVE], page[LEAST])
        self.family.note_growth(own)
        room = min(page[SOFT], self.machine_bound) - used
        if room < 0 and (child := self.family.grower(own)):
            self.end(child, used)
            return _SHORTEST_POLL
        page[IS_OVER] = room < 0
        self.cap(status.get(b"VmData", 0), used)
        self.tell(used, now)
        return min(max(room / _FASTEST_FILL / _POLLS_TO_FILL, _SHORTEST_POLL), _LONGEST_POLL)

    def end(self, child: int, used: int) -> None:
        """The kernel hears of it first, so that it never takes the death for the child's own."""
        page, room = self.page, PAGE_BYTES - NAME_START
        if not page[ENDED]:
            self.bytes[NAME_START:] = self.family.command(child)[:room].ljust(room, b"\0")
            page[ENDED_SIZE], page[ENDED_AT] = self.family.held[child], used
            page[ENDED] = child
        os.kill(self.kernel, CHECK)
        self.family.end(child, page[BEGAN])
        page[OTHERS] = self.family.read(page[SOFT])

    def cap(self, mapped: int, used: int) -> None:
        import resource

        page = self.page
        is_past = page[MAY_HOLD] and used > min(page[HARD], self.machine_bound)
        if not is_past or _is_lifted(page):
            page[HELD] = 0
        elif mapped and not page[HELD]:
            page[HELD] = mapped + _LAST_ROOM
        cap = cap_for(page, mapped, used) if page[HELD] else self.slowly(cap_for(page, mapped, used))
        with suppress(OSError, ValueError):
            hard = resource.prlimit(self.kernel, resource.RLIMIT_DATA)[1]
            resource.prlimit(self.kernel, resource.RLIMIT_DATA, (cap, hard))

    def slowly(self, cap: int) -> int:
        """Or many small blocks, all reserved before any is filled, would each raise the cap for the next."""
        now, changes = time.monotonic(), self.page[CHANGES]
        self.caps = [each for each in self.caps if now - each[1] < _RISE_SECONDS and each[2] == changes]
        self.caps.append((cap, now, changes))
        return min((each for each, _, _ in self.caps if each >= 0 and cap >= 0), default=cap)

    def tell(self, used: int, now: float) -> None:
        page = self.page
        if page[ANSWERS] != self.answers:
            self.answers, self.asked_at = page[ANSWERS], 0.0
        if has_grown := used > self.noted + self.step:
            self.noted = used
            with suppress(OSError):
                os.write(self.rise_file, b"%.1f %d\n" % (now - self.began, used))
        is_due = now - self.signalled_at > _SIGNAL_SECONDS or used > self.signalled_use + _SIGNAL_GROWTH
        if self.asked_at and now - self.asked_at > _ANSWER_SECONDS:
            self.asked_at = 0.0
            os.kill(self.kernel, DUMP_STACK)
        if has_grown or (is_due and (page[IS_OVER] or page[OWED] or page[ENDED])):
            self.asked_at, self.signalled_at, self.signalled_use = self.asked_at or now, now, used
            os.kill(self.kernel, CHECK)


def main() -> None:
    kernel, page_file, rise_file, detaches = map(int, sys.argv[1:])
    if detaches and os.fork():
        os._exit(0)
    watcher, pause = Watcher(kernel, page_file, rise_file), 0.0
    if detaches:
        os.setsid()
    watcher.proc.raise_priority()
    # The kernel holds the other end of stdin for as long as it lives and wants us.
    while not select.select([0], [], [], pause or 1)[0] or os.read(0, 2**16):
        os.kill(kernel, 0)  # in case a fork that Python did not make has kept that end
        pause = watcher.poll()


if __name__ == "__main__":
    main()
