"""Leave no child behind when a call ends, even if it is interrupted."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from memguard.core.process.child import Child

_dying: list[Child] = []


def reap_later(killed: list[Child]) -> None:
    """Let the OS take killed forks apart on another core, since that takes 30 ms a GB of the kernel.

    They are reaped when the call ends, at the latest: the user's own `os.wait` must never be given one.
    """
    _dying.extend(killed)


def dying_pids() -> set[int]:
    return {child.pid for child in _dying}


def reap() -> None:
    """Wait for the killed forks.

    An exact reading needs this too: a dying fork still divides the kernel's pages, but shows no share of them.
    """
    for child in list(_dying):
        child.wait()
        with suppress(ValueError):  # another thread's run has waited too
            _dying.remove(child)


_Close = Callable[[], None]
_open: ContextVar[list[_Close]] = ContextVar("open pools")


def pool_opened(close: _Close) -> None:
    _open.get([]).append(close)


def pool_closed(close: _Close) -> None:
    if close in (pools := _open.get([])):
        pools.remove(close)


@contextmanager
def closing_stray_pools() -> Iterator[None]:
    """Close any pool that is still open at the end.

    An interrupt can land just as a pool passes from one owner to the next.
    """
    pools: list[_Close] = []
    outer = _open.set(pools)
    try:
        yield
    finally:
        _open.reset(outer)
        for close in pools:
            close()


@contextmanager
def interrupts_postponed() -> Iterator[None]:
    """Hold back an interrupt until the end.

    Python prints and drops an exception in a fork's hooks, and one in a new child would run our caller twice.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    received: list[int] = []
    usual = signal.signal(signal.SIGINT, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
        if received:
            signal.raise_signal(signal.SIGINT)
