"""The settings of a run as it learns: how many workers, and how many rows in a batch and a chunk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from memguard.records.schedule import Settings
from memguard.running.tasks import Chunk, Task
from memguard.units import MB

CHUNK_SECONDS = 1.5  # what an interrupt can lose of a short job
_LONGEST_CHUNK_SECONDS = 30.0
_CHUNK_BYTES = 256 * MB
_WRITE_BYTES = 8 * MB
_SORTED_CHUNK_BYTES = 16 * MB  # held in RAM until their order is restored
_SORTED_CHUNK_SECONDS = 4.0  # more rows give closer neighbours
_FIXED_SHARE = 0.2  # of an average row's cost, taken not to follow its size


@dataclass
class Tuning:
    window: int
    workers: int
    seconds_per_row: float | None
    bytes_per_row: float
    learns_window: bool  # nothing was probed, so it starts small and grows
    most_rows: float = math.inf  # what a leak allows in one chunk
    sort_by: str | None = None
    check_seconds: float = 0.0
    slowest_window: float = 0.0
    _last_rows: int = 0

    @classmethod
    def of(cls, settings: Settings) -> Tuning:
        return cls(
            settings.window,
            settings.workers,
            settings.seconds_per_row,
            settings.bytes_per_row,
            settings.learns_window,
            settings.rows_per_worker or math.inf,
            settings.sort_by,
        )

    def chunk_rows(self, window: int, remaining: float) -> int:
        """A whole number of windows, counted in rows of average size."""
        if self.seconds_per_row is None:
            return window
        whole_job = remaining * self.seconds_per_row / self.workers
        shortest = _SORTED_CHUNK_SECONDS if self.sort_by else CHUNK_SECONDS
        most_bytes = _SORTED_CHUNK_BYTES if self.sort_by else _CHUNK_BYTES
        seconds = max(min(whole_job / 100, _LONGEST_CHUNK_SECONDS), shortest, 60 * self.check_seconds)
        if self.workers > 1:  # shorter towards the end, so that the workers finish together
            seconds = min(seconds, max(whole_job / 2, 0.1, 10 * self.check_seconds))
        rows = min(seconds / self.seconds_per_row, most_bytes / max(self.bytes_per_row, 1), self.most_rows)
        if self.learns_window:
            rows = min(rows, 8 * max(self._last_rows, window))
        return max(int(rows // window), 1) * window

    def learn(self, task: Task, chunk: Chunk, seconds: float, weight: float, largest_window: int) -> None:
        pace = max(seconds - chunk.check_seconds, 1e-6) / weight
        trust = min(seconds / CHUNK_SECONDS, 0.5) if self._last_rows else 1.0
        known = self.seconds_per_row or pace
        self.seconds_per_row = known + (pace - known) * max(trust, 0.3)
        self.bytes_per_row = max(sum(part.size for part in chunk.parts) / task.rows, self.bytes_per_row / 2)
        self.check_seconds = chunk.check_seconds
        self.slowest_window = max(self.slowest_window, seconds * min(task.window / task.rows, 1))
        self.most_rows = self.most_rows * 1.1 + 1
        self._last_rows = task.rows
        if self.learns_window:
            fitting = min(_WRITE_BYTES / max(self.bytes_per_row, 1), CHUNK_SECONDS / pace, 8 * self.window)
            self.window = max(1, min(int(fitting), largest_window))


class Weights:
    """Counts a stretch of long rows as more rows, so that no worker is left alone with it."""

    def __init__(self, rows: int, density: Sequence[float]) -> None:
        weights = _FIXED_SHARE + (1 - _FIXED_SHARE) * np.array(density or [1.0])
        self._edges = np.linspace(0, rows, len(weights) + 1)
        self._totals = np.concatenate([[0], np.cumsum(weights * np.diff(self._edges))])

    def between(self, start: int, stop: int) -> float:
        return float(np.diff(np.interp([start, stop], self._edges, self._totals))[0])

    def rows_for(self, start: int, weight: int) -> int:
        """Never more than `weight` rows, since a row's output need not follow its size."""
        end = np.interp(self.between(0, start) + weight, self._totals, self._edges)
        return weight if end == self._edges[-1] else min(round(float(end)) - start, weight)
