"""The files and sockets that a child inherits. Nothing that it does to them may reach the kernel."""

from __future__ import annotations

import gc
import io
import os
import stat
from collections.abc import Callable
from contextlib import suppress

in_child = False


def detach_all(keep: int) -> list[int]:
    """Give each a stand-in that fails every use, and return their numbers. Forks share even a file's offset."""
    return _detach(keep, lambda _: True)


def detach_sockets(keep: int) -> list[int]:
    """Two processes cannot share a connection, and a held port would block a kernel's restart."""
    return _detach(keep, lambda descriptor: stat.S_ISSOCK(os.fstat(descriptor).st_mode))


def _detach(keep: int, is_chosen: Callable[[int], bool]) -> list[int]:
    # The listing's own number is free again by the time that it is looked up.
    listed = (int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}"))
    chosen = [descriptor for descriptor in listed if descriptor not in (1, 2, keep) and is_chosen(descriptor)]
    stand_in = os.open(os.devnull, os.O_PATH)
    for descriptor in chosen:
        os.dup2(stand_in, descriptor, inheritable=descriptor == 0)
    os.close(stand_in)
    return chosen


def flush_own_files() -> None:
    """A worker ends by SIGKILL. What a fork inherited is frozen, and so is not listed here."""
    for item in gc.get_objects():
        if issubclass(type(item), io.TextIOWrapper | io.BufferedIOBase):
            with suppress(OSError, ValueError):
                item.flush()
