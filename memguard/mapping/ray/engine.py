"""The engine for a Ray cluster. It never starts one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.machine import Machine
from memguard.core.process import seal
from memguard.core.process.meter import Meter
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Workers
from memguard.core.units import MB
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.policy import Terms, why_not_in_workers
from memguard.mapping.function.traits import Traits
from memguard.mapping.plan.placement import plan_cluster
from memguard.mapping.plan.plan import Planned, plan
from memguard.mapping.plan.schedule import Budget
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.ray.cluster import LOCALLY, connect
from memguard.mapping.run.context import Context
from memguard.mapping.run.local_engine import LocalEngine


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
        from memguard.mapping.ray.actors import Actors  # Ray is optional

        return Actors(context, on_tick)

    def helper(self, server: Any, setup: Setup, meter: Meter) -> Workers:
        return LocalEngine().helper(server, setup, meter)

    def worker_room(self, context: Context) -> float:
        assert context.schedule.claim is not None
        return context.schedule.claim.room
