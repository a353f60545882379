"""Choose a few rows that stand for many."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

MOST_MEMBERS = 40_000  # rows that stand for a batch: enough for its mix of sizes, and quick to sort and send
_BLOCKS = 100  # runs in a sample; more cover the data better, and take longer to fetch
_FIXED_IN_A_MIXTURE = 3  # the shortest row, the longest and the repeat


@dataclass(frozen=True)
class Sample:
    """A sample is the rows of one probe, with the mean and the largest of their sizes."""

    split: int
    rows: Sequence[int]
    mean: float = 0
    longest: float = 0


@dataclass(frozen=True)
class Batch:
    """This holds the rows of one batch, or a fair share of them, from the smallest to the largest."""

    split: int
    start: int | None  # where the real batch begins, if it is one
    rows: int
    mean: float
    members: NDArray[np.int64]
    sizes: NDArray[np.float32]

    @property
    def anchor(self) -> int:
        return int(self.members[-1])

    @property
    def longest(self) -> float:
        return float(self.sizes[-1])

    def without(self, rows: Collection[int]) -> Batch:
        keep = ~np.isin(self.members, list(rows))
        if keep.all() or not keep.any():
            return self
        return replace(self, start=None, members=self.members[keep], sizes=self.sizes[keep])

    def replica(self, count: int) -> Sample:
        """Returns a small copy of the batch: its longest row, last, after others of its own mix of sizes."""
        if count >= self.rows and self.start is not None:
            return Sample(self.split, range(self.start, self.start + self.rows), self.mean, self.longest)
        chosen = _strata(self.sizes[:-1], count - 1, 0) if len(self.sizes) > 1 else [0] * (count - 1)
        return self._sample([*chosen, len(self.sizes) - 1])

    def ordinary(self, count: int, variant: int = 0) -> Sample:
        """Returns rows of the batch's mix of sizes. Each variant picks other rows."""
        return self._sample(_strata(self.sizes[: max(len(self.sizes) - 1, 1)], count, variant))

    def alike(self, count: int) -> Sample:
        """Returns the rows nearest the mean size, which hardly pad each other."""
        return self._sample(np.argsort(np.abs(self.sizes - self.mean), kind="stable")[:count].tolist())

    def mixture(self, count: int) -> Sample:
        """Returns rows that bring out batch dependence: the shortest, the longest, others, and a repeat."""
        middle = _strata(self.sizes, max(count - _FIXED_IN_A_MIXTURE, 1), 0)
        return self._sample([0, len(self.sizes) - 1, *middle, middle[0]])

    def _sample(self, indices: Sequence[int]) -> Sample:
        sizes = self.sizes[list(indices)]
        return Sample(
            self.split, self.members[list(indices)].tolist(), float(sizes.mean()), float(sizes.max())
        )


def blocks(rows: int, most: int) -> NDArray[np.int64]:
    """Returns all the rows, or evenly spaced runs of them: runs are far quicker to fetch than single rows."""
    if rows <= most:
        return np.arange(rows)
    length = max(most // _BLOCKS, 1)
    starts = np.unique(np.linspace(0, rows - length, _BLOCKS).astype(np.int64))
    return (starts[:, None] + np.arange(length)).ravel()


def batch_of(sizes: NDArray[np.float32], split: int, start: int | None, rows: int) -> Batch:
    """Returns a batch whose members are positions in `sizes`."""
    generator = np.random.default_rng(0)
    members = generator.permutation(
        np.union1d(blocks(len(sizes), MOST_MEMBERS), [sizes.argmin(), sizes.argmax()])
    )
    members = members[np.argsort(sizes[members], kind="stable")]
    return Batch(split, start, rows, float(sizes.mean(dtype=np.float64)), members, sizes[members])


def _strata(sizes: NDArray[np.float32], count: int, variant: int) -> list[int]:
    """Picks from each of `count` equal slices the row nearest its mean. A median would lose a heavy tail."""
    if count <= 0:
        return []
    if count >= len(sizes):
        chosen = np.arange(count) % len(sizes)
    else:
        edges = np.linspace(0, len(sizes), count + 1).astype(np.int64)
        means = np.add.reduceat(sizes, edges[:-1], dtype=np.float64) / np.diff(edges)
        above = np.clip(np.searchsorted(sizes, means.astype(np.float32)), edges[:-1], edges[1:] - 1)
        below = np.maximum(above - 1, edges[:-1])
        nearest = np.where(means - sizes[below] < sizes[above] - means, below, above)
        step = (variant + 1) // 2 * (-1) ** variant  # 0, -1, 1, -2, ...
        chosen = edges[:-1] + (nearest - edges[:-1] + step) % np.diff(edges)
    return list(np.random.default_rng(variant).permutation(chosen).tolist())
