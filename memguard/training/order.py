"""The order in which a loader reads the rows of each epoch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

_BATCHES_SORTED_TOGETHER = 50  # enough to save most padding, while each epoch's batches still differ
_LISTED_AT_ONCE = 10_000  # indices: a Python int takes several times the memory of NumPy's


class Order:
    """A torch sampler. With `lengths`, each run of `batch_size` rows is of about one length."""

    def __init__(self, rows: int, batch_size: int, seed: int | None, lengths: Any = None) -> None:
        self._rows, self._batch_size, self._seed, self._lengths = rows, batch_size, seed, lengths
        self._epoch = 0

    def __len__(self) -> int:
        return self._rows

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = self._order()
        self._epoch += 1
        for start in range(0, self._rows, _LISTED_AT_ONCE):
            yield from order[start : start + _LISTED_AT_ONCE].tolist()

    def _order(self) -> Any:
        if self._seed is None:
            return (
                np.arange(self._rows) if self._lengths is None else np.argsort(-self._lengths, kind="stable")
            )
        generator = np.random.default_rng([self._seed, self._epoch])
        order = generator.permutation(self._rows)
        if self._lengths is None:
            return order
        # The odd rows are drawn by chance, so that drop_last does not always lose the shortest.
        whole, size = self._rows - self._rows % self._batch_size, _BATCHES_SORTED_TOGETHER * self._batch_size
        for start in range(0, whole, size):
            group = order[start : min(start + size, whole)]
            group[:] = group[np.argsort(-self._lengths[group], kind="stable")]
        generator.shuffle(order[:whole].reshape(-1, self._batch_size))
        return order
