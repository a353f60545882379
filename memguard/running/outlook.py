"""Correct the forecast of a run's time from its first chunks."""

from __future__ import annotations

import time
from collections.abc import Callable

from memguard.planning.plan import Planned
from memguard.planning.weights import Weights
from memguard.running.tasks import Task

_SHARE, _FEWEST_SECONDS, _TASKS_A_WORKER = 0.15, 1.0, 2  # of the rows' weight, and of work: less is too noisy


class Outlook:
    """A worker's first task also starts it, so that one is left out."""

    def __init__(self, planned: Planned, done: Callable[[int], list[tuple[int, int]]]) -> None:
        """`done` gives the rows of a split that need no work."""
        schedule = planned.schedule
        self._weights = [
            Weights(max(split.shards[-1].stop, 1), schedule.density.get(number, ()), schedule.size_share)
            for number, split in enumerate(planned.call.splits)
        ]
        self._left = self._whole = sum(
            weights.between(0, split.shards[-1].stop) - sum(weights.between(*span) for span in done(number))
            for number, (weights, split) in enumerate(zip(self._weights, planned.call.splits))
        )
        self._workers: set[object] = set()
        self._tasks, self._weight, self._seconds = 0, 0.0, 0.0
        self.ends_at: float | None = None  # on the monotonic clock. It is set once, early in the run

    def note(self, task: Task, worker: object, seconds: float, workers: int) -> None:
        weight = self._weights[task.split].between(task.start, task.stop)
        self._left -= weight
        if worker in self._workers:
            self._tasks, self._weight, self._seconds = (
                self._tasks + 1,
                self._weight + weight,
                self._seconds + seconds,
            )
        self._workers.add(worker)
        is_enough = self._tasks >= _TASKS_A_WORKER * workers and self._seconds >= _FEWEST_SECONDS
        if self.ends_at is None and is_enough and self._whole / 2 < self._left < (1 - _SHARE) * self._whole:
            in_hand = (workers - 1) * self._seconds / self._tasks / 2
            self.ends_at = time.monotonic() + (self._left * self._seconds / self._weight - in_hand) / workers
