"""The files and folders that a stream reads. Its state can stand for its rows only while they are unchanged."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from memguard.core.libraries import is_library_file

_MOST_FILES = 5000  # for one segment; to note more would cost about what reading them again does
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/")
_watches: WeakValueDictionary[int, OpenedFiles] = WeakValueDictionary()  # by the thread that reads

Stamps = Mapping[str, Any]


class OpenedFiles:
    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._reader, self._is_reading = threading.get_ident(), False
        _watches[self._reader] = self
        _install_hook()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_reading = True
        try:
            yield
        finally:
            self._is_reading = False

    def note(self, name: Any) -> None:
        """Any thread but our own may be reading ahead for the stream, and at any time."""
        is_reader, path = threading.get_ident() == self._reader, os.fsdecode(name)
        counts = self._is_reading if is_reader else not threading.current_thread().name.startswith("memguard")
        if counts and not path.startswith(_SYSTEM) and len(self._paths) <= _MOST_FILES:
            self._paths.add(os.path.abspath(path))

    def take(self) -> Stamps | None:
        """Those since the last time. None if there are too many."""
        self._paths -= (paths := self._paths.copy())
        if len(paths) > _MOST_FILES:
            return None
        return {path: _stamp(path) for path in paths if not is_library_file(path)}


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
    if event not in ("open", "os.listdir", "os.scandir") or not isinstance(args[0], str | os.PathLike):
        return
    writes = event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)
    if not writes and not sys._getframe(1).f_code.co_filename.startswith("<frozen importlib"):
        for watch in list(_watches.values()):
            watch.note(args[0])
