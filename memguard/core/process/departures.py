"""Killed forks that the OS is still taking apart. That takes 30 ms a GB of the kernel, and another core can do it."""

from __future__ import annotations

from contextlib import suppress

from memguard.core.process.child import Child

_departing: list[Child] = []


def leave(killed: list[Child]) -> None:
    """Until the call ends, at the latest: the user's own `os.wait` must never be given one."""
    _departing.extend(killed)


def pids() -> set[int]:
    return {child.pid for child in _departing}


def settle() -> None:
    """Before an exact reading too: such a fork still divides the kernel's pages, but shows no share of them."""
    for child in list(_departing):
        child.wait()
        with suppress(ValueError):  # another thread's run has waited too
            _departing.remove(child)
