"""Take a faster way through a task. Each gives the chunk that `Dataset.map` would, or raises `Unusual`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
from datasets.table import InMemoryTable
from numpy.typing import NDArray

from memguard.core.arrow import files, lazy_rows
from memguard.core.arrow.internals import rebuilt
from memguard.core.arrow.sizes import Floats, row_sizes
from memguard.core.store.chunk import Chunk
from memguard.mapping.call.fast import FastCaller, Unusual
from memguard.mapping.call.invoke import TaskLimits
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.call.plain import Caller
from memguard.mapping.run.schema import same
from memguard.mapping.run.tasks import Task

Item = TypeVar("Item")
_SIMILAR = 0.85  # of a batch's longest row; nearer to 1 pads less, but makes more and smaller batches
_SMALLEST_SHARE = 1 / 6  # of the budget; a batch below it would be mostly the call's own cost


class FastPath:
    """Does one task without `Dataset.map`, or in batches of similar length, or both."""

    def __init__(
        self, call: MapCall, split: Split, task: Task, cursor: memoryview, folder: Path, allowance: TaskLimits
    ) -> None:
        self._call, self._split, self._task, self._cursor, self._folder = call, split, task, cursor, folder
        self._features, self._stop = task.features, task.stop
        self._allowance = allowance
        self._fast, self.repeats_rows = None, False
        self.fullness = 1.0  # as in `Outcome`
        # A task whose rows did not fit the earlier types may hold several of its own.
        if (
            not task.infers_types
            and call.is_simple(split)
            and lazy_rows.usable()
            and (task.features or not task.sort_by)
        ):
            self._fast = FastCaller(call, split, cursor, task.features, allowance)

    @property
    def applies(self) -> bool:
        return self._task.sort_by is not None or self._fast is not None

    def run(self) -> Chunk:
        if self._task.sort_by is not None:
            return self._write(iter([self._sorted(self._task.sort_by)]))
        assert self._fast is not None
        return self._write(self._in_order(self._fast))

    def _in_order(self, caller: FastCaller) -> Iterator[pa.Table]:
        task, start = self._task, self._task.start
        for stored in self._split.batches(start, task.stop, task.batch_size, or_fewer=not self._call.batched):
            result = caller.table(stored, range(start, start + len(stored)))
            self._features = self._features or caller.features
            if caller.features is not self._features:  # these rows begin another chunk, in the next task
                self.repeats_rows = True
                return
            self._stop = start = start + len(stored if self._call.batched else result)
            yield result
            del stored, result
            if caller.is_time_to_stop():
                return

    def _sorted(self, column: str) -> pa.Table:
        task = self._task
        stored = next(self._split.batches(task.start, task.stop, task.rows)).combine_chunks()
        sizes = row_sizes(stored[column], self._split.dataset.features[column])
        batches, results = by_length(sizes, task.batch_size, task.heaviness), []
        costliest = max(len(batch) * max(float(sizes[batch[0]]), 1) for batch in batches)
        self.fullness = min(costliest / _budget(sizes, task.batch_size, task.heaviness), 1)
        for batch in batches:
            call = self._through_map if self._fast is None else self._fast.table
            results.append(call(stored.take(batch), (batch + task.start).tolist()))
            if len(results[-1]) != len(batch):
                raise Unusual
        return pa.concat_tables(results).take(np.argsort(np.concatenate(batches)))

    def _through_map(self, stored: pa.Table, rows: list[int]) -> pa.Table:
        source = self._split.dataset
        view = rebuilt(source, InMemoryTable(stored), source.features, "batch")
        caller = Caller(self._call, self._split, self._cursor, allowance=self._allowance)
        output = caller.run(rows, len(rows), self._folder, self._task.features, view)
        if output.dataset is None or output.file is None:
            raise Unusual
        features, output.dataset = output.dataset.features, None
        table = pa.ipc.open_stream(output.file.read_bytes()).read_all()
        output.file.unlink()
        self._features = self._features or features
        if not same(features, self._features):
            raise Unusual
        return table

    def _write(self, results: Iterator[pa.Table]) -> Chunk:
        task, held = self._task, [next(results)]
        features, rows = self._features, 0
        assert features is not None

        def tables() -> Iterator[pa.Table]:
            nonlocal rows
            for result in itertools.chain(_taken(held), results):
                rows += len(result)
                yield result
                del result

        file = files.write(tables(), features.arrow_schema, self._folder)
        if not rows:
            file.unlink()
            raise Unusual
        chunk = Chunk(task.start, self._stop, task.batch_size, rows, file, file.stat().st_size, features)
        return replace(chunk, widened=task.infers_types)


def _taken(held: list[Item]) -> Iterator[Item]:
    """Lets go of each item, so that the first batch is not kept for the whole task."""
    while held:
        yield held.pop()


def _budget(sizes: Floats, batch_size: int, heaviness: float) -> float:
    """Returns the padded size that a batch may have."""
    return batch_size * float(np.maximum(sizes, 1).mean()) / heaviness


def by_length(sizes: Floats, batch_size: int, heaviness: float = 1) -> list[NDArray[np.int64]]:
    """Returns batches of similar rows, longest first.

    None has over `batch_size` rows, or costs more than so many average ones.
    """
    order = np.argsort(-sizes, kind="stable")
    descending = np.maximum(sizes[order], 1)
    negated, budget = -descending, _budget(sizes, batch_size, heaviness)
    batches, start = [], 0
    while start < len(order):
        longest = descending[start]
        similar = int(np.searchsorted(negated, -_SIMILAR * longest, side="right")) - start
        count = min(max(similar, _SMALLEST_SHARE * budget / longest), budget / longest, batch_size)
        batches.append(order[start : start + max(int(count), 1)])
        start += len(batches[-1])
    return batches
