"""A short view of one row, with nothing decoded."""

from __future__ import annotations

import pickle
import reprlib
from typing import Any

import pyarrow as pa
from datasets import Dataset

from memguard.core.arrow.streams import PICKLED

_MOST_COLUMNS, _MOST_ITEMS = 8, 3
_REPR = reprlib.Repr()
_REPR.maxstring = 70  # enough for most paths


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
