"""Stop the threads that go on taking memory after the main one has been stopped. No signal reaches them."""

from __future__ import annotations

import ctypes
import queue
import sys
import threading
from contextlib import suppress
from types import FrameType

from memguard.guards.memory.frames import is_users, stack_of


def living() -> frozenset[int]:
    return frozenset(sys._current_frames())


def stop_threads(older: frozenset[int]) -> bool:
    """End what the user's code is doing in each executor, and in each thread but the `older`. True if there was any."""
    has_stopped = False
    for thread, frame in sys._current_frames().items():
        stack = stack_of(frame)[0]
        worker = next(filter(_is_an_executors, stack), None)
        if thread == threading.get_ident() or (thread in older and worker is None):
            continue
        if worker is not None:
            has_stopped |= _cancel_queued(worker)
        if any(map(is_users, stack)):
            # A thread ends quietly on this one error, and `except Exception` lets it pass.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
            has_stopped = True
    return has_stopped


def _is_an_executors(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == "concurrent.futures.thread"
    )


def _cancel_queued(worker: FrameType) -> bool:
    """As `shutdown(cancel_futures=True)` does, but the executor can be used again."""
    tasks, items = worker.f_locals["work_queue"], []
    with suppress(queue.Empty):
        while True:
            items.append(tasks.get_nowait())
    for item in items:
        if item is None:  # its workers' call to leave
            tasks.put(None)
        elif item.future.cancel():
            item.future.set_running_or_notify_cancel()
    return any(items)
