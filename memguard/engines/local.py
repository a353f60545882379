"""The engine for this machine: worker processes, or the kernel itself where the policy says so."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from memguard.call import MapCall
from memguard.calling.host import Host
from memguard.calling.plain import Caller
from memguard.errors import MemGuardError
from memguard.machine import Machine
from memguard.planning.plan import Planned, plan
from memguard.profiling.observer import Observer
from memguard.profiling.sampling import Sample
from memguard.records.policy import Terms, policy_for
from memguard.records.profile import Profile
from memguard.records.schedule import Budget
from memguard.records.traits import Traits
from memguard.running.context import Context
from memguard.running.tasks import Outcome, Task
from memguard.running.worker import Worker
from memguard.sandbox.child import start_method
from memguard.sandbox.inline import Inline
from memguard.sandbox.pool import Pool
from memguard.sandbox.serve import Setup
from memguard.sandbox.watchdog import Watchdog
from memguard.sandbox.workers import Request, Workers
from memguard.tables import lazy_rows

_OBSERVED_TASKS = 4


class ObservedWorker(Worker):
    """Records what its first rows hand to tokenizers and extractors, since a small job has no probe."""

    def __init__(self, file: Path, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._file, self._tasks_left = file, _OBSERVED_TASKS

    def run(self, task: Task, folder: Path) -> Outcome:
        self._tasks_left -= 1
        if self._tasks_left < 0 or task.recast or task.checks:
            return super().run(task, folder)
        sample, dataset = (
            Sample(task.split, range(task.start, task.stop)),
            self.call.splits[task.split].dataset,
        )
        with Observer(self._file, dataset, sample, self.cursor, self.call.batched).watching():
            return super().run(task, folder)


def _lane_of(context: Context, request: Request[Any]) -> int | None:
    task = next((each for each in request.arguments if isinstance(each, Task)), None)
    return None if task is None else context.lane_of(task.split, task.start)


class LocalEngine:
    shares_memory = True
    most_task_bytes = math.inf

    def __init__(self, *, only_workers: bool = False, only_kernel: bool = False) -> None:
        self.terms = Terms(
            only_kernel=only_kernel,
            named_workers=only_workers,
            quick_workers=start_method() == "fork" and not only_kernel,
        )

    def plan(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
        return plan(call, profile, machine, budget)

    def refuse(self, traits: Traits) -> None:
        if self.terms.named_workers and (why := policy_for(traits, self.terms).why_kernel):
            raise MemGuardError(
                f'The function {why}, so it cannot run in workers. Leave out engine="workers".'
            )

    def workers(self, context: Context, on_tick: Callable[[str], None]) -> Workers:
        policy, threads = context.policy, context.schedule.threads
        worker = Worker(context.call, context.traits, policy, context.skip_errors)
        if context.observations is not None:
            worker = ObservedWorker(
                context.observations, context.call, context.traits, policy, context.skip_errors
            )
        if policy.in_kernel:
            return Inline(
                worker,
                context.watchdog,
                on_tick,
                Caller.is_async(context.call),
                frees_gpu=context.traits.on_gpu,
            )
        lazy_rows.usable()  # once here, and not in every fork
        setup = Setup(threads, guarded=not policy.once, parallel_tokenizers=threads > 1, fresh=policy.fresh)
        pool = Pool(worker, replace(setup, devices=context.schedule.devices), context.watchdog, on_tick)
        pool.lane_of = partial(_lane_of, context)
        return pool

    def helper(self, server: Any, watchdog: Watchdog) -> Workers:
        if self.terms.only_kernel:
            return Inline(server, watchdog, lambda _: None, is_async=False)
        return Pool(server, Setup(1, guarded=isinstance(server, Host)), watchdog, lambda _: None)

    def worker_room(self, context: Context) -> float:
        return context.watchdog.headroom / context.pace.workers
