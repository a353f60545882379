"""Tell that a long list is unchanged without touching its items.

Reading an object writes its reference count, so a fork that hashes a list copies every page of it.
Comparing the addresses in two lists reads only the lists.
"""

from __future__ import annotations

import ctypes
import operator
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import xxhash

LONG = 10_000  # items


@dataclass(frozen=True)
class Known:
    """This records a long list as it was when the kernel read it."""

    original: list[object]  # held, so that its id stays its own
    items: list[object]
    digest: str
    size: int
    process: int  # the id of the one that read it


_known: dict[int, Known] = {}


@contextmanager
def remembering() -> Iterator[None]:
    """Remembers long lists for the length of a call. Its forks inherit what the kernel has read."""
    try:
        yield
    finally:
        _known.clear()


def remember(items: list[object], digest: str, size: int) -> None:
    _known[id(items)] = Known(items, items.copy(), digest, size, os.getpid())


def unchanged(items: object) -> Known | None:
    """Returns what is known of a list that still holds the very same objects. Equal ones, as 1 and 1.0, will not do."""
    known = _known.get(id(items))
    if known is None or len(known.original) != len(known.items):
        return None
    if known.process == os.getpid():  # here another thread could move the list while its memory is read
        return known if all(map(operator.is_, known.original, known.items)) else None
    return known if _addresses(known.original) == _addresses(known.items) else None


def _addresses(items: list[object]) -> int:
    """Returns a digest of the list's own array of pointers."""
    word = ctypes.sizeof(ctypes.c_void_p)
    # A list ends in two words: the address of that array, and its capacity.
    array = ctypes.c_size_t.from_address(id(items) + list.__basicsize__ - 2 * word).value
    return xxhash.xxh3_128_intdigest(memoryview((ctypes.c_char * (word * len(items))).from_address(array)))
