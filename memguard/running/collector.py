"""Spare a function the cycle collector's passes over its results, once they are seen to find nothing."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


class Collector:
    def __init__(self) -> None:
        self._makes_cycles: bool | None = None
        gc.collect(1)  # an earlier caller's garbage is not the function's

    @contextmanager
    def window(self) -> Iterator[None]:
        """Any garbage that is found, during a window or after it, ends the pauses."""
        paused, before = self._makes_cycles is False and gc.isenabled(), _collected()
        if paused:
            gc.disable()
        try:
            yield
        finally:
            if paused:
                gc.enable()
        if not self._makes_cycles:
            gc.collect(1)
            self._makes_cycles = _collected() > before


def _collected() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())
