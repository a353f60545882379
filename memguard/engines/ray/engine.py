"""The engine for a Ray cluster. It never starts one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard.call import MapCall
from memguard.engines.local import LocalEngine
from memguard.engines.ray.cluster import LOCALLY, connect
from memguard.errors import MemGuardError
from memguard.machine import Machine
from memguard.planning.placement import plan_cluster
from memguard.planning.plan import Planned, plan
from memguard.records.policy import Terms, why_not_in_workers
from memguard.records.profile import Profile
from memguard.records.schedule import Budget
from memguard.records.traits import Traits
from memguard.running.context import Context
from memguard.sandbox import seal
from memguard.sandbox.serve import Setup
from memguard.sandbox.watchdog import Watchdog
from memguard.sandbox.workers import Workers
from memguard.units import MB


class RayEngine:
    shares_memory = False
    most_task_bytes: float = 32 * MB  # the kernel holds a task's rows while it sends them

    def __init__(self) -> None:
        self.terms = Terms(named_workers=True, gpu_workers=True, seals=seal.is_possible())
        self._nodes = connect()

    def plan(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
        planned = plan(call, profile, machine, budget)
        if profile.is_fatal:
            return planned
        schedule, tuned = plan_cluster(planned.call, planned.profile, machine, budget, self._nodes)
        return replace(
            planned, schedule=schedule, tuned=tuned, room=schedule.claim.most_room if schedule.claim else 0
        )

    def refuse(self, traits: Traits) -> None:
        if traits.state:
            raise MemGuardError(
                f"The function keeps state in {', '.join(traits.state)}. Each Ray worker would change its own copy, "
                f"so the result would not be Dataset.map's. {LOCALLY}"
            )
        if why := why_not_in_workers(traits, self.terms):
            raise MemGuardError(f"The function {why}, so it cannot be sent to Ray. {LOCALLY}")

    def workers(self, context: Context, on_tick: Callable[[str], None]) -> Workers:
        from memguard.engines.ray.actors import Actors  # Ray is optional

        return Actors(context, on_tick)

    def helper(self, server: Any, setup: Setup, watchdog: Watchdog) -> Workers:
        return LocalEngine().helper(server, setup, watchdog)

    def worker_room(self, context: Context) -> float:
        assert context.schedule.claim is not None
        return context.schedule.claim.room
