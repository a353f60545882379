"""Notice a returned object that the function goes on changing.

`Dataset.map` holds results until its next write, so it stores such an object as it is by then. We write sooner.
"""

from __future__ import annotations

import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any

import xxhash

from memguard.call import Split
from memguard.tables import lazy_rows
from memguard.units import MB

_WATCHED_VALUES, _WATCHED_BYTES = 64, 4 * MB  # the latest before each of our writes
_IMMUTABLE = (str, bytes, int, float, type(None))


class Aliases:
    def __init__(self) -> None:
        self._recent: deque[tuple[str, Any]] = deque(maxlen=_WATCHED_VALUES)
        self._written: list[tuple[str, Any, int]] = []
        self._column: str | None = None
        self._plain_write = range(0)  # the rows that plain datasets would hold now

    def before(self, split: Split, row: int, *, has_written: bool) -> None:
        if row not in self._plain_write or row == self._plain_write.start:
            self.changed_column()
            self._plain_write, self._written = split.window_at(row), []
            self._recent.clear()
        elif has_written:
            self._note_write()

    def after(self, result: Any) -> None:
        if isinstance(result, Mapping):
            values = lazy_rows.values_of(result) if lazy_rows.is_lazy(result) else result
            self._recent.extend(item for item in values.items() if not isinstance(item[1], _IMMUTABLE))

    def _note_write(self) -> None:
        if not self._recent:
            return
        self.changed_column()
        self._written, room = [], _WATCHED_BYTES
        for name, value in reversed(self._recent):
            if (found := _Digest.of(value, room)) is None:
                break
            self._written.append((name, value, found.hash.intdigest()))
            room = found.room
        self._recent.clear()

    def changed_column(self) -> str | None:
        """One whose stored values plain datasets would have seen change, in any row so far."""
        for name, value, digest in () if self._column else self._written:
            if (found := _Digest.of(value, _WATCHED_BYTES)) is None or found.hash.intdigest() != digest:
                self._column = name
                break
        return self._column


class _Digest:
    def __init__(self, room: int) -> None:
        self.hash, self.room = xxhash.xxh3_64(), room

    @classmethod
    def of(cls, value: Any, room: int) -> _Digest | None:
        """None if it is larger than `room`, or cannot be pickled."""
        pickler = pickle.Pickler(found := cls(room), protocol=5)
        pickler.fast = True  # or the bytes would depend on which of its items are shared
        try:
            pickler.dump(value)
        except Exception:
            return None
        return found

    def write(self, data: Any) -> None:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OverflowError
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
