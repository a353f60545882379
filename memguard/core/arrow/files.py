"""Write Arrow files in record batches of a steady size in bytes."""

from __future__ import annotations

import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset, Features
from datasets.features.features import require_storage_embed
from datasets.table import Table, embed_table_storage, table_cast

from memguard.core.arrow import internals

# Each record batch costs the kernel a few KB, so small ones would make its memory grow with the rows.
BATCH_BYTES = 8 * 2**20
_EMBEDDED_ROWS = 16  # at once, since a path says nothing of its file's size
INDEX_SCHEMA = pa.schema({"indices": pa.uint64()})


def read_batches(file: Path, without: Iterable[int] = ()) -> Iterator[pa.Table]:
    dropped, offset = np.array(sorted(without), dtype=np.int64), 0
    with pa.memory_map(str(file)) as source:
        for batch in pa.ipc.open_stream(source):
            table, start = pa.Table.from_batches([batch]), 0
            for row in dropped[(dropped >= offset) & (dropped < offset + len(batch))] - offset:
                yield table.slice(start, row - start)
                start = row + 1
            yield table.slice(start)
            offset += len(batch)


def schema_in(file: Path) -> pa.Schema:
    with pa.memory_map(str(file)) as source:
        return pa.ipc.open_stream(source).schema


def names_media(dataset: Dataset) -> bool:
    """Returns whether any of its audio, images or the like is only the path of a file."""
    columns = (name for name, feature in dataset.features.items() if require_storage_embed(feature))
    return any(_lacks_bytes(chunk) for name in columns for chunk in dataset.data.table[name].chunks)


def _lacks_bytes(array: pa.Array) -> bool:
    if isinstance(array, pa.StructArray):
        fields = dict(zip((field.name for field in array.type), array.flatten()))
        if fields.keys() == {"bytes", "path"}:
            return bool(fields["bytes"].null_count > array.null_count)
        return any(map(_lacks_bytes, fields.values()))
    return pa.types.is_nested(array.type) and _lacks_bytes(array.flatten())


class Saver:
    """Serves one request: a dataset's stored values, with nothing decoded, as one file that holds its media."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def begin(self, cursor: memoryview) -> None:
        """Does nothing, since it calls no function and so has no position to report."""

    def save(self, folder: Path) -> Path:
        table, embeds = self._dataset.data, names_media(self._dataset)
        row_bytes = table.nbytes // max(table.num_rows, 1) + 1
        rows = max(1, min(BATCH_BYTES // row_bytes, _EMBEDDED_ROWS if embeds else 10_000))
        batches = self._dataset.with_format("arrow").iter(rows)
        return write(map(embed_table_storage, batches) if embeds else batches, table.schema, folder)


def gather(table: Table, rows: Any) -> Iterator[pa.Table]:
    """Yields these rows, reading in file order. Arrow's own take would first join each column's batches in RAM."""
    starts, batches = internals.batch_starts(table), internals.record_batches(table)
    some = rows[:: max(len(rows) // 32, 1)]
    row_bytes = table.fast_gather(some).nbytes // len(some) + 1
    step = max(BATCH_BYTES // row_bytes, 1)
    for start in range(0, len(rows), step):
        wanted = np.asarray(rows[start : start + step])
        homes = np.searchsorted(starts, wanted, side="right") - 1
        order = np.argsort(wanted, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(homes[order])) + 1)
        taken = [batches[homes[g[0]]].take(wanted[g] - starts[homes[g[0]]]) for g in groups]
        yield pa.Table.from_batches(taken, table.schema).take(np.argsort(order))


def empty(schema: pa.Schema) -> pa.Table:
    """Returns a table with no rows. Arrow's `empty_table` fails on an extension type inside a list or a struct."""
    return pa.table([pa.nulls(0, kind) for kind in schema.types], schema=schema)


def batches(
    dataset: Dataset, start: int, stop: int, size: int, *, or_fewer: bool = False
) -> Iterator[pa.Table]:
    """Yields the stored values of some rows, `size` at a time. `or_fewer` bounds the RAM of rows that must be copied."""
    table, places = dataset.data, internals.stored_places(dataset, start, stop)
    if places is None:
        yield from (table.fast_slice(at, min(size, stop - at)) for at in range(start, stop, size))
        return
    held = empty(table.schema)
    for more in gather(table, places):
        held = pa.concat_tables([held, more])
        while len(held) >= size or (or_fewer and len(held) and held.nbytes > BATCH_BYTES / 2):
            yield held.slice(0, size)
            held = held.slice(size) if len(held) > size else empty(table.schema)
    if len(held):
        yield held


def recast(tables: Iterable[pa.Table], features: Features) -> Iterator[pa.Table]:
    schema = features.arrow_schema
    for table in tables:
        columns = {field.name: _castable(table[field.name], field.type) for field in schema}
        yield table_cast(pa.table(columns), schema)


def _castable(column: pa.ChunkedArray, target: pa.DataType) -> pa.ChunkedArray:
    if pa.types.is_floating(column.type) and target == pa.string():
        return pc.if_else(pc.is_nan(column), None, column)
    # Arrow casts integers only to a decimal that could hold any of them, but any decimal that fits.
    if pa.types.is_integer(column.type) and pa.types.is_decimal128(target):
        return column.cast(pa.decimal128(38, target.scale))
    return column


def write(tables: Iterable[pa.Table], schema: pa.Schema, folder: Path) -> Path:
    file = folder / f"{uuid.uuid4().hex}.arrow"
    try:
        with file.open("wb") as sink, pa.ipc.new_stream(sink, schema) as writer:
            for group in _groups(tables):
                joined = pa.concat_tables(group).combine_chunks()
                writer.write_table(joined if joined.schema.equals(schema) else joined.cast(schema))
                del group, joined
    except BaseException:
        file.unlink(missing_ok=True)
        raise
    return file


def _groups(tables: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    group: list[pa.Table] = []
    size = 0
    for table in tables:
        table_bytes = table.nbytes
        if group and size + table_bytes > BATCH_BYTES:
            yield group
            group, size = [], 0
        if len(table):
            group.append(table)
            size += table_bytes
        del table  # or it would be held while the next is made
        if size > BATCH_BYTES / (4 if len(group) == 1 else 2):  # one table is written without a copy
            yield group
            group, size = [], 0
    if group:
        yield group
