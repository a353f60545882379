"""Measure what the kernel's descendants hold, find which of them is growing, and end that one."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress

from . import proc

_SEARCH_COSTS, _SEARCH_SECONDS = 50, 0.01  # looks for new children are this far apart
_READING_COSTS, _URGENT_READING_COSTS = 100, 10  # and exact readings, far from the limit and near it
_COPYING_SPEED = 10**9  # bytes a second that forks may copy, which only an exact reading shows
_UNSURE = 8 * 2**20  # past the limit, a change in the estimate that calls for an exact reading
_STARTING_SECONDS = 0.05  # for which a fork may be one that is about to start a program
_RECENT = 32 * 2**20  # the latest growth, by which the blame is laid


class Family:
    """A family is the kernel's descendants.

    Between exact readings, which are slow, it follows each process's resident size.
    """

    def __init__(self, kernel: int) -> None:
        self.kernel = kernel
        self.parents: dict[int, int] = {}
        self.forks: dict[int, float] = {}  # when each was first seen
        self.offsets: dict[int, int] = {}  # from a resident size to what that process alone holds
        self.held: dict[int, int] = {}
        self.ended: set[int] = set()
        self.shared = self.exact = 0
        self.search_at = self.read_at = self.reading_cost = 0.0
        self.marks: list[dict[int, int]] = []

    def read(self, level: int) -> int:
        """Return what the descendants add to the kernel's own memory."""
        now = time.monotonic()
        if now > self.search_at:
            began = time.thread_time()
            self.search(now)
            self.search_at = now + max(_SEARCH_COSTS * (time.thread_time() - began), _SEARCH_SECONDS)
        total = self.estimate()
        if not self.held:
            return 0
        room, cost = level - proc.resident(self.kernel) - total, self.reading_cost
        wait = min(max(room / _COPYING_SPEED, _URGENT_READING_COSTS * cost), _READING_COSTS * cost)
        is_due = now - self.read_at > wait or (room < 0 and total > self.exact + _UNSURE)
        # A child that has yet to start its program shows its parent's pages as its own.
        if is_due and all(now - seen > _STARTING_SECONDS for seen in self.forks.values()):
            self.read_exactly()
            self.exact = total = self.estimate()
            self.read_at, self.reading_cost = now, time.monotonic() - now
        return total

    def search(self, now: float) -> None:
        found, self.parents = [self.kernel], {}
        for parent in found:
            for pid in proc.children(parent):
                if pid != os.getpid() and pid not in self.parents:
                    found.append(pid)
                    self.parents[pid] = parent
        self.ended &= set(found)
        offsets, forks = {}, {}
        for pid, parent in self.parents.items():
            if proc.is_fork(pid):
                forks[pid] = self.forks.get(pid, now)
            if pid in self.offsets and (pid in forks) == (pid in self.forks):
                offsets[pid] = self.offsets[pid]
            else:
                offsets[pid] = -min(map(proc.resident, (pid, parent))) if pid in forks else 0
        self.offsets, self.forks = offsets, forks

    def estimate(self) -> int:
        sizes = {pid: proc.resident(pid) for pid in self.parents if pid not in self.ended}
        held = {pid: max(size + self.offsets[pid], 0) for pid, size in sizes.items() if size}
        if not self.held.keys() <= held.keys():
            self.shared = 0  # it may have gone with that process
        self.held = held
        return max(self.shared + sum(held.values()), 0)

    def read_exactly(self) -> None:
        total, offsets, alone = 0, {}, 0
        for pid in (self.kernel, *self.held):
            if (reading := proc.exact(pid)) is None:
                return
            if pid == self.kernel:
                total += reading.share - reading.resident
            else:
                own = min(reading.share, reading.own)
                total, alone, offsets[pid] = total + reading.share, alone + own, own - reading.resident
        # A fork or an exec in the midst of the reading would have counted shared pages twice.
        before = set(self.parents), set(self.forks)
        self.search(time.monotonic())
        if before == (set(self.parents), set(self.forks)):
            self.offsets.update(offsets)
            self.shared = total - alone

    def forget_growth(self) -> None:
        self.marks = []

    def note_growth(self, own: int) -> None:
        """Keep what each process held a little while ago, counted in bytes and not in seconds."""
        now = {self.kernel: own, **self.held}
        total = sum(now.values())
        self.marks = [mark for mark in self.marks if sum(mark.values()) <= total]
        if not self.marks or total > sum(self.marks[-1].values()) + _RECENT:
            self.marks = [*self.marks[-1:], now]

    def fastest_growing(self, own: int) -> int:
        """Return the descendant that has grown most of late, or 0 if the kernel has grown more than all of them."""
        before = self.marks[0]
        growth = {pid: size - before.get(pid, 0) for pid, size in self.held.items()}
        if sum(growth.values()) <= max(own - before[self.kernel], _UNSURE):
            return 0
        return max(growth, key=growth.__getitem__)

    def command(self, pid: int) -> bytes:
        """Return a process's command line. A fork has its parent's command, and a fork of the kernel has none."""
        if pid in self.forks and self.parents[pid] != self.kernel:
            return self.command(self.parents[pid])
        return b"" if pid in self.forks else proc.read(pid, "cmdline")

    def end(self, pid: int, began: int) -> None:
        """Kill a process and its descendants.

        With the process goes the shell or script that this block started it through, which would go on or hang.
        """
        while (parent := self.parents[pid]) != self.kernel and proc.start_time(parent) >= began:
            pid = parent
        branch = [pid]
        for each in branch:
            branch += proc.children(each)
            with suppress(OSError):
                os.kill(each, signal.SIGKILL)
        self.ended.update(branch)
        self.forget_growth()
