"""Forecast one call of a tokenizer or extractor on a long list, outside any map."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.core.machine import memory
from memguard.core.process import native
from memguard.core.process.failure import Failure
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.core.units import MB
from memguard.forecast import curves
from memguard.forecast.batch_size_search import Bounds, Point, search_batch_sizes
from memguard.forecast.sampling import batch_of
from memguard.report.report import Range

_FEWEST_ITEMS = 16  # a shorter list has little to gain from being mapped in batches
# Generous costs for each character, sample and pixel. They decide only whether to measure.
_BYTES_A_UNIT = {"text": 400, "audio": 64, "image": 64}
_SMALLEST_IMAGE = 512 * 512  # a processor may scale a small image up
_MOST_TOKENS = 10**6  # a tokenizer with no limit gives a vast number as its model_max_length
_IMAGE_AXES = 3  # an array with more is a batch
# The batch size search is shorter than a map's, since it holds up a single line.
_SECONDS, _MOST_RAM = 3.0, 200 * MB
_TIMEOUT = 30  # seconds; only a probe that hangs takes so long
_DOUBT = 1.3  # either way, since a few small probes are carried far


@dataclass(frozen=True)
class DirectCall:
    """The user made this call on a whole list. A probe repeats it on a few of the items."""

    call: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    items: Any

    def parallel_inputs(self) -> Iterator[tuple[str, Any]]:
        """Yield the items, and lists that go with them one for one, such as second sentences."""
        named = [*((f"input{number}", value) for number, value in enumerate(self.args)), *self.kwargs.items()]
        return ((name, value) for name, value in named if self._is_parallel(value))

    def _is_parallel(self, value: Any) -> bool:
        return value is self.items or (isinstance(value, list | tuple) and len(value) == len(self.items))

    def begin(self, cursor: memoryview) -> None:
        native.pin_heap()
        self._call_on([0])  # imports and caches, which come once

    def _call_on(self, rows: Sequence[int]) -> Any:
        def chosen(value: Any) -> Any:
            if not self._is_parallel(value):
                return value
            return value[list(rows)] if hasattr(value, "shape") else [value[row] for row in rows]

        return self.call(
            *map(chosen, self.args), **{name: chosen(value) for name, value in self.kwargs.items()}
        )

    def peak(self, rows: Sequence[int]) -> int:
        native.trim_heap()
        before = memory.resident(os.getpid())
        memory.reset_peak()
        self._call_on(rows)
        return memory.own_peak() - before


def _sizes(kind: str, items: Any) -> Any:
    if hasattr(items, "shape"):
        return np.full(len(items), np.prod(items.shape[1:]), np.float32)
    measure = (lambda image: np.prod(image.size)) if kind == "image" else len
    return np.fromiter(map(measure, items), np.float32, len(items))


def upper_bound(kind: str, owner: Any, items: Any, kwargs: dict[str, Any]) -> float:
    """Return a generous bound on the call's memory, or 0 for a single item or a short list."""
    is_list = isinstance(items, list | tuple) or len(getattr(items, "shape", ())) > (
        _IMAGE_AXES if kind == "image" else 1
    )
    if (
        not is_list
        or len(items) < _FEWEST_ITEMS
        or (kind == "text" and kwargs.get("is_split_into_words") and isinstance(items[0], str))
    ):
        return 0
    try:
        longest = float(_sizes(kind, items).max())
    except (TypeError, AttributeError):  # one clip as a list of numbers, or a form that we do not know
        return 0
    padded_to = kwargs.get("max_length") or getattr(owner, "n_samples", 0)
    if kind == "text" and kwargs.get("padding") == "max_length" and not padded_to:
        padded_to = min(owner.model_max_length, _MOST_TOKENS)
    return (
        len(items) * max(longest, padded_to or 0, _SMALLEST_IMAGE * (kind == "image")) * _BYTES_A_UNIT[kind]
    )


def forecast(kind: str, call: DirectCall, meter: Meter) -> Range | None:
    batch = batch_of(_sizes(kind, call.items), split=0, start=None, rows=len(call.items))
    with closing(Pool(call, Setup(1, sealed=True), meter, lambda _: None)) as pool:

        def measure(rows: int) -> Point | None:
            reply = pool.call(request(DirectCall.peak, batch.replica(rows).rows), timeout=_TIMEOUT)
            return None if isinstance(reply.value, Failure) else Point(rows, reply.value)

        points = search_batch_sizes(measure, Bounds(batch.rows, _SECONDS, min(_MOST_RAM, meter.headroom / 2)))
    if not points:
        return None
    need = curves.extend([(point.rows, point.peak) for point in points], batch.rows)
    return Range(need / _DOUBT, need, need * _DOUBT)
