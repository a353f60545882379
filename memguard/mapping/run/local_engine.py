"""Run tasks on this machine: in worker processes, or in the kernel itself where the policy says so."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from memguard.core.arrow import lazy_rows
from memguard.core.errors import MemGuardError
from memguard.core.machine import Machine
from memguard.core.process import seal
from memguard.core.process.child import start_method
from memguard.core.process.inline import Inline
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Request, Workers, request
from memguard.forecast.sampling import Sample
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.call.plain import in_the_kernel
from memguard.mapping.function.policy import Terms, Traits, why_not_in_workers
from memguard.mapping.plan.plan import Planned, plan
from memguard.mapping.plan.schedule import Budget
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.profile.observer import Observer
from memguard.mapping.run.context import Context
from memguard.mapping.run.tasks import Outcome, Task
from memguard.mapping.run.worker import Worker

_OBSERVED_TASKS = 4


class ObservedWorker(Worker):
    """Records what its first rows hand to tokenizers and extractors, since a small job has no probe."""

    def __init__(self, file: Path, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._file, self._tasks_left = file, _OBSERVED_TASKS

    def run(self, task: Task, folder: Path) -> Outcome:
        self._tasks_left -= 1
        if self._tasks_left < 0:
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
    """Runs tasks in this machine's processes."""

    shares_memory = True
    most_task_bytes = math.inf

    def __init__(self, *, only_workers: bool = False, only_kernel: bool = False) -> None:
        self.terms = Terms(
            only_kernel=only_kernel,
            named_workers=only_workers,
            quick_workers=start_method() == "fork" and not only_kernel,
            seals=seal.is_possible(),
        )

    def plan(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
        return plan(call, profile, machine, budget)

    def refuse(self, traits: Traits) -> None:
        if self.terms.named_workers and (why := why_not_in_workers(traits, self.terms)):
            raise MemGuardError(
                f'The function {why}, so it cannot run in workers. Leave out engine="workers".'
            )

    def workers(self, context: Context, on_tick: Callable[[str], None]) -> Workers:
        if (kept := context.idle_pool) is not None:
            kept.on_tick = on_tick
            kept.update(request(Worker.go_on_with, context.call.splits, context.call.stream))
            context.idle_pool = None
            return kept
        policy, threads = context.policy, context.schedule.threads
        arguments = (context.call, context.traits, policy, context.skip_errors, context.folders)
        worker = (
            Worker(*arguments)
            if context.observations is None
            else ObservedWorker(context.observations, *arguments)
        )
        if policy.in_kernel:
            inline = in_the_kernel(
                worker, context.meter, on_tick, frees_gpu=context.traits.on_gpu and policy.is_pure
            )
            # A cycle would keep each segment of a stream until the next collection.
            worker.on_tick = partial(Inline.tick, weakref.proxy(inline))
            return inline
        lazy_rows.usable()  # once here, and not in every fork
        setup = Setup(
            threads,
            sealed=policy.is_pure,
            folders=context.folders,
            may_import=True,
            shared_imports=context.traits.shared_imports,
            parallel_tokenizers=threads > 1,
            like_datasets=policy.in_plain_processes,
        )
        pool = Pool(worker, setup, context.meter, on_tick)
        pool.lane_of = partial(_lane_of, context)
        return pool

    def helper(self, server: Any, setup: Setup, meter: Meter) -> Workers:
        if self.terms.only_kernel and not setup.sealed:
            return Inline(server, meter, lambda _: None)
        return Pool(server, replace(setup, fresh=self.terms.only_kernel), meter, lambda _: None)

    def worker_room(self, context: Context) -> float:
        return context.meter.headroom / context.pace.workers
