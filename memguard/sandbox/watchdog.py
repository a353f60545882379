"""The memory of the kernel and all its children against the limit, cheap enough to read every few ms."""

from __future__ import annotations

import mmap
import os
import time

from memguard.machine import cgroups, memory
from memguard.units import GB, MB

_ALLOWANCE_SECONDS = 0.1
_EXACT_SECONDS = 0.5
_FAST_GROWTH = 4 * MB  # in one poll


class Watchdog:
    """Exact readings are slow, so between them it adds each process's resident growth."""

    def __init__(self, limit: int | None) -> None:
        self._asked_limit, self._began = limit, time.monotonic()
        self._allowance = memory.Allowance(cgroups.discover())
        self._readings: dict[int, memory.Reading] = {}
        self._faults: dict[int, int] = {}
        self._read_at = self._read_cost = self._allowed_at = 0.0
        self.forks: dict[int, int] = {}  # what each forked child held at birth
        self.files_in_ram = 0  # our own files on a tmpfs
        self.used = self.peak = self.limit = 0
        self.refresh()
        self.baseline = self.used
        self.first_headroom = self.headroom

    def allow(self, baseline: int, room: int) -> None:
        self.baseline, self._asked_limit = baseline, baseline + room
        self.refresh()

    @property
    def threshold(self) -> int:
        """Short of the limit by what a process can fill before a kill lands."""
        room = max(self.limit - self.baseline, 0)
        return self.limit - min(max(room // 12, 40 * MB), room // 5, 250 * MB)

    @property
    def headroom(self) -> int:
        return self.threshold - self.baseline

    @property
    def squeezed(self) -> bool:
        """Whether other programs have taken much of what was free at the start."""
        return self.headroom < 0.7 * self.first_headroom

    @property
    def poll_seconds(self) -> float:
        """Half of what the fastest fill would need to reach the threshold."""
        room = self.threshold - self.used
        # Far from the limit, polls serve only the recorded peak, and a long job repeats its peaks.
        relaxed = min(room / (64 * GB), (time.monotonic() - self._began) / 50, 0.1)
        return max(min(max(room / (16 * GB), 0.002), 0.02), relaxed)

    def refresh(self) -> None:
        began = time.monotonic()
        pids = memory.tree_pids()
        self._faults = {pid: memory.page_faults(pid) for pid in pids}
        self._readings = {pid: memory.exact(pid) or self._rough(pid) for pid in pids}
        self._read_at = time.monotonic()
        self._read_cost = self._read_at - began
        self._note(sum(reading.share for reading in self._readings.values()))
        self._follow_machine()

    def is_over(self) -> bool:
        before, now = self.used, time.monotonic()
        self._note(sum(r.share + memory.resident(pid) - r.resident for pid, r in self._readings.items()))
        if self.used <= self.threshold and self.used - before < _FAST_GROWTH and self._is_stale(now):
            self.refresh()
        elif now - self._allowed_at > max(_ALLOWANCE_SECONDS, 3 * self.poll_seconds):
            self._follow_machine()
        return self.used > self.threshold

    def _is_stale(self, now: float) -> bool:
        age = now - self._read_at
        if age > max(_EXACT_SECONDS, 40 * self._read_cost, 25 * self.poll_seconds):
            return True
        if age < 3 * self._read_cost:
            return False
        # Copy-on-write shows in no cheap counter but this one, which bounds it.
        faults = sum(memory.page_faults(pid) - self._faults.get(pid, 0) for pid in self.forks)
        at_risk = min(faults * mmap.PAGESIZE, sum(self.forks.values()))
        return self.used + at_risk > self.threshold

    def _rough(self, pid: int) -> memory.Reading:
        resident = memory.resident(pid)
        return memory.Reading(max(resident - self.forks.get(pid, 0), 0), resident)

    def _note(self, used: int) -> None:
        self.used = max(used, self._readings[os.getpid()].share) + self.files_in_ram
        self.peak = max(self.peak, self.used)

    def _follow_machine(self) -> None:
        self._allowed_at = time.monotonic()
        real = self.used + self._allowance.spare()
        self.limit = min(real, self._asked_limit or real)
