"""Start the monitor for its first user, talk to it, and end it after its last, all from the kernel's side."""

from __future__ import annotations

import functools
import marshal
import os
import socket
import subprocess
import sys
import threading
import weakref
from array import array
from contextlib import suppress
from pathlib import Path

from memguard.core.log import log
from memguard.core.monitor import FROZEN, POOL, WAKE

IS_POSSIBLE = sys.platform == "linux"
_PROGRAM = (
    "import sys; sys.path.append(sys.argv[1]); from monitor.main import main; main(*map(int, sys.argv[2:]))"
)

_lock = threading.RLock()
_monitors: list[Monitor] = []
_sockets: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Monitor:
    """This is the kernel's handle on the monitor's process.

    A detached monitor is no child of the kernel's, so that code which waits for all its children ends.

    Any other stays a child, since some containers have nothing that reaps an orphan.
    """

    def __init__(self, *, is_detached: bool) -> None:
        self.is_detached, self.users, self._kernel = is_detached, 0, os.getpid()
        self._socket, theirs = _socket_pair()
        arguments = map(str, (Path(__file__).parents[1], self._kernel, int(is_detached)))
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _PROGRAM, *arguments],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Interrupt goes to the kernel's whole group
            )
        if is_detached:
            self.process.wait()

    @staticmethod
    def acquire(*, detached: bool = False) -> Monitor:
        """Share the one that is running, unless it has died, or is a child where none is wanted."""
        with _lock:
            suitable = (each for each in _monitors if each.is_detached or not detached)
            monitor = next((each for each in suitable if each.send(WAKE)), None)
            if monitor is None:
                _monitors.append(monitor := Monitor(is_detached=detached))
            monitor.users += 1
            return monitor

    def release(self) -> None:
        if self._kernel != os.getpid():
            return
        with _lock:
            self.users -= 1
            if not self.users:
                _monitors.remove(self)
                self.process.kill()
                self._socket.close()
                self.process.wait()

    def send(self, word: bytes, *descriptors: int) -> bool:
        """Return whether the monitor is still there."""
        return _send(self._socket, word, *descriptors)


class PoolLink:
    """A link is one pool's connection to the monitor. `pool_watch.py` is its other side."""

    def __init__(self) -> None:
        self._monitor: Monitor | None = Monitor.acquire()
        self._socket, theirs = _socket_pair()
        with theirs:
            self._monitor.send(POOL, theirs.fileno())
        self.has_spoken = self.has_ended = False

    def fileno(self) -> int:
        """Return the socket. It is readable once the monitor is on watch, and whenever that has frozen the workers."""
        return self._socket.fileno()

    def has_frozen(self) -> bool:
        """Wait for the monitor's next word."""
        word = b""
        with suppress(ConnectionResetError):
            word = self._socket.recv(1)
        self.has_spoken, self.has_ended = True, not word
        if self.has_ended:
            log.debug("the monitor has ended, so only the kernel watches the limit")
        return word == FROZEN

    def tell(
        self, room: int, workers: list[int], resident: dict[int, int], faults: dict[int, int], copyable: int
    ) -> None:
        """Send a new reading. The monitor thaws the workers if it leaves them room."""
        _send(self._socket, marshal.dumps((int(room), workers, resident, faults, copyable)))

    def close(self) -> None:
        self._socket.close()
        monitor, self._monitor = self._monitor, None
        if monitor is not None:
            monitor.release()


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    _forget_in_every_fork()
    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    for end in pair:
        end.setblocking(True)  # whatever default timeout the user has set
        _sockets.add(end)
    return pair


def _send(end: socket.socket, message: bytes, *descriptors: int) -> bool:
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))] if descriptors else []
    with suppress(OSError):
        return bool(end.sendmsg([message], rights, socket.MSG_NOSIGNAL))
    return False


@functools.cache
def _forget_in_every_fork() -> None:
    os.register_at_fork(after_in_child=_forget)  # it cannot be taken back, and idles with no monitor


def _forget() -> None:
    """Close the monitor's sockets in a fork.

    A fork that kept the sockets open would hide the kernel's death from the monitor.
    """
    global _lock
    _lock = threading.RLock()
    _monitors.clear()
    for end in list(_sockets):
        end.close()
