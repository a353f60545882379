"""Tell which stored results are in use, in this process or in another."""

from __future__ import annotations

import gc
import os
import sys
import uuid
from pathlib import Path

from datasets.table import MemoryMappedTable
from filelock import BaseFileLock, FileLock

from memguard.core import frozen

_owners: dict[tuple[int, Path], tuple[str, BaseFileLock]] = {}
_running: list[Path] = []


def can_lock(file: Path) -> bool:
    """Ask the OS itself. With no flock, filelock falls back to marker files, which outlive a killed process."""
    with file.open("ab") as opened:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(opened, fcntl.LOCK_UN)  # closing would not do it, had another thread just forked
            except OSError as error:
                return isinstance(error, BlockingIOError)
    return True


def owner(root: Path) -> str:
    """Return this process's name in the store at `root`. The OS drops its lock however it ends."""
    name, lock = _owners.get((os.getpid(), root), (uuid.uuid4().hex[:12], None))
    path = root / "owners" / f"{name}.lock"
    if lock is None or not path.exists():
        if lock is not None:  # the store was deleted by hand
            lock.release()
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path, thread_local=False)
        if can_lock(path):  # or else every owner counts as alive
            lock.acquire()
        _owners[os.getpid(), root] = (name, lock)
    return name


def is_alive(root: Path, name: str) -> bool:
    path = root / "owners" / f"{name}.lock"
    if not path.exists():
        return False
    try:
        if not can_lock(path):
            return True
        with FileLock(path, timeout=0):
            pass
    except OSError:
        return True
    path.unlink(missing_ok=True)
    return False


def take(root: Path, folder: Path) -> None:
    (folder / f"{owner(root)}.lease").touch()
    _running.append(folder)


def end_run(folder: Path) -> None:
    """End a run. Its lease stays, since the result lives on in this process."""
    _running.remove(folder)


def has_others(root: Path, folder: Path) -> bool:
    others = [lease.stem for lease in folder.glob("*.lease") if lease.stem != owner(root)]
    return _running.count(folder) > 1 or any(is_alive(root, name) for name in others)


def unused(root: Path, folders: list[Path]) -> list[Path]:
    if not folders:
        return []
    mine = owner(root)
    mapped = {
        Path(item.path).resolve().parent for item in gc.get_objects() if type(item) is MemoryMappedTable
    }
    if frozen.hides_objects():  # any result that this process has had may still be in use
        mapped |= {folder.resolve() for folder in folders if (folder / f"{mine}.lease").exists()}
    free = []
    for folder in folders:
        if folder not in _running and folder.resolve() not in mapped:
            (folder / f"{mine}.lease").unlink(missing_ok=True)
            if not any(is_alive(root, lease.stem) for lease in folder.glob("*.lease")):
                free.append(folder)
    return free
