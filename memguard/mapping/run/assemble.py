"""Join a split's parts into the Dataset that plain `datasets` would have returned."""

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
from memguard.core.store.part import Part
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.run.done_rows import DoneRows

MOST_FILES = 2000  # in one split of an output; each also takes 1 ms to open


def part_files(parts: Sequence[Part]) -> list[Path]:
    return [part.file for part in parts if part.file is not None]


def fingerprint_of(call: MapCall, ledger: DoneRows) -> str:
    """From the files, not the key: a recomputed result may differ, and what was made from the old must not be reused."""
    identity = repr([ledger.attempt.folder.name, *(file.name for file in part_files(ledger.parts))])
    return call.arguments.get("new_fingerprint") or xxhash.xxh3_64_hexdigest(identity.encode())


def returned_none(ledger: DoneRows) -> bool:
    return any(part.returned_none for part in ledger.parts)


def _features(split: Split, parts: Sequence[Part]) -> Features:
    typed = [part for part in parts if part.rows] or parts
    return next((part.features for part in typed if part.features is not None), split.features)


def schema_of(call: MapCall, split: Split, parts: Sequence[Part]) -> pa.Schema:
    """For a file of these parts' rows, which must tell its own features."""
    if call.kind == "filter":
        return Features.from_arrow_schema(files.INDEX_SCHEMA).arrow_schema
    schema, written = _features(split, parts).arrow_schema, part_files(parts)
    return files.schema_in(written[0]).with_metadata(schema.metadata) if written else schema


def assemble(call: MapCall, ledger: DoneRows, *, in_ram: bool = False) -> Dataset:
    """From the parts' own files."""
    split, written = ledger.split, part_files(ledger.parts)
    if returned_none(ledger):
        kept = np.delete(np.arange(len(split.dataset)), list(ledger.skipped())).tolist()
        return select(split.dataset, kept, keeps_index_rule=False) if ledger.skipped() else split.dataset
    if not written:
        table = InMemoryTable(files.empty(schema_of(call, split, ledger.parts)))
    elif in_ram:
        table = InMemoryTable(
            pa.concat_tables([InMemoryTable.from_file(str(file)).table for file in written])
        )
    else:
        table = _mapped(written)
    return _result(call, split, table, _features(split, ledger.parts), fingerprint_of(call, ledger))


def opened(call: MapCall, split: Split, joined: list[Path], fingerprint: str) -> Dataset:
    table = _mapped(joined)
    return _result(call, split, table, Features.from_arrow_schema(table.schema), fingerprint)


def _mapped(written: list[Path]) -> Table:
    return concat_tables([MemoryMappedTable.from_file(str(file)) for file in written])


def _result(call: MapCall, split: Split, table: Table, features: Features, fingerprint: str) -> Dataset:
    if call.kind == "filter":
        return internals.reindexed(split.dataset, table, fingerprint)
    return rebuilt(split.dataset, table, features, fingerprint)


def compact(ledger: DoneRows) -> None:
    """A long run leaves many small files, and a process may map only 65,530."""
    size = math.ceil(len(ledger.parts) / MOST_FILES)
    if size < 2:
        return
    for _, alike in itertools.groupby(list(ledger.parts), lambda p: (p.features, p.window, p.returned_none)):
        parts = list(alike)
        for group in (parts[at : at + size] for at in range(0, len(parts), size)):
            written = part_files(group)
            if len(written) > 1 and all(a.stop == b.start for a, b in itertools.pairwise(group)):
                tables = (table for file in written for table in files.read_batches(file))
                file = files.write(tables, files.schema_in(written[0]), ledger.attempt.scratch)
                whole = replace(
                    group[0],
                    stop=group[-1].stop,
                    rows=sum(part.rows for part in group),
                    file=file,
                    size=file.stat().st_size,
                    skipped={row: reason for part in group for row, reason in part.skipped.items()},
                    wrote={path: size for part in group for path, size in part.wrote.items()},
                    name="",
                )
                ledger.merge(group, whole)
