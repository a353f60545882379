"""Batches of rows of similar length, for a function that pads."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from memguard.core.arrow.sizes import Floats

_SIMILAR = 0.85  # of a batch's longest row; nearer to 1 pads less, but makes more and smaller batches
_SMALLEST_SHARE = 1 / 6  # of the budget; a batch below it would be mostly the call's own cost


def by_length(sizes: Floats, batch_size: int, heaviness: float = 1) -> list[NDArray[np.int64]]:
    """Longest first. No batch has over `batch_size` rows, or costs more than `batch_size` average ones."""
    order = np.argsort(-sizes, kind="stable")
    descending = np.maximum(sizes[order], 1)
    negated, budget = -descending, batch_size * float(descending.mean()) / heaviness
    batches, start = [], 0
    while start < len(order):
        longest = descending[start]
        similar = int(np.searchsorted(negated, -_SIMILAR * longest, side="right")) - start
        count = min(max(similar, _SMALLEST_SHARE * budget / longest), budget / longest, batch_size)
        batches.append(order[start : start + max(int(count), 1)])
        start += len(batches[-1])
    return batches
