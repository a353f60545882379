"""A clock that moves only when told to, so that a test's timings are the same on any machine."""

import functools
import itertools
import mmap

from memguard.core import clock
from memguard.core.machine import cpus
from memguard.core.process import seal
from memguard.mapping.function import listed

_TICK = 1e-8  # each reading is a little later, as no real interval is zero


class FakeClock:
    """Replaces `clock.now`, and adds `clock.spend(seconds)` for mapped functions to call.

    Time spent in a fork passes in the kernel too. It sits on memguard's own module, because a function
    that captured this object would be seen to keep state.
    """

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self._spent = memoryview(mmap.mmap(-1, 8)).cast("d")
        readings = itertools.count()
        monkeypatch.setattr(clock, "now", lambda: self.spent + _TICK * next(readings))
        monkeypatch.setattr(clock, "queued", lambda process=None: 0)
        monkeypatch.setattr(clock, "spend", self.spend, raising=False)
        monkeypatch.setattr(cpus.Waits, "seconds", lambda self: 0)  # real waits are no part of these times
        monkeypatch.setattr(listed, "_LISTED", listed._LISTED | {"memguard.core.clock", __name__})
        monkeypatch.setattr(seal, "protect_shared_memory", lambda: None)

    @property
    def spent(self):
        return self._spent[0]

    def spend(self, seconds):
        self._spent[0] += seconds

    def charge(self, owner, name, seconds):
        """Make a library's function take `seconds`: a number, or a function of its arguments."""
        real = getattr(owner, name)

        @functools.wraps(real)
        def slow(*args, **kwargs):
            self.spend(seconds(*args, **kwargs) if callable(seconds) else seconds)
            return real(*args, **kwargs)

        self._monkeypatch.setattr(owner, name, slow)
