"""Answer a pool's requests in the kernel itself, for work that has to run there."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import datasets

from memguard.core.machine import cuda, memory
from memguard.core.patching import guarded_call
from memguard.core.process import cursor
from memguard.core.process.child import Child
from memguard.core.process.failure import Cause, Failure, from_exception, located
from memguard.core.process.meter import Meter
from memguard.core.process.reasons import NotPure
from memguard.core.process.workers import Reply, Request, Result


class Inline:
    size = 1

    def __init__(
        self,
        server: Any,
        meter: Meter,
        on_tick: Callable[[str], None],
        *,
        around: Callable[[Callable[[], Any]], Any] = lambda work: work(),
        frees_gpu: bool = False,
    ) -> None:
        """`around` does the work of each request, on another thread if need be."""
        self._server = server
        self._meter = meter
        self._on_tick = on_tick
        self._around, self._frees_gpu = around, frees_gpu
        self._thread = threading.get_ident()
        self._cursor = cursor.open_cursor()
        self._replies: list[Reply[Any]] = []
        self._began_with = memory.resident(os.getpid())
        self.patience: float | None = None
        server.begin(self._cursor)

    @property
    def busy(self) -> int:
        return len(self._replies)

    def rows_in_flight(self) -> int:
        return self._cursor[cursor.DONE]

    def tick(self) -> None:
        """Take a reading, and let the display draw.

        The server calls this between rows. Only the caller's own thread may draw.
        """
        if threading.get_ident() == self._thread:
            self._meter.is_over()
            self._on_tick("")

    def longest_call(self) -> None:
        """Return None, since a call in the kernel cannot be watched from the kernel."""

    def submit(self, ticket: object, request: Request[Any], unlike: Any = None) -> None:
        cursor.clear(self._cursor)
        memory.reset_peak()
        began = time.monotonic()
        try:
            value = self._around(partial(self._run, request))
        except (Exception, NotPure) as error:
            value = located(from_exception(error), self._cursor)
        cursor.clear(self._cursor)
        failure = getattr(value, "failure", value)
        if isinstance(failure, Failure) and failure.cause is Cause.GPU_MEMORY:
            cuda.release()
        peak = max(memory.own_peak() - self._began_with, 0)
        self._meter.peak = max(self._meter.peak, self._meter.baseline + peak)
        kept = memory.resident(os.getpid()) - self._began_with
        self._replies.append(Reply(ticket, value, time.monotonic() - began, peak, kept))

    def _run(self, request: Request[Any]) -> Any:
        with guarded_call(), _no_progress_bars():
            return request.answer(self._server)

    def call(self, request: Request[Result], timeout: float | None = None) -> Reply[Result]:
        self.submit(request, request)
        return self.wait()[0]

    def wait(self, timeout: float | None = None) -> list[Reply[Any]]:
        self._meter.is_over()
        replies, self._replies = self._replies, []
        self._on_tick("")
        return replies

    def halt(self, seconds: float) -> list[Reply[Any]]:
        replies, self._replies = self._replies, []
        return replies

    def retire(self, child: Child | None) -> None:
        """Do nothing, since there is no process to end."""

    def retire_idle(self, keep: int = 0) -> None:
        """Do nothing, since there is no process to end."""

    def reset(self) -> None:
        self._replies = []

    def close(self) -> None:
        self.reset()
        if self._frees_gpu:
            cuda.release()


@contextmanager
def _no_progress_bars() -> Iterator[None]:
    shown = not datasets.are_progress_bars_disabled()
    if shown:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            datasets.enable_progress_bars()
