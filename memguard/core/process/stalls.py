"""Tell a deadlocked child from one that is merely slow."""

from __future__ import annotations

import platform
import time
from contextlib import suppress
from pathlib import Path

import psutil

from memguard.core.process.child import Child
from memguard.core.process.cursor import ALLOWED, INSIDE
from memguard.core.process.failure import Cause

DEADLOCK_SECONDS = 3.0
_ALARM_SECONDS = 1.0  # for the child's own alarm to end a late row first, which spares the rows before it
_IDLE_CPU_SHARE = 0.02
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(platform.machine())


class StallWatch:
    """This notices a child that has stalled. A child that computes is never stalled, however long its row takes."""

    def __init__(self, child: Child) -> None:
        self._child = child
        self._position: object = None
        self._cpu = 0.0
        self._moved_at = self._active_at = self._locked_at = self._checked_at = time.monotonic()

    def seconds_on_this_call(self) -> float:
        return self._checked_at - self._moved_at

    def check(self, patience: float | None, *, may_wait: bool) -> tuple[Cause, str] | None:
        """Return what is wrong, if anything. An idle child that could still wake gets `patience` seconds.

        One that is not sealed `may_wait` for a lock, since another process could release that.
        """
        now, cpu = time.monotonic(), _cpu_seconds(self._child)
        position = (self._child.requests, self._child.cursor.tolist())
        if position != self._position:
            self._moved_at = now
        if position != self._position or abs(cpu - self._cpu) > _IDLE_CPU_SHARE * (now - self._checked_at):
            self._active_at = self._locked_at = now
        elif not _waits_for_ever(self._child.pid):
            self._locked_at = now
        self._position, self._cpu, self._checked_at = position, cpu, now
        cursor = self._child.cursor
        if (
            cursor[INSIDE]
            and cursor[ALLOWED]
            and now - self._moved_at > cursor[ALLOWED] / 1000 + _ALARM_SECONDS
        ):
            return (
                Cause.ROW_TIMEOUT,
                f"took longer than the {cursor[ALLOWED] / 1000:g} s that row_timeout allows",
            )
        if now - self._locked_at > DEADLOCK_SECONDS and not may_wait:
            return Cause.STALL, "deadlocked: every thread waited for a lock that nothing could release"
        if patience is not None and now - self._active_at > patience:
            return Cause.STALL, f"stalled: it did nothing for {patience:.0f} s"
        return None


def _cpu_seconds(child: Child) -> float:
    total = 0.0
    for member in child.family():
        with suppress(psutil.Error):
            total += sum(psutil.Process(member).cpu_times()[:4])
    return total


def _waits_for_ever(pid: int) -> bool:
    """Tell whether every thread of a process waits for ever.

    A thread waits for ever if it is in a futex wait with no time-out, which is the call's fourth argument.
    """
    try:
        calls = [(task / "syscall").read_text().split() for task in Path(f"/proc/{pid}/task").iterdir()]
    except OSError:
        return False
    return bool(calls) and all(call[:1] == [_FUTEX] and call[4] == "0x0" for call in calls)
