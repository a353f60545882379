"""Join a split's parts into the Dataset that a serial call would have returned."""

from __future__ import annotations

import itertools
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset
from datasets.table import InMemoryTable, MemoryMappedTable, Table, concat_tables

from memguard.call import MapCall, Split
from memguard.running.ledger import Ledger
from memguard.store.part import Part
from memguard.tables import internals
from memguard.tables.files import INDEX_SCHEMA, empty, read_batches, write
from memguard.tables.internals import rebuilt, select

MOST_FILES = 2000  # in one split's result; each also takes 1 ms to open


def part_files(ledger: Ledger) -> list[Path]:
    return [part.file for part in ledger.parts if part.file is not None]


def assemble(
    call: MapCall, ledger: Ledger, copy_of_all: Path | None = None, *, in_ram: bool = False
) -> Dataset:
    source, files = ledger.split.dataset, [copy_of_all] if copy_of_all else part_files(ledger)
    # From the files, not the key: a recomputed result may differ, and what was made from the old must not be reused.
    identity = repr([ledger.attempt.folder.name, *(file.name for file in part_files(ledger))])
    fingerprint = call.arguments.get("new_fingerprint") or xxhash.xxh3_64_hexdigest(identity.encode())
    if call.kind == "filter":
        indices = _table(files, in_ram) if files else InMemoryTable(INDEX_SCHEMA.empty_table())
        return internals.reindexed(source, indices, fingerprint)
    if any(part.returned_none for part in ledger.parts):
        skipped = list(ledger.skipped())
        return (
            select(source, np.delete(np.arange(len(source)), skipped).tolist(), keeps_index_rule=False)
            if skipped
            else source
        )
    typed = [part for part in ledger.parts if part.rows] or ledger.parts
    features = next((part.features for part in typed if part.features is not None), source.features)
    if not copy_of_all and any(part.borrowed for part in ledger.parts):
        return rebuilt(source, _with_borrowed_columns(ledger), features, fingerprint)
    table = _table(files, in_ram) if files else InMemoryTable(empty(features.arrow_schema))
    return rebuilt(source, table, features, fingerprint)


def _table(files: list[Path], in_ram: bool = False) -> Table:
    if in_ram:
        return InMemoryTable(pa.concat_tables([InMemoryTable.from_file(str(file)).table for file in files]))
    return concat_tables([MemoryMappedTable.from_file(str(file)) for file in files])


def _with_borrowed_columns(ledger: Ledger) -> Table:
    alike = itertools.groupby((part for part in ledger.parts if part.file), lambda part: part.borrowed)
    return concat_tables([with_borrowed(list(parts), ledger.split) for _, parts in alike])


def with_borrowed(parts: list[Part], split: Split) -> Table:
    """Of neighbours that borrow the same columns."""
    own, borrowed = _table([part.file for part in parts if part.file is not None]), parts[0].borrowed
    if not borrowed:
        return own
    spans = [(part.start, part.stop) for part in parts]
    joined = (
        spans if any(a[1] != b[0] for a, b in itertools.pairwise(spans)) else [(spans[0][0], spans[-1][1])]
    )
    stored = concat_tables([split.dataset.data.slice(start, stop - start) for start, stop in joined])
    runs = itertools.groupby(parts[0].features or (), frozenset(borrowed).__contains__)
    return concat_tables(
        [(stored if is_borrowed else own).select(list(names)) for is_borrowed, names in runs], axis=1
    )


def compact(ledger: Ledger) -> None:
    """A long run leaves many small files, and a process may map only 65,530."""
    size = math.ceil(len(ledger.parts) / MOST_FILES)
    if size < 2:
        return
    for _, alike in itertools.groupby(
        list(ledger.parts), lambda p: (p.features, p.borrowed, p.window, p.returned_none)
    ):
        parts = list(alike)
        for group in (parts[at : at + size] for at in range(0, len(parts), size)):
            written = [part.file for part in group if part.file is not None]
            if len(written) > 1 and all(a.stop == b.start for a, b in itertools.pairwise(group)):
                tables = (table for file in written for table in read_batches(file))
                file = write(tables, next(read_batches(written[0])).schema, ledger.attempt.scratch)
                whole = replace(group[0], stop=group[-1].stop, rows=sum(part.rows for part in group), name="")
                skipped = {row: reason for part in group for row, reason in part.skipped.items()}
                ledger.merge(group, replace(whole, file=file, size=file.stat().st_size, skipped=skipped))
