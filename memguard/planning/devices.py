"""How a function that loads or moves its own model is spread over the GPUs."""

from __future__ import annotations

import math

from memguard.call import MapCall
from memguard.machine import Machine
from memguard.machine.gpus import Gpu
from memguard.planning.costs import CUDA_CONTEXT
from memguard.records.profile import Profile


def usable_gpus(call: MapCall, profile: Profile, machine: Machine, need: float) -> tuple[Gpu, ...]:
    """One for each worker. None where the function names other devices than the first, and so must see them all."""
    if not profile.traits.starts_cuda or [device.index for device in profile.devices] != [0]:
        return ()
    if call.is_ranked:
        return machine.gpus[: call.processes]
    others = (gpu for gpu in machine.gpus[1:] if gpu.free >= need + CUDA_CONTEXT)
    return (*machine.gpus[:1], *others)


def copies_on_a_gpu(call: MapCall, machine: Machine, processes: int) -> int:
    """In plain datasets, whose processes each hold a model."""
    return math.ceil(processes / (max(len(machine.gpus), 1) if call.arguments["with_rank"] else 1))
