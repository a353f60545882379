"""Measure the kernel and all its children against the limit, cheaply enough to do so every few ms."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable

from memguard.core import clock
from memguard.core.machine import cgroups, memory
from memguard.core.monitor import proc
from memguard.core.process import cleanup
from memguard.core.units import GB, MB

_ALLOWANCE_SECONDS = 0.1  # between looks at what other programs have left
_EXACT_SECONDS = 0.5
_FAST_GROWTH = 4 * MB  # in one poll; no time for an exact reading then
# The margin below the limit is what a process can fill before it is stopped, but never much of a small room.
_MARGIN_SHARE, _LARGEST_MARGIN_SHARE = 1 / 12, 1 / 5
_SMALLEST_MARGIN, _LARGEST_MARGIN = 40 * MB, 250 * MB
_NEAR_THE_LIMIT = 2 * GB  # closer than this, no corner is cut
_SQUEEZED = 0.7  # of the first headroom
_TWICE_THE_FASTEST_FILL = 16 * GB  # a second
_SHORTEST_POLL, _USUAL_POLL, _LONGEST_POLL = 0.002, 0.02, 0.1
_RELAXED_FILL = 64 * GB  # a second; with gigabytes to spare, polls serve only the recorded peak
_POLLS_SO_FAR = 50  # a young job is polled often, since a long one repeats its peaks
_READING_COSTS, _READING_POLLS = 40, 25  # exact readings are this far apart, to keep them under 3% of a core
_URGENT_READING_COSTS = 3


def margin_for(room: int) -> int:
    """Return the margin, which is what a process can fill before it is stopped."""
    room = max(room, 0)
    return int(
        min(max(_MARGIN_SHARE * room, _SMALLEST_MARGIN), _LARGEST_MARGIN_SHARE * room, _LARGEST_MARGIN)
    )


class Meter:
    """Exact readings are slow, so between them the meter adds each process's resident growth."""

    def __init__(self, limit: int | None) -> None:
        self._asked_limit, self.began = limit, clock.now()
        self._allowance = memory.Allowance(cgroups.discover())
        self.readings: dict[int, proc.MemoryReading] = {}
        self.faults: dict[int, int] = {}
        self.read_at = self._read_cost = self._allowed_at = 0.0
        self.forks: dict[int, int] = {}  # what each forked child held at birth
        self.files_in_ram = 0  # our own files on a tmpfs
        self.used = self.peak = self.limit = 0
        self._read_at_first()
        self.own_baseline = memory.resident(os.getpid())
        self.first_headroom = self.headroom

    def _read_at_first(self) -> None:
        """Take the first reading.

        It is rough where it can be, since an exact one would be much of a small job's cost.
        """
        pids = [pid for pid in memory.tree_pids() if pid not in cleanup.dying_pids()]
        self._read(pids, self._rough)
        self.baseline = self.used
        if self.is_near or any(map(memory.shares_pages, pids)):
            self.peak = 0
            self.refresh()
            self.baseline = self.used

    def allow(self, baseline: int, room: int) -> None:
        self.baseline, self._asked_limit = baseline, baseline + room
        self.refresh()

    @property
    def threshold(self) -> int:
        return self.limit - margin_for(self.limit - self.baseline)

    @property
    def headroom(self) -> int:
        return self.threshold - self.baseline

    @property
    def is_near(self) -> bool:
        return self.threshold - self.used < _NEAR_THE_LIMIT

    @property
    def squeezed(self) -> bool:
        """Tell whether other programs have taken much of what was free at the start."""
        return self.headroom < _SQUEEZED * self.first_headroom

    @property
    def poll_seconds(self) -> float:
        """Wait half as long as the fastest fill would need to reach the threshold."""
        room = self.threshold - self.used
        relaxed = min(room / _RELAXED_FILL, (clock.now() - self.began) / _POLLS_SO_FAR, _LONGEST_POLL)
        return max(min(max(room / _TWICE_THE_FASTEST_FILL, _SHORTEST_POLL), _USUAL_POLL), relaxed)

    def refresh(self) -> None:
        cleanup.reap()
        self._read(memory.tree_pids(), lambda pid: proc.exact(pid) or self._rough(pid))

    def _read(self, pids: list[int], reading: Callable[[int], proc.MemoryReading]) -> None:
        self.is_outdated = False  # true once a process has ended, whose share of the pages is now others'
        began = clock.now()
        self.faults = {pid: proc.page_faults(pid) for pid in pids}
        self.readings = {pid: reading(pid) for pid in pids}
        self.read_at = clock.now()
        self._read_cost = self.read_at - began
        self._note(sum(reading.share for reading in self.readings.values()))
        self.used_when_read = self.used
        self._follow_machine()

    def add_fork(self, pid: int, inherited: int) -> None:
        """Count a new fork. It adds nothing to the sum, so no exact reading is needed."""
        if self.is_outdated:
            self.refresh()
        self.forks[pid], self.readings[pid], self.faults[pid] = inherited, proc.MemoryReading(0, inherited), 0

    def is_over(self) -> bool:
        if self.is_outdated:
            self.refresh()
        before, now = self.used, clock.now()
        self._note(self.held_by(list(self.readings)))
        if self.used <= self.threshold and self.used - before < _FAST_GROWTH and self._is_stale(now):
            self.refresh()
        elif now - self._allowed_at > _ALLOWANCE_SECONDS + self.poll_seconds:
            self._follow_machine()
        return self.used > self.threshold

    def held_by(self, pids: list[int]) -> int:
        known = [(pid, self.readings[pid]) for pid in pids if pid in self.readings]
        return sum(reading.share + memory.resident(pid) - reading.resident for pid, reading in known)

    def _is_stale(self, now: float) -> bool:
        age = now - self.read_at
        if age > max(_EXACT_SECONDS, _READING_COSTS * self._read_cost, _READING_POLLS * self.poll_seconds):
            return True
        if age < _URGENT_READING_COSTS * self._read_cost:
            return False
        # Copy-on-write shows in no cheap counter but this one, which bounds it.
        faults = sum(proc.page_faults(pid) - self.faults.get(pid, 0) for pid in self.forks)
        at_risk = min(faults * mmap.PAGESIZE, sum(self.forks.values()))
        return self.used + at_risk > self.threshold

    def _rough(self, pid: int) -> proc.MemoryReading:
        resident = memory.resident(pid)
        return proc.MemoryReading(max(resident - self.forks.get(pid, 0), 0), resident)

    def _note(self, used: int) -> None:
        self.used = max(used, self.readings[os.getpid()].share) + self.files_in_ram
        self.peak = max(self.peak, self.used)

    def _follow_machine(self) -> None:
        self._allowed_at = clock.now()
        real = self.used + self._allowance.spare()
        self.limit = min(real, self._asked_limit or real)
