"""This is the engine for a Ray cluster. It connects to one, and never starts one."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.machine import Machine
from memguard.core.machine.gpus import read_gpus
from memguard.core.process import seal
from memguard.core.process.meter import Meter
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Workers
from memguard.core.units import MB
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.policy import Terms, Traits, why_not_in_workers
from memguard.mapping.plan.placement import plan_cluster
from memguard.mapping.plan.plan import Planned, plan
from memguard.mapping.plan.schedule import Budget, Node
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.ray.wire import LOCALLY
from memguard.mapping.run.context import Context
from memguard.mapping.run.local_engine import LocalEngine

_ASKING_SECONDS = 10


class RayEngine:
    """Plans for the cluster's nodes, and runs tasks in actors."""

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


def connect() -> tuple[Node, ...]:
    try:
        import ray
    except ImportError:
        raise MemGuardError(
            'engine="ray" needs Ray, in the version that your cluster runs: pip install ray'
        ) from None
    if not ray.is_initialized():
        address = os.environ.get("RAY_ADDRESS", "")
        if address in ("", "local"):  # ray.init would start a cluster for either
            raise MemGuardError(
                'engine="ray" needs a running cluster, and memguard never starts one. Call ray.init(address=...) '
                "first, or set RAY_ADDRESS. For this machine alone, the default engine is quicker."
            )
        try:
            ray.init(address=address)
        except (ConnectionError, RuntimeError, ValueError) as error:
            raise MemGuardError(
                f"RAY_ADDRESS is {address!r}, but Ray could not connect to it: {error}"
            ) from error
    offers = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    rooms = _gpu_rooms([name for name, offer in offers.items() if offer.get("GPU")])
    nodes = [
        Node(int(offer.get("CPU", 0)), int(offer.get("memory", 0)), int(offer.get("GPU", 0)), rooms.get(name))
        for name, offer in offers.items()
    ]
    if not (usable := tuple(node for node in nodes if node.cpus and node.memory)):
        raise MemGuardError(
            "No node of the Ray cluster offers a CPU. Start a worker node, so that there is one to plan for."
        )
    return usable


def _gpu_rooms(nodes: list[str]) -> dict[str, int | None]:
    """Asks each node for its GPUs' free memory. Ray counts them, but only NVML on that node knows their size."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    def least_free() -> int | None:
        return min((gpu.free for gpu in read_gpus(hidden_too=True)), default=None)

    task = ray.remote(num_cpus=0)(least_free)
    asked = [task.options(scheduling_strategy=OnNode(node, soft=False)).remote() for node in nodes]
    try:
        return dict(zip(nodes, ray.get(asked, timeout=_ASKING_SECONDS)))
    except ray.exceptions.RayError:
        return {}
