"""Read a Dataset's rows as NumPy views of its Arrow buffers, with no Python object for each number."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from memguard.core.arrow import internals
from memguard.core.arrow.lazy_rows import column_decoder

Reader = Callable[[int], Any]


class Rows:
    """This is the map-style dataset that a DataLoader indexes. Each record batch is opened on first use."""

    def __init__(self, dataset: Dataset, columns: Sequence[str] | None) -> None:
        self._dataset, self._chosen = dataset, columns
        shown = None if dataset.format["output_all_columns"] else dataset.format["columns"]
        self._columns = list(columns or [name for name in dataset.column_names if name in (shown or [name])])
        self._readers: dict[int, dict[str, Reader]] = {}  # by record batch
        self._order: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}, "_order": None}

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([range(len(self))[index]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        dataset = self._dataset
        if dataset.format["type"] == "custom":
            rows = dataset.__getitems__(list(indices))
            return [{name: row[name] for name in self._chosen or row} for row in rows]
        if self._order is None:
            self._order = internals.stored_places(dataset)
        stored = np.asarray(indices) if self._order is None else self._order[list(indices)]
        starts = internals.batch_starts(dataset.data)
        batches = np.searchsorted(starts, stored, side="right") - 1
        return [
            {name: read(row) for name, read in (self._readers.get(number) or self._open(number)).items()}
            for number, row in zip(batches.tolist(), (stored - starts[batches]).tolist())
        ]

    def _open(self, number: int) -> dict[str, Reader]:
        batch = internals.record_batches(self._dataset.data)[number]
        self._readers[number] = {
            name: _numbers(batch[name]) or self._values(batch, name) for name in self._columns
        }
        return self._readers[number]

    def _values(self, batch: pa.RecordBatch, name: str) -> Reader:
        table, decode = pa.table({name: batch[name]}), column_decoder(self._dataset.features)
        return lambda row: decode(table.slice(row, 1))[0]


def _numbers(array: pa.Array) -> Reader | None:
    """Make a reader for numbers, or lists of them to any depth. Other types, and nulls, get None."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    levels = []
    while not array.null_count and isinstance(
        array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
    ):
        if isinstance(array, pa.FixedSizeListArray):
            levels.append(np.arange(len(array) + 1) * array.type.list_size)
        else:
            levels.append(array.offsets.to_numpy())
        array = array.flatten()
    if array.null_count or not (pa.types.is_integer(array.type) or pa.types.is_floating(array.type)):
        return None
    values = array.to_numpy()
    # Inner axes of one length become NumPy's own. Their offsets are then never read again.
    while levels and len(levels[-1]) > 1 and (step := _step(levels[-1])):
        values = values.reshape(len(levels.pop()) - 1, step, *values.shape[1:])
    if not levels:
        return lambda row: values[row, ...]
    return lambda row: _ragged(values, levels, row)


def _step(offsets: Any) -> int:
    step = int(offsets[1] - offsets[0])
    return step if (np.diff(offsets) == step).all() else 0


def _ragged(values: Any, levels: list[Any], row: int) -> Any:
    start, stop, shape = row, row + 1, []
    for depth, offsets in enumerate(levels):
        edges = offsets[start : stop + 1]
        length = int(edges[1] - edges[0]) if stop > start else 0
        if depth and (np.diff(edges) != length).any():
            first, last = levels[0][row : row + 2] - levels[0][0]
            return [_ragged(values, levels[1:], inner) for inner in range(first, last)]
        shape.append(length)
        start, stop = int(edges[0] - offsets[0]), int(edges[-1] - offsets[0])
    return values[start:stop].reshape(*shape, *values.shape[1:])
