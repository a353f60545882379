"""Tell one dataset's rows from another's. A fingerprint cannot: it covers the steps, not what they gave."""

from __future__ import annotations

import os

import xxhash
from datasets import Dataset
from datasets.table import Table

from memguard.tables import internals
from memguard.tables.files import BATCH_BYTES


def rows_of(dataset: Dataset, portable: bool) -> object:
    """With `portable`, the same for a copy on another disk, at the cost of reading every file."""
    files = [file["filename"] for file in dataset.cache_files]
    indices = internals.index_table(dataset)
    order = None if indices is None else _content(indices)
    if portable or not files:
        return (_content(dataset.data), order)
    return (internals.fingerprint_of(dataset), [_stamp(file) for file in files], order)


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
