"""Run async functions on one event loop for the life of the process."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Awaitable
from typing import Any

_loops: dict[int, asyncio.AbstractEventLoop] = {}


async def on_lasting_loop(work: Awaitable[Any]) -> Any:
    """datasets makes a loop for each call, but a semaphore or a session stays tied to its first."""
    if os.getpid() not in _loops:
        _loops[os.getpid()] = loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="memguard-async", daemon=True).start()
    result, error = await asyncio.wrap_future(
        asyncio.run_coroutine_threadsafe(_caught(work), _loops[os.getpid()])
    )
    if error is not None:
        raise error
    return result


async def _caught(work: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """Crossing threads as an exception would change some errors' types."""
    try:
        return await work, None
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        return None, error
