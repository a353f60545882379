"""The files and sockets that a fork inherits. Nothing that it does to them may reach the kernel unnoticed."""

from __future__ import annotations

import gc
import io
import os
import stat
import tempfile
from contextlib import suppress

in_child = False
_diverted: list[tuple[int, str]] = []  # a stand-in, and the file that it stands for
_reopened: list[tuple[int, str, int]] = []  # a descriptor, its file, and its offset at the fork


def detach(keep: int, guarded: bool) -> None:
    import fcntl

    null = os.open(os.devnull, os.O_RDWR)
    # The listing's own number is free again by now, and would be given to one of our stand-ins.
    inherited = {
        int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")
    }
    for fd in inherited - {1, 2, keep}:
        with suppress(OSError):
            mode, access = os.fstat(fd).st_mode, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if fd == 0 or stat.S_ISSOCK(mode):
                os.dup2(null, fd, inheritable=fd == 0)  # a held port would block a kernel restart
            elif not stat.S_ISREG(mode) or (access != os.O_RDONLY and not guarded):
                continue
            elif access == os.O_WRONLY:
                _divert(fd)
            else:
                _reopen(fd)


def _divert(fd: int) -> None:
    """A write through a descriptor raises no audit event, so it goes to a stand-in."""
    with tempfile.TemporaryFile() as file:  # some builds of Python have no os.memfd_create
        path, stand_in = os.readlink(f"/proc/self/fd/{fd}"), os.dup(file.fileno())
    os.dup2(stand_in, fd, inheritable=False)
    _diverted.append((stand_in, path))


def _reopen(fd: int) -> None:
    """For reading only, with an offset of its own. Forks share one, and would get each other's bytes."""
    link, offset = f"/proc/self/fd/{fd}", os.lseek(fd, 0, os.SEEK_CUR)
    path, own = os.readlink(link), os.open(link, os.O_RDONLY)
    os.lseek(own, offset, os.SEEK_SET)
    os.dup2(own, fd, inheritable=False)
    _reopened.append((own, path, offset))


def written() -> list[str]:
    return [path for fd, path in _diverted if os.fstat(fd).st_size]


def moved() -> list[str]:
    """The kernel's files in which the function has read on. Their offsets are state."""
    return [
        f"the open file {path}" for fd, path, offset in _reopened if os.lseek(fd, 0, os.SEEK_CUR) != offset
    ]


def flush_own_files() -> None:
    """A worker ends by SIGKILL. What a fork inherited is frozen, and so is not listed here."""
    for item in gc.get_objects():
        if issubclass(type(item), io.TextIOWrapper | io.BufferedIOBase):
            with suppress(OSError, ValueError):
                item.flush()
