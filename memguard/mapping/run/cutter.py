"""Cut the rows that are still to do into tasks of the right length."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace

from datasets import Features

from memguard.mapping.plan.schedule import Weights
from memguard.mapping.run.context import Context
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.tasks import RetrySkipped, Task

_MOST_UNTYPED_BATCHES = 16  # off the fast path, each costs a Dataset.map call of its own


class Cutter:
    """Holds the gaps that are still to do, and cuts them by the size of their rows."""

    def __init__(self, context: Context, number: int, done_rows: DoneRows) -> None:
        self._context, self._number = context, number
        self._done_rows, self._split = done_rows, done_rows.split
        self.gaps = deque(done_rows.gaps())
        estimates, end = context.schedule.estimates, self._split.shards[-1].stop
        density = estimates.density.get(number, ())
        self.weights, self._sizes = Weights(end, density, estimates.size_share), Weights(end, density, 1.0)
        data = self._split.dataset.data
        self._sent_row_bytes = 0 if context.engine.shares_memory else data.nbytes / max(len(data), 1)

    def leave_out(self, start: int, stop: int) -> None:
        pieces = (p for a, b in self.gaps for p in ((a, min(b, start)), (max(a, stop), b)))
        self.gaps = deque((a, b) for a, b in pieces if a < b)

    def _next_gap(self, busy_lanes: Collection[int | None]) -> tuple[int, int] | None:
        """Returns the earliest, since a later failure must wait for the rows before it. A lane has one task at a time."""
        context, busy = self._context, set(busy_lanes) - {None}
        return min(
            (gap for gap in self.gaps if context.lane_of(self._number, gap[0]) not in busy), default=None
        )

    def can_cut(self, busy_lanes: Collection[int | None]) -> bool:
        return self._next_gap(busy_lanes) is not None

    def cut(self, *, typed: bool, busy_lanes: Collection[int | None] = ()) -> Task:
        """Returns the next task. `typed` says whether the columns' types are known yet."""
        context, split, done_rows = self._context, self._split, self._done_rows
        remaining = sum(self.weights.between(start, stop) for start, stop in self.gaps)
        gap = self._next_gap(busy_lanes)
        assert gap is not None
        self.gaps.remove(gap)
        start, end = gap
        batch_size = (
            split.batch_size
            if context.schedule.keeps_batches(context.pace.batch_size)
            else context.pace.batch_size
        )
        task = Task(self._number, start, end, batch_size)
        if stored := done_rows.retried_at(start):
            task = RetrySkipped(self._number, start, min(stored.stop, end), batch_size, stored=stored)
        else:
            # datasets infers each shard's types afresh, and a row that is called once cannot try two.
            begins_shard = 0 < split.shard_of(start).start == split.batch_at(start).start
            infers_types = begins_shard and not context.policy.is_pure and self._has_inferred_types()
            stops = [
                end,
                start + self._rows(start, batch_size, remaining),
                *self._stops(start, batch_size, typed, infers_types),
            ]
            sort_by = context.pace.sort_by if context.policy.is_pure else None
            task = replace(task, stop=min(stops), infers_types=infers_types, sort_by=sort_by)
        if task.sort_by and context.pace.gpu.most:
            task = replace(task, heaviness=max(self._sizes.between(start, task.stop) / task.rows, 1e-3))
        if task.stop < end:
            self.gaps.appendleft((task.stop, end))
        return task

    def brought_up_to_date(self, task: Task, features: Features | None) -> Task:
        """Adds what is known now, which may be more than when the task was cut."""
        context, schedule = self._context, self._context.schedule
        if schedule.regroups_freely and not schedule.keeps_batches(context.pace.batch_size):
            task = replace(task, batch_size=min(task.batch_size, context.pace.batch_size))
        left_out, weight = context.left_out[self._number], self.weights.between(task.start, task.stop)
        return replace(
            task,
            features=None if task.infers_types else features,
            skip={row: reason for row, reason in left_out.items() if task.start <= row < task.stop},
            seconds=math.inf if task.sort_by else context.pace.task_seconds(weight),
            batch_seconds=math.inf if task.patient else context.batch_seconds(task.batch_size),
            room=context.engine.worker_room(context),
            heard=self._done_rows.heard,
        )

    def _rows(self, start: int, batch_size: int, remaining: float) -> int:
        pace, batched = self._context.pace, self._context.call.batched
        sendable = self._context.engine.most_task_bytes / max(self._sent_row_bytes, pace.bytes_per_row, 1)
        # As written, a task ends where plain map would write, unless Ray cannot be sent so many rows.
        is_divisible = not batched and (self._context.policy.is_pure or sendable < batch_size)
        rows = self.weights.rows_for(
            start, int(min(pace.task_rows(batch_size, remaining, is_divisible), sendable))
        )
        return rows // batch_size * batch_size or (max(rows, 1) if is_divisible else batch_size)

    def _stops(self, start: int, batch_size: int, typed: bool, infers_types: bool) -> Iterator[int]:
        """Yields the rows that a task from `start` must not pass."""
        batched, as_written, chunks = (
            self._context.call.batched,
            self._split.batch_at(start),
            self._done_rows.chunks,
        )
        yield from (chunk.start for chunk in self._done_rows.retried if chunk.start > start)
        # The second comes after a chunk that ended elsewhere than plain map's batch or write.
        keeps_batches = batched or not self._context.policy.is_pure
        if infers_types or (
            keeps_batches and batch_size == self._split.batch_size and start != as_written.start
        ):
            yield as_written.stop
        if not typed and self._has_inferred_types() and not (chunks and chunks[0].returned_none):
            settled_by_one = batched and batch_size == self._split.batch_size and not chunks
            is_fast = self._context.policy.is_pure and self._context.call.is_simple(self._split)
            if settled_by_one or batched or not is_fast:
                yield start + (1 if settled_by_one else _MOST_UNTYPED_BATCHES) * batch_size
            if not batched:
                yield as_written.stop

    def _has_inferred_types(self) -> bool:
        return self._context.call.kind == "map" and self._context.call.arguments.get("features") is None
