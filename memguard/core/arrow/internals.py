"""Reach the names that datasets keeps private. `lazy_rows.py` has those of its row and writer classes."""

from __future__ import annotations

import copy
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, arrow_dataset
from datasets.table import MemoryMappedTable, Table, list_table_cache_files
from numpy.typing import NDArray

from memguard.core.patching import patched


def fingerprint_of(dataset: Dataset) -> str:
    return dataset._fingerprint


def index_table(dataset: Dataset) -> Table | None:
    """Returns what a shuffle, filter or select left: for each row, its place in the stored table."""
    return dataset._indices


def is_reordered(dataset: Dataset) -> bool:
    return dataset._indices is not None


def stored_places(dataset: Dataset, start: int = 0, stop: int | None = None) -> NDArray[np.int64] | None:
    """Returns where rows `start` to `stop` lie in the stored table. None if each is at its own number."""
    if dataset._indices is None:
        return None
    length = (len(dataset) if stop is None else stop) - start
    return dataset._indices.fast_slice(start, length).column(0).to_numpy().astype(np.int64)


def record_batches(table: Table) -> list[pa.RecordBatch]:
    return table._batches


def batch_starts(table: Table) -> NDArray[np.int64]:
    """Returns the first row of each record batch, and then the row count."""
    return table._offsets


def has_media(dataset: Dataset) -> bool:
    return any(dataset.features._column_requires_decoding.values())


def saved_state(dataset: Dataset, *, with_format: bool) -> dict[str, Any]:
    """Returns what `save_to_disk` writes to state.json, less the list of files."""
    return {
        "_fingerprint": dataset._fingerprint,
        "_format_columns": dataset._format_columns if with_format else None,
        "_format_kwargs": dataset._format_kwargs if with_format else {},
        "_format_type": dataset._format_type if with_format else None,
        "_output_all_columns": dataset._output_all_columns,
        "_split": None if dataset.split is None else str(dataset.split),
    }


def select(dataset: Dataset, rows: Sequence[int], *, keeps_index_rule: bool = True) -> Dataset:
    """Selects rows, also under a search index, which forbids that. A batched map then still refuses to drop rows."""
    indexes = dataset.list_indexes()
    if indexes:
        dataset = copy.copy(dataset)
        dataset._indexes = {}
    view = dataset.select(rows, keep_in_memory=True, new_fingerprint=uuid.uuid4().hex)
    view._indexes = dict.fromkeys(indexes if keeps_index_rule else ())
    return view


def opened(file: Path, features: Features | None = None) -> Dataset:
    """Does what `Dataset.from_file` does, without the time that it takes to make a fingerprint."""
    return Dataset(
        MemoryMappedTable.from_file(str(file)), DatasetInfo(features=features), fingerprint=file.stem
    )


class _NotCached(BaseException):
    """Ends a call of datasets just before it starts on any work."""


def if_cached(plain_call: Callable[[], Dataset]) -> tuple[Dataset | None, str | None, str | None]:
    """Returns the call's result if that needs no work, and the fingerprint and the file that datasets chose for it.

    datasets makes its progress bar just before it starts on any work.
    """
    fingerprints: list[str] = []
    files: list[str] = []

    def stop(*_: object, **__: object) -> None:
        raise _NotCached

    def name(original: Any, dataset: Dataset, fingerprint: str) -> str:
        files.append(original(dataset, fingerprint))
        return files[-1]

    def note(original: Any, *given: Any) -> Any:
        """Record the fingerprint that datasets makes, or else the one that it was given to check."""
        made = original(*given)
        fingerprints.append(made or given[0])
        return made

    handlers = {"hf_tqdm": stop, "update_fingerprint": note, "validate_fingerprint": note}
    if handlers.keys() - vars(arrow_dataset) or "_get_cache_file_path" not in vars(Dataset):
        return None, None, None
    environment, setting = os.environ, os.environ.get("TOKENIZERS_PARALLELISM")
    try:
        with patched(Dataset, "_get_cache_file_path", name), ExitStack() as patches:
            for function, handler in handlers.items():
                patches.enter_context(patched(arrow_dataset, function, handler))
            cached = plain_call()
    except (_NotCached, Exception):
        cached = None
    finally:  # with num_proc it sets this, and puts it back only after the work
        environment.pop("TOKENIZERS_PARALLELISM", None)
        environment.update({} if setting is None else {"TOKENIZERS_PARALLELISM": setting})
    return cached, next(iter(fingerprints), None), next(iter(files), None)


def unformatted(dataset: Dataset) -> Dataset:
    """Returns a copy without a transform, which pickle may refuse and `with_format` would copy."""
    bare = copy.copy(dataset)
    bare._format_type, bare._format_kwargs = None, {}
    return bare


def formatted_as(dataset: Dataset, source: Dataset, format_kwargs: dict[str, Any] | None = None) -> Dataset:
    """Returns a copy with the format of `source`, or with its type and other `format_kwargs`."""
    copied = copy.copy(dataset)
    copied._format_type = source._format_type
    copied._format_kwargs = source._format_kwargs if format_kwargs is None else format_kwargs
    return copied


def files_of(table: Table | None) -> list[Path]:
    return [] if table is None else list(map(Path, list_table_cache_files(table)))


def reindexed(source: Dataset, indices: Table, fingerprint: str) -> Dataset:
    """Returns the stored rows of `source` at `indices`, as `filter` returns them."""
    result = copy.deepcopy(source)
    result._indices, result._fingerprint = indices, fingerprint
    return result


def rebuilt(source: Dataset, table: Table, features: Features, fingerprint: str) -> Dataset:
    """Returns `table` as a Dataset, with the info, split and format that `source` passes on."""
    info = source.info.copy()
    info.features = features
    result = Dataset(table, info=info, split=source.split, fingerprint=fingerprint)
    # Set directly: set_format would hash a transform, with all that it captures.
    result._format_type, result._format_kwargs = source._format_type, source._format_kwargs
    result._output_all_columns = source._output_all_columns
    if source._format_columns is not None:
        hidden = set(source.column_names) - set(source._format_columns)
        result._format_columns = sorted(set(result.column_names) - hidden)
    return result
