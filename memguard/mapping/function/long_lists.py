"""Tell that a long list is unchanged without touching its items.

Reading an object writes its reference count, so a fork that hashes a list copies every page of it.
Comparing two lists of the very same objects reads only the lists.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

LONG = 10_000  # items


@dataclass(frozen=True)
class Known:
    original: list[object]  # held, so that its id stays its own
    items: list[object]
    digest: str
    size: int


_known: dict[int, Known] = {}


@contextmanager
def remembering() -> Iterator[None]:
    """For the length of a call. Its forks inherit what the kernel has read."""
    try:
        yield
    finally:
        _known.clear()


def remember(items: list[object], digest: str, size: int) -> None:
    _known[id(items)] = Known(items, items.copy(), digest, size)


def unchanged(items: object) -> Known | None:
    known = _known.get(id(items))
    return known if known is not None and items == known.items else None
