"""Join a split's chunks into the Dataset that plain `datasets` would have returned."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset, Features
from datasets.table import InMemoryTable, MemoryMappedTable, Table, concat_tables

from memguard.core.arrow import files, internals
from memguard.core.arrow.internals import rebuilt, select
from memguard.core.store.chunk import Chunk
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.run import reuse
from memguard.mapping.run.done_rows import DoneRows

MOST_FILES = 2000  # in one split of an output; each also takes 1 ms to open


def chunk_files(chunks: Sequence[Chunk]) -> list[Path]:
    return [chunk.file for chunk in chunks if chunk.file is not None]


def fingerprint_of(call: MapCall, done_rows: DoneRows) -> str:
    """Goes by the files, not the key: a recomputed result may differ, and must not revive what was made from the old."""
    identity = repr([done_rows.attempt.folder.name, *(file.name for file in chunk_files(done_rows.chunks))])
    return call.arguments.get("new_fingerprint") or xxhash.xxh3_64_hexdigest(identity.encode())


def _features(split: Split, chunks: Sequence[Chunk]) -> Features:
    typed = [chunk for chunk in chunks if chunk.rows] or chunks
    return next((chunk.features for chunk in typed if chunk.features is not None), split.features)


def schema_of(call: MapCall, split: Split, chunks: Sequence[Chunk]) -> pa.Schema:
    """Returns the schema for a file of these chunks' rows, which must tell its own features."""
    if call.kind == "filter":
        return Features.from_arrow_schema(files.INDEX_SCHEMA).arrow_schema
    schema, written = _features(split, chunks).arrow_schema, chunk_files(chunks)
    return files.schema_in(written[0]).with_metadata(schema.metadata) if written else schema


def assemble(call: MapCall, done_rows: DoneRows, *, in_ram: bool = False) -> Dataset:
    """Returns a Dataset over the chunks' own files."""
    split, written = done_rows.split, chunk_files(done_rows.chunks)
    if done_rows.returned_none:
        kept = np.delete(np.arange(len(split.dataset)), list(done_rows.skipped())).tolist()
        return select(split.dataset, kept, keeps_index_rule=False) if done_rows.skipped() else split.dataset
    if not written:
        table = InMemoryTable(files.empty(schema_of(call, split, done_rows.chunks)))
    elif in_ram:
        table = InMemoryTable(
            pa.concat_tables([InMemoryTable.from_file(str(file)).table for file in written])
        )
    else:
        table = _mapped(written)
    return _result(call, split, table, _features(split, done_rows.chunks), fingerprint_of(call, done_rows))


def opened(call: MapCall, split: Split, joined: list[Path], fingerprint: str) -> Dataset:
    table = _mapped(joined)
    return _result(call, split, table, Features.from_arrow_schema(table.schema), fingerprint)


def _mapped(written: list[Path]) -> Table:
    return concat_tables([MemoryMappedTable.from_file(str(file)) for file in written])


def _result(call: MapCall, split: Split, table: Table, features: Features, fingerprint: str) -> Dataset:
    if call.kind == "filter":
        return internals.reindexed(split.dataset, table, fingerprint)
    return rebuilt(split.dataset, table, features, fingerprint)


def compact(done_rows: DoneRows) -> None:
    """Joins neighbouring chunks, since a long run leaves many small files, and a process may map only 65,530."""
    size = math.ceil(len(done_rows.chunks) / MOST_FILES)
    if size < 2:
        return
    for _, alike in itertools.groupby(
        list(done_rows.chunks), lambda p: (p.features, p.batch_size, p.returned_none)
    ):
        chunks = list(alike)
        for group in (chunks[at : at + size] for at in range(0, len(chunks), size)):
            written = chunk_files(group)
            if len(written) > 1 and all(a.stop == b.start for a, b in itertools.pairwise(group)):
                tables = (table for file in written for table in files.read_batches(file))
                file = files.write(tables, files.schema_in(written[0]), done_rows.attempt.scratch)
                whole = replace(
                    group[0],
                    stop=group[-1].stop,
                    rows=sum(chunk.rows for chunk in group),
                    file=file,
                    size=file.stat().st_size,
                    skipped={row: reason for chunk in group for row, reason in chunk.skipped.items()},
                    **reuse.reads_and_writes(group),
                    name="",
                )
                done_rows.merge(group, whole)
