"""Hand tasks to Ray's workers. A task waits here until a worker is ready, so none waits on a lost node."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from memguard.core.errors import MemGuardError
from memguard.core.process.failure import Cause, Failure, cause_of
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Reply, Request, Result
from memguard.core.units import count_text, size_text
from memguard.mapping.ray import wire
from memguard.mapping.ray.actor import RayWorker
from memguard.mapping.ray.wire import Answer, TaskRows
from memguard.mapping.run.context import Context
from memguard.mapping.run.tasks import Conversion, Outcome, Task

_TICK_SECONDS = 0.1
_LONG_WAIT_SECONDS = 20
_MOST_FAILED_STARTS = 3
_CLOSING_SECONDS = 3  # for an actor to delete its files
_ROOM_OVER_PEAK = 1.4  # a worker is stopped short of its room, and peaks vary


@dataclass(frozen=True)
class _Order:
    """An order is a request that has been submitted."""

    ticket: object
    request: Request[Any]  # of a task, and a folder on this machine
    unlike: Any = None

    @property
    def task(self) -> Task:
        return self.request.arguments[0]

    @property
    def alone(self) -> bool:
        return self.task.alone


@dataclass(eq=False)
class _Actor:
    """This records one actor, and what it is doing."""

    handle: Any
    room: int
    awaited: Any  # its loading, or the answer to `order`; None while idle
    order: _Order | None = None
    node: str = ""


class Actors:
    """Starts actors as requests need them, and sends each request with its rows."""

    def __init__(self, context: Context, on_tick: Callable[[str], None]) -> None:
        assert context.schedule.claim is not None
        self._context, self._on_tick = context, on_tick
        self._claim = context.schedule.claim
        if context.traits.on_gpu:
            self._claim = replace(self._claim, gpus=1)
        if self._claim.gpus and not ray.cluster_resources().get("GPU"):
            raise MemGuardError(
                "The function uses CUDA, or has a gpu_memory_limit, but no node of the Ray cluster has a GPU."
            )
        self._packed = ray.put(wire.pack_call(context.call))
        self._versions = wire.versions()
        self._actors: list[_Actor] = []
        self._queue: deque[_Order] = deque()
        self._failed_starts = 0
        self._worked_at = self._ticked_at = time.monotonic()
        self.patience: float | None = None

    @property
    def busy(self) -> int:
        return len(self._queue) + sum(actor.order is not None for actor in self._actors)

    @property
    def size(self) -> int:
        return sum(bool(actor.node) for actor in self._actors)

    def rows_in_flight(self) -> int:
        return 0

    def longest_call(self) -> None:
        """Returns None, since an actor's calls cannot be watched from here."""

    def submit(self, ticket: object, request: Request[Any], unlike: Any = None) -> None:
        self._queue.append(_Order(ticket, request, unlike))
        self._dispatch()

    def call(self, request: Request[Result]) -> Reply[Result]:
        self.submit(request, request)
        return self.wait()[0]

    def wait(self) -> list[Reply[Any]]:
        while True:
            self._dispatch()
            awaited = {actor.awaited: actor for actor in self._actors if actor.awaited is not None}
            # Answers are fetched one at a time, so that this machine holds only one.
            ready, _ = ray.wait(list(awaited), timeout=_TICK_SECONDS, fetch_local=False)
            reply = None
            for actor in map(awaited.__getitem__, ready):
                if actor.order is None:
                    self._welcome(actor)
                else:
                    reply = self._receive(actor)
            self._tick()
            if reply is not None:
                return [reply]

    def halt(self, seconds: float) -> list[Reply[Any]]:
        """Waits for the tasks in hand. An actor takes one message at a time, so it cannot be asked to end one early."""
        self._queue.clear()
        awaited = {actor.awaited: actor for actor in self._actors if actor.order is not None}
        ready = ray.wait(list(awaited), num_returns=len(awaited), timeout=seconds)[0] if awaited else []
        return [self._receive(awaited[answer]) for answer in ready]

    def retire(self, child: Any) -> None:
        if child in self._actors:
            child.handle.refresh.remote()

    def retire_idle(self, keep: int = 0) -> None:
        spare = sorted(
            (actor for actor in self._actors if actor.order is None), key=lambda actor: bool(actor.node)
        )
        self._end(spare[: max(len(self._actors) - keep, 0)])

    def close(self) -> None:
        self._end(list(self._actors))

    def _end(self, actors: list[_Actor]) -> None:
        with suppress(RayError):
            if closing := [actor.handle.close.remote() for actor in actors if actor.node]:
                ray.wait(closing, num_returns=len(closing), timeout=_CLOSING_SECONDS)
        for actor in actors:
            self._actors.remove(actor)
            ray.kill(actor.handle)

    def _dispatch(self) -> None:
        room = self._claim.most_room if self._queue and self._queue[0].alone else self._claim.room
        if self._queue:  # a worker of another size would hold the resources that the right one waits for
            self._end([actor for actor in self._actors if actor.order is None and actor.room != room])
        for actor in sorted(
            self._actors, key=lambda actor: bool(self._queue) and actor is self._queue[0].unlike
        ):
            if self._queue and actor.awaited is None:
                actor.order = order = self._queue.popleft()
                actor.awaited = actor.handle.serve.remote(
                    self._rows(order.task), order.request.method, order.task, room, self.patience
                )
        while len(self._actors) < self.busy:
            self._start(room)

    def _start(self, room: int) -> None:
        context, claim = self._context, replace(self._claim, room=room)
        needs = {"num_cpus": claim.cpus, "num_gpus": claim.gpus, "memory": claim.memory}
        handle = ray.remote(RayWorker).options(**needs, scheduling_strategy="SPREAD").remote()
        setup = Setup(
            claim.cpus, sealed=context.policy.is_pure, may_import=True, parallel_tokenizers=claim.cpus > 1
        )
        loading = handle.load.remote(
            self._packed, context.traits, context.policy, context.skip_errors, setup, bool(claim.gpus)
        )
        self._actors.append(_Actor(handle, room, loading))

    def _rows(self, task: Task) -> TaskRows:
        if isinstance(task, Conversion):
            return TaskRows(task.split, task.start, np.fromfile(str(task.chunk.file), np.uint8), None)
        return wire.pack_rows(self._context.call, task.split, task.start, task.stop)

    def _welcome(self, actor: _Actor) -> None:
        try:
            actor.node, versions = ray.get(actor.awaited)
        except RayError as error:
            self._actors.remove(actor)
            self._failed_starts += 1
            if isinstance(error, RayTaskError) or self._failed_starts >= _MOST_FAILED_STARTS:
                raise MemGuardError(
                    f"A Ray worker could not load the function: {str(error).strip().splitlines()[-1]} Every node needs "
                    "ipymemguard and each module that the function imports; Ray's runtime_env can send them."
                ) from error
            return
        actor.awaited, self._failed_starts = None, 0
        for difference in wire.compare_versions(self._versions, versions, actor.node):
            self._context.change(difference, warn=True)

    def _receive(self, actor: _Actor) -> Reply[Any]:
        order, awaited = actor.order, actor.awaited
        assert order is not None
        actor.order = actor.awaited = None
        self._worked_at = time.monotonic()
        try:
            answer: Answer = ray.get(awaited)
        except RayTaskError as error:
            full = " Its temporary folder is full." if cause_of(error.cause) is Cause.DISK_FULL else ""
            raise MemGuardError(
                f"A worker on the Ray node {actor.node} failed.{full} {error.cause!r}"
            ) from error
        except RayError as error:
            self._actors.remove(actor)
            ray.kill(actor.handle)
            cause = Cause.MEMORY if isinstance(error, OutOfMemoryError) else Cause.CRASH
            detail = f"was lost on the Ray node {actor.node} ({type(error).__name__})"
            return Reply(order.ticket, Failure(cause, detail, worker_lost=True), 0.0)
        self._on_tick(answer.printed)
        if path := next(filter(os.path.isfile, answer.unopened), None):
            raise MemGuardError(
                f"The Ray node {actor.node} cannot open {path!r}, which exists here. Only the dataset's rows travel: "
                "put its files where every node sees them under the same absolute path, or store their bytes in it."
            )
        value = answer.value
        if isinstance(value, Outcome):
            value = wire.with_files(value, answer.files, order.request.arguments[-1])
            if order.alone and value.failure is None:  # what it needed is what later workers ask for
                room = min(max(self._claim.room, int(_ROOM_OVER_PEAK * answer.peak)), self._claim.most_room)
                self._claim = replace(self._claim, room=room)
        return Reply(order.ticket, value, answer.seconds, answer.peak, answer.kept, actor)

    def _tick(self) -> None:
        now, claim = time.monotonic(), self._claim
        if any(actor.order is not None for actor in self._actors):
            self._worked_at = now
        elif self._actors and now - self._worked_at > _LONG_WAIT_SECONDS:
            memory = size_text(claim.loaded + self._actors[0].room)
            self._context.notice(
                f"Waiting for Ray to start a worker with {count_text(claim.cpus, 'CPU')} and {memory}. "
                "Interrupt is safe at any time."
            )
        if now - self._ticked_at >= _TICK_SECONDS:
            self._ticked_at = now
            self._context.meter.is_over()
            self._on_tick("")
