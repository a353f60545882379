"""Record the changes to the function's variables, and its time, around its calls in a probe."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memguard.core import clock
from memguard.core.arrow import lazy_rows
from memguard.core.machine import cuda, memory
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.call.plain import Caller
from memguard.mapping.function import callbacks
from memguard.mapping.function.changes import ChangeWatch, SetUp
from memguard.mapping.function.digest import capture_function
from memguard.mapping.function.host import Host
from memguard.mapping.function.inspection import rounding_of
from memguard.mapping.function.policy import Terms, Traits
from memguard.mapping.function.variables import Captured, Look

_LEAST_SHARE = 0.01  # of a sample's time, since the two clocks are not read at the same instant


@dataclass(frozen=True)
class Effects:
    """Effects are what the probes so far have done to the function's variables."""

    changes: dict[str, str]  # names by label
    set_up: tuple[str, ...] = ()
    weights: int = 0  # which a first call may have loaded
    rounding: float = 0


class WatchedHost(Host):
    """Tells a model's set-up from state.

    A second digest is taken, in which models count as None. What the first call changes in the full digest, but
    not in that one, is set-up, unless the same row changes it again.
    """

    def __init__(self, call: MapCall, traits: Traits, terms: Terms, folder: Path) -> None:
        # In a child, a callback can do no harm.
        unreached = callbacks.unreached(traits.reached) if traits.uses_cuda else ()
        super().__init__(call, folders=(folder,), strict=not terms.named_workers, unreached=unreached)
        self._folder, self._in_kernel = folder, traits.uses_cuda
        self._look = Look(read_gpu=traits.on_gpu, skip=() if self._in_kernel else traits.heavy)
        self._rounding = traits.rounding

    def begin(self, cursor: memoryview) -> None:
        super().begin(cursor)
        self._watch = ChangeWatch(self._capture)
        self._set_up: SetUp | None = SetUp(self.call, self._look, self._watch.latest)
        self._set_up_labels: tuple[str, ...] = ()

    def _capture(self) -> Captured:
        return capture_function(self.call, self._look)

    def changes(self) -> Effects:
        changes, latest = self._watch.changes(), self._watch.latest
        self._rounding = max(self._rounding, rounding_of(latest))
        return Effects(changes, self._set_up_labels, latest.weights, self._rounding)

    @contextmanager
    def _calling(self) -> Iterator[None]:
        """Surrounds a call of the function.

        After this process's first call, what that did to its models is no longer a change.
        """
        with self.guard():
            yield
        if cuda.is_spoiled():
            raise RuntimeError("a CUDA error, which it did not pass on")
        if self._set_up is not None:
            set_up, self._set_up = self._set_up, None
            if set_up.is_possible:
                self._set_up_labels = set_up.among(self._watch.changes())
                self._watch.forgive(self._set_up_labels)


def _queued_for_others() -> float:
    """Counts the wait for a CPU, less what the function's own threads may have caused, which is its own cost."""
    queued = clock.queued()
    return queued and queued - (time.process_time() - time.thread_time())


class TimedCaller(Caller):
    """Tells the function's time from datasets' and from our own. It counts from the last sample's start."""

    def __init__(self, last_begins: int, *arguments: Any, last_row: int = -1) -> None:
        super().__init__(*arguments)
        self._last_begins, self._last_row = last_begins, last_row
        self._entered_at = self._left_at = 0.0
        self.start_timing()
        self.columns: set[str] = set()
        self.in_function = self.lead_peak = self.after_lead = self.before_write = 0

    def start_timing(self) -> None:
        self._queued, self._began = _queued_for_others(), clock.now()
        self._function_seconds = 0.0
        self._own_seconds = 0.0  # around each call, which a plain map would not spend

    def times(self) -> tuple[float, float]:
        """Returns a plain map's seconds so far, and the function's part of them, less the wait for a CPU."""
        seconds = clock.now() - self._began
        share = max(1 - max(_queued_for_others() - self._queued, 0) / max(seconds, 1e-9), _LEAST_SHARE)
        return (seconds - self._own_seconds) * share, self._function_seconds * share

    def wrapped(self, *arguments: Any) -> Any:
        called, position = clock.now(), arguments[-1][0] if self._call.batched else arguments[-1]
        if self._last_begins and self._last_begins == position:
            self.lead_peak, self.after_lead = memory.own_peak(), memory.resident(os.getpid())
            self.start_timing()
        result = super().wrapped(*arguments)
        self.columns |= lazy_rows.read_columns(arguments[0])
        if self._call.batched or not self.in_function:
            self.in_function = memory.own_peak()
        if not self._call.batched and position == self._last_row:
            self.before_write = memory.resident(os.getpid())
        if not self._call.batched:  # around a batch, it is too little to matter
            self._own_seconds += self._entered_at - called + clock.now() - self._left_at
        return result

    def _call_function(self, inputs: Any, rows: Any) -> Any:
        self._entered_at = clock.now()
        try:
            return super()._call_function(inputs, rows)
        finally:
            self._left_at = clock.now()
            self._function_seconds += self._left_at - self._entered_at
