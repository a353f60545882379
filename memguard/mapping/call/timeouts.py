"""End a call of the function that passes `row_timeout`. Its parent kills a worker that this cannot reach."""

from __future__ import annotations

import asyncio
import signal
import threading
import time
from collections.abc import Awaitable, Callable
from typing import Any

from memguard.core.errors import RowTimeout

_SOONEST_ALARM = 1e-3  # a delay of 0 would turn the timer off


class _Late(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it pass."""


def _error(seconds: float) -> RowTimeout:
    return RowTimeout(f"took longer than the {seconds:g} s that row_timeout allows")


def _ring(*_: object) -> None:
    raise _Late


def within(seconds: float, work: Callable[[], Any]) -> Any:
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return work()
    began, handler = time.monotonic(), signal.signal(signal.SIGALRM, _ring)
    pending, interval = signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        try:
            result = work()
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
    except _Late as late:
        raise _error(seconds).with_traceback(late.__traceback__) from None
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_DFL if handler is None else handler)
        if pending:  # the user's own alarm
            signal.setitimer(
                signal.ITIMER_REAL, max(pending - (time.monotonic() - began), _SOONEST_ALARM), interval
            )
    if time.monotonic() - began > seconds:  # a bare `except` swallowed the alarm
        raise _error(seconds)
    return result


class Turns:
    """Times async calls. A thousand start at once, and most may only wait their turn at a semaphore.

    So a call's time runs from when all earlier ones have ended.
    """

    def __init__(self) -> None:
        self._latest: asyncio.Future[None] | None = None

    async def within(self, seconds: float, work: Awaitable[Any]) -> Any:
        earlier, task = self._latest, asyncio.ensure_future(work)
        self._latest = mine = asyncio.get_running_loop().create_future()
        try:
            if earlier is not None:
                await asyncio.wait([task, earlier], return_when=asyncio.FIRST_COMPLETED)
            if not (await asyncio.wait([task], timeout=seconds))[0]:
                raise _error(seconds)
            return task.result()
        finally:
            task.cancel()
            if earlier is None or earlier.done():
                mine.set_result(None)
            else:
                earlier.add_done_callback(lambda _: mine.set_result(None))
