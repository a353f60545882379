"""Turn a plan into what each Ray worker asks for."""

from __future__ import annotations

import math
from dataclasses import replace

from memguard.call import MapCall
from memguard.machine import Machine
from memguard.planning.forecast import unmeasured
from memguard.planning.planner import Planner, plan_blind
from memguard.records.forecast import Forecast
from memguard.records.profile import USES_CUDA, Profile
from memguard.records.schedule import Budget, Node, Request, Settings
from memguard.units import GB, MB

_INTERPRETER = 400 * MB  # a Ray worker with datasets, and often torch, imported
_LEAST_ROOM, _UNMEASURED_ROOM = 200 * MB, 1 * GB
_WORTH_A_WORKER_SECONDS = 1.0


def plan_cluster(
    call: MapCall, profile: Profile, machine: Machine, budget: Budget
) -> tuple[Settings, Forecast]:
    """Batches are planned for the largest node, and workers are then counted node by node."""
    on_gpu = profile.traits.in_kernel == USES_CUDA or budget.gpu is not None
    nodes = [node for node in budget.nodes if node.gpus or not on_gpu] or budget.nodes
    largest = max(nodes, key=lambda node: node.memory)
    loaded = _INTERPRETER + 2 * sum(profile.traits.captured.values())  # unpickling holds a copy
    most_room = max(largest.memory - loaded, 0)
    machine = replace(machine, cpus=largest.cpus, disk=replace(machine.disk, is_ram=False))
    if not profile.worst:
        settings = plan_blind(call, profile, machine)
        request = Request(1, int(on_gpu), loaded, min(_UNMEASURED_ROOM, most_room), most_room)
        return replace(settings, threads=1, request=request), unmeasured(
            profile.unmeasured or "the function fails"
        )

    planner = Planner(call, profile, machine, replace(budget, ram=most_room))
    settings = planner.settings()
    alone = planner.forecaster.tuned(
        replace(settings, workers=1, leak=settings.leak / settings.workers)
    ).extra_ram
    assert alone is not None
    # A worker is stopped a little short of its limit.
    request = Request(
        1, int(on_gpu), loaded, min(max(int(1.25 * alone.high), _LEAST_ROOM), most_room), most_room
    )
    seconds = (settings.seconds_per_row or 0) * call.rows
    worthwhile = 1 + int(seconds / (_WORTH_A_WORKER_SECONDS + profile.warm_up_seconds))
    batches = max(math.ceil(split.rows / settings.window) for split in call.splits)
    if (
        profile.thread_speedup or 1
    ) > 1.1 or on_gpu:  # the CPUs that memory or devices leave idle become threads
        shares = [node.cpus // count for node in nodes if (count := _places(node, request))]
        request = replace(request, cpus=min(shares, default=1))
    workers = max(min(sum(_places(node, request) for node in nodes), batches, worthwhile), 1)
    settings = replace(settings, workers=workers, threads=request.cpus, request=request)
    tuned = planner.forecaster.tuned(settings)
    elsewhere = {**tuned.unmeasured, "extra_ram": "the workers' memory is on the cluster"}
    return settings, replace(tuned, extra_ram=None, breakdown={}, unmeasured=elsewhere)


def _places(node: Node, request: Request) -> int:
    fitting = min(node.cpus // request.cpus, node.memory // request.memory)
    return min(fitting, node.gpus) if request.gpus else fitting
