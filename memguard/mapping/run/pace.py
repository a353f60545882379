"""Learn from a run's own tasks how many rows to put in a batch and a task, and when it will end.

Tasks shrink towards the end, so that the workers finish together. One that takes twice its expected time hands back
the rest, so slow rows are shared even where nothing foretold them.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from memguard.core.units import MB
from memguard.mapping.plan.plan import Planned
from memguard.mapping.plan.schedule import Schedule, Weights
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
_AIM = 0.85  # of the spare room; the allocator's slack and the next batch's rows need the rest
_FASTEST_GPU_GROWTH, _WORTH_GROWING = 2.0, 1.15
_BELOW_A_FAILURE = 0.75  # of the size that failed
_FIRST_GOOD_TASKS = 2  # good tasks before that size may be tried again; each shortage doubles it
# Of an earlier task's cost, so that one light task does not set the size. Sorted tasks all cost alike.
_REMEMBERED_SHARE = 0.8
_SHARE, _FEWEST_SECONDS = 0.15, 1.0  # of the rows' weight, and of work: less is too noisy
_LATEST = 0.6  # of the rows' weight; after that it would be no forecast


@dataclass
class Pace:
    """The pace is the schedule's choices, as the run's own tasks correct them."""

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
        """Returns a count of average rows: whole batches, unless even one is too long and is `divisible`."""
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
        # On a GPU, each task is one step of the search, and a shortage may cost all of it.
        if batch_size < self.gpu.most:
            rows = min(rows, _BATCHES_IN_A_STEP * batch_size)
        if self.learns_batch_size:
            rows = min(rows, _FASTEST_GROWTH * max(self._last_rows, batch_size))
        return int(rows // batch_size) * batch_size or (max(int(rows), 1) if divisible else batch_size)

    def task_seconds(self, weight: float) -> float:
        """Returns when a task of so many average rows hands back the rest."""
        longest = min(_LONGEST_TASK_SECONDS, self.longest_task)
        if self.seconds_per_row is None or self.workers == 1:
            return longest
        return min(_OVERDUE * max(weight * self.seconds_per_row, _SHORTEST_TASK_SECONDS), longest)

    def learn(
        self, task: Task, outcome: Outcome, seconds: float, weight: float, largest_batch_size: int
    ) -> None:
        """Learns from a task that is cut to the rows that were done. `weight` counts those as average rows."""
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
            # A short task may have too few long rows to fill a batch, where the next has enough.
            strain = outcome.gpu_strain / outcome.fullness
            self.batch_size = self.gpu.after_task(
                self.batch_size, task.batch_size, strain, is_sorted=bool(task.sort_by)
            )
        if self.learns_batch_size:
            fitting = min(_WRITE_BYTES / max(self.bytes_per_row, 1), TASK_SECONDS / row_seconds)
            self.batch_size = max(1, min(int(fitting), _FASTEST_GROWTH * self.batch_size, largest_batch_size))


@dataclass
class GpuPace:
    """Lets a run on a GPU find its batch size: it grows on measured peaks, halves on a shortage, and grows again."""

    most: int  # 0 where the batches are not ours to choose
    _row_share: float = 0.0  # the share of the spare room that each row of the batch takes
    _ceiling: float = math.inf
    _good_tasks_needed: int = _FIRST_GOOD_TASKS
    _good_tasks: int = 0

    def after_shortage(self, batch_size: int) -> int:
        self._ceiling, self._good_tasks = _BELOW_A_FAILURE * batch_size, 0
        self._good_tasks_needed *= 2
        return max(batch_size // 2, 1)

    def after_task(self, batch_size: int, measured: int, strain: float, *, is_sorted: bool) -> int:
        """Returns the next size, after a task whose batches of `measured` rows took `strain` of the spare room."""
        self._good_tasks += 1
        if self._good_tasks >= self._good_tasks_needed:
            self._ceiling = math.inf
        self._row_share = max(strain / measured, 0 if is_sorted else _REMEMBERED_SHARE * self._row_share)
        wanted = int(
            min(
                _AIM / max(self._row_share, 1e-12), _FASTEST_GPU_GROWTH * batch_size, self._ceiling, self.most
            )
        )
        is_worth_it = wanted >= min(_WORTH_GROWING * batch_size, self.most) and wanted > batch_size
        return wanted if is_worth_it else batch_size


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
