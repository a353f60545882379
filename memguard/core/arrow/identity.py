"""Tell one dataset's rows from another's. A fingerprint cannot: it covers the steps, not what they gave."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from datasets import Dataset
from datasets.table import Table

from memguard.core.arrow import internals
from memguard.core.arrow.files import BATCH_BYTES


def rows_of(dataset: Dataset, portable: bool) -> object:
    """Returns what identifies its rows. With `portable` that holds for a copy too, at the cost of reading every file."""
    files = [file["filename"] for file in dataset.cache_files]
    indices = internals.index_table(dataset)
    order = None if indices is None else _content(indices)
    if portable or not files:
        return (_content(dataset.data), order)
    return (internals.fingerprint_of(dataset), [_stamp(file) for file in files], order)


class ContentDigest:
    """Digests the values of one table after another, however those are cut into tables and chunks."""

    def __init__(self) -> None:
        self._hashers: defaultdict[tuple[object, ...], xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)

    def add(self, table: pa.Table) -> None:
        for name, column in zip(table.column_names, table.columns):
            for chunk in column.chunks:
                self._add(chunk, (name,))

    def _add(self, array: Any, path: tuple[object, ...]) -> None:
        array = array.storage if isinstance(array, pa.ExtensionArray) else array
        kind, own = array.type, self._hashers[(*path, str(array.type))]
        self._hashers[(*path, "nulls")].update(array.is_valid().to_numpy(zero_copy_only=False))
        if not len(array := array.drop_null() if array.null_count else array):
            return
        if pa.types.is_struct(kind):
            for number, field in enumerate(array.flatten()):
                self._add(field, (*path, number))
        elif isinstance(
            array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray
        ) and not pa.types.is_map(kind):
            own.update(pc.list_value_length(array).to_numpy())
            self._add(array.flatten(), (*path, "items"))
        elif kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
            _, offsets, data = (array := array.cast(pa.large_binary())).buffers()
            edges = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
            own.update(np.diff(edges).data)
            self._hashers[(*path, "bytes")].update(memoryview(data or b"")[edges[0] : edges[-1]])
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind):
            own.update(array.to_numpy())
        else:
            own.update("".join(f"{value!r}\n" for value in array.to_pylist()).encode())

    def text(self) -> str:
        digests = sorted((repr(path), hasher.hexdigest()) for path, hasher in self._hashers.items())
        return xxhash.xxh3_128_hexdigest(repr(digests).encode())


def _stamp(file: str) -> tuple[object, ...]:
    try:
        info = os.stat(file)
    except OSError:  # deleted, while its rows are still mapped
        return (file,)
    return (os.path.realpath(file), info.st_size, info.st_mtime_ns)


def _content(table: Table) -> str:
    hasher = xxhash.xxh3_128()
    for batch in internals.record_batches(table):
        step = max(len(batch) * BATCH_BYTES // max(batch.nbytes, 1), 1)
        for start in range(0, len(batch), step):
            hasher.update(batch.slice(start, step).serialize())
    return hasher.hexdigest()
