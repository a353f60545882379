"""Hand requests to child processes, each of which holds a copy of one server and runs one request at a time.

    kernel                                    child
      fork, or start an interpreter  ----->   cut its ties to the kernel; seal itself; server.begin(cursor)
      request(Server.method, ...)    ----->   the method runs
      Reply(value or Failure)        <-----   the pickled result
      reads the cursor, sets HALT    <---->   the cursor is a shared page with the rows of the current call

Every request gets one reply. If the child dies or is stopped, the kernel makes the Failure, and the cursor gives the rows.
"""

from __future__ import annotations

import itertools
import math
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from memguard.core import clock
from memguard.core.log import log
from memguard.core.process import cleanup, failure, imports, native, seal
from memguard.core.process.child import (
    SERVER_FILE,
    Child,
    plain_start_method,
    ship_server,
    start_method,
    wait_for,
)
from memguard.core.process.cursor import DONE, HALT, INSIDE, START, STOP
from memguard.core.process.failure import Cause, Failure, located
from memguard.core.process.meter import Meter
from memguard.core.process.pool_limit import PoolLimit
from memguard.core.process.reasons import Reason
from memguard.core.process.serve import Setup, SharedImports
from memguard.core.process.stalls import StallWatch
from memguard.core.process.workers import LongCall, Reply, Request, Result
from memguard.core.units import size_text

_TICK_SECONDS = 0.1
_PROBE_POLL_SECONDS = 0.004  # a probe's peak comes from these polls
_STALL_CHECK_SECONDS = 1.0


class Pool:
    """A pool starts a child whenever a request finds none idle. `on_tick` gets what the children have printed."""

    def __init__(self, server: Any, setup: Setup, meter: Meter, on_tick: Callable[[str], None]) -> None:
        self._server = server
        self._meter = meter
        self.on_tick = on_tick
        self._folder = Path(tempfile.mkdtemp(prefix="memguard-"))
        self._numbers = itertools.count()
        self._children: dict[Child, StallWatch] = {}
        self._replies: list[Reply[Any]] = []
        self._printed = ""
        self._limit = PoolLimit(meter)
        self._read_at = self._ticked_at = self._stalls_checked_at = time.monotonic()
        self.setup = setup
        self.patience: float | None = None  # how long a child may idle
        # For requests that need one child.
        self.lane_of: Callable[[Request[Any]], int | None] = lambda _: None
        self._waiting: list[tuple[object, Request[Any]]] = []  # those, while it is busy
        cleanup.pool_opened(self.close)

    def _working(self) -> list[Child]:
        return [child for child in self._children if child.ticket is not None]

    @property
    def busy(self) -> int:
        return len(self._working()) + len(self._replies) + len(self._waiting)

    @property
    def size(self) -> int:
        return len(self._children)

    def rows_in_flight(self) -> int:
        return sum(child.cursor[DONE] for child in self._working())

    def seconds_queued(self) -> float:
        """Return the longest that any child has waited for a CPU."""
        return max((clock.queued(child.pid) for child in self._children), default=0)

    @property
    def forks(self) -> bool:
        if self.setup.like_datasets:
            return plain_start_method() == "fork"
        return start_method() == "fork" and not self.setup.fresh

    @property
    def _spawns(self) -> bool:
        return not (self.forks or self.setup.like_datasets)

    def longest_call(self) -> LongCall | None:
        calls = [
            LongCall(self._children[child].seconds_on_this_call(), child.cursor[START], child.cursor[STOP])
            for child in self._working()
            if child.cursor[INSIDE]
        ]
        return max(calls, default=None)

    def submit(self, ticket: object, request: Request[Any], unlike: Any = None) -> None:
        lane = self.lane_of(request)
        able = [child for child in self._children if lane in (None, child.lane)]
        idle = [child for child in able if child.ticket is None]
        child = min(idle, key=lambda child: child is unlike, default=None)
        if child is None and able and lane is not None:
            self._waiting.append((ticket, request))
        elif child is None and self._spawns and (reason := ship_server(self._server, self._folder)):
            self._replies.append(Reply(ticket, Failure.because(reason), 0.0))
        else:
            (child or self._start(lane)).ask(ticket, request)

    def call(self, request: Request[Result], timeout: float | None = None) -> Reply[Result]:
        self.submit(request, request)
        return self.wait(timeout)[0]

    def update(self, request: Request[None]) -> None:
        """Change the server, here and in each child. All must be idle, and one that fails is dropped."""
        request.answer(self._server)
        (self._folder / SERVER_FILE).unlink(missing_ok=True)
        for child in self._children:
            child.ask(request, request)
        while self.busy:
            for reply in self.wait():
                if isinstance(reply.value, Failure):
                    self.retire(reply.worker)

    def wait(self, timeout: float | None = None) -> list[Reply[Any]]:
        """Watch until a request ends, in whatever way."""
        while not self._replies:
            self._poll(timeout)
            self._tick()
        replies, self._replies = self._replies, []
        return replies

    def ready(self, *, measures: bool = False) -> list[Reply[Any]]:
        """Return the replies that have come, after one poll. One that `measures` is as brief as a probe's."""
        if not self._replies:
            self._poll(math.inf if measures else None)
            self._tick()
        replies, self._replies = self._replies, []
        return replies

    def halt(self, seconds: float) -> list[Reply[Any]]:
        self._waiting = []
        for child in self._working():
            child.cursor[HALT] = 1
        until = time.monotonic() + seconds
        while self._working() and time.monotonic() < until:
            self._poll(None)
        replies, self._replies = self._replies, []
        return replies

    def _poll(self, timeout: float | None) -> None:
        """Wait briefly for the children, and read the meter when that is due. Only a probe has a `timeout`."""
        link, pause = self._limit.link, self._limit.poll_seconds
        seconds = _PROBE_POLL_SECONDS if timeout else pause
        ready = wait_for(self._working(), [link] if link else [], seconds, self._on_effect)
        # A probe's polls, and replies from many workers, come far more often than the whole tree has to be read.
        is_due = self._meter.is_near if timeout else not ready
        is_due = is_due or link in ready or time.monotonic() - self._read_at > pause
        for child in self._working():
            if is_due or timeout or child.connection in ready:
                child.note_peaks()
            if child.connection in ready:
                self._receive(child)
            elif timeout is not None and time.monotonic() - child.asked_at > timeout:
                self._stop(child, Cause.TIMEOUT, f"took more than {timeout:.0f} s")
        if link in ready:
            self._limit.hear()
        if is_due:
            if self._meter.is_over():
                self._stop_largest()
            self._read_at = time.monotonic()
        self._tell_monitor()
        waiting, self._waiting = self._waiting, []
        for ticket, request in waiting:
            self.submit(ticket, request)

    def _on_effect(self, child: Child, reason: Reason) -> None:
        log.debug("the seal stopped worker %d, which %s", child.pid, reason)
        self.retire(child)
        may_import = self.setup.may_import and self.forks
        if (
            may_import
            and child.request is not None
            and imports.finish_in_the_kernel(
                child.folder, child.started_at, only_libraries=self.setup.only_libraries
            )
        ):
            self.submit(child.ticket, child.request)
        else:
            self._answer(child, Failure.because(reason))

    def _take_over_imports(self) -> None:
        """Do a function's slow import once, in the kernel, and give its request to a fork that inherits the module."""
        shared = self.setup.shared_imports
        if shared is SharedImports.NONE:
            return
        for child in self._working():
            name = imports.slow_import(child.folder, only_parts=shared is SharedImports.PARTS)
            if name and child.cursor[INSIDE] and child.request is not None:
                self.retire(child)
                imports.import_for_forks(name)
                self.submit(child.ticket, child.request)

    def _tell_monitor(self) -> None:
        self._limit.tell([child.pid for child in self._children])

    def retire(self, child: Child | None) -> None:
        if child is not None and child in self._children:
            child.let_finish()
            self._end([child])

    def _end(self, children: list[Child], *, waits: bool = True) -> None:
        for child in children:
            child.kill()
        if not waits:
            cleanup.reap_later(children)
        for child in children:
            if waits:
                child.wait()
            self._printed += child.read_output()
            child.close()
            del self._children[child]
            self._meter.forks.pop(child.pid, None)
            self._meter.is_outdated = True
        if children and self._children:
            self._meter.refresh()
        self._tell_monitor()

    def own_memory(self) -> int:
        """Return what the children hold beyond the kernel's pages."""
        self._meter.refresh()
        found = (self._meter.readings.get(pid) for child in self._children for pid in child.family())
        return sum(reading.own or reading.share for reading in found if reading is not None)

    def growth(self) -> int:
        """Return the highest that any child has reached in its latest request."""
        return max((child.peak for child in self._children), default=0)

    def retire_idle(self, keep: int = 0) -> None:
        for child in [child for child in self._children if child.ticket is None]:
            if self.size > keep:
                self.retire(child)

    def reset(self) -> None:
        """Drop every child, and whatever it was doing."""
        self._end(list(self._children))
        self._replies, self._waiting = [], []

    def close(self, *, in_haste: bool = False) -> None:
        """End the children. `in_haste` is for children that hold nothing but RAM, which need not be free at once."""
        with cleanup.interrupts_postponed():  # no one would close it again
            if in_haste and self.forks and not self.busy and not self._meter.is_near:
                self._end(list(self._children), waits=False)
            self.reset()
            self._limit.close()
            shutil.rmtree(self._folder, ignore_errors=True)
            cleanup.pool_closed(self.close)
        self.on_tick(self._printed)

    def _start(self, lane: int | None) -> Child:
        if lane is None:
            lane = min(set(range(self.size + 1)) - {child.lane for child in self._children})
        # A process can have only one listener, so a sealed child's own children stay under its seal.
        setup = replace(self.setup, has_listener=self.setup.sealed and seal.is_possible() and not seal.is_on)
        if setup.has_listener:
            seal.prepared_filter()
        with cleanup.interrupts_postponed():
            self._limit.connect()
            child = Child(self._folder / str(next(self._numbers)), setup)
            child.lane, self._children[child] = lane, StallWatch(child)
            native.trim_heap()
            if setup.like_datasets:
                child.start_like_datasets(self._server)
            elif self.forks:
                child.fork(self._server)
            else:
                child.spawn()
            if self.forks:
                self._meter.add_fork(child.pid, child.inherited)
            else:
                self._meter.refresh()
        self._tell_monitor()
        self._limit.await_monitor()
        return child

    def _receive(self, child: Child) -> None:
        try:
            value = pickle.loads(child.connection.recv_bytes())
        except (EOFError, OSError):
            self._bury(child)
        else:
            self._answer(child, value)

    def _answer(self, child: Child, value: Any) -> None:
        if isinstance(value, Failure):
            value = located(value, child.cursor)
        seconds = time.monotonic() - child.asked_at
        self._replies.append(Reply(child.ticket, value, seconds, child.peak, child.growth(), child))
        child.ticket = None

    def _bury(self, child: Child) -> None:
        self.retire(child)
        peak = self._meter.baseline + child.peak
        code = child.exit_code or 0
        log.debug("worker %d ended with code %d", child.pid, code)
        self._answer(child, failure.from_exit(code, child.last_words, peak, self._meter.limit))

    def _stop(self, child: Child, cause: Cause, detail: str) -> None:
        log.debug("stopped worker %d, which %s", child.pid, detail)
        self.retire(child)
        self._answer(child, Failure(cause, detail, worker_lost=True))

    def _stop_largest(self) -> None:
        used, limit = size_text(self._meter.used), size_text(self._meter.limit)
        if working := self._working():
            detail = f"was stopped with SIGKILL at a peak of {used}, on its way past the limit of {limit}"
            self._stop(
                max(working, key=lambda child: self._meter.held_by(child.family())), Cause.MEMORY, detail
            )

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self._ticked_at < _TICK_SECONDS:
            return
        self._ticked_at = now
        if self.setup.may_import and self.forks and not self._meter.is_near:
            self._take_over_imports()
        if now - self._stalls_checked_at > _STALL_CHECK_SECONDS:
            self._stalls_checked_at = now
            for child in self._working():
                if child.has_exited() and not child.connection.poll():
                    self._bury(child)
                elif found := self._children[child].check(self.patience, may_wait=not self.setup.sealed):
                    self._stop(child, *found)
        self.flush()

    def flush(self) -> None:
        printed, self._printed = self._printed, ""
        self.on_tick(printed + "".join(child.read_output() for child in self._children))
