"""Watch guarded code from the monitor. It runs in the kernel, and so has to be stopped and not killed.

It uses four means, since each alone misses some cells:

- It keeps the kernel's RLIMIT_DATA at what is mapped plus what is still free, so that one huge request is refused.
- Past the soft level it ends a program or a pool's worker, if children have grown most of late.
- Otherwise it signals the kernel, which stops a loop in Python.
- Past the hard level it holds the cap still, so that a loop in native code fails too.

Its only signal goes to a handler in Python. faulthandler could tell where native code is, but it reads the frames at
whatever instruction the signal meets, and has crashed kernels that were merely kept off the CPU.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import resource
import sys
import time
from contextlib import suppress

from . import proc
from .family import Family
from .page import CHECK, LONGEST_COMMAND, PAGE_BYTES, Page

_LAST_ROOM = 8 * 2**20  # past the hard level: enough for the kernel's other threads, and little else
_FASTEST_FILL, _POLLS_TO_FILL = 8 * 10**9, 6
_SHORTEST_POLL, _LONGEST_POLL = 0.002, 0.05
_MACHINE_SECONDS = 0.1  # between looks at other programs
_STEPS, _SMALLEST_STEP = 16, 32 * 2**20  # of the room: growth that is worth a note in the crash log
_SIGNAL_SECONDS = _RISE_SECONDS = 0.05
_SIGNAL_GROWTH = 4 * 2**20  # past the soft level, growth that is worth a signal before its time
_PEAK_SECONDS = 2.0  # for which a peak is kept: long enough for its error to be heard of
_POLLS_OF_A_LOOP = 3  # at which more was mapped while a signal went unanswered
_SLACK_IN_A_LOOP = 1 / 4  # which still covers a thread's stack for each CPU


class KernelWatch:
    def __init__(self, kernel: int, page_file: int, rise_file: int) -> None:
        self._kernel, self._page_file, self._rise_file = kernel, page_file, rise_file
        self._family = Family(kernel)
        self._page = Page.from_buffer(mmap.mmap(page_file, PAGE_BYTES))
        self._block = -1

    def close(self) -> None:
        os.close(self._page_file)
        os.close(self._rise_file)

    def poll(self) -> float | None:
        """Return how long to wait, or None while nothing is guarded."""
        page = self._page
        if not page.hard:
            return None
        # An exact reading is slow, so it is taken before the lock, which the kernel may be waiting for.
        page.in_children = self._family.read(page.soft)
        fcntl.flock(self._page_file, fcntl.LOCK_EX)
        try:
            # The kernel changes its signal handler only after it has cleared this level under the lock.
            return self._act(time.monotonic()) if page.hard else None
        finally:
            fcntl.flock(self._page_file, fcntl.LOCK_UN)

    def _begin(self, used: int) -> None:
        self._block, self._began, self._noted = self._page.blocks, time.monotonic(), used
        self._step = max((self._page.soft - used) // _STEPS, _SMALLEST_STEP)
        self._caps: list[tuple[int, float, int]] = []
        self._signalled_at = self._machine_read_at = self._peaked_at = 0.0
        self._signalled_use = self._mapped = self._silent_growths = 0
        self._changes_at_signal = -1
        self._machine_bound = sys.maxsize
        self._family.forget_growth()

    def _act(self, now: float) -> float:
        page = self._page
        own, mapped = proc.resident_and_mapped(self._kernel)
        proc.note_peaks(self._kernel, page.peaks)
        used = own + page.in_children
        if page.blocks != self._block:
            self._begin(used)
        if used > page.recent_peak or now - self._peaked_at > _PEAK_SECONDS:
            page.recent_peak, self._peaked_at = used, now
        if now - self._machine_read_at > _MACHINE_SECONDS:
            self._machine_read_at = now
            if available := proc.available():
                self._machine_bound = max(used + available - page.reserve, page.least)
        self._family.note_growth(own)
        room = min(page.soft, self._machine_bound) - used
        if room < 0 and (child := self._family.fastest_growing(own)):
            self._end(child, used)
            return _SHORTEST_POLL
        page.is_over = room < 0
        self._set_cap(mapped, used)
        self._signal(used, now)
        return min(max(room / _FASTEST_FILL / _POLLS_TO_FILL, _SHORTEST_POLL), _LONGEST_POLL)

    def _end(self, child: int, used: int) -> None:
        """End a child. The kernel hears of it first, so that it never takes the death for the child's own."""
        page = self._page
        if not page.ended_pid:
            page.ended_command = self._family.command(child).replace(b"\0", b" ")[:LONGEST_COMMAND]
            page.ended_size, page.ended_total = self._family.held[child], used
            page.ended_pid = child
        os.kill(self._kernel, CHECK)
        self._family.end(child, page.began)
        page.in_children = self._family.read(page.soft)

    def _set_cap(self, mapped: int, used: int) -> None:
        page = self._page
        is_past = page.may_hold and used > min(page.hard, self._machine_bound)
        if not is_past or page.is_exempt:
            page.held_cap = 0
        elif mapped and not page.held_cap:
            page.held_cap = mapped + _LAST_ROOM
        cap = page.cap_for(mapped, used, self._slack(mapped))
        if not page.held_cap:
            cap = self._raised_slowly(cap)
        with suppress(OSError, ValueError):
            hard = resource.prlimit(self._kernel, resource.RLIMIT_DATA)[1]
            resource.prlimit(self._kernel, resource.RLIMIT_DATA, (cap, hard))

    def _slack(self, mapped: int) -> int:
        """Return the room to leave under the cap.

        A loop in native code gets little, since it would fill all of it if the next poll came late.
        """
        page = self._page
        if page.changes != self._changes_at_signal:
            self._silent_growths = 0
        elif mapped > self._mapped:
            self._silent_growths += 1
        self._mapped = mapped
        return int(_SLACK_IN_A_LOOP * page.slack) if self._silent_growths >= _POLLS_OF_A_LOOP else page.slack

    def _raised_slowly(self, cap: int) -> int:
        """Return the lowest of the recent caps.

        Otherwise many small blocks, all reserved before any is filled, would each raise the cap for the next.
        """
        now, changes = time.monotonic(), self._page.changes
        self._caps = [each for each in self._caps if now - each[1] < _RISE_SECONDS and each[2] == changes]
        self._caps.append((cap, now, changes))
        return cap if cap < 0 else min(each for each, _, _ in self._caps if each >= 0)

    def _signal(self, used: int, now: float) -> None:
        page = self._page
        if has_grown := used > self._noted + self._step:
            self._noted = used
            with suppress(OSError):
                os.write(self._rise_file, b"%.1f %d\n" % (now - self._began, used))
        is_due = now - self._signalled_at > _SIGNAL_SECONDS or used > self._signalled_use + _SIGNAL_GROWTH
        if has_grown or (is_due and (page.is_over or page.is_stop_owed or page.ended_pid)):
            self._signalled_at, self._signalled_use, self._changes_at_signal = now, used, page.changes
            os.kill(self._kernel, CHECK)
