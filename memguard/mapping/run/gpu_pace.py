"""Let a run on a GPU find its own batch: grow on measured peaks, halve on a shortage, and grow again."""

from __future__ import annotations

import math
from dataclasses import dataclass

_AIM = 0.85  # of the spare room; the allocator's slack and the next batch's rows need the rest
_FASTEST_GROWTH, _WORTH_GROWING = 2.0, 1.15
_BELOW_A_FAILURE = 0.75  # of the size that failed
_FIRST_CALM = 2  # good tasks before that size may be tried again; each shortage doubles it
_MEMORY = (
    0.8  # of an earlier task's cost, so that one light task does not set the size. Sorted ones all cost alike
)


@dataclass
class GpuPace:
    most: int  # 0 where the batches are not ours to choose
    _a_row: float = 0.0  # the share of the spare room that each row of the batch takes
    _ceiling: float = math.inf
    _calm_needed: int = _FIRST_CALM
    _calm: int = 0

    def after_shortage(self, batch_size: int) -> int:
        self._ceiling, self._calm, self._calm_needed = _BELOW_A_FAILURE * batch_size, 0, 2 * self._calm_needed
        return max(batch_size // 2, 1)

    def after_task(self, batch_size: int, measured: int, strain: float, *, is_sorted: bool) -> int:
        """A task with full batches of `measured` rows took `strain` of the spare room."""
        self._calm += 1
        if self._calm >= self._calm_needed:
            self._ceiling = math.inf
        self._a_row = max(strain / measured, 0 if is_sorted else _MEMORY * self._a_row)
        wanted = int(
            min(_AIM / max(self._a_row, 1e-12), _FASTEST_GROWTH * batch_size, self._ceiling, self.most)
        )
        return (
            wanted
            if wanted >= min(_WORTH_GROWING * batch_size, self.most) and wanted > batch_size
            else batch_size
        )
