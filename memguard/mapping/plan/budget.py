"""What one call may use of this machine."""

from __future__ import annotations

from memguard.core.errors import DoesNotFit, MemGuardError
from memguard.core.machine import Machine
from memguard.core.options import Options
from memguard.core.units import MB, size_text
from memguard.mapping.function.policy import Terms
from memguard.mapping.plan.schedule import Budget
from memguard.mapping.profile.measurements import Profile

_SMALLEST_HEADROOM = 30 * MB  # what an idle worker takes


def check_room(machine: Machine, limit: int | None) -> None:
    used = size_text(machine.kernel_ram)
    if limit is not None and machine.free_ram(limit, imagined=True) < _SMALLEST_HEADROOM:
        raise MemGuardError(
            f"The memory limit is {size_text(limit)}, but this process already uses {used}. "
            "The limit covers the kernel and its workers together: raise it, or delete large variables."
        )
    if machine.free_ram(None) < _SMALLEST_HEADROOM:
        raise DoesNotFit(
            f"No RAM is free; this process uses {used}. Delete large variables, or end other programs."
        )


def budget_for(
    profile: Profile, machine: Machine, options: Options, terms: Terms, *, imagined: bool
) -> Budget:
    gpu_limits = [options.gpu_memory_limit, *(device.room for device in profile.devices[:1])]
    return Budget(
        ram=machine.free_ram(options.memory_limit, imagined=imagined),
        gpu=min((limit for limit in gpu_limits if limit), default=None),
        terms=terms,
        named_gpu=options.gpu_memory_limit,
    )
