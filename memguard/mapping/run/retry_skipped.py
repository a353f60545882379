"""Join the good rows of a stored chunk with those that it left out, once they have been tried again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from memguard.core.arrow import files
from memguard.core.store.chunk import Chunk, kept_places, table_of
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.run import schema


def spliced(call: MapCall, split: Split, stored: Chunk, retried: Chunk, folder: Path) -> Chunk:
    """For the rows of `retried`, which lie within those of `stored`."""
    rows = np.arange(retried.start, retried.stop)
    was_left_out = np.isin(rows, list(stored.skipped))
    is_mended = was_left_out & ~np.isin(rows, list(retried.skipped))
    if not is_mended.any() and (stored.start, stored.stop) == (retried.start, retried.stop):
        return replace(stored, skipped=retried.skipped)
    if stored.returned_none:
        return replace(retried, returned_none=not retried.rows)
    if call.kind == "filter":
        places = split.places(retried.start, retried.stop)
        chosen = places[np.isin(places, kept_places(stored)) | np.isin(places, kept_places(retried))]
        count, features = len(chosen), None
        file = files.write([pa.table([chosen], files.INDEX_SCHEMA.names)], files.INDEX_SCHEMA, folder)
    else:
        features = schema.promote(call, split, [chunk for chunk in (stored, retried) if chunk.rows])
        first = retried.start - stored.start - sum(row < retried.start for row in stored.skipped)
        sources = is_mended[is_mended | ~was_left_out]
        count = len(sources)
        runs = _runs(sources, [table_of(stored).slice(first), table_of(retried) if retried.rows else None])
        file = files.write(files.recast(runs, features), features.arrow_schema, folder)
    return replace(
        retried, rows=count, features=features, file=file if count else None, size=file.stat().st_size
    )


def _runs(is_mended: np.ndarray, tables: list[pa.Table | None]) -> Iterator[pa.Table]:
    taken = [0, 0]
    for run in np.split(is_mended, np.flatnonzero(np.diff(is_mended)) + 1):
        if len(run) and (table := tables[source := int(run[0])]) is not None:
            yield from (
                pa.Table.from_batches([batch]) for batch in table.slice(taken[source], len(run)).to_batches()
            )
            taken[source] += len(run)
