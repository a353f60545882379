"""What `%memguard status` and `%memguard clean` print."""

from __future__ import annotations

from memguard.machine import read_machine
from memguard.options import Options
from memguard.running.store import Store, default_folder
from memguard.units import size_text


def status_text(options: Options) -> str:
    folder = default_folder()
    machine = read_machine(folder)
    limit = min(machine.kernel_ram + machine.spare_ram, options.memory_limit or machine.host_ram)
    in_ram = ", on a tmpfs, so it counts as RAM" if machine.disk.is_ram else ""
    gpus = [f"{gpu.name}: {size_text(gpu.free)} free of {size_text(gpu.total)}" for gpu in machine.gpus]
    rows = {
        "RAM": f"{size_text(machine.allowed_ram)} allowed; the host has {size_text(machine.host_ram)}",
        "In use": f"{size_text(machine.kernel_ram)} by this kernel; a run may reach {size_text(limit)}",
        "CPUs": f"{machine.cpus} allowed; the host has {machine.host_cpus}",
        "GPUs": "; ".join(gpus) or "none found",
        "Disk": f"{size_text(machine.disk.free)} free{in_ram}",
        "Chunks": f"{size_text(Store(folder).size())} in {folder}",
    }
    return "\n".join(f"{name:<8}{text}" for name, text in rows.items())


def clean_text() -> str:
    store = Store(default_folder())
    freed, left = store.clean(), store.size()
    return f"Freed {size_text(freed)}." + (f" Live results still use {size_text(left)}." if left else "")
