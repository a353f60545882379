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
from contextlib import AbstractContextManager, contextmanager, suppress

from memguard.core.machine import memory
from memguard.core.process import watcher_main
from memguard.core.process.watcher_main import (
    CHANGES,
    EASINGS,
    HARD,
    LIFTS,
    NAME_START,
    OTHERS,
    PAGE_BYTES,
    USUAL_CAP,
)

IS_POSSIBLE = sys.platform == "linux"
if sys.platform == "linux":
    import fcntl
    import resource

_FOR_A_CHANGE = 4 * 2**20
_watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


class Watcher:
    """A `detached` one is no child of this process, so that code which waits for all its children ends."""

    def __init__(self, rise_file: int, *, detached: bool) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="memguard-")  # noqa: SIM115
        self._file.truncate(PAGE_BYTES)
        self._bytes = mmap.mmap(self._file.fileno(), PAGE_BYTES)
        self.page = memoryview(self._bytes).cast("q")
        self.page[USUAL_CAP] = resource.getrlimit(resource.RLIMIT_DATA)[0]
        self._lock, self._depth, self._pid = threading.RLock(), 0, os.getpid()
        theirs = os.open(self._file.name, os.O_RDWR)  # a lock belongs to one opening of a file
        arguments = map(str, (self._pid, theirs, rise_file, int(detached)))
        self._process = subprocess.Popen(
            [sys.executable, "-E", "-S", watcher_main.__file__, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=(theirs, rise_file),
            start_new_session=True,  # Interrupt goes to the kernel's whole group
        )
        os.close(theirs)
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        if detached:
            self._process.wait()
        _free_every_fork()
        _watchers.add(self)

    @property
    def is_ours(self) -> bool:
        """Not in a fork."""
        return self._pid == os.getpid()

    @property
    def is_changing(self) -> bool:
        return bool(self._depth)

    @property
    def ended_command(self) -> list[str]:
        """The words of the command that the watcher ended. A fork has none."""
        return os.fsdecode(self._bytes[NAME_START:]).replace("\0", " ").split()

    def used(self) -> int:
        return memory.resident(self._pid) + self.page[OTHERS]

    @contextmanager
    def changing(self) -> Iterator[memoryview]:
        """The cap then follows the page at once."""
        with self._lock:
            self._depth += 1  # a signal's handler may come in here too
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                # This needs a little memory itself. With no cap at all, another thread's request would slip through.
                if (cap := resource.getrlimit(resource.RLIMIT_DATA)[0]) != self.page[USUAL_CAP]:
                    self._set_cap(watcher_main.within_usual(self.page, cap + _FOR_A_CHANGE))
                self.page[CHANGES] += 1
                yield self.page
                if self._depth == 1:
                    self._follow_page()
            finally:
                self._depth -= 1
                if not self._depth:
                    fcntl.flock(self._file, fcntl.LOCK_UN)

    def _follow_page(self) -> None:
        cap = self.page[USUAL_CAP]
        if self.page[HARD] and not self.page[LIFTS]:
            status = memory.proc_fields(self._pid, "status")
            own = status.get(b"RssAnon", 0) + status.get(b"RssShmem", 0) or memory.resident(self._pid)
            cap = watcher_main.cap_for(self.page, status.get(b"VmData", 0), own + self.page[OTHERS])
        self._set_cap(cap)

    def uncapped(self) -> AbstractContextManager[None]:
        """For what reserves much more than it uses, or cannot survive a refusal. The signal still comes."""
        return self._counted(LIFTS)

    def eased(self) -> AbstractContextManager[None]:
        """For what needs a little memory even past the hard level. One huge request is still refused."""
        return self._counted(EASINGS)

    @contextmanager
    def _counted(self, slot: int) -> Iterator[None]:
        if not self.is_ours or self._file.closed:
            yield
            return
        with self.changing() as page:
            page[slot] += 1
        try:
            yield
        finally:
            if self.is_ours and not self._file.closed:
                with self.changing() as page:
                    page[slot] -= 1

    def wake(self) -> bool:
        """Returns whether it is still there."""
        with suppress(OSError):
            return bool(self._pipe.write(b"."))
        return False

    def _set_cap(self, cap: int) -> None:
        resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))

    def close(self) -> None:
        with self.changing() as page:
            page[HARD] = 0
        _watchers.discard(self)
        self._pipe.close()
        self._process.kill()
        self._process.wait()
        self._file.close()


@functools.cache
def _free_every_fork() -> None:
    os.register_at_fork(after_in_child=_free_a_fork)  # it cannot be taken back, and idles with no watcher


def _free_a_fork() -> None:
    for watcher in _watchers:
        watcher._set_cap(watcher.page[USUAL_CAP])
        watcher._pipe.close()  # or the watcher would outlive the kernel
    _watchers.clear()
