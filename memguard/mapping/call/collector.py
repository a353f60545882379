"""Spare a function the cycle collector's passes over its results, once they are seen to find nothing."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_DIRTY_BATCHES = 5  # the first few hold the kernel's garbage, and that of each library's first use


class Collector:
    def __init__(self) -> None:
        self._clean = False  # the last batch
        self._dirty_batches = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused, before = self._clean and gc.isenabled(), _collected()
        if paused:
            gc.disable()
        try:
            yield
        finally:
            if paused:
                gc.enable()
        if self._dirty_batches < _MOST_DIRTY_BATCHES:
            gc.collect(1)
            self._clean = _collected() == before
            self._dirty_batches += not self._clean


def _collected() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())
