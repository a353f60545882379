"""Map rows without `Dataset.map`'s cost for each row and value, which is much of a cheap job.

It covers the common conventions only. At anything else it gives up, and `Caller` does those rows.
A seeded differential test holds the two ways equal.
"""

from __future__ import annotations

import gc
import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features, Value

from memguard.core.arrow import files, lazy_rows
from memguard.core.arrow.convert import to_arrow
from memguard.core.arrow.lazy_rows import StoredBatch
from memguard.core.libraries import is_instance
from memguard.core.process.cursor import DONE, HALT, INSIDE, START, STOP
from memguard.mapping.call.invoke import Function, TaskLimits
from memguard.mapping.call.map_call import MapCall, Split

_UNTOUCHED: Any = object()
_MOST_DIRTY_BATCHES = 5  # the first few hold the kernel's garbage, and that of each library's first use


class Unusual(Exception):
    """The rows have to go through `Dataset.map` after all."""


class FastCaller:
    """Hands the function the same lazy rows as `Dataset.map`, and converts their results in bulk."""

    def __init__(
        self,
        call: MapCall,
        split: Split,
        cursor: memoryview,
        features: Features | None,
        allowance: TaskLimits,
    ) -> None:
        """Without `features`, each batch's are inferred as those of a first write."""
        self._call, self._cursor = call, cursor
        self._function = Function(call, split, cursor, allowance)
        self._removed = frozenset(call.columns("remove_columns") or ())
        self._collector = Collector()
        self._source = split.dataset.features
        self._input_columns = call.columns("input_columns")
        self._is_typed, self.features = features is not None, features  # of the latest batch
        self._order: list[str] = []
        self._until = allowance.until
        self._usual_keys: frozenset[str] | None = None  # of a result that needs no merging with its row
        if features is not None:
            self._schema = features.arrow_schema
            self._expect(list(features))

    def _expect(self, columns: list[str]) -> None:
        self._order, self._names = columns, frozenset(columns)
        kept = frozenset(self._source) - self._removed
        self._old_columns = kept & self._names
        self._deleted = kept - self._names  # by the function, from its row

    def is_time_to_stop(self) -> bool:
        return self._function.is_time_to_stop()

    def table(self, stored: pa.Table, rows: Sequence[int]) -> pa.Table:
        """Returns what `rows`, whose stored values these are, become. A per-row map ends early once time is up."""
        with self._collector.paused():
            return self._table(stored, rows)

    def _table(self, stored: pa.Table, rows: Sequence[int]) -> pa.Table:
        stored_batch = StoredBatch(stored, self._source)
        values = self._batch(stored_batch, rows) if self._call.batched else self._each_row(stored_batch, rows)
        columns = {
            name: self._changed(stored_batch, name, values.get(name, _UNTOUCHED)) for name in self._order
        }
        arrays = (
            self._typed(stored_batch, columns) if self._is_typed else self._inferred(stored_batch, columns)
        )
        if len({len(array) for array in arrays}) != 1:
            raise Unusual
        return pa.Table.from_arrays(arrays, schema=self._schema)

    def _batch(self, stored_batch: StoredBatch, rows: Sequence[int]) -> dict[str, Any]:
        cursor, batch = self._cursor, stored_batch.batch()
        cursor[START], cursor[STOP], cursor[INSIDE] = rows[0], rows[-1] + 1, 1
        values = self._changes(batch, self._call_on(batch, rows))
        cursor[INSIDE] = 0
        cursor[DONE] += len(rows)
        for column in values.values():
            if not (isinstance(column, list | np.ndarray) or is_instance(column, "torch", "Tensor")):
                raise Unusual
        return values

    def _each_row(self, stored_batch: StoredBatch, rows: Sequence[int]) -> dict[str, Any]:
        """Calls the function on each row. This is most of a quick job, so its usual case makes no call of ours."""
        cursor, results, unopened = self._cursor, [], stored_batch.row_class
        until, now = self._until, time.monotonic
        direct = self._function.direct if self._input_columns is None else None
        cursor[INSIDE] = 1
        for index, row in enumerate(rows):
            cursor[START], cursor[STOP] = row, row + 1
            inputs = unopened(stored_batch, index)
            result = direct(inputs) if direct is not None else self._call_on(inputs, row)
            if type(result) is dict and type(inputs) is unopened and result.keys() == self._usual_keys:
                results.append(result.copy())
            else:
                results.append(self._changes(inputs, result))
            cursor[DONE] += 1
            if cursor[HALT] or now() > until:
                stored_batch.cut(index + 1)
                break
        cursor[INSIDE] = 0
        touched = set().union(*results)
        return {name: self._column(stored_batch, name, results) for name in self._order if name in touched}

    def _column(self, stored_batch: StoredBatch, name: str, results: list[dict[str, Any]]) -> list[Any]:
        try:
            return [result[name] for result in results]
        except KeyError:
            if name not in self._old_columns:
                raise Unusual from None
        stored = stored_batch.table[name]
        return [result[name] if name in result else stored[at].as_py() for at, result in enumerate(results)]

    def _call_on(self, inputs: Any, indices: Any) -> Any:
        given = (inputs,) if self._input_columns is None else list(map(inputs.format, self._input_columns))
        return self._function(given, indices)

    def _changes(self, inputs: Any, result: Any) -> dict[str, Any]:
        """Returns the values to write. As in `Dataset.map`, they include each kept input that was read."""
        data, unread, removed = lazy_rows.values_of(inputs), lazy_rows.unread_columns(inputs), self._removed
        values = {name: data[name] for name in data if name not in unread and name not in removed}
        if result is not inputs:
            if type(result) is not dict and not isinstance(result, Mapping):
                raise Unusual
            if type(result) is not dict and lazy_rows.is_lazy(result):
                unread = lazy_rows.unread_columns(result) | removed
                result = {
                    name: value for name, value in lazy_rows.values_of(result).items() if name not in unread
                }
            values.update(result)
        if not self._order:
            old = [name for name in self._source if name in values or (name in data and name not in removed)]
            self._expect(old + [name for name in values if name not in self._source])
        if not self._names.issuperset(values) or not data.keys() >= self._old_columns:
            raise Unusual
        if self._deleted and not self._deleted.isdisjoint(data):
            raise Unusual
        if self._usual_keys is None and type(result) is dict:
            self._usual_keys = (
                frozenset(result) if self._needs_no_merging(result) else frozenset([_UNTOUCHED])
            )
        return values

    def _needs_no_merging(self, result: dict[str, Any]) -> bool:
        """Returns whether each column that was only read can be passed on as it is stored."""
        if self._deleted or not self._names <= result.keys() | self._old_columns:
            return False
        passed_on = self._old_columns - result.keys()
        return not self._is_typed or all(
            (self.features or {})[name] == self._source[name] for name in passed_on
        )

    def _changed(self, stored_batch: StoredBatch, name: str, values: Any) -> Any:
        """Returns `values`, unless they are the very ones that were read."""
        if values is _UNTOUCHED:
            if name not in self._old_columns:
                raise Unusual
            return values
        if not len(values):
            raise Unusual
        read = stored_batch.decoded.get(name)
        same_type = not self._is_typed or (self.features or {})[name] == self._source.get(name)
        return (
            _UNTOUCHED if same_type and read is not None and all(map(operator.is_, values, read)) else values
        )

    def _typed(self, stored_batch: StoredBatch, columns: dict[str, Any]) -> list[Any]:
        arrays = []
        for (name, values), feature in zip(columns.items(), (self.features or {}).values()):
            if values is _UNTOUCHED:
                stored = stored_batch.table[name]
                arrays.append(
                    stored if feature == self._source[name] else lazy_rows.cast_column(stored, feature)
                )
            elif feature == Value("null"):
                raise Unusual
            else:
                try:
                    arrays.append(to_arrow(values, feature))
                except (pa.ArrowInvalid, pa.ArrowTypeError, TypeError) as error:  # the writer has other ways
                    raise Unusual from error
        return arrays

    def _inferred(self, stored_batch: StoredBatch, columns: dict[str, Any]) -> list[Any]:
        changed = {name: values for name, values in columns.items() if values is not _UNTOUCHED}
        written, found = {}, {}
        if len({len(values) for values in changed.values()}) > 1:
            raise Unusual
        if changed:
            before = Features({name: self._source[name] for name in changed if name in self._source})
            table = lazy_rows.as_first_written(changed, before, self._call.arguments)
            found = Features.from_arrow_schema(table.schema)
            table = next(files.recast([table], found))
            written = dict(zip(table.column_names, table.columns))
        kinds = {name: found[name] if name in changed else self._source[name] for name in columns}
        if self.features is None or not _is_same(self.features, self._schema, kinds, written):
            self.features = Features(kinds)
            self._schema = self.features.arrow_schema
        return [written[name] if name in changed else stored_batch.table[name] for name in columns]


def _is_same(features: Features, schema: pa.Schema, kinds: dict[str, Any], written: dict[str, Any]) -> bool:
    """Compares the Arrow types too, since two structs are equal as features whatever the order of their fields."""
    return features == kinds and all(
        schema.field(name).type == column.type for name, column in written.items()
    )


class Collector:
    """Spares a function the cycle collector's passes over its results, once they are seen to find nothing."""

    def __init__(self) -> None:
        self._clean = False  # the last batch
        self._dirty_batches = 0

    @contextmanager
    def paused(self) -> Iterator[None]:
        paused, before = self._clean and gc.isenabled(), _collected()
        if paused:
            gc.disable()
        try:
            yield
        finally:
            if paused:
                gc.enable()
        if self._dirty_batches < _MOST_DIRTY_BATCHES:
            gc.collect(1)
            self._clean = _collected() == before
            self._dirty_batches += not self._clean


def _collected() -> int:
    return sum(generation["collected"] for generation in gc.get_stats())
