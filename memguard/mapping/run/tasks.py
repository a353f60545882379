"""Describe the work that goes to a worker, and what comes back.

| To                                         | The scheduler queues a | And the worker's method is |
|--------------------------------------------|------------------------|----------------------------|
| compute rows                               | Task                   | run                        |
| compute the rows that a stored chunk lacks | RetrySkipped           | run                        |
| compute rows again, only to compare them   | Check                  | recompute                  |
| give a chunk other column types            | Conversion             | convert                    |
| find the rows to blame for a failure       | Bisection              | try_rows, for each half    |
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from datasets import Features

from memguard.core.process.failure import Failure
from memguard.core.process.reasons import Reason
from memguard.core.process.transcript import Said
from memguard.core.store.chunk import Chunk


@dataclass(frozen=True)
class Task:
    """A task is a range of rows, sent out to a worker. It never crosses from one shard to the next."""

    split: int
    start: int
    stop: int
    batch_size: int
    features: Features | None = None  # the types to write; None infers them for each batch
    skip: dict[int, str] = field(default_factory=dict)  # rows to leave out, with their errors
    sort_by: str | None = None  # batch the rows by the size of this column
    heaviness: float = 1  # its mean row over the split's, so that all tasks have one budget of padded tokens
    seconds: float = math.inf  # after which it hands back the rows so far
    batch_seconds: float = math.inf  # what a batch may take beyond `row_timeout`
    room: float = math.inf  # as written: the RAM for the results that wait for a write
    heard: int = 0  # as written: rows before this one have printed already, in a worker
    # What recovery knows about these rows:
    infers_types: bool = False  # they may not fit the types of the rows before them
    alone: bool = False  # no other worker may hold memory meanwhile
    failures: int = 0  # the crashes and stalls on them so far
    shrunk: bool = False  # their batch was made smaller after a shortage
    patient: bool = False  # their batch passed `row_timeout`, though none of its rows does

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def calls_every_row(self) -> bool:
        return not self.skip

    def rows_to_call(self, span: range) -> Sequence[int]:
        return [row for row in span if row not in self.skip] if self.skip else span

    def batch_start(self, row: int) -> int:
        """Returns the start of its batch that holds this row, or lies nearest to it."""
        row = min(max(row, self.start), self.stop - 1)
        return row - (row - self.start) % self.batch_size

    @property
    def is_ordinary(self) -> bool:
        """Returns whether nothing is lost by cutting its rows afresh."""
        return type(self) is Task and not (self.shrunk or self.alone or self.infers_types or self.patient)


@dataclass(frozen=True, kw_only=True)
class RetrySkipped(Task):
    """Calls only the rows that a stored chunk left out. That chunk has the others."""

    stored: Chunk

    @property
    def calls_every_row(self) -> bool:
        return False

    def rows_to_call(self, span: range) -> Sequence[int]:
        return [row for row in super().rows_to_call(span) if row in self.stored.skipped]


@dataclass(frozen=True, kw_only=True)
class Check(Task):
    """Computes some rows of a chunk again. The result is compared with the chunk, and thrown away."""

    chunk: Chunk
    is_urgent: bool = False  # a smaller check of these rows has differed


@dataclass(frozen=True, kw_only=True)
class Conversion(Task):
    """Casts a chunk to `features`, without calling the function."""

    chunk: Chunk


@dataclass(frozen=True, kw_only=True)
class Bisection(Task):
    """Halves a batch until single rows are left to blame. The `failed` task then runs again without them."""

    failed: Task
    failure: Failure


@dataclass(frozen=True)
class Outcome:
    """An outcome is what became of a task. Its chunks cover its first rows, and need not cover all."""

    chunks: list[Chunk]
    failure: Failure | None = None  # of the row that came next
    state: tuple[str, ...] = ()  # the variables that this worker has seen the function change
    effect: Reason | None = None  # as written: what it did that could be lost if its rows were skipped
    said: list[Said] = field(default_factory=list)  # what a pure function printed, warned and logged
    check_seconds: float = 0.0  # spent looking for state
    seconds: float = 0.0  # in the worker, that look included
    peak: int = 0  # a tuned worker's highest growth since it began, which the kernel's polls may miss
    repeated: bool = False  # some of its rows were called twice
    gpu_strain: float | None = None  # the share of a device's spare room that it took, on the fullest
    fullness: float = 1  # the share of the budget of padded tokens that its costliest batch took
    wrote_early: bool = False  # as written: its results would not have fitted until plain map's next write

    @property
    def rows(self) -> int:
        return sum(chunk.stop - chunk.start for chunk in self.chunks)


def failure_of(value: Outcome | Failure) -> Failure | None:
    """Returns what ended a task early, whether its worker lived to tell or not."""
    return value if isinstance(value, Failure) else value.failure
