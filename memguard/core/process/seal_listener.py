"""Judge, in the parent, each system call that the OS is holding for a sealed child."""

from __future__ import annotations

import os
import select
import socket
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from memguard.core.monitor import proc
from memguard.core.process import seal
from memguard.core.process.reasons import Reason, Why

if sys.platform == "linux":
    import fcntl

# From linux/seccomp.h. pyseccomp can listen only through the filter's own object, which is the child's.
_RECEIVE, _NOTICE = 0xC0502100, struct.Struct("QIIiIQ6Q")
_RESPOND, _RESPONSE, _CONTINUE = 0xC0182101, struct.Struct("QqiI"), 1
_CURRENT_FOLDER = -100

# The places of each name among a call's arguments, each after the place of its folder's descriptor.
_NAMES: dict[str, tuple[tuple[int | None, int | None], ...]] = {
    **dict.fromkeys("open creat mkdir rmdir unlink truncate chmod chown utime utimes".split(), ((None, 0),)),
    **dict.fromkeys("openat mkdirat unlinkat fchmodat fchownat utimensat".split(), ((0, 1),)),
    **dict.fromkeys("ftruncate fallocate fchmod fchown".split(), ((0, None),)),
    **dict.fromkeys(("rename", "link"), ((None, 0), (None, 1))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), ((0, 1), (2, 3))),
    "symlink": ((None, 1),),
    "symlinkat": ((1, 2),),
}
_NETWORK = ("connect", "bind", "listen", "sendmmsg", "sendmsg")
_SIGNALS = ("kill", "tkill", "tgkill")
_ON_AN_INHERITED_DESCRIPTOR = "read readv pread64 write writev pwrite64 lseek recvfrom".split()
# A library's compiled code is the same whoever writes it. So are the process's own settings.
_CACHES = ("/__pycache__/", "/.cache/numba/")
_OWN = ("/dev/null", "/proc/self/clear_refs", "/proc/self/oom_score_adj", "/proc/self/task/")
_LONGEST_PATH = 4096


class SealListener:
    """A listener holds the descriptor on which one sealed child and all its descendants wait."""

    def __init__(self, descriptor: int, child: int, folders: Sequence[Path]) -> None:
        """`folders` are those in which the child may write."""
        self._descriptor, self._child = descriptor, child
        self._folders = tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)

    def fileno(self) -> int:
        return self._descriptor

    def close(self) -> None:
        os.close(self._descriptor)

    def answer(self) -> Reason | None:
        """Let a waiting call through if it is harmless. Otherwise it stays held, and the child must be killed."""
        waiting = select.poll()
        waiting.register(self._descriptor, select.POLLIN)
        if not any(events & select.POLLIN for _, events in waiting.poll(0)):
            return None  # its process has gone
        notice = bytearray(_NOTICE.size)
        try:
            fcntl.ioctl(self._descriptor, _RECEIVE, notice)
        except FileNotFoundError:  # a signal has taken the call back
            return None
        ticket, thread, _, number, _, _, *arguments = _NOTICE.unpack(notice)
        try:
            reason = self._judge(_name_of(number), thread, arguments)
        except OSError as error:
            has_gone = isinstance(error, FileNotFoundError | ProcessLookupError)
            if has_gone and not os.path.exists(f"/proc/{thread}/cwd"):
                return None
            reason = Reason(Why.NOT_SEALED, f"its system calls cannot be read: {error.strerror}")
        if reason is None:
            with suppress(FileNotFoundError):
                fcntl.ioctl(self._descriptor, _RESPOND, _RESPONSE.pack(ticket, 0, 0, _CONTINUE))
        return reason

    def _judge(self, call: str, thread: int, arguments: list[int]) -> Reason | None:
        if call in _NAMES:
            paths = [_path(thread, arguments, *places) for places in _NAMES[call]]
            if paths[0].startswith("/dev/nvidia"):
                return Reason(Why.STARTS_CUDA)
            if call.startswith("mkdir") and os.path.lexists(paths[0]):
                return None  # it can only fail
            return next((Reason(Why.FILE, path) for path in paths if not self._is_harmless(path)), None)
        if call in _SIGNALS:
            return None if self._is_in_the_family(arguments) else Reason(Why.SYSTEM_CALL, call)
        if call == "connect" and _asks_a_name_cache(thread, arguments):
            return None
        if call in _NETWORK or (call == "sendto" and arguments[4]):
            return Reason(Why.NETWORK)
        if call.startswith("execve"):
            return Reason(Why.PROGRAM)
        if call == "sendto" or call in _ON_AN_INHERITED_DESCRIPTOR:
            return Reason(Why.INHERITED)
        return Reason(Why.SYSTEM_CALL, call)

    def _is_harmless(self, path: str) -> bool:
        if path.startswith((*_OWN, "/memfd:")):
            return True
        real = os.path.join(os.path.realpath(path), "")
        return real.startswith(self._folders) or any(cache in real for cache in _CACHES)

    def _is_in_the_family(self, arguments: list[int]) -> bool:
        target = abs(_as_int(arguments[0])) or self._child
        parents = []
        while target > 1 and target not in parents:
            if target == self._child:
                return True
            parents.append(target)
            if not os.path.exists(f"/proc/{target}"):
                return len(parents) == 1  # there is no such process, so the call can only fail
            target = proc.parent(target)
        return False


def _name_of(number: int) -> str:
    seccomp = seal.library()
    try:
        return str(seccomp.resolve_syscall(seccomp.Arch.NATIVE, number).decode())
    except ValueError:
        return f"number {number}"


def _as_int(register: int) -> int:
    return int.from_bytes((register & 0xFFFFFFFF).to_bytes(4, "little"), "little", signed=True)


def _read(thread: int, address: int, size: int) -> bytes:
    with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
        return os.pread(memory.fileno(), size, address)


def _path(thread: int, arguments: list[int], folder_at: int | None, name_at: int | None) -> str:
    name = ""
    if name_at is not None and arguments[name_at]:
        name = os.fsdecode(_read(thread, arguments[name_at], _LONGEST_PATH).partition(b"\0")[0])
    if os.path.isabs(name):
        return name
    folder = _CURRENT_FOLDER if folder_at is None else _as_int(arguments[folder_at])
    base = os.readlink(f"/proc/{thread}/cwd" if folder == _CURRENT_FOLDER else f"/proc/{thread}/fd/{folder}")
    return os.path.join(base, name) if name else base


def _asks_a_name_cache(thread: int, arguments: list[int]) -> bool:
    """Tell whether a connection is to nscd.

    glibc tries nscd's socket whenever it looks up a user, as `expanduser` may.
    """
    address = _read(thread, arguments[1], _as_int(arguments[2]))
    return int.from_bytes(address[:2], sys.byteorder) == socket.AF_UNIX and b"/nscd/socket" in address
