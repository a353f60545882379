"""Hold one cell at a time under the memory limit."""

from __future__ import annotations

import faulthandler
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType
from typing import Any

from memguard.guards.memory import shortage
from memguard.guards.memory.logbook import Logbook
from memguard.libraries import is_library_file
from memguard.machine import cgroups, cuda, memory
from memguard.sandbox import watcher_main as slots
from memguard.sandbox.native import trim_heap
from memguard.sandbox.watchdog import margin_for
from memguard.sandbox.watcher import IS_POSSIBLE, Watcher
from memguard.units import MB

# What any cell may take: so that `del` runs at the limit, and a modest cell beside a greedy program.
_AT_THE_LIMIT, _MODEST = 16 * MB, 100 * MB
_SLACK, _SLACK_A_CPU = 24 * MB, 44 * MB  # OpenBLAS maps 32 MiB for each thread, beside its stack
_WORTH_LISTING = 32 * MB  # of change, before the variables are sized again
_LISTING_COSTS = 100  # and this long after the last time, in units of what that took
_BRIEFLY_NANOSECONDS = 100 * 10**6
_GPU_LIBRARIES = ("jax", "tensorflow", "cupy")
_active: list[MemoryGuard] = []


def missing_part() -> str:
    """What this platform does not allow, if anything."""
    if not IS_POSSIBLE:
        return "Outside Linux, only maps and known large calls are guarded."
    if b"RssAnon" not in memory.proc_fields(os.getpid(), "status"):
        return (
            "This sandbox cannot refuse one huge request, so only a cell that grows step by step is stopped."
        )
    return ""


@contextmanager
def paused() -> Iterator[None]:
    """While a run's own watchdog holds the limit."""
    with _active[-1].paused() if _active else nullcontext():
        yield


def current() -> MemoryGuard | None:
    is_main = threading.current_thread() is threading.main_thread()
    return _active[-1] if _active and is_main and _active[-1]._watcher.is_ours else None


@contextmanager
def uncapped() -> Iterator[None]:
    with _active[-1].uncapped() if _active else nullcontext():
        yield


class MemoryGuard:
    """Made on the main thread, whose code alone a signal can stop."""

    def __init__(self, limit: int | None, namespace: Mapping[str, Any]) -> None:
        self._asked_limit, self._namespace = limit, namespace
        self._allowance = memory.Allowance(cgroups.discover())
        self._logbook = Logbook()
        self._watcher = Watcher(self._logbook.rise)
        self._largest, self._listed = (
            "",
            (0, 0.0),
        )  # and the memory and the time after which to list them again
        self._baseline = self._limit = self._first_limit = 0
        self._is_checking, self._lowest = False, self._watcher.used()
        self._in_block = False
        self._usual_handler = signal.signal(slots.CHECK, self._on_signal)
        self._hear_dumps()
        _active.append(self)

    def _hear_dumps(self) -> None:
        faulthandler.register(slots.DUMP_STACK, self._logbook.stack, all_threads=False)

    @property
    def limit(self) -> int:
        used = self._watcher.used()
        return min(used + self._allowance.spare(), self._asked_limit or sys.maxsize)

    def begin(self, title: str) -> None:
        if not self._watcher.is_alive:
            self._watcher.close()
            self._watcher = Watcher(self._logbook.rise)
        self._baseline, self._first_limit = self._watcher.used(), self.limit
        self._logbook.note(
            title=title,
            file="",
            line=0,
            clock=time.strftime("%Y-%m-%d %H:%M"),
            baseline=self._baseline,
            limit=self._first_limit,
            largest=self._largest,
        )
        self._arm()

    def _threshold(self) -> int:
        self._limit = self.limit
        least = self._baseline + (_AT_THE_LIMIT if self._limit == self._asked_limit else _MODEST)
        return max(self._limit - margin_for(self._limit - self._baseline), least)

    def _arm(self) -> None:
        with self._watcher.changing() as page:
            page[slots.THRESHOLD], page[slots.LATELY] = self._threshold(), 0
            page[slots.LIFTED_UNTIL] = 0
            page[slots.LEAST], page[slots.RESERVE] = self._baseline + _MODEST, self._allowance.reserve
            page[slots.SLACK] = _SLACK + _SLACK_A_CPU * (os.cpu_count() or 1)
            # CUDA reserves large ranges, and nobody has measured how they meet a cap.
            page[slots.STANDING] = not (cuda.started() or any(name in sys.modules for name in _GPU_LIBRARIES))
            page[slots.CELL] += 1
        self._watcher.wake()

    def _disarm(self) -> bool:
        was_armed = bool(self._watcher.page[slots.THRESHOLD])
        with self._watcher.changing() as page:
            page[slots.THRESHOLD] = 0
        return was_armed

    def end(self) -> None:
        self._disarm()
        self._logbook.end_cell()
        self._lowest = min(self._lowest, used := self._watcher.used())
        if used > self._lowest + _AT_THE_LIMIT:
            trim_heap()  # or what this cell has freed would count against the next
        self._list_largest()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_armed = self._watcher.is_ours and self._disarm()
        try:
            yield
        finally:
            if was_armed and self._watcher.is_ours:
                self._arm()

    @contextmanager
    def holding(self, limit: int | None) -> Iterator[None]:
        """Guard a block, wherever it is called from."""
        former, was_armed = (self._asked_limit, self._baseline, self._in_block), self._disarm()
        self._asked_limit, self._in_block = limit or self._asked_limit, True
        self._baseline, self._first_limit = self._watcher.used(), self.limit
        self._arm()
        try:
            yield
        finally:
            self._disarm()
            self._asked_limit, self._baseline, self._in_block = former
            if was_armed:
                self._arm()

    def uncapped(self) -> AbstractContextManager[None]:
        return self._watcher.uncapped()

    def lift_briefly(self) -> None:
        """For a call whose end we do not hear of."""
        if self._watcher.is_ours and self in _active:
            with self._watcher.changing() as page:
                page[slots.LIFTED_UNTIL] = time.monotonic_ns() + _BRIEFLY_NANOSECONDS

    def drop_standing_cap(self) -> None:
        if self._watcher.is_ours and self._watcher.page[slots.STANDING] and self in _active:
            with self._watcher.changing() as page:
                page[slots.STANDING] = 0

    def _list_largest(self) -> None:
        used, began = self._watcher.used(), time.monotonic()
        if abs(used - self._listed[0]) > _WORTH_LISTING and began > self._listed[1]:
            self._largest = shortage.largest_text(self._namespace, [])
            self._listed = used, began + _LISTING_COSTS * (time.monotonic() - began)

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        page = self._watcher.page
        if self._is_checking or not self._watcher.is_ours or not page[slots.THRESHOLD]:
            return
        self._is_checking = True
        try:
            with self._watcher.uncapped():
                page[slots.ANSWERS] += 1
                own = frame if self._in_block else _users_frame(frame)
                if own is not None:
                    self._list_largest()
                    self._logbook.note(file=own.f_code.co_filename, line=own.f_lineno, largest=self._largest)
                is_over = own is not None and self._is_over()
        finally:
            self._is_checking = False
        if is_over and not _is_ours(frame):
            raise shortage.Stop("memguard stopped this cell at its memory limit.")

    def _is_over(self) -> bool:
        """Freed memory may still be held, and other programs may have come or gone."""
        threshold = self._watcher.page[slots.THRESHOLD] = self._threshold()
        if self._watcher.used() > threshold:
            trim_heap()
        return self._watcher.used() > threshold

    def explained(self, error: BaseException) -> BaseException:
        """The error to show in place of one that ends the cell. Its frames are freed if memory ran short."""
        self._disarm()
        cause, used = shortage.shortage_behind(error), self._watcher.used()
        found = cause and shortage.Shortage(error, cause, self._namespace)
        if found or cuda.is_out_of_memory(error):
            shortage.free_frames(error)
        if not found:
            return error
        # A comprehension's list is gone before its error arrives here.
        used = max(used, self._watcher.page[slots.LATELY])
        text = found.text(
            grown=max(used - self._baseline, 0),
            limit=self._limit,
            free_then=max(self._limit - used, 0),
            free_now=max(self._limit - self._watcher.used(), 0),
            by_others=self._limit - self._baseline < (self._first_limit - self._baseline) / 2,
        )
        return MemoryError(text).with_traceback(error.__traceback__)

    def close(self) -> None:
        _active.remove(self)
        self._disarm()
        self._watcher.close()
        faulthandler.unregister(slots.DUMP_STACK)
        for outer in _active[-1:]:
            outer._hear_dumps()
        signal.signal(slots.CHECK, self._usual_handler or signal.SIG_DFL)
        self._logbook.close()


def _users_frame(frame: FrameType | None) -> FrameType | None:
    """The cell's own, if it is running. Raising anywhere else could break the kernel's own machinery."""
    while frame is not None:
        if frame.f_code.co_name.startswith(("<module", "<cell")) and not is_library_file(
            frame.f_code.co_filename
        ):
            return frame
        if frame.f_code.co_name in ("run_cell_async", "showtraceback") and is_library_file(
            frame.f_code.co_filename
        ):
            return None
        frame = frame.f_back
    return None


def _is_ours(frame: FrameType | None) -> bool:
    """Halfway through lifting the cap. The next signal comes soon."""
    return frame is not None and frame.f_globals.get("__name__") in ("contextlib", Watcher.__module__)


@contextmanager
def guarding_memory(limit: int | None, namespace: Mapping[str, Any]) -> Iterator[MemoryGuard | None]:
    """None where the platform, the thread or a read-only disk does not allow it."""
    guard = None
    if IS_POSSIBLE and threading.current_thread() is threading.main_thread():
        try:
            guard = MemoryGuard(limit, namespace)
        except OSError as error:
            warnings.warn(
                f"memguard: only maps and known large calls are guarded, since {error}", stacklevel=3
            )
    try:
        yield guard
    finally:
        if guard is not None:
            guard.close()
