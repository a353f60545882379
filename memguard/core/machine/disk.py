"""Read the free space under a folder and whether it is really RAM, and delete scratch files."""

from __future__ import annotations

import gc
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

_undeleted: set[Path] = set()


@dataclass(frozen=True)
class Disk:
    path: str
    free: int
    is_ram: bool
    filesystem: str = ""  # its type, as `mount` shows it


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if path.exists())


def read_disk(folder: Path) -> Disk:
    existing = nearest_existing(folder.resolve())
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)
    ]
    # Of two mounts on one point, the later hides the earlier.
    holder = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    filesystem = "" if holder is None else holder.fstype
    is_ram = filesystem in ("tmpfs", "ramfs", "devtmpfs")
    return Disk(str(folder), shutil.disk_usage(existing).free, is_ram, filesystem)


def discard(path: Path) -> None:
    """Delete a scratch file or folder. Windows deletes no file that is still mapped, so the next call tries again."""
    if _undeleted:
        gc.collect()  # a Dataset that is out of use may be held in a cycle, and keep its file mapped
    _undeleted.add(path)
    for each in _undeleted.copy():
        with suppress(OSError):
            shutil.rmtree(each, ignore_errors=True) if each.is_dir() else each.unlink()
        if not os.path.lexists(each):
            _undeleted.discard(each)
