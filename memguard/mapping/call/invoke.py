"""Make one call of the user's function, with the arguments that datasets would add, and within its time."""

from __future__ import annotations

import asyncio
import functools
import inspect
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from memguard.core.arrow import lazy_rows
from memguard.core.arrow.generated import HeldRows
from memguard.core.arrow.stream_values import Storable
from memguard.core.errors import RowTimeout
from memguard.core.objects.footprints import footprint
from memguard.core.patching import patched
from memguard.core.process.cursor import ALLOWED, HALT
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.call.stream_rows import StreamCall

_SOONEST_ALARM = 1e-3  # a delay of 0 would turn the timer off
_TICK_SECONDS = 0.1
_DEFAULTS: dict[str, Callable[..., Any]] = {"map": lambda row: row, "filter": lambda row: True}
Result = TypeVar("Result")
_loops: dict[int, asyncio.AbstractEventLoop] = {}


class _Late(BaseException):
    """Ends a late call. It is no Exception, so that the function's own `except Exception` lets it pass."""


def _error(seconds: float) -> RowTimeout:
    return RowTimeout(f"took longer than the {seconds:g} s that row_timeout allows")


def _ring(*_: object) -> None:
    raise _Late


def within(seconds: float, work: Callable[[], Any]) -> Any:
    """Ends a call that passes `row_timeout`. A worker that the alarm cannot reach is killed by its parent."""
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


@dataclass
class WritePoints:
    """Says where a task that runs as written ends, if that is before plain `map`'s next write.

    `Dataset.map` holds results until it writes, and stores each as it is by then. A function that keeps state may still
    be changing them, so only a lack of memory moves its write points.
    """

    room: float  # the RAM for the results that are held, and for writing them
    until: float  # on the monotonic clock: when to store the rows so far, if they could be resumed
    keeps_state: Callable[[], bool]
    on_tick: Callable[[], None] | None
    ran_short: bool = False

    def __post_init__(self) -> None:
        self._held, self._ticked_at = HeldRows(_size_of), time.monotonic()

    def hold(self, result: Any, *, is_first: bool) -> None:
        """Counts one more result. `is_first` says that a write has just emptied the buffer."""
        if is_first:
            self._held.size = 0
        self._held.add(result)

    def is_due(self) -> bool:
        if (now := time.monotonic()) - self._ticked_at > _TICK_SECONDS and self.on_tick:
            self._ticked_at = now
            self.on_tick()
        if now > self.until and self.keeps_state():
            self.until = math.inf
        self.ran_short |= self._held.outgrows(self.room)
        return self.ran_short or now > self.until


def _size_of(result: Any) -> int:
    return footprint(lazy_rows.values_of(result) if lazy_rows.is_lazy(result) else result)


@dataclass(frozen=True)
class TaskLimits:
    """This says how long a task may go on."""

    until: float = math.inf  # on the monotonic clock; it then ends at the next row or batch
    batch_seconds: float = math.inf  # what a batch may take beyond `row_timeout`, for its other rows
    write_points: WritePoints | None = None  # in place of `until`, for a function that runs as written
    heard: int = 0  # rows before this one have printed already, in a worker whose rows were thrown away


class Function:
    """Calls the user's function on one split's rows."""

    def __init__(self, call: MapCall, split: Split, cursor: memoryview, allowance: TaskLimits) -> None:
        self._split, self._cursor, self._allowance = split, cursor, allowance
        self._function = (
            call.function or _DEFAULTS["filter" if call.stream and call.stream.is_filter else call.kind]
        )
        self._keywords = call.arguments["fn_kwargs"] or {}
        self._batched, self._timeout = call.batched, call.row_timeout
        self._with_indices, self._with_rank = call.arguments["with_indices"], call.arguments["with_rank"]
        self._split_name = (split.name,) if call.arguments.get("with_split") else ()
        self._is_bare = not (self._with_indices or self._with_rank or self._split_name or self._timeout)
        self._stream = call.stream
        self._storable = Storable(
            for_a_map=True, features_are_named=bool(call.stream and call.stream.features)
        )
        self._turns = Turns()
        self.is_async = inspect.iscoroutinefunction(call.function)

    @property
    def direct(self) -> Callable[..., Any] | None:
        """Returns the function as a call of its inputs alone, if nothing else has to be done around it."""
        if not self._is_bare or self._stream is not None:
            return None
        return functools.partial(self._function, **self._keywords) if self._keywords else self._function

    def is_time_to_stop(self) -> bool:
        if self._cursor[HALT]:
            return True
        points = self._allowance.write_points
        return time.monotonic() > self._allowance.until if points is None else points.is_due()

    def __call__(self, inputs: Sequence[Any], rows: Any) -> Any:
        """Calls the function. `rows` is one row's number, or those of a batch."""
        if self._stream is not None:
            return self._on_stream(
                StreamCall(
                    self._stream, self._split.features, inputs[0], self._storable, batched=self._batched
                ),
                rows,
            )
        if self._is_bare:
            return self._function(*inputs, **self._keywords)
        return self._with_extras(inputs, rows)

    def _on_stream(self, call: StreamCall, rows: Any) -> Any:
        answer = self._with_extras(call.arguments, rows)

        async def once_answered() -> Any:
            return call.result(await answer)

        return once_answered() if self.is_async else call.result(answer)

    def _with_extras(self, inputs: Sequence[Any], rows: Any) -> Any:
        added: list[Any] = []
        if self._with_indices:
            offset = self._split.offset
            added.append([row + offset for row in rows] if self._batched else rows + offset)
        if self._with_rank:
            added.append(self._split.rank_of(rows[0] if self._batched else rows))
        work = functools.partial(self._function, *inputs, *added, *self._split_name, **self._keywords)
        if self._timeout is None:
            return work()
        others = (len(rows) - 1) * self._timeout if self._batched else 0
        seconds = self._timeout + min(others, self._allowance.batch_seconds)
        if self.is_async:
            return self._turns.within(seconds, work())
        self._cursor[ALLOWED] = math.ceil(1000 * seconds)
        return within(seconds, work)


@contextmanager
def on_lasting_loop() -> Iterator[None]:
    """Has datasets use one event loop for good, since a semaphore or a session stays tied to its first."""

    def lasting(original: Any) -> Any:
        if os.getpid() not in _loops:
            _loops[os.getpid()] = original()
        return original() if _loops[os.getpid()].is_running() else _loops[os.getpid()]

    with patched(asyncio, "new_event_loop", lasting):
        yield


def beside_a_running_loop(work: Callable[[], Result]) -> Result:
    """Does the work on another thread if this one's loop is running, since datasets could not await there."""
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
