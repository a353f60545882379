"""A run's choices as it learns: how many workers, and how many rows in a batch and a task."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from memguard.core.units import MB
from memguard.mapping.plan.schedule import Schedule
from memguard.mapping.run.gpu_pace import GpuPace
from memguard.mapping.run.tasks import Outcome, Task

TASK_SECONDS = 1.5  # long beside a task's own cost, and little to lose of a short job
_LONGEST_TASK_SECONDS = 8.0  # a stop may cost a worker about ten seconds
_TASKS_IN_A_JOB = 100  # at least, for each worker, until tasks reach their longest
_CHECKS_IN_A_TASK = 60  # keeps the check for state under 2% of the work
_SHORTEST_TASK_SECONDS, _CHECKS_IN_A_LAST_TASK = 0.1, 10
_OVERDUE = 2  # times a task's expected time
_TASK_BYTES = 256 * MB
_WRITE_BYTES = 8 * MB
_SORTED_TASK_BYTES = 16 * MB  # held in RAM until their order is restored
_SORTED_TASK_SECONDS = 4.0  # more rows give closer neighbours
_FASTEST_GROWTH = 8  # of a task or a batch from one to the next, where nothing was probed
_LEAST_TRUST, _MOST_TRUST = 0.3, 0.5  # in one task's timing, against all before it
_BATCHES_IN_A_STEP = 16
_RECOVERY = 1.1  # how fast a cap on a task's rows is relaxed again


@dataclass
class Pace:
    """The schedule's choices, as the run's own tasks correct them."""

    batch_size: int
    workers: int
    seconds_per_row: float | None
    bytes_per_row: float
    learns_batch_size: bool  # nothing was probed, so it starts small and grows
    most_rows: float = math.inf  # what a leak allows in one task
    sort_by: str | None = None
    gpu: GpuPace = field(default_factory=lambda: GpuPace(0))
    longest_task: float = math.inf  # in seconds
    check_seconds: float = 0.0
    slowest_batch: float = 0.0
    _last_rows: int = 0

    @classmethod
    def of(cls, schedule: Schedule) -> Pace:
        return cls(
            schedule.batch_size,
            schedule.workers,
            schedule.estimates.seconds_per_row,
            schedule.estimates.bytes_per_row,
            schedule.learns_batch_size,
            schedule.estimates.rows_per_worker or math.inf,
            schedule.sort_by,
            GpuPace(schedule.max_batch_size),
        )

    def task_rows(self, batch_size: int, remaining: float, divisible: bool) -> int:
        """Counted in rows of average size. Whole batches, unless even one is too long and is `divisible`."""
        if self.seconds_per_row is None:
            return batch_size
        whole_job = remaining * self.seconds_per_row / self.workers
        shortest = _SORTED_TASK_SECONDS if self.sort_by else TASK_SECONDS
        most_bytes = _SORTED_TASK_BYTES if self.sort_by else _TASK_BYTES
        seconds = max(whole_job / _TASKS_IN_A_JOB, shortest, _CHECKS_IN_A_TASK * self.check_seconds)
        if self.workers > 1:  # shorter towards the end, so that the workers finish together
            floor = max(_SHORTEST_TASK_SECONDS, _CHECKS_IN_A_LAST_TASK * self.check_seconds)
            seconds = min(seconds, max(whole_job / 2, floor))
        rows = min(seconds, _LONGEST_TASK_SECONDS) / self.seconds_per_row
        rows = min(rows, most_bytes / max(self.bytes_per_row, 1), self.most_rows)
        if (
            batch_size < self.gpu.most
        ):  # each task is one step of the search, and a shortage may cost all of it
            rows = min(rows, _BATCHES_IN_A_STEP * batch_size)
        if self.learns_batch_size:
            rows = min(rows, _FASTEST_GROWTH * max(self._last_rows, batch_size))
        return int(rows // batch_size) * batch_size or (max(int(rows), 1) if divisible else batch_size)

    def task_seconds(self, weight: float) -> float:
        """When a task of so many average rows hands back the rest. Slow rows are then shared out."""
        longest = min(_LONGEST_TASK_SECONDS, self.longest_task)
        if self.seconds_per_row is None or self.workers == 1:
            return longest
        return min(_OVERDUE * max(weight * self.seconds_per_row, _SHORTEST_TASK_SECONDS), longest)

    def learn(
        self, task: Task, outcome: Outcome, seconds: float, weight: float, largest_batch_size: int
    ) -> None:
        """`task` is cut to the rows that were done, and `weight` counts those as average rows."""
        row_seconds = max(seconds - outcome.check_seconds, 1e-6) / weight
        trust = min(max(seconds / TASK_SECONDS, _LEAST_TRUST), _MOST_TRUST) if self._last_rows else 1.0
        known = self.seconds_per_row or row_seconds
        self.seconds_per_row = known + (row_seconds - known) * trust
        self.bytes_per_row = max(
            sum(chunk.size for chunk in outcome.chunks) / task.rows, self.bytes_per_row / 2
        )
        self.check_seconds = outcome.check_seconds
        self.slowest_batch = max(self.slowest_batch, seconds * min(task.batch_size / task.rows, 1))
        self.most_rows = self.most_rows * _RECOVERY + 1
        self._last_rows = task.rows
        if self.gpu.most and outcome.gpu_strain is not None and task.rows >= task.batch_size:
            self.batch_size = self.gpu.after_task(
                self.batch_size, task.batch_size, outcome.gpu_strain, is_sorted=bool(task.sort_by)
            )
        if self.learns_batch_size:
            fitting = min(_WRITE_BYTES / max(self.bytes_per_row, 1), TASK_SECONDS / row_seconds)
            self.batch_size = max(1, min(int(fitting), _FASTEST_GROWTH * self.batch_size, largest_batch_size))
