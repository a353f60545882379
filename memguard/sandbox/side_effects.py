"""Stop a function just before it acts on the world: a fork undoes no request and no appended line."""

from __future__ import annotations

import dis
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from memguard.libraries import is_library_file
from memguard.records.traits import Reason, Why
from memguard.sandbox import descriptors

_NETWORK = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn"}
_FILES = {"open", "os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink"}
_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_WATCHED = _NETWORK | _PROGRAMS | _FILES | _TEMPORARY | {"sqlite3.connect"}
_OPENERS = ("open", "_open", "__init__")
# What follows the call in a `with` statement, in each Python, and in open(...).write(...).
_USES_AT_ONCE = ("SETUP_WITH", "BEFORE_WITH", "COPY", "LOAD_METHOD", "LOAD_ATTR", "POP_TOP")
_WRITING = os.O_WRONLY | os.O_RDWR
# What an import or the tempfile module does is housekeeping, and harmless to repeat.
_HOUSEKEEPING = ("importlib._bootstrap", "_frozen_importlib", "tempfile", "numba.core.caching", "ctypes.util")
# So is compiling a model, and fetching one into the hub's cache.
_COMPILING = ("torch._inductor", "torch._dynamo.convert_frame", "triton.")
_FETCHING = {
    "huggingface_hub": ("hf_hub_download", "snapshot_download", "_inner_hf_hub_download"),
    "transformers": ("from_pretrained", "pipeline", "auto_conversion"),
    "sentence_transformers": ("__init__",),
}


class ReachesOutside(BaseException):
    """Not an Exception, so that the function's own `except Exception` lets it pass."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass
class _Watch:
    allowed: list[str]
    other_threads: set[int | None]
    stops: bool
    seen: list[Reason] = field(default_factory=list)


_watch: _Watch | None = None
_hook_installed = False


@contextmanager
def kept_inside(folders: list[str], other_threads: set[int | None], *, stops: bool) -> Iterator[list[Reason]]:
    """List what acts outside `folders`. With `stops`, raise instead, even if the function swallows that."""
    global _watch, _hook_installed
    if not _hook_installed:
        sys.addaudithook(_audit)  # cannot be removed, so it idles while there is no watch
        _hook_installed = True
    _watch = watch = _Watch([*folders, os.devnull, "/proc/"], other_threads, stops)
    try:
        yield watch.seen
    finally:
        _watch = None
        watch.seen += [Reason(Why.FILE, path) for path in descriptors.written()]
        if watch.seen and stops:
            raise ReachesOutside(watch.seen[0])


@contextmanager
def our_own() -> Iterator[None]:
    """For memguard's own records, written in the middle of a watched call."""
    global _watch
    watch, _watch = _watch, None
    try:
        yield
    finally:
        _watch = watch


def _audit(event: str, args: tuple[Any, ...]) -> None:
    watch = _watch
    if watch is None or event not in _WATCHED or threading.get_ident() in watch.other_threads:
        return
    if event in _TEMPORARY:
        watch.allowed.append(os.fsdecode(args[0]))
    elif (action := _action(event, args, watch.allowed)) and not _is_housekeeping():
        if event == "open" and _is_handed_back():
            action = Reason(Why.KEPT_FILE, action.subject)
        if not watch.seen:
            watch.seen.append(action)
        if watch.stops:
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


def _is_handed_back() -> bool:
    """Whether the user's code gets the file that is being opened, and does not end it at once."""
    frame: Any = sys._getframe(2)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        if frame.f_code.co_name not in _OPENERS:
            return False
        frame = frame.f_back
    if frame is None:
        return False
    following = next(
        step
        for step in dis.get_instructions(frame.f_code)
        if step.offset > frame.f_lasti and step.opname != "CALL"
    )
    return following.opname not in _USES_AT_ONCE


def _is_housekeeping() -> bool:
    frame: Any = sys._getframe()
    while frame is not None and not _is_watch_owner(frame):
        module = frame.f_globals.get("__name__", "")
        if module.startswith(_HOUSEKEEPING + _COMPILING) or frame.f_code.co_name in _FETCHING.get(
            module.partition(".")[0], ()
        ):
            return True
        frame = frame.f_back
    return False


def _is_watch_owner(frame: Any) -> bool:
    # Frames above our own call say nothing: the whole script may be running under an import.
    module = frame.f_globals.get("__name__", "")
    return bool(module.startswith("memguard.") and module != __name__)
