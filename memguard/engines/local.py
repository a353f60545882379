"""The engine for this machine: worker processes, or the kernel itself where the policy says so."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from memguard.call import MapCall
from memguard.calling.plain import Caller
from memguard.errors import MemGuardError
from memguard.machine import Machine
from memguard.planning.plan import Planned, plan
from memguard.records.policy import Terms, policy_for
from memguard.records.profile import Profile
from memguard.records.schedule import Budget
from memguard.records.traits import Traits
from memguard.running.context import Context
from memguard.running.worker import Worker
from memguard.sandbox.inline import Inline
from memguard.sandbox.pool import Pool
from memguard.sandbox.serve import Setup
from memguard.sandbox.watchdog import Watchdog
from memguard.sandbox.workers import Workers


class LocalEngine:
    shares_memory = True
    most_task_bytes = math.inf

    def __init__(self, *, only_workers: bool = False, only_kernel: bool = False) -> None:
        self.terms = Terms(only_kernel=only_kernel, named_workers=only_workers)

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
        if policy.in_kernel:
            return Inline(worker, context.watchdog, on_tick, Caller.is_async(context.call))
        setup = Setup(threads, guarded=not policy.once, parallel_tokenizers=threads > 1, fresh=policy.fresh)
        return Pool(worker, setup, context.watchdog, on_tick)

    def helper(self, server: Any, watchdog: Watchdog) -> Workers:
        if self.terms.only_kernel:
            return Inline(server, watchdog, lambda _: None, is_async=False)
        return Pool(server, Setup(1, guarded=False), watchdog, lambda _: None)

    def worker_room(self, context: Context) -> float:
        return context.watchdog.headroom / context.pace.workers
