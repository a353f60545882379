"""A guard shares a page of memory with the monitor, and the cap on the kernel's data follows from it."""

from __future__ import annotations

import ctypes
import signal
import time
from collections.abc import MutableSequence

# This signal asks the kernel to check its memory. No library that we know of uses a real-time one.
CHECK = getattr(signal, "SIGRTMIN", 0) + 7
LONGEST_COMMAND = 256
_EASED_ROOM = 16 * 2**20


class Page(ctypes.Structure):
    """The page holds the figures that a guard and the monitor share.

    Whoever sets the cap holds a lock on the page's file. Sizes are in bytes.
    """

    # The kernel writes these.
    soft: int  # past this much memory in use, a stop looks for a safe line
    hard: int  # past this, a stop comes wherever the code is; 0 while nothing is guarded
    least: int  # the floor of both levels, when other programs take memory
    reserve: int  # what the machine keeps for itself
    cap_at: int  # the level that the standing cap allows, or 0 for no standing cap
    may_hold: int  # whether the cap may be held still past the hard level
    slack: int  # the least room under the standing cap
    usual_cap: int  # the process's own RLIMIT_DATA
    exempt_calls: int  # calls that are going on with no cap
    exempt_until: int  # the end of an exemption for a call whose end is not heard of, in nanoseconds
    eased_calls: int  # calls that get a little more than a held cap allows
    blocks: int  # counts the times that a block was armed
    changes: int  # counts the kernel's changes of this page, and so shows that it is running Python
    began: int  # when the block began, in clock ticks since boot
    is_stop_owed: int  # whether a stop has yet to arrive

    # The monitor writes these, and the kernel clears them.
    held_cap: int  # the cap while it is held still, or 0
    in_children: int  # what the kernel's descendants hold
    recent_peak: int
    peaks: MutableSequence[int]  # for `memory.own_peak`
    is_over: int  # whether the kernel itself has taken the memory past the soft level
    ended_pid: int  # a child that the monitor ended
    ended_size: int  # what that child held
    ended_total: int  # what all held then
    ended_command: bytes

    @property
    def is_exempt(self) -> bool:
        return bool(self.exempt_calls) or time.monotonic_ns() < self.exempt_until

    def cap_for(self, mapped: int, used: int, slack: int) -> int:
        """Return the cap for these readings.

        The slack is for libraries that abort or hang when a thread's stack or buffer is refused.
        """
        if self.is_exempt or not self.hard or not mapped:
            return self.usual_cap
        if self.held_cap:
            return self.within_usual(self.held_cap + (_EASED_ROOM if self.eased_calls else 0))
        if not self.cap_at:
            return self.usual_cap
        return self.within_usual(mapped + max(self.cap_at - used, slack))

    def within_usual(self, cap: int) -> int:
        return cap if self.usual_cap < 0 else min(cap, self.usual_cap)


_C_TYPES: dict[str, type] = {
    "int": ctypes.c_int64,
    "bytes": ctypes.c_char * LONGEST_COMMAND,
    "MutableSequence[int]": ctypes.c_int64 * 2,
}
Page._fields_ = [(name, _C_TYPES[kind]) for name, kind in Page.__annotations__.items()]
PAGE_BYTES = ctypes.sizeof(Page)
