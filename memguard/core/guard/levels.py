"""Work out the levels of memory at which one block is stopped, and keep them in the monitor's page."""

from __future__ import annotations

import os
import sys
import time

import psutil

from memguard.core.guard.data_cap import DataCap
from memguard.core.guard.reach import Cap
from memguard.core.guard.unfinished import Unfinished
from memguard.core.machine.memory import Allowance
from memguard.core.process.meter import margin_for
from memguard.core.process.native import trim_heap
from memguard.core.units import GB, MB, size_text

# What any block may take: so that `del` runs at the limit, and a modest cell beside a greedy program.
_AT_THE_LIMIT, _MODEST = 16 * MB, 100 * MB
_SLACK, _SLACK_A_CPU = 24 * MB, 44 * MB  # OpenBLAS maps 32 MiB for each thread, beside its stack
_HARD_SHARE = 1 / 3  # of the margin below the limit. The rest is for reaching a safe line.
_FOR_CLEAN_UP = 24 * MB  # above the memory at a stop, for the handlers on its way
# Half-done work may pass the limit by this much, but takes only part of what the machine keeps in reserve.
_LOAN_SHARE, _IMPORT_LOAN, _RESERVE_LENT = 1 / 20, GB, 3 / 4
_OTHERS_SHARE = 1 / 4  # of the machine's memory: worth telling of, where it is what sets the limit


class Levels:
    def __init__(self, data_cap: DataCap, allowance: Allowance, asked: int | None) -> None:
        self.data_cap, self._allowance, self.asked = data_cap, allowance, asked
        self.baseline, self._cap = data_cap.used(), Cap.AT_THE_LIMIT
        self._began = int(time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK"))
        self._is_armed = self._has_recovered = False
        self._loan = self._stopped_at = self._winding_up_at = 0
        self._read()

    @property
    def is_in_force(self) -> bool:
        return self._is_armed and self.data_cap.is_ours

    def _read(self) -> None:
        """Work the levels out afresh, since other programs may have come or gone."""
        reserve = self._allowance.reserve
        self.baseline = min(self.baseline, used := self.data_cap.used())
        self._machines = used + self._allowance.spare()
        self.limit = min(self._machines, self.asked or sys.maxsize)
        least = self.baseline + (_AT_THE_LIMIT if self.limit == self.asked else _MODEST)
        margin = margin_for(self.limit - self.baseline)
        self.soft = max(self.limit - margin, least)
        self.hard = max(self.limit - int(_HARD_SHARE * margin), least + _AT_THE_LIMIT // 2)
        if self._has_recovered:  # its handler may keep what it has, and must still get to its next line
            self.soft, self.hard = self.hard, max(self.limit, self.hard)
        if self._winding_up_at:
            self.soft = max(self.soft, min(self._winding_up_at, self.limit) + _AT_THE_LIMIT // 2)
            self.hard = max(self.hard, self.soft + _AT_THE_LIMIT // 2)
        lent = (
            min(self.limit + self._loan, self._machines + int(_RESERVE_LENT * reserve)) if self._loan else 0
        )
        cleaning = min(self._stopped_at, self.hard) + _FOR_CLEAN_UP
        self.hard = max(self.hard, lent, cleaning)

    def _write(self) -> None:
        reserve = self._allowance.reserve
        caps = {Cap.AT_THE_LIMIT: self.hard, Cap.AT_THE_MACHINES: self._machines + reserve, Cap.ONLY_LATE: 0}
        with self.data_cap.changing() as page:
            page.soft, page.hard = self.soft, self.hard
            if self.data_cap.used() <= self.hard:
                page.held_cap = 0
            page.cap_at, page.may_hold = caps[self._cap], self._cap is not Cap.AT_THE_MACHINES
            page.reserve = int(reserve * (1 - _RESERVE_LENT)) if self._loan else reserve

    def arm(self, cap: Cap) -> None:
        self._cap, self._is_armed = cap, True
        with self.data_cap.changing() as page:
            page.recent_peak = page.exempt_until = page.is_over = page.held_cap = 0
            page.least, page.began = self.baseline + _MODEST, self._began
            page.slack = _SLACK + _SLACK_A_CPU * (os.cpu_count() or 1)
            page.blocks += 1
            self._write()
        self.data_cap.wake_monitor()

    def disarm(self) -> None:
        self._is_armed = False
        with self.data_cap.changing() as page:
            page.hard = 0

    def set_cap(self, cap: Cap) -> None:
        if cap is not self._cap:
            self._cap = cap
            if self.is_in_force:
                self._write()

    def renew(self) -> None:
        self._read()
        self._write()

    def is_over(self) -> bool:
        """Tell whether the kernel is past the soft level.

        The monitor judges first, since it knows whether a child is to blame. Freed memory may still be held.
        """
        self.renew()
        if not self.data_cap.page.is_over or self.data_cap.used() <= self.soft:
            return False
        trim_heap()
        return self.data_cap.used() > self.soft

    def is_past_hard(self, work: Unfinished) -> bool:
        """Tell whether the kernel is past the hard level, with what half-done work is lent.

        A broken import cannot be mended, so it is lent the most.
        """
        loan = 0
        if work.package:
            loan = _IMPORT_LOAN
        elif work.is_saving or work.is_stepping:
            loan = int(_LOAN_SHARE * self.limit)
        if loan != self._loan:
            self._loan = loan
            self.renew()
        return self.data_cap.used() > self.hard

    def is_past_limit(self) -> bool:
        trim_heap()
        return self.data_cap.used() > max(self.limit, self.soft)

    def is_beyond_the_machine(self, size: int) -> bool:
        """Tell whether one request is for more than the RAM and swap, which Linux itself refuses."""
        return size > self._allowance.host and size > self._allowance.host + psutil.swap_memory().total

    def note_stop(self) -> None:
        self.data_cap.page.is_stop_owed = 1
        self._stopped_at = self._stopped_at or self.data_cap.used()
        self.renew()

    def note_recovery(self) -> None:
        self._has_recovered, self._stopped_at = self._has_recovered or self._stopped_at > self.soft, 0
        self.renew()

    def allow_winding_up(self) -> None:
        """Stop nothing that keeps what it now has, since a second stop would replace the error that a run is wording."""
        self._winding_up_at = self.data_cap.used()
        self.renew()

    def others_text(self) -> str:
        total = self._allowance.total
        others = total - self._allowance.reserve - self._machines
        if self.limit == self.asked or others < _OTHERS_SHARE * total:
            return ""
        return f"Other programs hold {size_text(others)} of the {size_text(total)} of RAM here."
