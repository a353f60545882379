"""Cap this process's data with RLIMIT_DATA, through a page in which the guard and the monitor both set it."""

from __future__ import annotations

import functools
import math
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from memguard.core.machine import memory
from memguard.core.monitor import GUARD, WAKE, proc
from memguard.core.monitor.client import Monitor
from memguard.core.monitor.page import PAGE_BYTES, Page
from memguard.core.process.cleanup import interrupts_postponed

if sys.platform == "linux":
    import fcntl
    import resource

_FOR_A_CHANGE = 4 * 2**20
_caps: weakref.WeakSet[DataCap] = weakref.WeakSet()


class DataCap:
    """This sets the cap, together with the monitor. The monitor notes each rise of the memory in `rise_file`."""

    def __init__(self, rise_file: int, *, detached: bool) -> None:
        self._file = tempfile.NamedTemporaryFile(prefix="memguard-")  # noqa: SIM115
        self._file.truncate(PAGE_BYTES)
        self.page = Page.from_buffer(mmap.mmap(self._file.fileno(), PAGE_BYTES))
        self.page.usual_cap = resource.getrlimit(resource.RLIMIT_DATA)[0]
        self._earlier_peaks, memory.polled_peaks = memory.polled_peaks, self.page.peaks
        self._lock, self._depth, self._pid = threading.RLock(), 0, os.getpid()
        self._calls: dict[object, tuple[str, int]] = {}  # each call's field in the page, and its thread
        self._monitor = Monitor.acquire(detached=detached)
        with open(self._file.name, "r+b") as theirs:  # a lock belongs to one opening of a file
            self._monitor.send(GUARD, theirs.fileno(), rise_file)
        _uncap_every_fork()
        _caps.add(self)

    @property
    def is_ours(self) -> bool:
        """Tell whether this process made the cap, as a fork did not."""
        return self._pid == os.getpid()

    @property
    def is_changing(self) -> bool:
        return bool(self._depth)

    def used(self) -> int:
        return proc.resident(self._pid) + self.page.in_children

    @contextmanager
    def changing(self) -> Iterator[Page]:
        """Lock the page for a change, after which the cap follows it at once."""
        with interrupts_postponed(), self._lock:
            self._depth += 1  # a signal's handler may come in here too
            fcntl.flock(self._file, fcntl.LOCK_EX)
            try:
                # This needs a little memory itself. With no cap at all, another thread's request would slip through.
                if (cap := resource.getrlimit(resource.RLIMIT_DATA)[0]) != self.page.usual_cap:
                    _set_cap(self.page.within_usual(cap + _FOR_A_CHANGE))
                self.page.changes += 1
                yield self.page
                if self._depth == 1:
                    self._follow_page()
            finally:
                self._depth -= 1
                if not self._depth:
                    fcntl.flock(self._file, fcntl.LOCK_UN)

    def _follow_page(self) -> None:
        page = self.page
        if page.hard and not page.exempt_calls:
            own, mapped = proc.resident_and_mapped(self._pid)
            _set_cap(page.cap_for(mapped, own + page.in_children, page.slack))
        else:
            _set_cap(page.usual_cap)

    def uncapped(self) -> AbstractContextManager[None]:
        """Exempt a call that reserves much more than it uses, or cannot survive a refusal. The signal still comes."""
        return self._counted("exempt_calls")

    def eased(self) -> AbstractContextManager[None]:
        """Give a call a little memory even past the hard level. One huge request is still refused."""
        return self._counted("eased_calls")

    @contextmanager
    def _counted(self, field: str) -> Iterator[None]:
        call = object()
        try:
            self._calls[call] = field, threading.get_ident()
            self._count()
            yield
        finally:
            self._calls.pop(call, None)
            self._count()

    def forget_own_calls(self) -> None:
        """End this thread's counted calls. An interrupt may have come just as one began or ended."""
        if self._calls or self.page.exempt_calls or self.page.eased_calls:
            for call, (_, thread) in self._calls.copy().items():
                if thread == threading.get_ident():
                    del self._calls[call]
            self._count()

    def _count(self) -> None:
        if self.is_ours and not self._file.closed:
            with self.changing() as page:
                fields = [field for field, _ in self._calls.copy().values()]
                page.exempt_calls = fields.count("exempt_calls")
                page.eased_calls = fields.count("eased_calls")

    def room(self) -> float:
        """Return the size of the largest request that the cap would allow now."""
        cap = resource.getrlimit(resource.RLIMIT_DATA)[0]
        return math.inf if cap == resource.RLIM_INFINITY else cap - proc.resident_and_mapped(self._pid)[1]

    def wake_monitor(self) -> bool:
        """Return whether the monitor is still there."""
        return self._monitor.send(WAKE)

    def close(self) -> None:
        with self.changing() as page:
            page.hard = 0
        _caps.discard(self)
        # Or a sealed fork would free the page's descriptor, and its next file would count as the kernel's.
        memory.polled_peaks = self._earlier_peaks
        self._monitor.release()
        self._file.close()


def _set_cap(cap: int) -> None:
    resource.setrlimit(resource.RLIMIT_DATA, (cap, resource.getrlimit(resource.RLIMIT_DATA)[1]))


@functools.cache
def _uncap_every_fork() -> None:
    os.register_at_fork(after_in_child=_uncap_a_fork)  # it cannot be taken back, and idles with no guard


def _uncap_a_fork() -> None:
    for cap in _caps:
        _set_cap(cap.page.usual_cap)
    _caps.clear()
