"""Read Python and pandas values as Arrow tables, a few megabytes at a time."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.core.arrow.files import BATCH_BYTES
from memguard.core.errors import MemGuardError
from memguard.core.libraries import is_instance
from memguard.core.units import BOXED_NUMBER
from memguard.loading.columns import to_arrow
from memguard.loading.reading import QUOTED_ROW, Reading

_MOST_ROWS = 20_000  # bounds a batch whose rows weigh more than they seem to
_FIRST_ROWS = 16  # of a frame: few, since their size is not yet known
_MOST_GROWTH = 8  # from one slice of a frame to the next, in case later rows are larger
_PIXEL_BYTES = 4  # as Pillow holds a colour image
_PLAIN = (str, int, float, bool, bytes, type(None))


def read_rows(rows: Iterable[Any], reading: Reading) -> Iterator[pa.Table]:
    batch: list[Any] = []
    size = done = 0
    for row in rows:
        if type(row) not in _PLAIN:
            row = _own_copy(row)
        batch.append(row)
        size += _estimated_bytes(row)
        if size > BATCH_BYTES or len(batch) >= _MOST_ROWS:
            yield _table(_columns(batch, done, reading), done, reading)
            batch, size, done = [], 0, done + len(batch)
    if batch:
        yield _table(_columns(batch, done, reading), done, reading)


def read_columns(columns: Mapping[Any, Any], reading: Reading) -> Iterator[pa.Table]:
    for name, values in columns.items():
        if isinstance(values, str | bytes | Mapping | set) or not hasattr(values, "__len__"):
            raise MemGuardError(
                f"Column {name!r} is a {type(values).__name__}. Give each column a list of values."
            )
    if len({len(values) for values in columns.values()}) > 1:
        lengths = ", ".join(f"{name!r} has {len(values):,}" for name, values in columns.items())
        raise MemGuardError(f"The columns differ in length: {lengths}.")
    names = reading.named([str(name) for name in columns])
    empty = pa.table({name: pa.nulls(0) for name in names})
    lists = [
        _with_gaps(values) if is_instance(values, "pandas", "Series") else values
        for values in columns.values()
    ]
    tables = read_rows((dict(zip(names, row)) for row in zip(*lists)), reading)
    yield next(tables, empty)
    yield from tables


def read_frame(frame: Any, reading: Reading) -> Iterator[pa.Table]:
    """Read a DataFrame in slices. An index becomes a column only where it has a name."""
    keeps_index = any(name is not None and name not in frame.columns for name in frame.index.names)
    start, step = 0, _FIRST_ROWS
    while not start or start < len(frame):
        rows = frame.iloc[start : start + step]
        rows = rows.reset_index() if keeps_index else rows
        names = reading.named([str(name) for name in rows.columns])
        if len(set(names)) < len(names):
            raise MemGuardError(f"Two of the frame's columns have the same name: {names}. Give names=.")
        table = _table({name: _values(rows.iloc[:, at]) for at, name in enumerate(names)}, start, reading)
        yield table
        start += step
        fitting = step * BATCH_BYTES // max(table.nbytes, 1)
        step = max(min(fitting, _MOST_GROWTH * step, _MOST_ROWS), 1)


def read_series(series: Any, reading: Reading) -> Iterator[pa.Table]:
    first = next(iter(series.iloc[:_MOST_ROWS].dropna()), "")
    own_name = "value" if series.name is None else series.name
    name = "text" if isinstance(first, str) else own_name
    return read_frame(series.reset_index(drop=True).to_frame(name), reading)


def _values(series: Any) -> Any:
    """Give Python values wherever Arrow has no plain type, so that they are checked as a list's are."""
    if series.dtype != object:
        with suppress(pa.ArrowException, TypeError):
            array = pa.array(series, from_pandas=True)
            if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
                return array.cast(pa.string()) if pa.types.is_large_string(array.type) else array
    return list(_with_gaps(series))


def _with_gaps(series: Any) -> Iterator[Any]:
    return (None if missing else value for value, missing in zip(series, series.isna()))


def _own_copy(value: Any) -> Any:
    """Copy a row, since a generator may fill the same object again for its next row."""
    if isinstance(value, Mapping):
        return {key: item if type(item) in _PLAIN else _own_copy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(value if not value or type(value[0]) in _PLAIN else map(_own_copy, value))
    if is_instance(value, "torch", "Tensor"):
        value = value.detach().cpu()
        value = (value.float() if "bfloat" in str(value.dtype) else value).numpy()
    if isinstance(value, np.ndarray):
        return np.array(value) if value.ndim else value[()]
    return copy.copy(value) if isinstance(value, bytearray) else value


def _estimated_bytes(value: Any) -> int:
    if isinstance(value, str | bytes):
        return len(value) + BOXED_NUMBER
    if isinstance(value, dict | tuple):
        return sum(map(_estimated_bytes, value.values() if isinstance(value, dict) else value))
    if isinstance(value, list):
        if value and type(value[0]) not in _PLAIN:  # frames and messages vary too much to judge by the first
            return sum(map(_estimated_bytes, value))
        return len(value) * _estimated_bytes(value[0]) if value else BOXED_NUMBER
    if is_instance(value, "PIL.Image", "Image"):
        return _PIXEL_BYTES * value.width * value.height
    return value.nbytes if isinstance(value, np.ndarray) else sys.getsizeof(value)


def _columns(rows: list[Any], start: int, reading: Reading) -> dict[str, list[Any]]:
    first = next((row for row in rows if row is not None), "")
    if not isinstance(first, dict | tuple):
        return {reading.named(["text" if isinstance(first, str) else "value"])[0]: rows}
    for number, row in enumerate(rows, start):
        if type(row) is not type(first) or (
            isinstance(row, tuple) and len(row) != len(reading.options.names or ())
        ):
            wanted = "a dict" if isinstance(first, dict) else "a tuple with an item for each of names="
            raise MemGuardError(f"Row {number:,} is {row!r:.{QUOTED_ROW}}. Each row must be {wanted}.")
    if isinstance(first, tuple):
        return {name: list(values) for name, values in zip(reading.options.names or (), zip(*rows))}
    keys = dict.fromkeys(key for row in rows for key in row)
    if not keys or (reading.options.names is not None and list(keys) != list(reading.options.names)):
        raise MemGuardError(
            "Rows that are dicts name their own columns: they need a key, and take no names=."
        )
    return {str(key): [row.get(key) for row in rows] for key in keys}


def _table(columns: Mapping[str, Any], start: int, reading: Reading) -> pa.Table:
    return pa.table(
        {
            name: to_arrow(name, values, start, reading) if isinstance(values, list) else values
            for name, values in columns.items()
        }
    )
