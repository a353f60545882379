"""The files and folders that a stream reads. Its state can stand for its rows only while they are unchanged."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from memguard.libraries import is_library_file

_MOST_FILES = 5000  # for one segment; to note more would cost about what reading them again does
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_thread = threading.local()

Stamps = Mapping[str, Any]


class OpenedFiles:
    def __init__(self) -> None:
        self._paths: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        _install_hook()
        _thread.paths = self._paths
        try:
            yield
        finally:
            _thread.paths = None

    def take(self) -> Stamps | None:
        """Those since the last time. None if there are too many."""
        paths = [path for path in self._paths if not path.startswith(_SYSTEM) and not is_library_file(path)]
        is_whole = len(self._paths) <= _MOST_FILES
        self._paths.clear()
        return {path: _stamp(path) for path in paths} if is_whole else None


def are_unchanged(stamps: Stamps | None) -> bool:
    return stamps is not None and all(_stamp(path) == stamp for path, stamp in stamps.items())


def _stamp(path: str) -> list[int] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return [found.st_size, found.st_mtime_ns]


@functools.cache
def _install_hook() -> None:
    sys.addaudithook(_audit)  # cannot be removed, so it idles while nothing is read


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if (
        event not in ("open", "os.listdir", "os.scandir")
        or (paths := getattr(_thread, "paths", None)) is None
    ):
        return
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    is_import = sys._getframe(1).f_code.co_filename.startswith("<frozen importlib")
    if isinstance(args[0], str | os.PathLike) and not writes and not is_import and len(paths) <= _MOST_FILES:
        paths.add(os.path.abspath(args[0]))
