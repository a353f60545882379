"""Python's audit hook stands in for the seal where there is none: in the kernel, and outside Linux.

It sees only what Python's own modules do, so it is trusted only for a function that stays within the listed
libraries and names none of their native writers.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memguard.core.process.reasons import NotPure, Reason, Why

_NETWORK = {"socket.connect", "socket.sendto", "socket.sendmsg"}
_PROGRAMS = {"subprocess.Popen", "os.system", "os.exec", "os.posix_spawn", "os.spawn", "os.startfile"}
_MAKING = {"open", "os.mkdir"}
_ALTERING = {f"os.{name}" for name in "remove rename rmdir truncate link symlink chmod chown utime".split()}
_TEMPORARY = {"tempfile.mkstemp", "tempfile.mkdtemp"}
_WATCHED = _NETWORK | _PROGRAMS | _MAKING | _ALTERING | _TEMPORARY | {"sqlite3.connect"}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
# What an import or the tempfile module does is housekeeping, and harmless to repeat.
_HOUSEKEEPING = ("importlib._bootstrap", "_frozen_importlib", "tempfile", "numba.core.caching", "ctypes.util")
# So is compiling a model, and fetching one into the hub's cache.
_COMPILING = ("torch._inductor", "torch._dynamo.convert_frame", "triton.")
_FETCHING = {
    "huggingface_hub": ("hf_hub_download", "snapshot_download", "_inner_hf_hub_download"),
    "transformers": ("from_pretrained", "pipeline", "auto_conversion"),
    "sentence_transformers": ("__init__",),
}


@dataclass
class _Watch:
    allowed: list[str]
    other_threads: Collection[int | None]
    stops: bool
    temporary: list[str] = field(default_factory=list)
    seen: dict[Reason, None] = field(default_factory=dict)


_watches: list[_Watch] = []  # calls on several threads may overlap


@functools.cache
def _install() -> None:
    sys.addaudithook(_audit)  # it cannot be removed, so it idles while there is no watch


@contextmanager
def watching(
    folders: Collection[Path], other_threads: Collection[int | None], *, stops: bool
) -> Iterator[dict[Reason, None]]:
    """List what acts outside `folders`. With `stops`, raise before it happens, even if the function swallows that."""
    _install()
    _watches.append(watch := _Watch([*map(str, folders), os.devnull, "/proc/"], other_threads, stops))
    try:
        yield watch.seen
    finally:
        _watches[:] = [other for other in _watches if other is not watch]
        watch.seen.update({Reason(Why.FILE, path): None for path in watch.temporary if os.path.lexists(path)})
        if watch.seen and stops:
            raise NotPure(next(iter(watch.seen)))


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _watches or event not in _WATCHED:
        return
    for watch in [watch for watch in _watches if threading.get_ident() not in watch.other_threads]:
        action = _action(event, args, watch.allowed)
        if action is None or _is_housekeeping(event):
            continue
        if event in _TEMPORARY:
            watch.allowed.append(action.subject)
            watch.temporary.append(action.subject)
        else:
            watch.seen[action] = None
            if watch.stops:
                raise NotPure(action)


def _action(event: str, args: tuple[Any, ...], allowed: list[str]) -> Reason | None:
    if event in _NETWORK:
        return Reason(Why.NETWORK)
    if event in _PROGRAMS:
        return Reason(Why.PROGRAM)
    if isinstance(args[0], int) or args[0] == ":memory:" or (event == "open" and not args[2] & _WRITING):
        return None
    path = os.path.abspath(os.fsdecode(args[0]))
    if path.startswith(tuple(allowed)) or (event == "os.mkdir" and os.path.lexists(path)):
        return None
    is_made = event in _MAKING or event in _TEMPORARY
    # A relative name stays so, since a resumed run may be in another folder.
    return (
        Reason(Why.FILE, os.fsdecode(args[0]))
        if is_made
        else Reason(Why.SYSTEM_CALL, event.rpartition(".")[2])
    )


def _is_housekeeping(event: str) -> bool:
    """Frames above our own call say nothing: the whole script may be running under an import."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.startswith("memguard."):
            return False
        is_tidy = module.startswith(_HOUSEKEEPING + _COMPILING) and not (
            module == "tempfile" and event in _TEMPORARY
        )
        if is_tidy or frame.f_code.co_name in _FETCHING.get(module.partition(".")[0], ()):
            return True
        frame = frame.f_back
    return False
