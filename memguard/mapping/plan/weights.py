"""Count rows by their cost, which partly follows their size."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np


class Weights:
    """Counts a stretch of long rows as more rows, so that no worker is left alone with it."""

    def __init__(self, rows: int, density: Sequence[float], size_share: float) -> None:
        weights = 1 - size_share + size_share * np.array(density or [1.0])
        self._edges = np.linspace(0, rows, len(weights) + 1)
        self._totals = np.concatenate([[0], np.cumsum(weights * np.diff(self._edges))])

    def between(self, start: int, stop: int) -> float:
        return float(np.diff(np.interp([start, stop], self._edges, self._totals))[0])

    def rows_for(self, start: int, weight: int) -> int:
        """Never more than `weight` rows, since a row's output need not follow its size."""
        end = np.interp(self.between(0, start) + weight, self._totals, self._edges)
        return weight if end == self._edges[-1] else min(round(float(end)) - start, weight)
