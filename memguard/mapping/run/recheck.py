"""Compute rows again, and compare them with what is stored.

The audit, a resumed run and the check of plain `map`'s cache all do that here. A check is an ordinary task, and the
kernel does the comparing, so it works alike in forks, in fresh interpreters, on Ray and in the kernel itself.
"""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from memguard.core.arrow import files
from memguard.core.process.failure import Failure
from memguard.core.process.workers import Workers, request
from memguard.core.store.chunk import Chunk, kept_places, table_of
from memguard.mapping.call.compare import Dependence, compare_tables
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.run.tasks import Outcome, Task
from memguard.mapping.run.worker import Worker

_SCALE_ROWS = 1_000_000  # at most so many are read to see how large a column's values get


@dataclass(frozen=True)
class StoredRows:
    """This holds what input rows `start` to `stop` became."""

    start: int
    stop: int
    table: pa.Table | None  # None where no row came out. A filter's has the "indices" that passed
    lines_up: bool  # whether it is known which of its rows came from which
    skipped: Collection[int] = ()

    @classmethod
    def of(cls, chunk: Chunk, *, lines_up: bool) -> StoredRows:
        table = None if chunk.file is None else table_of(chunk)
        return cls(chunk.start, chunk.stop, table, lines_up, chunk.skipped)


def recheck(
    call: MapCall, task: Task, stored: StoredRows, rounding: float, workers: Workers, folder: Path
) -> Dependence | Failure:
    """Computes the task's rows again, and returns how they differ, or what kept them from being computed."""
    outcome = workers.call(request(Worker.recompute, task, folder)).value
    return compare_outcome(call, task, stored, rounding, outcome)


def compare_outcome(
    call: MapCall, task: Task, stored: StoredRows, rounding: float, outcome: Outcome | Failure
) -> Dependence | Failure:
    """Does the second half of `recheck`, for a caller that had other work meanwhile. It deletes the new rows."""
    if isinstance(outcome, Failure):
        return outcome
    try:
        if outcome.failure is not None:
            return outcome.failure
        if outcome.state or any(chunk.skipped.keys() - task.skip.keys() for chunk in outcome.chunks):
            return Dependence.OTHER
        if call.kind == "filter":
            return Dependence.NONE if _keeps_the_same(call, task, stored, outcome) else Dependence.OTHER
        return _compare_rows(task, stored, rounding, outcome)
    finally:
        for chunk in outcome.chunks:
            if chunk.file is not None:
                with suppress(PermissionError):  # Windows, while it is still mapped
                    chunk.file.unlink()


def _keeps_the_same(call: MapCall, task: Task, stored: StoredRows, outcome: Outcome) -> bool:
    split = call.splits[task.split]
    if len(np.unique(split.places(stored.start, stored.stop))) < stored.stop - stored.start:
        return True  # two rows share a place in the stored table, so there is no telling which of them passed
    called = np.subtract(task.rows_to_call(range(task.start, task.stop)), task.start)
    places = split.places(task.start, task.stop)[called]
    before = [] if stored.table is None else stored.table["indices"].to_numpy().astype(np.int64)
    now = [place for chunk in outcome.chunks for place in kept_places(chunk)]
    return bool((np.isin(places, before) == np.isin(places, now)).all())


def _compare_rows(task: Task, stored: StoredRows, rounding: float, outcome: Outcome) -> Dependence:
    tables = [table for chunk in outcome.chunks if chunk.file for table in files.read_batches(chunk.file)]
    if not tables and not stored.lines_up:
        return Dependence.UNKNOWN  # such as packing into blocks that are longer than these few rows
    count = sum(map(len, tables))
    if stored.table is None or not tables or (stored.lines_up and count != task.rows - len(task.skip)):
        return Dependence.OTHER
    first = task.start - stored.start - sum(row < task.start for row in stored.skipped)
    now = pa.concat_tables(tables).select(stored.table.column_names)
    found, _ = compare_tables(
        [stored.table.slice(first, count)], [now], rounding, [stored.table.slice(0, _SCALE_ROWS)]
    )
    return found
