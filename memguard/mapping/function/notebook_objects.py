"""Notice a change to an object of the notebook's that the mapped function does not name.

A library may hold such an object or one of its methods, as with `queue.put` for a global hook. That has no code of the
user's to trap, so a fork compares the notebook's objects themselves with how it found them.
"""

from __future__ import annotations

import gc
import heapq
import io
import itertools
import operator
import sys
import traceback
from argparse import Namespace
from array import array
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from memguard.core.libraries import is_library, is_library_file
from memguard.mapping.function import listed

# A fork copies each page that it reads. The smallest objects come first, and the rest are compared by their length.
_MOST_ITEMS = 10_000
_CONTAINERS = (dict, list, tuple, set, deque)
_BUFFERS = (io.StringIO, io.BytesIO, bytearray, array)
_WRAPPERS = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap)


@dataclass(frozen=True)
class _Watched:
    name: str  # of the variable that leads to it
    value: Any
    length: int
    items: list[object] | None

    def has_changed(self) -> bool:
        if _length(self.value) != self.length:
            return True
        if self.items is None:
            return False
        now = gc.get_referents(self.value)
        return len(now) != len(self.items) or not all(map(operator.is_, now, self.items))


class NotebookObjects:
    """Holds what the variables of the calling code held when it was made."""

    def __init__(self) -> None:
        self._watched: list[_Watched] = []
        self._waiting: list[tuple[int, int, str, object, bool]] = []
        spaces = _namespaces()
        self._seen = {id(sys.modules), *spaces}  # an import or a warning adds to these
        self._order, room = itertools.count(), _MOST_ITEMS
        for name, value in _variables(spaces.values()):
            self._add(name, value, is_inside_a_library=False)
        while self._waiting:
            length, _, name, value, is_inside_a_library = heapq.heappop(self._waiting)
            with suppress(Exception):  # Python makes this dict on its first use, which is no change
                if type(value) not in _CONTAINERS:
                    object.__getattribute__(value, "__dict__")
            items = gc.get_referents(value) if length <= room else None
            self._watched.append(_Watched(name, value, length, items))
            room -= len(items or ())
            for item in items or ():
                self._add(name, item, is_inside_a_library=is_inside_a_library)

    def _add(self, name: str, value: object, *, is_inside_a_library: bool) -> None:
        with suppress(Exception):  # a half-made object, or an odd class, says nothing of the function
            self._queue(name, value, is_inside_a_library=is_inside_a_library)

    def _queue(self, name: str, value: object, *, is_inside_a_library: bool) -> None:
        """Queues an object. A library's is followed only to its own containers, and a listed one keeps no state."""
        kind = type(value)
        if id(value) in self._seen or issubclass(kind, type | ModuleType | FunctionType):
            return
        is_plain = issubclass(kind, (*_CONTAINERS, *_BUFFERS, *_WRAPPERS))
        if not is_plain and is_library(kind.__module__):
            if is_inside_a_library or listed.doubt_of(f"{kind.__module__}.{kind.__qualname__}") is None:
                return
            is_inside_a_library = True
        self._seen.add(id(value))
        heapq.heappush(self._waiting, (_length(value), next(self._order), name, value, is_inside_a_library))

    def changed(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.name for each in self._watched if each.has_changed()))


def _namespaces() -> dict[int, dict[str, Any]]:
    """Returns those of the user's running code, which a fork inherits, by id."""
    frames = [each for each, _ in traceback.walk_stack(sys._getframe())]
    own = [each for each in frames if not is_library_file(each.f_code.co_filename)]
    return {id(space): space for each in own for space in (each.f_locals, each.f_globals)}


def _variables(spaces: Iterable[dict[str, Any]]) -> Iterator[tuple[str, object]]:
    for name, value in (item for space in spaces for item in _named(space)):
        yield from ((f"{name}.{inner}", each) for inner, each in _attributes(value))
        yield name, value


def _attributes(value: Any) -> list[tuple[str, object]]:
    """Returns those of a module, a class or a function of the user's own."""
    with suppress(Exception):
        if type(value) is ModuleType and not is_library(value.__name__):
            return _named(vars(value))
        if issubclass(type(value), type | FunctionType) and not is_library(value.__module__):
            return _named(vars(value))
    return []


def _named(space: dict[str, Any]) -> list[tuple[str, object]]:
    """Leaves out Python's own names, such as its record of the warnings that it has shown."""
    return [(name, value) for name, value in space.items() if not str(name).startswith("__")]


def _length(value: Any) -> int:
    """Asks the built-in type, since a subclass's own method is code that the user did not call."""
    for kind in (*_CONTAINERS, bytearray, array):
        if issubclass(type(value), kind):
            return kind.__len__(value)
    for stream in (io.StringIO, io.BytesIO):
        if issubclass(type(value), stream) and not value.closed:
            return stream.tell(value)
    return 0
