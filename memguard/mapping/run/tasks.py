"""The work that goes to a worker, and what comes back."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from datasets import Features

from memguard.core.process.failure import Failure
from memguard.core.process.reasons import Reason
from memguard.core.process.transcript import Said
from memguard.core.store.chunk import Chunk


@dataclass(frozen=True)
class Task:
    """A range of rows, sent out to a worker. It never crosses from one shard to the next."""

    split: int
    start: int
    stop: int
    batch_size: int
    features: Features | None = None  # the types to write; None infers them for each batch
    skip: dict[int, str] = field(default_factory=dict)
    recast: Chunk | None = None  # convert this chunk instead of calling the function
    sort_by: str | None = None  # batch the rows by the size of this column
    heaviness: float = 1  # its mean row over the split's, so that all tasks have one budget of padded tokens
    only: frozenset[int] | None = None  # call just these rows
    mends: Chunk | None = None  # the stored chunk that left those out, and has the others
    checks: Chunk | None = None  # an audit of this chunk, whose result is compared and thrown away
    seconds: float = math.inf  # after which it hands back the rows so far
    batch_seconds: float = math.inf  # what a batch may take beyond `row_timeout`
    room: float = math.inf  # as written: the RAM for the results that wait for a write
    heard: int = 0  # as written: rows before this one have printed already, in a worker
    # What recovery knows about these rows:
    unpinned: bool = False
    alone: bool = False
    strikes: int = 0
    shrunk: bool = False
    patient: bool = False  # its batch passed `row_timeout`, though none of its rows does
    inquiry: Failure | None = None  # find the rows to blame for this, instead of running

    @property
    def rows(self) -> int:
        return self.stop - self.start

    def batch_start(self, row: int) -> int:
        """Of its batch that holds this row, or lies nearest to it."""
        row = min(max(row, self.start), self.stop - 1)
        return row - (row - self.start) % self.batch_size

    @property
    def is_ordinary(self) -> bool:
        """Whether nothing is lost by cutting its rows afresh."""
        return not (self.shrunk or self.alone or self.unpinned or self.patient or self.recast or self.mends)


@dataclass(frozen=True)
class Outcome:
    """What became of a task. Its chunks cover its first rows, and need not cover all."""

    chunks: list[Chunk]
    failure: Failure | None = None  # of the row that came next
    state: tuple[str, ...] = ()  # the variables that this worker has seen the function change
    effect: Reason | None = None  # as written: what it did that could be lost if its rows were skipped
    said: list[Said] = field(default_factory=list)  # what a pure function printed, warned and logged
    check_seconds: float = 0.0
    seconds: float = 0.0  # in the worker, the check included
    repeated: bool = False  # some of its rows were called twice
    gpu_strain: float | None = None  # the share of a device's spare room that it took, on the fullest
    wrote_early: bool = False  # as written: its results would not have fitted until plain map's next write

    @property
    def rows(self) -> int:
        return sum(chunk.stop - chunk.start for chunk in self.chunks)
