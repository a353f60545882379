"""Stop a function just before it acts on the world: a fork undoes no request and no appended line."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from memguard.records.traits import Reason, Why

_NETWORK = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"}
_FILES = {"open", "os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink"}
_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_WATCHED = _NETWORK | _PROGRAMS | _FILES | _TEMPORARY | {"sqlite3.connect"}
_WRITING = os.O_WRONLY | os.O_RDWR
# What an import or the tempfile module does is housekeeping, and harmless to repeat.
_HOUSEKEEPING = ("importlib._bootstrap", "_frozen_importlib", "tempfile", "numba.core.caching", "ctypes.util")


class ReachesOutside(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it pass."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass
class _Watch:
    allowed: list[str]
    other_threads: set[int | None]
    seen: list[Reason] = field(default_factory=list)


_watch: _Watch | None = None
_hook_installed = False
_diverted: list[tuple[int, str]] = []


@contextmanager
def kept_inside(folders: list[str], other_threads: set[int | None]) -> Iterator[None]:
    """Raise ReachesOutside instead of acting outside `folders`, even if the function swallows it."""
    global _watch, _hook_installed
    if not _hook_installed:
        sys.addaudithook(_audit)  # cannot be removed, so it idles while there is no watch
        _hook_installed = True
    _watch = watch = _Watch([*folders, os.devnull, "/proc/"], other_threads)
    try:
        yield
    finally:
        _watch = None
        watch.seen += [Reason(Why.FILE, path) for fd, path in _diverted if os.fstat(fd).st_size]
        if watch.seen:
            raise ReachesOutside(watch.seen[0])


def divert(fd: int, path: str) -> None:
    """Send writes through an inherited descriptor, which raise no audit event, to a stand-in."""
    stand_in = os.memfd_create("memguard")
    os.dup2(stand_in, fd, inheritable=False)
    _diverted.append((stand_in, path))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    watch = _watch
    if watch is None or event not in _WATCHED or threading.get_ident() in watch.other_threads:
        return
    if event in _TEMPORARY:
        watch.allowed.append(os.fsdecode(args[0]))
    elif (action := _action(event, args, watch.allowed)) and not _is_housekeeping():
        watch.seen.append(action)
        raise ReachesOutside(action)


def _action(event: str, args: tuple[Any, ...], allowed: list[str]) -> Reason | None:
    if event in _NETWORK:
        return Reason(Why.NETWORK)
    if event in _PROGRAMS:
        return Reason(Why.PROGRAM)
    if isinstance(args[0], int) or (event == "open" and not args[2] & _WRITING):
        return None
    path = os.fsdecode(args[0])
    if path == ":memory:" or os.path.abspath(path).startswith(tuple(allowed)):
        return None
    return Reason(Why.DATABASE if event == "sqlite3.connect" else Why.FILE, path)


def _is_housekeeping() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and not _is_watch_owner(frame):
        if frame.f_globals.get("__name__", "").startswith(_HOUSEKEEPING):
            return True
        frame = frame.f_back
    return False


def _is_watch_owner(frame: Any) -> bool:
    # Frames above our own call say nothing: the whole script may be running under an import.
    module = frame.f_globals.get("__name__", "")
    return bool(module.startswith("memguard.") and module != __name__)
