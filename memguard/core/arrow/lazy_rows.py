"""Reach datasets' lazy rows and its writer's conversions, which it does not document.

Each is looked up when it is first used, so a release that lacks one cannot break the import. Where the fast path
would miss one, `usable` is false and that path is off.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Features, Value

from memguard.core.log import log

_LIGHT_COLUMN = 500_000  # bytes in a batch; as Python's objects they are up to ten times that
_LIGHT_VALUES = 8_000_000  # the same for text and numbers, which grow far less


@functools.cache
def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"datasets.{module}"), name)


def _formatting(name: str) -> Any:
    return _find("formatting.formatting", name)


@functools.cache
def usable() -> bool:
    """Returns whether each name works, having tried it on one row."""
    try:
        features = Features({"n": Value("int64")})
        stored_batch = StoredBatch(pa.table({"n": [7]}), features)
        for inputs, value in ((stored_batch.row(0), 7), (stored_batch.batch(), [7])):
            if unread_columns(inputs) != {"n"} or inputs["n"] != value or unread_columns(inputs):
                raise ValueError("a lazy row does not track what was read")
        as_first_written({"n": [7]}, features, {})
        cast_column(as_written([7], features["n"]), Value("int32"))
    except Exception as error:
        log.debug("the fast path is off, since this release of datasets differs: %r", error)
        return False
    return True


def is_lazy(row: object) -> bool:
    return hasattr(row, "keys_to_format")


def unread_columns(row: Any) -> set[str]:
    return row.keys_to_format


def values_of(row: Any) -> dict[str, Any]:
    """Returns a lazy row's values, with None for the columns that were not read."""
    return row.data


def read_columns(row: Any) -> set[str]:
    return row.data.keys() - row.keys_to_format if is_lazy(row) else set()


def copy_changes(source: Any, row: Any) -> None:
    """Puts what a function did to one lazy row in place of what it did to another."""
    row.data, row.keys_to_format = dict(source.data), set(source.keys_to_format)


def as_written(values: Any, feature: Any) -> Any:
    """Returns the array that datasets' writer makes of `values`."""
    return pa.array(_find("arrow_writer", "OptimizedTypedSequence")(values, type=feature))


def as_first_written(columns: dict[str, Any], before: Features, arguments: Mapping[str, Any]) -> pa.Table:
    """Returns what the first write of a map makes of them. The table's metadata holds the features."""
    stream, passed = (
        pa.BufferOutputStream(),
        {key: arguments[key] for key in ("on_mixed_types",) if key in arguments},
    )
    writer = _find("arrow_writer", "ArrowWriter")(
        features=before, stream=stream, update_features=True, **passed
    )
    tries_old = arguments.get("try_original_type", True) or not arguments.get("batched")
    writer.write_batch(columns, writer_batch_size=2**30, try_original_type=tries_old)
    writer.finalize()
    return pa.ipc.open_stream(stream.getvalue()).read_all()


def cast_column(column: Any, feature: Any) -> Any:
    return _find("table", "cast_array_to_feature")(column, feature)


def typed_sequence(values: Any, feature: Any = None) -> Any:
    return _find("arrow_writer", "TypedSequence")(values, type=feature)


def needs_decoding(feature: Any) -> bool:
    return _find("features.features", "require_decoding")(feature)


def feature_of(kind: pa.DataType) -> Any:
    return _find("features.features", "generate_from_arrow_type")(kind)


def torch_formatter() -> Any:
    return _find("formatting.torch_formatter", "TorchFormatter")()


def column_decoder(features: Features) -> Callable[[pa.Table], list[Any]]:
    """Returns a function from a table of one column to its Python values."""
    return _formatting("PythonFormatter")(features).format_column


class StoredBatch:
    """A stored batch holds the rows of one write. A light column of immutable values is decoded once for all of them."""

    def __init__(self, table: pa.Table, features: Features) -> None:
        self.table, self.formatter = table, _formatting("PythonFormatter")(features, lazy=True)
        self.blank = dict.fromkeys(table.column_names)
        self.decoded: dict[str, list[Any]] = {}
        self._unclaimed: dict[str, dict[int, Any]] = {}
        self.row_class = _row_class()

    def row(self, index: int) -> Any:
        return self.row_class(self, index)

    def cut(self, rows: int) -> None:
        """Keeps only the first rows."""
        self.table = self.table.slice(0, rows)
        self.decoded = {name: values[:rows] for name, values in self.decoded.items()}

    def batch(self) -> Any:
        return _formatting("LazyBatch")(self.table, self.formatter)

    def value(self, name: str, index: int) -> Any:
        if name not in self.decoded:
            if name in self._unclaimed or not self._is_light_and_immutable(name):
                return self._own_value(name, index)
            self.decoded[name] = self.formatter.format_column(self.table.select([name]))
        return self.decoded[name][index]

    def _is_light_and_immutable(self, name: str) -> bool:
        """Plain `map` decodes a row at a time, so no probe has measured a heavy column decoded whole."""
        is_immutable = isinstance(self.formatter.features[name], Value | ClassLabel)
        return is_immutable and self.table[name].nbytes < _LIGHT_VALUES

    def _own_value(self, name: str, index: int) -> Any:
        """Returns a value that no other row shares. A light column is still decoded all at once."""
        if name not in self._unclaimed:
            column = self.table.select([name])
            is_light = column.nbytes < _LIGHT_COLUMN and _is_lists(self.formatter.features[name])
            self._unclaimed[name] = dict(enumerate(self.formatter.format_column(column))) if is_light else {}
        if index in self._unclaimed[name]:
            return self._unclaimed[name].pop(index)
        return self.formatter.format_column(self.table.slice(index, 1).select([name]))[0]


def _is_lists(feature: Any) -> bool:
    """Returns whether it holds only numbers and text, whose decoding cannot fail for one row and be blamed on another."""
    if isinstance(feature, dict):
        return all(map(_is_lists, feature.values()))
    if isinstance(feature, Value):
        return feature.dtype.startswith(("int", "uint", "float", "bool", "string", "large_string"))
    return hasattr(feature, "feature") and _is_lists(feature.feature)


@functools.cache
def _row_class() -> type:
    lazy_row: Any = _formatting("LazyRow")

    class Row(lazy_row):
        _stored_batch: StoredBatch
        _index: int
        data: dict[str, Any]
        keys_to_format: set[str]

        @property
        def pa_table(self) -> pa.Table:
            return self._stored_batch.table.slice(self._index, 1)

        @property
        def formatter(self) -> Any:
            return self._stored_batch.formatter

        def format(self, key: str) -> Any:
            return self._stored_batch.value(key, self._index)

        def __reduce__(self) -> tuple[Any, ...]:
            """Copy the row alone, since a deep copy must not take the whole batch along."""
            state = {"data": self.data, "keys_to_format": self.keys_to_format}
            return lazy_row, (self.pa_table, self.formatter), state

    class UnopenedRow(Row):
        """Until anything but an immutable value is asked of it, it needs no dict and cannot have changed."""

        _read: tuple[str, ...] = ()

        def __init__(self, stored_batch: StoredBatch, index: int) -> None:
            self._stored_batch, self._index = stored_batch, index

        def __getitem__(self, key: str) -> Any:
            if (values := self._stored_batch.decoded.get(key)) is None:
                return self._opened()[key]
            if key not in self._read:
                self._read += (key,)
            return values[self._index]

        def __getattr__(self, name: str) -> Any:
            return getattr(self._opened(), name)

        @property
        def data(self) -> dict[str, Any]:
            return self._opened().data

        @data.setter
        def data(self, values: dict[str, Any]) -> None:
            self._opened().data = values

        @property
        def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
            return vars(self._opened())

        def __copy__(self) -> Any:
            return self._opened().copy()

        def _opened(self) -> Any:
            row: Any = self
            read, row.__class__ = self._read, Row
            row.data, row.keys_to_format = self._stored_batch.blank.copy(), set(self._stored_batch.blank)
            for key in read:
                row[key]
            return row

    return UnopenedRow
