"""Follow a refusal out of the user's pools, and wind them down after a stop, since they would go on taking memory, or hang.

A thread pool has its queued tasks cancelled. No signal reaches another thread, and an asynchronous exception can hang
Python 3.11. So a task that has begun is left to end, or to be refused by the cap.
"""

from __future__ import annotations

import queue
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from memguard.core.guard import refusals
from memguard.core.guard.frames import stack_of

_POOLS = ("concurrent.futures.", "multiprocessing.pool", "multiprocess.pool")


def is_on_its_way(error: BaseException) -> bool:
    """Tell whether a thread is still raising the error, or a pool keeps it for whoever asks for the task's result."""
    # The thread moves on meanwhile, so its stages are looked at in the order in which it passes them.
    frames = (frame for top in sys._current_frames().values() for frame in stack_of(top)[0])
    if any(frame.f_globals is vars(refusals) for frame in frames):
        return True
    # Before Python 3.12 these are triples.
    handled = [each[1] if isinstance(each, tuple) else each for each in sys._current_exceptions().values()]
    if any(each is error for each in handled):
        return True
    entry = error.__traceback__
    return entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith(_POOLS)


def _queues() -> list[Any]:
    frames = [frame for top in sys._current_frames().values() for frame in stack_of(top)[0]]
    return [frame.f_locals["work_queue"] for frame in filter(_is_an_executors, frames)]


def busy_queues() -> list[Any]:
    """List the thread pools' queues that hold tasks.

    A pool that is at work when a cell begins belongs to an earlier one.
    """
    return [tasks for tasks in _queues() if tasks.qsize()]


def cancel_queued_tasks(spared: list[Any]) -> bool:
    """Return whether there were any."""
    return bool(sum(_cancel_queued(tasks) for tasks in _queues() if tasks not in spared))


def unlock_closing_pool(stack: list[FrameType]) -> None:
    """Free the queues of a process pool that is being terminated, since a killed worker may hold their locks."""
    for frame in stack:
        if frame.f_code.co_name != "_terminate_pool":
            continue
        for name, lock in (("inqueue", "_rlock"), ("outqueue", "_wlock")):
            with suppress(
                AttributeError, ValueError
            ):  # a pool of threads has no such lock, or nobody holds it
                getattr(frame.f_locals.get(name), lock).release()


def _is_an_executors(frame: FrameType) -> bool:
    return (
        frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == "concurrent.futures.thread"
    )


def _cancel_queued(tasks: Any) -> bool:
    """Do as `shutdown(cancel_futures=True)` does, but leave the executor usable."""
    items = []
    with suppress(queue.Empty):
        while True:
            items.append(tasks.get_nowait())
    for item in items:
        if item is None:  # its workers' call to leave
            tasks.put(None)
        elif item.future.cancel():
            item.future.set_running_or_notify_cancel()
    return any(items)
