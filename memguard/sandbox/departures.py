"""Killed forks that the OS is still taking apart. That takes 30 ms a GB of the kernel, and another core can do it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from memguard.sandbox.child import Child

_departing: list[Child] = []
_depth = 0


@contextmanager
def overlapped() -> Iterator[None]:
    """None outlives the outermost of these."""
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _depth:
            settle()


def leave(killed: list[Child]) -> None:
    settle()
    _departing.extend(killed)
    if not _depth:
        settle()


def pids() -> set[int]:
    return {child.pid for child in _departing}


def settle() -> None:
    """Before an exact reading too: such a fork still divides the kernel's pages, but shows no share of them."""
    for child in list(_departing):
        child.wait()
        with suppress(ValueError):  # another thread's run has waited too
            _departing.remove(child)
