"""Turn a schedule into what each Ray worker asks for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from memguard.core.machine import Machine
from memguard.core.units import GB, MB
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.costs import CUDA_CONTEXT
from memguard.mapping.plan.planner import Planner, plan_blind
from memguard.mapping.plan.schedule import Budget, Claim, Node, Schedule
from memguard.mapping.profile.measurements import Profile
from memguard.report.report import Forecast, unmeasured

_INTERPRETER = 400 * MB  # a Ray worker with datasets, and often torch, imported
# A worker's room. Asking for more fits fewer on a node; asking for less has more of them stopped.
_LEAST_ROOM, _UNMEASURED_ROOM = 200 * MB, 1 * GB
_MARGIN = 1.25  # over the forecast's high end, since a worker is stopped a little short of its limit
_WORTH_A_WORKER_SECONDS = 1.0  # of work, to repay starting one
_WORTH_THREADS = 1.1  # a smaller speed-up may be timing noise


def plan_cluster(
    call: MapCall, profile: Profile, machine: Machine, budget: Budget, offered: Sequence[Node]
) -> tuple[Schedule, Forecast]:
    """Batches are planned for the largest node, and workers are then counted node by node."""
    on_gpu = profile.traits.on_gpu or budget.gpu is not None
    nodes = [node for node in offered if node.gpus or not on_gpu] or offered
    if on_gpu and (rooms := [node.gpu_room for node in nodes if node.gpu_room]):
        room = min(rooms)
        if profile.devices:  # an estimate counts the context itself
            room -= CUDA_CONTEXT
        budget = replace(budget, gpu=min(budget.named_gpu or room, room))
    largest = max(nodes, key=lambda node: node.memory)
    loaded = _INTERPRETER + 2 * sum(profile.traits.captured.values())  # unpickling holds a copy
    most_room = max(largest.memory - loaded, 0)
    machine = replace(machine, cpus=largest.cpus, disk=replace(machine.disk, is_ram=False))
    if not profile.worst:
        schedule = plan_blind(call, profile, machine, budget)
        claim = Claim(1, int(on_gpu), loaded, min(_UNMEASURED_ROOM, most_room), most_room)
        why = profile.unmeasured or "the function fails"
        return replace(schedule, threads=1, claim=claim), unmeasured(why)

    planner = Planner(call, profile, machine, replace(budget, ram=most_room))
    schedule = planner.schedule()
    one_share = replace(schedule.estimates, leak=schedule.estimates.leak / schedule.workers)
    alone = planner.forecaster.tuned(replace(schedule, workers=1, estimates=one_share)).extra_ram
    assert alone is not None
    room = min(max(int(_MARGIN * alone.high), _LEAST_ROOM), most_room)
    claim = Claim(1, int(on_gpu), loaded, room, most_room)
    worthwhile = _worthwhile_workers((schedule.estimates.seconds_per_row or 0) * call.rows, profile)
    batches = max(math.ceil(split.rows / schedule.batch_size) for split in call.splits)
    # The CPUs that memory or devices leave idle become threads.
    if (profile.thread_speedup or 1) > _WORTH_THREADS or on_gpu:
        shares = [node.cpus // count for node in nodes if (count := _places(node, claim))]
        claim = replace(claim, cpus=min(shares, default=1))
    workers = max(min(sum(_places(node, claim) for node in nodes), batches, worthwhile), 1)
    if not schedule.policy.is_pure and call.processes > 1:
        workers = call.processes
    schedule = replace(schedule, workers=workers, threads=claim.cpus, claim=claim)
    tuned = planner.forecaster.tuned(schedule)
    elsewhere = {**tuned.unmeasured, "extra_ram": "the workers' memory is on the cluster"}
    return schedule, replace(tuned, extra_ram=None, breakdown={}, unmeasured=elsewhere)


def _worthwhile_workers(seconds: float, profile: Profile) -> int:
    return 1 + int(seconds / (_WORTH_A_WORKER_SECONDS + profile.warm_up_seconds))


def _places(node: Node, claim: Claim) -> int:
    """Returns how many workers fit on the node."""
    fitting = min(node.cpus // claim.cpus, node.memory // claim.memory)
    return min(fitting, node.gpus) if claim.gpus else fitting
