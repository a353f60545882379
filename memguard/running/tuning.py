"""The settings of a run as it learns: how many workers, and how many rows in a batch and a chunk."""

from __future__ import annotations

import math
from dataclasses import dataclass

from memguard.planning.planner import Settings
from memguard.running.tasks import Chunk, Task
from memguard.units import MB

CHUNK_SECONDS = 1.5  # what an interrupt can lose of a short job
_LONGEST_CHUNK_SECONDS = 30.0
_CHUNK_BYTES = 256 * MB
_WRITE_BYTES = 8 * MB


@dataclass
class Tuning:
    window: int
    workers: int
    seconds_per_row: float | None
    bytes_per_row: float
    learns_window: bool  # nothing was probed, so it starts small and grows
    most_rows: float = math.inf  # what a leak allows in one chunk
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
        )

    def chunk_rows(self, window: int, remaining: int) -> int:
        """A whole number of windows."""
        if self.seconds_per_row is None:
            return window
        whole_job = remaining * self.seconds_per_row / self.workers
        seconds = max(min(whole_job / 100, _LONGEST_CHUNK_SECONDS), CHUNK_SECONDS, 30 * self.check_seconds)
        if self.workers > 1:  # shorter towards the end, so that the workers finish together
            seconds = min(seconds, max(whole_job / 2, 0.1, 10 * self.check_seconds))
        rows = min(seconds / self.seconds_per_row, _CHUNK_BYTES / max(self.bytes_per_row, 1), self.most_rows)
        if self.learns_window:
            rows = min(rows, 8 * max(self._last_rows, window))
        return max(int(rows // window), 1) * window

    def learn(self, task: Task, chunk: Chunk, seconds: float, largest_window: int) -> None:
        pace = max(seconds - chunk.check_seconds, 1e-6) / task.rows
        weight = min(seconds / CHUNK_SECONDS, 0.5) if self._last_rows else 1.0
        known = self.seconds_per_row or pace
        self.seconds_per_row = known + (pace - known) * max(weight, 0.3)
        self.bytes_per_row = max(sum(part.size for part in chunk.parts) / task.rows, self.bytes_per_row / 2)
        self.check_seconds = chunk.check_seconds
        self.slowest_window = max(self.slowest_window, pace * min(task.window, task.rows))
        self.most_rows = self.most_rows * 1.1 + 1
        self._last_rows = task.rows
        if self.learns_window:
            fitting = min(_WRITE_BYTES / max(self.bytes_per_row, 1), CHUNK_SECONDS / pace, 8 * self.window)
            self.window = max(1, min(int(fitting), largest_window))
