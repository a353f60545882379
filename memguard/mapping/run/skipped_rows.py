"""The rows that `on_error="skip"` leaves out: list them, stop if nearly all fail, and put them back once they pass."""

from __future__ import annotations

import pickle
import reprlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from memguard.core.arrow import files
from memguard.core.arrow.streams import PICKLED
from memguard.core.store.chunk import Chunk, kept_places, table_of
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.run import schema

_MOST_COLUMNS, _MOST_ITEMS = 8, 3
_REPR = reprlib.Repr()
_REPR.maxstring = 70  # enough for most paths


def spliced(call: MapCall, split: Split, stored: Chunk, retried: Chunk, folder: Path) -> Chunk:
    """For the rows of `retried`, which lie within those of `stored`."""
    rows = np.arange(retried.start, retried.stop)
    was_left_out = np.isin(rows, list(stored.skipped))
    is_mended = was_left_out & ~np.isin(rows, list(retried.skipped))
    if not is_mended.any() and (stored.start, stored.stop) == (retried.start, retried.stop):
        return replace(stored, skipped=retried.skipped)
    if stored.returned_none:
        return replace(retried, returned_none=not retried.rows)
    if call.kind == "filter":
        places = split.places(retried.start, retried.stop)
        chosen = places[np.isin(places, kept_places(stored)) | np.isin(places, kept_places(retried))]
        count, features = len(chosen), None
        file = files.write([pa.table([chosen], files.INDEX_SCHEMA.names)], files.INDEX_SCHEMA, folder)
    else:
        features = schema.promote(call, split, [chunk for chunk in (stored, retried) if chunk.rows])
        first = retried.start - stored.start - sum(row < retried.start for row in stored.skipped)
        sources = is_mended[is_mended | ~was_left_out]
        count = len(sources)
        runs = _runs(sources, [table_of(stored).slice(first), table_of(retried) if retried.rows else None])
        file = files.write(files.recast(runs, features), features.arrow_schema, folder)
    return replace(
        retried, rows=count, features=features, file=file if count else None, size=file.stat().st_size
    )


def _runs(is_mended: np.ndarray, tables: list[pa.Table | None]) -> Iterator[pa.Table]:
    taken = [0, 0]
    for run in np.split(is_mended, np.flatnonzero(np.diff(is_mended)) + 1):
        if len(run) and (table := tables[source := int(run[0])]) is not None:
            yield from (
                pa.Table.from_batches([batch]) for batch in table.slice(taken[source], len(run)).to_batches()
            )
            taken[source] += len(run)


def preview_row(dataset: Dataset, row: int) -> str:
    table = dataset.with_format("arrow")[row]
    if table.column_names == [PICKLED]:
        return _REPR.repr(pickle.loads(table[PICKLED][0].as_py()))
    shown = [f"{name}={_short(table[name][0])}" for name in table.column_names[:_MOST_COLUMNS]]
    return ", ".join(shown + ["…"] * (table.num_columns > _MOST_COLUMNS))


def _short(value: Any) -> str:
    if isinstance(value, pa.ExtensionScalar) and value.is_valid:
        return _short(value.value)
    if isinstance(value, pa.StructScalar) and value.is_valid:
        return "{" + ", ".join(f"{name}: {_short(value[name])}" for name in list(value)[:_MOST_ITEMS]) + "}"
    if isinstance(value, pa.ListScalar) and value.is_valid:
        items = [_short(item) for item in value.values[:_MOST_ITEMS]]
        return "[" + ", ".join(items + ["…"] * (len(value) > _MOST_ITEMS)) + "]"
    try:
        return _REPR.repr(value.as_py())
    except (ValueError, OverflowError, pa.ArrowException):  # that may be the very reason why the row failed
        return f"an unreadable {value.type}"
