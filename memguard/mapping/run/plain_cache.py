"""Ask plain `datasets` what it would call a result, and whether what it has cached is still right."""

from __future__ import annotations

import uuid
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from datasets import Dataset

from memguard.core.arrow import files, internals
from memguard.mapping.call.compare import Dependence, compare_tables
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.call.plain import Caller, Output
from memguard.mapping.function.changes import ChangeWatch
from memguard.mapping.function.digest import capture_function
from memguard.mapping.function.host import Host

_CHECKED_ROWS = 3  # at each place
_STEADY_ROWS = 32


@dataclass(frozen=True)
class PlainEntry:
    """Where `datasets` would cache one split's result."""

    file: Path | None = None  # before any shard's suffix; None where the function could not be hashed in time
    fingerprint: str | None = None
    cached: Dataset | None = None


class CacheReader(Host):
    def __init__(self, call: MapCall, rounding: float, folder: Path) -> None:
        super().__init__(call, folders=(folder,))
        self._rounding, self._folder = rounding, folder

    def look_up(self, number: int) -> PlainEntry:
        split = self.call.splits[number]
        cached, fingerprint, file = internals.if_cached(
            lambda: self.call.run_plain(split, self.call.arguments["num_proc"])
        )
        file = file or split.cache_file
        return PlainEntry(
            Path(file) if file else None,
            fingerprint,
            None if cached is None else internals.unformatted(cached),
        )

    def is_stale(self, number: int, cached: Dataset) -> bool:
        """Whether a few rows now come out otherwise, time and again. A random split is as good as it ever was."""
        split, watch = self.call.splits[number], ChangeWatch(lambda: capture_function(self.call))
        first = range(min(_CHECKED_ROWS, len(split.shards[0])))
        if self.call.batched:  # a few rows may differ for their batch alone
            is_same = self._is_same(split, first, cached)
            spans = [] if is_same else [split.batch_at(0)]
        else:
            starts = np.unique(np.linspace(0, split.rows - len(first), 3).astype(int)).tolist()
            spans = [range(start, start + len(first)) for start in starts]
        differing = next((rows for rows in spans if not self._is_same(split, rows, cached)), None)
        return differing is not None and self._is_steady(split, cached) and not watch.changes()

    def _made(self, split: Split, rows: range, cached: Dataset) -> Output:
        features = cached.features if self.call.kind == "map" else None
        with self.guard():
            caller = Caller(self.call, split, self.cursor)
            return caller.run(rows, len(rows), self._folder / uuid.uuid4().hex, features)

    def _is_steady(self, split: Split, cached: Dataset) -> bool:
        """An unseeded generator changes no variable. Enough rows are compared that even a coin's toss shows."""
        rows = range(min(_STEADY_ROWS, len(split.shards[0])))
        one, other = (self._made(split, rows, cached) for _ in range(2))
        if one.dataset is None or other.dataset is None:
            return one.kept == other.kept
        tables = [one.dataset.data.table]
        return (
            compare_tables(tables, [other.dataset.data.table], self._rounding, tables)[0] is Dependence.NONE
        )

    def _is_same(self, split: Split, rows: range, cached: Dataset) -> bool:
        output = self._made(split, rows, cached)
        if self.call.kind == "filter":
            places = internals.stored_places(cached)
            kept = np.isin(
                split.places(rows.start, rows.stop), np.arange(len(cached)) if places is None else places
            )
            return output.kept == [row for row, is_kept in zip(rows, kept) if is_kept]
        if output.dataset is None or not len(output.dataset):
            return False
        stop = min(rows.start + len(output.dataset), len(cached))
        stored = list(files.batches(cached, rows.start, stop, len(output.dataset)))
        found, _ = compare_tables(stored, [output.dataset.data.table], self._rounding, stored)
        return found in (Dependence.NONE, Dependence.PADDING)
