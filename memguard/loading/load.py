"""`memguard.load` turns any source into a Dataset in the store."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, DatasetInfo, Features, IterableDataset, IterableDatasetDict
from datasets.table import MemoryMappedTable

from memguard.core.arrow import internals, streams
from memguard.core.errors import MemGuardError
from memguard.core.process.failure import Cause, cause_of
from memguard.core.store.store import Store, default_folder
from memguard.loading.reading import LoadOptions, Reading
from memguard.loading.sources import read_source
from memguard.loading.writer import write_tables

_HASHED_BYTES = 2**22  # at a time, so that a large result is never held


def load(
    source: Any,
    *,
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    header: bool | None = None,
    skip_lines: int | None = None,
    quotes: bool | None = None,
    keep_blank_lines: bool = False,
    names: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    sampling_rate: int | None = None,
    field: str | None = None,
    media_folder: str | os.PathLike[str] | None = None,
) -> Dataset | DatasetDict:
    """Make a Dataset on disk, a few megabytes at a time.

    source: a file, glob or folder; a list of `Path`s; or a list, Series, DataFrame, array, dict of
        columns or generator function; or a stream, or a dict of streams. Plain strings become the column `text`.

    The other arguments settle what a file leaves open. An error or a warning names the one to give.

    format: "text", "csv", "jsonl", "parquet", "npy" or "pt", where the ending does not tell.
    header, skip_lines: whether the first line names the columns, and how many lines come before it.
    quotes: False where quotation marks are part of the text.
    names, types: the columns' names, and a type such as "string" or a datasets feature for any of them.
    sampling_rate: the rate at which audio is decoded.
    field: the key of the list of rows in a JSON object; "*" if each value is a row; or "" if the object is one.
    media_folder: where the audio or images that a table names are, with or without their endings. It may be
        relative to the table, or to the working folder.
    """
    options = LoadOptions(
        format,
        encoding,
        delimiter,
        header,
        skip_lines,
        quotes,
        keep_blank_lines,
        names,
        types,
        sampling_rate,
        field,
        media_folder,
    )
    if isinstance(source, IterableDatasetDict):
        return DatasetDict({name: _load(stream, Reading(options)) for name, stream in source.items()})
    return _load(source, Reading(options))


def _load(source: Any, reading: Reading) -> Dataset:
    store = Store(default_folder())
    try:
        with store.draft() as folder:
            file, features = write_tables(read_source(source, reading), reading, folder)
            dataset = _keep(store, file, features, _fingerprint(file, features, reading))
    except OSError as error:
        if cause_of(error) is Cause.DISK_FULL:
            raise MemGuardError(
                f"The disk under {store.root.parent} is full. Free some with %memguard clean, or set MEMGUARD_CACHE_DIR."
            ) from error
        raise
    for note in reading.notes:
        warnings.warn(f"memguard: {note}", stacklevel=3)
    if isinstance(source, IterableDataset):
        return streams.like(source, dataset.data, features, internals.fingerprint_of(dataset))
    return dataset


def _fingerprint(file: Path, features: Features, reading: Reading) -> str:
    """Hash the content, so that a map over the same rows resumes, and one over edited rows does not."""
    digest = reading.media_digest.copy()
    digest.update(repr(features.to_dict()).encode())
    with file.open("rb") as stream:
        while block := stream.read(_HASHED_BYTES):
            digest.update(block)
    return str(digest.hexdigest())


def _keep(store: Store, file: Path, features: Features, fingerprint: str) -> Dataset:
    with closing(store.open(f"load-{fingerprint}", resume=True, reuse_finished=True)) as home:
        kept = home.folder / "rows.arrow"
        if not kept.exists() or kept.stat().st_size != file.stat().st_size:
            file.replace(kept)
        return Dataset(
            MemoryMappedTable.from_file(str(kept)), DatasetInfo(features=features), fingerprint=fingerprint
        )
