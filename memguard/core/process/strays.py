"""Close the pools that a call leaves open. An interrupt can land just as one passes from one owner to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_Close = Callable[[], None]
_open: ContextVar[list[_Close]] = ContextVar("open pools")


def opened(close: _Close) -> None:
    _open.get([]).append(close)


def closed(close: _Close) -> None:
    if close in (pools := _open.get([])):
        pools.remove(close)


@contextmanager
def swept() -> Iterator[None]:
    pools: list[_Close] = []
    outer = _open.set(pools)
    try:
        yield
    finally:
        _open.reset(outer)
        for close in pools:
            close()
