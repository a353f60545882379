"""Read what this machine or container allows, and what is in use."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from memguard.core.machine import cgroups, cpus, disk, gpus, memory
from memguard.core.machine.disk import Disk
from memguard.core.machine.gpus import Gpu


@dataclass(frozen=True)
class Machine:
    """This is one reading of the RAM, CPUs, disk and GPUs that a call can use."""

    host_ram: int
    allowed_ram: int  # the host's, or a tighter cgroup limit
    kernel_ram: int  # held now by this process and its descendants
    spare_ram: int  # what may still be taken, less a reserve
    host_cpus: int
    cpus: int
    disk: Disk
    gpus: tuple[Gpu, ...]

    def free_ram(self, limit: int | None, *, imagined: bool = False) -> int:
        """Return what a call may take. An `imagined` limit may pass this machine's, to show what another would do."""
        if limit is None:
            return self.spare_ram
        return limit - self.kernel_ram if imagined else min(limit - self.kernel_ram, self.spare_ram)


def read_machine(store: Path, kernel_ram: int | None = None) -> Machine:
    """Read the machine. `kernel_ram` spares a slow reading, where the caller has just taken one."""
    groups = cgroups.discover()
    allowance = memory.Allowance(groups)
    return Machine(
        host_ram=allowance.host,
        allowed_ram=allowance.total,
        kernel_ram=kernel_ram or memory.tree_use(),
        spare_ram=allowance.spare(),
        host_cpus=cpus.host_cpus(),
        cpus=cpus.allowed_cpus(groups),
        disk=disk.read_disk(store),
        gpus=gpus.read_gpus(),
    )
