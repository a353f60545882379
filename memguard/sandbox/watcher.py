"""The kernel's side of `watcher_main.py`: the page that they share, and the cap on this process's data."""

from __future__ import annotations

import functools
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from memguard.machine import memory
from memguard.sandbox import watcher_main
from memguard.sandbox.watcher_main import (
    CHANGES,
    LIFTS,
    OTHERS,
    PAGE_BYTES,
    THRESHOLD,
    USUAL_CAP,
    standing_cap,
)

IS_POSSIBLE = sys.platform == "linux"
if sys.platform == "linux":
    import fcntl
    import resource

_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


class Watcher:
    def __init__(self, rise_file: int) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="memguard-")  # noqa: SIM115
        self._file.truncate(PAGE_BYTES)
        self.page = memoryview(mmap.mmap(self._file.fileno(), PAGE_BYTES)).cast("q")
        self.page[USUAL_CAP] = resource.getrlimit(resource.RLIMIT_DATA)[0]
        self._lock, self._depth, self._pid = threading.RLock(), 0, os.getpid()
        theirs = os.open(self._file.name, os.O_RDWR)  # a lock belongs to one opening of a file
        self._process = subprocess.Popen(
            [sys.executable, "-E", "-S", watcher_main.__file__, *map(str, (self._pid, theirs, rise_file))],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=(theirs, rise_file),
            start_new_session=True,  # Interrupt goes to the kernel's whole group
        )
        os.close(theirs)
        _free_every_fork()
        _watchers.add(self)

    @property
    def is_ours(self) -> bool:
        """Not in a fork."""
        return self._pid == os.getpid()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def used(self) -> int:
        return memory.resident(self._pid) + self.page[OTHERS]

    @contextmanager
    def changing(self) -> Iterator[memoryview]:
        """The cap then follows the page at once."""
        with self._lock:
            self._depth += 1  # a signal's handler may come in here too
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                self._set_cap(self.page[USUAL_CAP])
                self.page[CHANGES] += 1
                yield self.page
                if self.page[THRESHOLD] and not self.page[LIFTS]:
                    mapped = memory.proc_fields(self._pid, "status").get(b"VmData", 0)
                    self._set_cap(standing_cap(self.page, mapped, self.used()))
            finally:
                self._depth -= 1
                if not self._depth:
                    fcntl.flock(self._file, fcntl.LOCK_UN)

    @contextmanager
    def uncapped(self) -> Iterator[None]:
        """For what reserves much more than it uses, or cannot survive a refusal. The signal still comes."""
        if not self.is_ours or self._file.closed:
            yield
            return
        with self.changing() as page:
            page[LIFTS] += 1
        try:
            yield
        finally:
            if self.is_ours and not self._file.closed:
                with self.changing() as page:
                    page[LIFTS] -= 1

    def wake(self) -> None:
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.write(b".")

    def _set_cap(self, cap: int) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self.page[THRESHOLD] = 0
        self._file.close()


@functools.cache
def _free_every_fork() -> None:
    os.register_at_fork(after_in_child=_free_a_fork)  # it cannot be taken back, and idles with no watcher


def _free_a_fork() -> None:
    for watcher in _watchers:
        if watcher.page[THRESHOLD]:
            watcher._set_cap(watcher.page[USUAL_CAP])
