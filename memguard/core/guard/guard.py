"""A process has one guard, whose cap, signal handler and crash log serve the blocks that it holds in turn."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType, FrameType
from typing import Any, TypeVar

from memguard.core.guard import cap_exemptions, frames, heap, refusals, shortage
from memguard.core.guard.block import Block
from memguard.core.guard.crash_log import CrashLog
from memguard.core.guard.data_cap import DataCap
from memguard.core.guard.levels import Levels
from memguard.core.guard.reach import Reach
from memguard.core.machine import cgroups, memory
from memguard.core.monitor import proc
from memguard.core.monitor.client import IS_POSSIBLE
from memguard.core.monitor.page import CHECK
from memguard.core.source.text import is_cell
from memguard.core.units import MB

_WORTH_LISTING = 32 * MB  # of change, before the variables are sized again
_LISTING_COSTS = 100  # and this long after the last time, in units of what that took
_BRIEFLY_NANOSECONDS = 100 * 10**6
_WORTH_TRIMMING, _TRIMMING_SECONDS = 1 / 4, 0.25  # of the limit in use; the most that one cell spends on it
# Threads count as stopped after this long without growth, and are waited for no longer than the second.
_QUIET_SECONDS, _THREAD_SECONDS = 0.05, 5.0
# A signal that comes while these run is left for the next one.
_BUSY = ("memguard.core.guard.guard", "memguard.core.guard.frames", "memguard.core.guard.refusals")

_Error = TypeVar("_Error", bound=BaseException)
_guards: list[MemoryGuard] = []  # one at most


def missing_part() -> str:
    """Say what this platform does not allow, if anything."""
    if not IS_POSSIBLE:
        return "Outside Linux, only maps and known large calls are guarded."
    if b"RssAnon" not in proc.sizes(os.getpid()):
        return (
            "This sandbox cannot refuse one huge request, so only a cell that grows step by step is stopped."
        )
    return ""


def current() -> MemoryGuard | None:
    """Return the guard.

    There is no guard in a fork, or on any thread but the main one, whose code alone a signal can stop.
    """
    is_main = threading.current_thread() is threading.main_thread()
    return _guards[0] if _guards and is_main and _guards[0].is_ours else None


def paused() -> AbstractContextManager[None]:
    """Leave the limit to a run's own meter.

    A run recovers from a worker that grows too large, at the very level at which the guard would end the whole cell.
    """
    return _guards[0].paused() if _guards and _guards[0].is_ours else nullcontext()


def never_lost(error: _Error) -> _Error:
    """Make a stop of an error that is about to be raised, so that `except Exception` cannot swallow it."""
    if (guard := current()) and (block := guard.block):
        block.owe(error, sys._getframe(1))
    return error


def acknowledge(error: BaseException) -> None:
    """Tell the guard that a stop or a refusal has arrived and is being dealt with, as `except MemoryError` does."""
    if _guards and _guards[0].is_ours and (block := _guards[0].block):
        block.acknowledge(error)


class MemoryGuard:
    def __init__(self, *, detached: bool) -> None:
        self.users, self._is_detached = 0, detached
        self._allowance = memory.Allowance(cgroups.discover())
        self._crash_log = CrashLog()
        self._data_cap = DataCap(self._crash_log.rise, detached=detached)
        self._blocks: list[Block] = []
        self._pauses: list[Block] = []  # a block, once for each pause in it that is going on
        self._namespace: Mapping[str, Any] = {}
        self._largest, self._listed_size, self._list_after = "", 0, 0.0
        self._trimmed = 0.0  # CPU seconds in this cell
        self._limit = 0  # of the latest outermost block
        if detached:
            heap.prepare()
        self._usual_handler = signal.signal(CHECK, self._on_signal)

    @property
    def is_ours(self) -> bool:
        return self._data_cap.is_ours

    @property
    def block(self) -> Block | None:
        """Return the block that is in force."""
        return next((block for block in self._blocks[-1:] if block.levels.is_in_force), None)

    @property
    def asked_limit(self) -> int | None:
        return self._blocks[-1].levels.asked if self._blocks else None

    def reach_of(self, function: object) -> Reach:
        """Return what a call can reach. A cell reaches all that a call in it does."""
        if self._blocks:
            return self._blocks[-1].reach
        return Reach(None if function is None else "function", {"function": function})

    @contextmanager
    def holding(
        self, subject: str, limit: int | None, namespace: Mapping[str, Any], reach: Reach, **facts: Any
    ) -> Iterator[Block]:
        """Hold a block of code under the limit.

        `subject` is "cell", "script" or "call". The outermost block's `facts` go into the crash log.
        """
        outer = self._blocks[-1] if self._blocks else None
        with ExitStack() as stack:
            if outer is None:
                self._revive_monitor()
                stack.callback(self._tidy)
                stack.enter_context(cap_exemptions.exempting(self))
                stack.enter_context(refusals.hearing(self._on_refusal))
                self._namespace, self._trimmed = namespace, 0.0
            stack.enter_context(self.paused())
            levels = Levels(self._data_cap, self._allowance, limit)
            block = Block(levels, reach, self._namespace, subject)
            if outer is None:
                self._limit = levels.limit
                facts = {"title": f"a {subject}", **facts}
                self._crash_log.begin(
                    baseline=levels.baseline, limit=levels.limit, largest=self._largest, **facts
                )
            self._blocks.append(block)
            try:
                levels.arm(reach.cap())
                yield block
            finally:
                self._blocks.remove(block)
                if self.is_ours:
                    levels.disarm()
                    block.close()

    def _revive_monitor(self) -> None:
        if not self._data_cap.wake_monitor():
            self._data_cap.close()
            self._data_cap = DataCap(self._crash_log.rise, detached=self._is_detached)

    def _tidy(self) -> None:
        if self.is_ours:
            self._data_cap.forget_own_calls()
            self._crash_log.end_cell()
            if self._is_detached:
                heap.give_back(self._limit)  # or what this cell has freed would count against the next
                self._list_largest()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._blocks:
            yield
            return
        self._pauses.append(block := self._blocks[-1])
        try:
            block.levels.disarm()
            yield
        finally:
            self._pauses.remove(block)
            if self.is_ours and self._blocks[-1:] == [block] and block not in self._pauses:
                block.levels.arm(block.reach.cap())

    def outcome(self, block: Block, error: BaseException | None) -> BaseException | None:
        """Return the error for a block to end with."""
        if not self.is_ours or (error is None and not block.has_news):
            return error
        if block.is_stopped and threading.active_count() > 1:
            self._wait_for_threads(block)
        with self.paused():
            return block.outcome(error)

    def _wait_for_threads(self, block: Block) -> None:
        """Wait for the block's threads to stop growing, since nothing would stop them once it has ended."""
        deadline = time.monotonic() + _THREAD_SECONDS
        while time.monotonic() < deadline:
            used = memory.resident(os.getpid())
            time.sleep(_QUIET_SECONDS)
            if memory.resident(os.getpid()) < used + MB and not self._data_cap.page.held_cap:
                return
            block.cancel_queued_tasks()
            if memory.resident(os.getpid()) < used + MB:
                return

    def uncapped(self) -> AbstractContextManager[None]:
        return self._data_cap.uncapped()

    def eased(self) -> AbstractContextManager[None]:
        return self._data_cap.eased()

    def room(self) -> float:
        return self._data_cap.room()

    def exempt_briefly(self) -> None:
        """Exempt from the cap a call whose end we do not hear of."""
        if self.is_ours:
            with self._data_cap.changing() as page:
                page.exempt_until = time.monotonic_ns() + _BRIEFLY_NANOSECONDS

    def on_library(self, name: str, *, is_called: bool) -> None:
        for block in self._blocks:
            if name not in block.reach.called:
                if is_called:
                    block.reach.called.add(name)
                block.levels.set_cap(block.reach.cap())

    def on_statement(self, code: CodeType) -> None:
        """Note the start of a statement, since IPython runs a cell one at a time."""
        if (block := self.block) and current() and is_cell(code.co_filename):
            line = min((line for _, _, line in code.co_lines() if line), default=0)
            self._crash_log.note_line(code.co_filename, line)
            began = time.thread_time()
            if (
                self._trimmed < _TRIMMING_SECONDS
                and self._data_cap.used() > _WORTH_TRIMMING * block.levels.limit
            ):
                # The last statement may have freed what this one is about to ask for.
                with self.uncapped():
                    heap.give_back(block.levels.limit)
                block.levels.renew()
                self._trimmed += time.thread_time() - began

    def _list_largest(self) -> None:
        used, began = self._data_cap.used(), time.monotonic()
        if abs(used - self._listed_size) > _WORTH_LISTING and began > self._list_after:
            self._largest = shortage.largest_text(self._namespace)
            self._listed_size, self._list_after = used, began + _LISTING_COSTS * (time.monotonic() - began)

    def _on_refusal(self, error: BaseException, frame: FrameType) -> None:
        if block := self.block:
            with self._data_cap.eased():
                block.on_refusal(error, frame)

    def _on_signal(self, _number: int, frame: FrameType | None) -> None:
        block = self.block
        if block is None or _is_busy(frame):
            return
        if self._data_cap.is_changing:  # nothing can be decided now, but no handler must slip by
            block.watch_handlers(frame)
            return
        with self._data_cap.eased():
            # A cap that stayed held for long would starve the kernel's own threads.
            self._data_cap.page.held_cap = 0
            if not (stack := block.running(frame)):
                return
            self._list_largest()
            own = [each for each in stack if frames.is_users(each)]
            self._crash_log.note_stack(
                [(each.f_code.co_filename, each.f_lineno) for each in own], self._largest
            )
            error = block.on_signal(stack)
        if error is not None:
            raise error

    def close(self) -> None:
        if not self.is_ours:
            return
        self._data_cap.close()
        # A signal that is still on its way would end the process, and ignoring it discards it.
        signal.signal(CHECK, signal.SIG_IGN)
        signal.signal(CHECK, self._usual_handler or signal.SIG_DFL)
        self._crash_log.close()


def _is_busy(frame: FrameType | None) -> bool:
    while frame is not None and frame.f_globals.get("__name__") not in _BUSY:
        frame = frame.f_back
    return frame is not None


@contextmanager
def guarding_memory(*, detached: bool = True) -> Iterator[MemoryGuard | None]:
    """Yield the guard, or None where the platform, the thread or a read-only disk does not allow one."""
    guard = current()
    if guard is None and IS_POSSIBLE and threading.current_thread() is threading.main_thread():
        try:
            _guards[:] = [guard := MemoryGuard(detached=detached)]
        except OSError as error:
            warnings.warn(
                f"memguard: only maps and known large calls are guarded, since {error}", stacklevel=3
            )
    if guard is None:
        yield None
        return
    guard.users += 1
    try:
        yield guard
    finally:
        guard.users -= 1
        if not guard.users:
            _guards.clear()
            guard.close()
