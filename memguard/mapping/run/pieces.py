"""Turn the results of a task's several calls of `Dataset.map` into as few chunks as will hold them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from memguard.core.arrow import files
from memguard.core.store.chunk import Chunk
from memguard.mapping.call.plain import Output

Piece = tuple[Chunk, Output]
_WELL_SIZED_BATCH = 2**20  # bytes; smaller record batches cost the kernel memory, and are joined
_WORTH_ITS_OWN_FILE = 4 * 2**20  # copying a larger file would cost more than one more file does


def as_chunks(pieces: list[Piece], folder: Path) -> Iterator[Chunk]:
    """Joins neighbours of one type into one file, without the rows that only held a place."""

    def kind(piece: Piece) -> object:
        chunk, output = piece
        stands_alone = chunk.file is not None and chunk.file.stat().st_size >= _WORTH_ITS_OWN_FILE
        all_failed = len(chunk.skipped) == chunk.stop - chunk.start > 1  # a rerun tries these alone
        schema = chunk.features and chunk.features.arrow_schema
        return (
            chunk.features,
            schema,
            chunk.returned_none,
            chunk.rows > 0,
            all_failed,
            stands_alone and id(output),
        )

    for _, group in itertools.groupby(pieces, kind):
        members = list(group)
        first, last = members[0][0], members[-1][0]
        chunk = replace(
            first,
            stop=last.stop,
            rows=sum(chunk.rows for chunk, _ in members),
            skipped={row: reason for chunk, _ in members for row, reason in chunk.skipped.items()},
        )
        file = _one_file([output for _, output in members], folder) if chunk.rows else None
        for _, output in members:
            output.dataset = None  # Windows cannot delete or move a mapped file
            if output.file is not None and output.file != file:
                output.file.unlink()
        yield replace(chunk, file=file, size=file.stat().st_size if file else 0)


def _one_file(outputs: list[Output], folder: Path) -> Path | None:
    first = outputs[0]
    schema = files.INDEX_SCHEMA if first.dataset is None else first.dataset.data.schema
    # With disable_nullable, datasets' file has another schema than its Dataset, and than the joined chunks.
    if len(outputs) == 1 and first.file and not first.stand_ins and files.schema_in(first.file) == schema:
        batches = 1 if first.dataset is None else len(first.dataset.data.to_batches())
        if batches == 1 or first.file.stat().st_size >= batches * _WELL_SIZED_BATCH:
            return first.file
    tables = (
        table for o in outputs if o.file is not None for table in files.read_batches(o.file, o.stand_ins)
    )
    return files.write(tables, schema, folder)
