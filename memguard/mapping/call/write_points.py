"""Where a task that runs as written ends, if that is before plain `map`'s next write.

`Dataset.map` holds results until it writes, and stores each as it is by then. A function that keeps state may still
be changing them, so only a lack of memory moves its write points.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from memguard.core.arrow import lazy_rows
from memguard.core.arrow.generated import HeldRows
from memguard.core.objects.footprints import footprint

_TICK_SECONDS = 0.1


@dataclass
class WritePoints:
    room: float  # the RAM for the results that are held, and for writing them
    until: float  # on the monotonic clock: when to store the rows so far, if they could be resumed
    keeps_state: Callable[[], bool]
    on_tick: Callable[[], None] | None
    ran_short: bool = False

    def __post_init__(self) -> None:
        self._held, self._ticked_at = HeldRows(_size_of), time.monotonic()

    def hold(self, result: Any, *, is_first: bool) -> None:
        """`is_first` of the results since a write."""
        if is_first:
            self._held.size = 0
        self._held.add(result)

    def is_due(self) -> bool:
        if (now := time.monotonic()) - self._ticked_at > _TICK_SECONDS and self.on_tick:
            self._ticked_at = now
            self.on_tick()
        if now > self.until and self.keeps_state():
            self.until = math.inf
        self.ran_short |= self._held.outgrows(self.room)
        return self.ran_short or now > self.until


def _size_of(result: Any) -> int:
    return footprint(lazy_rows.values_of(result) if lazy_rows.is_lazy(result) else result)
