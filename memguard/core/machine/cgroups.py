"""Read the memory and CPU limits of the control groups that hold this process.

https://docs.kernel.org/admin-guide/cgroup-v2.html
https://docs.kernel.org/admin-guide/cgroup-v1/memory.html
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# Version 1 writes "no limit" as a number close to 2**63.
_UNLIMITED = 2**60
_COUNTER = re.compile(r"^(\w*active_file|hierarchical_memory_limit) (\d+)", re.MULTILINE)


@dataclass(frozen=True)
class MemoryLimit:
    limit: int
    used: int  # without the file cache, which the OS can take back


@dataclass(frozen=True)
class Cgroups:
    """Each controller has this process's folder and every visible ancestor."""

    memory: tuple[Path, ...] = ()
    cpu: tuple[Path, ...] = ()

    def memory_limits(self) -> list[MemoryLimit]:
        return [limit for folder in self.memory if (limit := _memory_limit(folder))]

    def cpu_quota(self) -> float | None:
        return min((quota for folder in self.cpu if (quota := _cpu_quota(folder))), default=None)


def discover(root: Path = Path("/")) -> Cgroups:
    membership = {}
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        membership.update(dict.fromkeys(controllers.split(","), path))  # version 2 has the name ""
    folders: dict[str, list[Path]] = {"memory": [], "cpu": []}
    for line in _read(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.split(" ")[0], filesystem.split(" ")[-1].split(",")
        for controller, found in folders.items():
            name = "" if kind == "cgroup2" else controller
            if name in membership and (kind == "cgroup2" or (kind == "cgroup" and controller in options)):
                mount_root, mount_point = (_unescape(field) for field in mount.split()[3:5])
                found += _lineage(root / mount_point.lstrip("/"), mount_root, membership[name])
    return Cgroups(tuple(folders["memory"]), tuple(folders["cpu"]))


def _lineage(mount_point: Path, mount_root: str, member: str) -> list[Path]:
    path = PurePosixPath(member)
    visible = path.is_relative_to(mount_root) and ".." not in path.parts
    parts = path.relative_to(mount_root).parts if visible else ()
    return [mount_point.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def _memory_limit(folder: Path) -> MemoryLimit | None:
    stat = {name: int(value) for name, value in _COUNTER.findall(_read(folder / "memory.stat"))}
    # Above memory.high a process is throttled to a crawl, so it counts as a limit too.
    limits = [_number(folder / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    limits.append(stat.get("hierarchical_memory_limit"))
    limit = min((value for value in limits if value is not None), default=_UNLIMITED)
    if limit >= _UNLIMITED:
        return None
    charged = _number(folder / "memory.current") or _number(folder / "memory.usage_in_bytes") or 0
    # These two lists leave out tmpfs, which the "file" and "cache" counters would include.
    cache = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
    return MemoryLimit(limit, max(charged - cache, 0))


def _cpu_quota(folder: Path) -> float | None:
    fields = _read(folder / "cpu.max").split()
    fields = fields or [_read(folder / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    if len(fields) == 2 and all(field.isdigit() and int(field) for field in fields):
        return int(fields[0]) / int(fields[1])
    return None


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _number(path: Path) -> int | None:
    text = _read(path)
    return int(text) if text.isdigit() else None


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
