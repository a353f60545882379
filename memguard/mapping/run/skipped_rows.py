"""List the rows that `on_error="skip"` leaves out, stop if nearly all fail, and put them back once they pass."""

from __future__ import annotations

import pickle
import reprlib
from collections.abc import Iterator, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from memguard.core.arrow import files
from memguard.core.arrow.streams import PICKLED
from memguard.core.errors import MemGuardError
from memguard.core.store.chunk import Chunk, kept_places, table_of
from memguard.core.units import count_text
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.run import reuse, schema
from memguard.mapping.run.context import Context
from memguard.mapping.run.done_rows import DoneRows
from memguard.report.report import SkippedRow

# When nearly all rows fail, the function is at fault. The bad rows may merely come first, so a share is tried.
_NEARLY_ALL, _TRIED_SHARE = 0.9, 0.2
_FEWEST_TRIED, _MOST_TRIED_AS_WRITTEN = 200, 2000
_FEWEST_BATCHES = 3  # the first two may fail by chance
_MOST_PREVIEWS = 100  # in one split
_MOST_COLUMNS, _MOST_ITEMS = 8, 3  # in one preview
_REPR = reprlib.Repr()
_REPR.maxstring = 70  # enough for most paths


def listed(done_rows: DoneRows) -> Iterator[SkippedRow]:
    split = done_rows.split
    for at, (row, reason) in enumerate(done_rows.skipped().items()):
        values = _preview(split.dataset, row) if at < _MOST_PREVIEWS else ""
        yield SkippedRow(row, reason, split.name, split.source_row(row), values)


def as_changes(skipped: Sized) -> list[str]:
    text = f"{count_text(len(skipped), 'row')} failed, and {'was' if len(skipped) == 1 else 'were'} left out."
    return [text] if len(skipped) else []


def stop_if_nearly_all_fail(context: Context, done_rows: DoneRows, new: list[Chunk]) -> None:
    """Raises once a fair share of a split has been tried in vain. A stream is judged over all its segments."""
    if context.call.stream is not None or not any(chunk.skipped for chunk in new):
        return
    done, split = done_rows.done, done_rows.split
    skipped = sum(len(chunk.skipped) for chunk in done_rows.chunks)
    fair_share, fewest = _TRIED_SHARE * split.rows, _FEWEST_TRIED
    if not context.policy.is_pure:
        fair_share = min(fair_share, _MOST_TRIED_AS_WRITTEN)
        if context.call.batched:  # it may not be called again, so it loses a whole batch to one bad row
            fewest = max(fewest, _FEWEST_BATCHES * new[0].batch_size)
    if done >= min(split.rows, max(fewest, fair_share)) and is_nearly_all(skipped, done):
        row, reason = next(iter(done_rows.skipped().items()))
        raise nearly_all_failed(skipped, done, split.describe(row, row + 1), reason)


def is_nearly_all(skipped: int, done: int) -> bool:
    return skipped > max(_NEARLY_ALL * done, 1)


def nearly_all_failed(skipped: int, done: int, first: str, reason: str) -> MemGuardError:
    return MemGuardError(
        f"{skipped:,} of {done:,} rows failed, so the fault is hardly in the rows. The first was {first}: {reason}."
    )


def spliced(call: MapCall, split: Split, stored: Chunk, retried: Chunk, folder: Path) -> Chunk:
    """Joins the good rows of `stored` with those that were tried again, over the range of `retried`."""
    retried = replace(retried, **reuse.reads_and_writes([stored, retried]))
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


def _preview(dataset: Dataset, row: int) -> str:
    """Returns a short view of one row, with nothing decoded."""
    table = dataset.with_format("arrow")[row]
    if table.column_names == [PICKLED]:
        return _REPR.repr(pickle.loads(table[PICKLED][0].as_py()))
    shown = [f"{name}={_short(table[name][0])}" for name in table.column_names[:_MOST_COLUMNS]]
    return _listing(shown, table.num_columns)


def _short(value: Any) -> str:
    if isinstance(value, pa.ExtensionScalar) and value.is_valid:
        return _short(value.value)
    if isinstance(value, pa.StructScalar) and value.is_valid:
        return "{" + ", ".join(f"{name}: {_short(value[name])}" for name in list(value)[:_MOST_ITEMS]) + "}"
    if isinstance(value, pa.ListScalar) and value.is_valid:
        items = [_short(item) for item in value.values[:_MOST_ITEMS]]
        return f"[{_listing(items, len(value))}]"
    try:
        return _REPR.repr(value.as_py())
    except (ValueError, OverflowError, pa.ArrowException):  # that may be the very reason why the row failed
        return f"an unreadable {value.type}"


def _listing(shown: list[str], count: int) -> str:
    return ", ".join(shown if len(shown) == count else [*shown, "…"])
