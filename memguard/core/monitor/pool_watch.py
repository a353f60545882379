"""Watch one pool from the monitor, since its kernel can be busy for a second at a time.

Each message is the kernel's latest exact reading. Between readings it adds the workers' resident growth, and freezes them
past the threshold. That sum is rough, so the kernel decides whether to kill or thaw them. All of this comes short of the
limit, since on Kubernetes a child's real out-of-memory kill takes the whole container.
"""

from __future__ import annotations

import marshal
import mmap
import os
import signal
import socket
import time
from contextlib import suppress

from . import FROZEN, WATCHING, proc

_FASTEST_FILL = 8 * 10**9  # bytes a second that one process was seen to touch
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.1
_SEARCH_SECONDS = 0.005  # between looks for new grandchildren
_KERNEL_IS_BUSY = 0.25  # seconds without a reading, after which copied pages are ours to bound
_SAME_IMAGE = 0.9  # a new process this close to its parent's size is a fork, and shares those pages
_LONGEST_MESSAGE = 2**17


class PoolWatch:
    def __init__(self, kernel: int, descriptor: int) -> None:
        self._kernel, self._socket = kernel, socket.socket(fileno=descriptor)
        self._socket.setblocking(False)
        self.is_closed = False  # by the kernel, or by its death
        self._room = 0  # below the threshold, at the latest reading
        self._workers: list[int] = []
        self._before: dict[int, int] = {}  # resident sizes at that reading, or at birth
        self._faults: dict[int, int] = {}
        self._copyable = 0
        self._family: list[int] = []
        self._frozen: set[int] = set()
        self._told_at = self._searched_at = 0.0
        self._say(WATCHING)

    def fileno(self) -> int:
        return self._socket.fileno()

    def poll(self) -> float:
        """Return how long to wait."""
        has_news, was_frozen = self._hear(), bool(self._frozen)
        left = self._room_left()
        if left < 0 and self._family:
            self.freeze(set(self._family))
            if has_news or not was_frozen:
                self._say(FROZEN)
        elif has_news:
            self.freeze(set())
        if self._frozen:
            return _LONGEST_POLL
        return min(max(left / _FASTEST_FILL / max(len(self._family), 1) / 2, _SHORTEST_POLL), _LONGEST_POLL)

    def close(self) -> None:
        """Workers are left only if the kernel has died. They are ended, with all that they started."""
        self._hear()
        for worker in self._workers:
            with suppress(OSError):
                os.killpg(worker, signal.SIGKILL)
        self.freeze(set())
        self._socket.close()

    def freeze(self, pids: set[int]) -> None:
        """Stop these processes, and let any others go on."""
        for number, chosen in ((signal.SIGSTOP, pids - self._frozen), (signal.SIGCONT, self._frozen - pids)):
            for pid in chosen:
                with suppress(OSError):
                    os.kill(pid, number)
        self._frozen = pids

    def _hear(self) -> bool:
        latest = b""
        while not self.is_closed:
            try:
                message = self._socket.recv(_LONGEST_MESSAGE)
            except BlockingIOError:
                break
            except (
                ConnectionResetError
            ):  # the kernel left a word of ours unread, and its own are still to come
                continue
            latest, self.is_closed = message or latest, not message
        if latest:
            self._room, self._workers, self._before, self._faults, self._copyable = marshal.loads(latest)
            self._told_at, self._searched_at = time.monotonic(), 0.0
        return bool(latest)

    def _say(self, word: bytes) -> None:
        with suppress(OSError):
            self._socket.send(word)

    def _search(self) -> None:
        self._family, self._searched_at = list(self._workers), time.monotonic()
        for parent in self._family:
            for pid in proc.children(parent):
                self._family.append(pid)
                if pid not in self._before:
                    own, shared = proc.resident(pid), proc.resident(parent)
                    self._before[pid] = min(own, shared) if own > _SAME_IMAGE * shared else 0

    def _room_left(self) -> int:
        now = time.monotonic()
        if now - self._searched_at > _SEARCH_SECONDS:
            self._search()
        growth = 0
        for pid in (self._kernel, *self._family):
            size = proc.resident(pid)
            # One that the kernel has not read may since have started a program, and let its parent's pages go.
            if pid not in self._faults:
                self._before[pid] = min(self._before.get(pid, size), size)
            if size:
                growth += size - self._before.get(pid, size)
        if now - self._told_at > _KERNEL_IS_BUSY and self._copyable > self._room - growth:
            faults = sum(max(proc.page_faults(pid) - self._faults.get(pid, 0), 0) for pid in self._family)
            growth += min(faults * mmap.PAGESIZE, self._copyable)
        return self._room - growth
