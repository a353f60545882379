"""Tell whether a stream is still the same, so that its own state can stand for the rows that it has given.

That state is not trusted blindly: it drops a shuffle's buffer, and knows nothing of edited files.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from datasets import IterableDataset

from memguard.core.arrow import streams
from memguard.core.libraries import is_library_file
from memguard.core.log import log
from memguard.mapping.function import reads
from memguard.mapping.function.digest import capture
from memguard.mapping.function.variables import Captured, Look, Variable

_MOST_FILES = 5000  # for one segment; to note more would cost about what reading them again does

Stamps = Mapping[str, Any]


class OpenedFiles:
    """Notes the files and folders that a stream reads."""

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._reader, self._is_reading = threading.get_ident(), False
        reads.listen_to_opens(self)

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._is_reading = True
        try:
            yield
        finally:
            self._is_reading = False

    def note_file(self, path: str) -> None:
        """Notes it, if the stream may have opened it. Any thread but our own may be reading ahead, at any time."""
        is_reader = threading.get_ident() == self._reader
        counts = self._is_reading if is_reader else not threading.current_thread().name.startswith("memguard")
        if counts and not path.startswith(reads.SYSTEM_FOLDERS) and len(self._paths) <= _MOST_FILES:
            self._paths.add(os.path.abspath(path))

    def take(self) -> Stamps | None:
        """Returns those since the last time, or None if there are too many."""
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


class SharedVariables:
    """Notices that reading the stream changes what the function holds. It is made before the first row is read."""

    def __init__(self, function: object, keywords: object) -> None:
        self._roots = {"the function": function, "fn_kwargs": keywords}
        self._drawn_from: set[str] = set()  # by the stream
        self.before_reading()

    def before_reading(self) -> None:
        self._before = capture(self._roots, Look(cautious=True)).digests

    def after_reading(self) -> list[str]:
        """Returns the names of those that have changed. The stream's own random draws do not count."""
        changed = self._changed()
        self._drawn_from.update(variable.name for variable in changed if variable.is_generator)
        return [variable.name for variable in changed if not variable.is_generator]

    def after_mapping(self) -> list[str]:
        """Returns the names of the global random generators that both have drawn from."""
        return [each.name for each in self._changed() if each.is_generator and each.name in self._drawn_from]

    def _changed(self) -> list[Variable]:
        now = capture(self._roots, Look(cautious=True))
        changed = [now.variables[label] for label in now.changed_since(self._before)]
        self._before = now.digests
        return changed


class Identity:
    """Tells a stream from any other. It is made before the stream's first row is read."""

    def __init__(self, stream: IterableDataset, *, may_jump: bool) -> None:
        self._stream = stream
        self._key: str | None = None
        if may_jump and not streams.has_shuffle_buffer(stream):
            found = self._look(thorough=True)
            log.debug("what cannot be read of the stream: %s", [*found.opaque, *found.deferred])
            if not (found.opaque or found.deferred):
                self._key, self._unread = found.key(), self._look().key()

    def now(self) -> str | None:
        """Returns None once reading has changed what it holds, such as a set of the rows seen, which a jump would not."""
        if self._key is not None and self._look().key() != self._unread:
            log.debug("reading the stream changes what it holds")
            self._key = None
        return self._key

    def _look(self, *, thorough: bool = False) -> Captured:
        return capture({"the stream": streams.recipe(self._stream)}, Look(thorough=thorough, cautious=True))
