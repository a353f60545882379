"""Correct the forecast of a run's time from its first chunks."""

from __future__ import annotations

import time
from collections.abc import Callable

from memguard.mapping.plan.plan import Planned
from memguard.mapping.plan.schedule import Weights
from memguard.mapping.run.tasks import Task

_SHARE, _FEWEST_SECONDS = 0.15, 1.0  # of the rows' weight, and of work: less is too noisy
_LATEST = 0.6  # of the rows' weight; after that it would be no forecast


class Eta:
    """Carries the time of the tasks so far out to all the rows, less what it took to start their workers."""

    def __init__(self, planned: Planned, done: Callable[[int], list[tuple[int, int]]]) -> None:
        """`done` gives the rows of a split that need no work."""
        schedule = planned.schedule
        self._weights = [
            Weights(
                max(split.shards[-1].stop, 1),
                schedule.estimates.density.get(number, ()),
                schedule.estimates.size_share,
            )
            for number, split in enumerate(planned.call.splits)
        ]
        self._whole = sum(
            weights.between(0, split.shards[-1].stop) - sum(weights.between(*span) for span in done(number))
            for number, (weights, split) in enumerate(zip(self._weights, planned.call.splits))
        )
        self._start_seconds = planned.profile.start_seconds + planned.profile.warm_up_seconds
        self._began = time.monotonic()
        self._workers: set[object] = set()
        self._weight = self._seconds = 0.0
        self.ends_at: float | None = None  # on the monotonic clock. It is set once, early in the run

    def note(self, task: Task, worker: object, seconds: float, workers: int) -> None:
        self._weight += self._weights[task.split].between(task.start, task.stop)
        self._seconds += seconds
        self._workers.add(worker)
        starting = len(self._workers) * self._start_seconds
        work = self._seconds - starting
        is_enough = work >= max(_FEWEST_SECONDS, starting) and len(self._workers) > workers / 2
        if self.ends_at is None and is_enough and _SHARE * self._whole < self._weight < _LATEST * self._whole:
            self.ends_at = self._began + self._start_seconds + work * self._whole / self._weight / workers
