"""Run the monitor's loop. Its stdin is a socket, which the kernel holds open for as long as it wants a monitor."""

from __future__ import annotations

import os
import select
import socket
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from . import GUARD, POOL, proc
from .pool_watch import PoolWatch

if TYPE_CHECKING:
    from .kernel_watch import KernelWatch

_IDLE_SECONDS = 1.0
_NICENESS = -10
_MOST_DESCRIPTORS = 2


class _Watches:
    def __init__(self, kernel: int) -> None:
        self._kernel = kernel
        self._guard: KernelWatch | None = None
        self.pools: list[PoolWatch] = []

    def add(self, word: bytes, descriptors: list[int]) -> None:
        if word == POOL:
            self.pools.append(PoolWatch(self._kernel, *descriptors))
        elif word == GUARD:
            from .kernel_watch import KernelWatch  # a pool's first rows should not wait for its imports

            if self._guard is not None:
                self._guard.close()
            self._guard = KernelWatch(self._kernel, *descriptors)

    def poll(self) -> float:
        """Return how long to wait."""
        pauses = [pool.poll() for pool in self.pools]
        for pool in [pool for pool in self.pools if pool.is_closed]:
            self.pools.remove(pool)
            pool.close()
        if self._guard is not None and (pause := self._guard.poll()):
            pauses.append(pause)
        return min(pauses, default=_IDLE_SECONDS)


def _serve(kernel: int, watches: _Watches) -> None:
    control, pause, seen_at = socket.socket(fileno=0), _IDLE_SECONDS, 0.0
    while True:
        if 0 in select.select([0, *(pool.fileno() for pool in watches.pools)], [], [], pause)[0]:
            word, descriptors, _, _ = socket.recv_fds(control, 1, _MOST_DESCRIPTORS)
            if not word:
                return
            watches.add(word, descriptors)
        # A fork that Python did not make may keep the socket open after the kernel's death.
        if time.monotonic() - seen_at >= _IDLE_SECONDS:
            if not proc.is_running(kernel):
                return
            seen_at = time.monotonic()
        pause = watches.poll()


def _raise_priority() -> None:
    """Raise the monitor's priority. Only root may do this. It helps where every core is busy."""
    with suppress(OSError):
        os.nice(_NICENESS)
        # Linux may share time by session, and then only the session's niceness counts.
        if os.getsid(0) == os.getpid():
            with open("/proc/self/autogroup", "w") as file:
                file.write(str(_NICENESS))


def main(kernel: int, is_detached: int) -> None:
    if is_detached:
        if os.fork():
            os._exit(0)
        os.setsid()
    _raise_priority()
    watches = _Watches(kernel)
    try:
        with suppress(ProcessLookupError):  # the kernel has just died
            _serve(kernel, watches)
        for pool in watches.pools:
            pool.close()
    finally:
        for pool in watches.pools:
            pool.freeze(set())
