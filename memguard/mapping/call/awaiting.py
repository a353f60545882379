"""Run async functions on one event loop for the life of the process."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from memguard.core.patching import patched

Result = TypeVar("Result")

_loops: dict[int, asyncio.AbstractEventLoop] = {}


@contextmanager
def on_lasting_loop() -> Iterator[None]:
    """datasets makes a loop for each call, but a semaphore or a session stays tied to its first."""

    def lasting(original: Any) -> Any:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = original()
        return original() if _loops[os.getpid()].is_running() else _loops[os.getpid()]

    with patched(asyncio, "new_event_loop", lasting):
        yield


def beside_a_running_loop(work: Callable[[], Result]) -> Result:
    """datasets cannot run an async function on a thread whose loop is running, unless nest_asyncio allows that."""
    running = asyncio._get_running_loop()
    if running is None or getattr(running, "_nest_patched", False):
        return work()
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work)
        try:
            return result.result()
        finally:
            if not result.done() and (loop := _loops.get(os.getpid())):  # this thread was interrupted
                loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(loop)])
