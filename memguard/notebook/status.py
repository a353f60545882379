"""Write what `%memguard status` and `%memguard clean` show."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from memguard.cells.explain.holders import accounts_now
from memguard.core.machine import read_machine
from memguard.core.options import Options
from memguard.core.store.store import Store, can_be_resumed, default_folder
from memguard.core.units import count_text, size_text
from memguard.report import markup
from memguard.report.markup import BLUE, GREY, Bar

_HOST = "Host shows"


def status_bundle(options: Options, namespace: Mapping[str, Any], is_on: bool) -> dict[str, str]:
    folder = default_folder()
    machine, stored = read_machine(folder), Store(folder).size()
    limit = machine.kernel_ram + machine.free_ram(options.memory_limit)
    in_ram = ", on a tmpfs, so it counts as RAM" if machine.disk.is_ram else ""
    gpus = [f"{gpu.name}: {size_text(gpu.free)} free of {size_text(gpu.total)}" for gpu in machine.gpus]
    accounts = accounts_now(namespace, limit)
    rows = {
        "Guard": f"on, with a limit of {size_text(limit)}" if is_on else "off; %memguard on starts it",
        "RAM": f"{size_text(machine.allowed_ram)} allowed; the host has {size_text(machine.host_ram)}",
        "In use": f"{size_text(machine.kernel_ram)} by this kernel; a run may reach {size_text(limit)}",
        "CPUs": f"{machine.cpus} allowed; the host has {machine.host_cpus}",
        "GPUs": "; ".join(gpus) or "none found",
        "Disk": f"{size_text(machine.disk.free)} free{in_ram}",
        "Chunks": f"{size_text(stored)} in {folder}",
    }
    ram = {
        _HOST: machine.host_ram,
        "Allowed": machine.allowed_ram,
        "A run may reach": limit,
        "This kernel": machine.kernel_ram,
    }
    cpus = {_HOST: machine.host_cpus, "Allowed": machine.cpus}
    groups = [
        markup.bars("RAM", [Bar(name, size, size_text(size), _colour(name)) for name, size in ram.items()]),
        markup.bars("CPUs", [Bar(name, count, str(count), _colour(name)) for name, count in cpus.items()]),
    ]
    groups += [account.html() for account in accounts]
    lines = [f"{name:<8}{text}" for name, text in rows.items()]
    rest = markup.lines(f"{name}: {rows[name]}" for name in ("Guard", "GPUs", "Disk", "Chunks"))
    return {
        "text/plain": "\n".join([*lines, *(account.text() for account in accounts)]),
        "text/html": markup.frame("".join(groups) + rest, GREY),
    }


def _colour(name: str) -> str:
    return GREY if name == _HOST else BLUE


def clean_text(*, everything: bool) -> str:
    store = Store(default_folder())
    before = store.sizes()
    store.clean(keep_resumable=not everything)
    kept = store.sizes()
    removed = [size for folder, size in before.items() if folder not in kept]
    resumable = [size for folder, size in kept.items() if can_be_resumed(folder) and not everything]
    in_use = [size for folder, size in kept.items() if everything or not can_be_resumed(folder)]
    lines = [f"Removed {_runs(removed)}." if removed else "There was nothing to remove."]
    if resumable:
        lines.append(
            f"Kept {_runs(resumable)} that can be resumed. %memguard clean --all deletes such work too."
        )
    if in_use:
        lines.append(f"Kept {_runs(in_use)} in use by a live result or kernel.")
    return "\n".join(lines)


def _runs(sizes: list[int]) -> str:
    return f"{count_text(len(sizes), 'stored run')} ({size_text(sum(sizes))})"
