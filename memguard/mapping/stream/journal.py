"""The finished segments of one stream: this run's, and those that an earlier run left."""

from __future__ import annotations

from dataclasses import replace

import xxhash
from datasets import Features, IterableDataset
from datasets.table import MemoryMappedTable, concat_tables

from memguard.core.arrow import files, streams
from memguard.core.store.layout import Result
from memguard.core.store.part import Part
from memguard.core.store.store import Attempt
from memguard.mapping.run import schema
from memguard.mapping.run.reuse import has_its_files
from memguard.mapping.stream import columns
from memguard.mapping.stream.opened import are_unchanged


class Journal:
    def __init__(self, attempt: Attempt, stream: IterableDataset) -> None:
        self.attempt, self._stream = attempt, stream
        self.parts: list[Part] = []
        self.features: Features | None = None
        self.resumed_rows = 0
        self.was_finished = (attempt.folder / "finished").exists()
        self._stored: dict[int, Part] = {}
        for part in attempt.stored:
            # A stop must not repeat good rows, but a finished run tries its failed ones again.
            if not (part.skipped and self.was_finished) and part.start not in self._stored:
                self._stored[part.start] = part
            else:
                attempt.forget(part)

    @property
    def rows_read(self) -> int:
        return self.parts[-1].stop if self.parts else 0

    @property
    def next_stored(self) -> Part | None:
        return self._stored.get(self.rows_read)

    @property
    def rows_to_next_stored(self) -> float:
        later = (start - self.rows_read for start in self._stored if start > self.rows_read)
        return min(later, default=float("inf"))

    def stored_run(self, identity: str | None) -> list[Part]:
        """The stored segments that follow without a gap, as far as they are of this very stream."""
        run: list[Part] = []
        if not all(are_unchanged(part.source["files"]) for part in self.parts):  # they may still be open
            return run
        while identity and (part := self._stored.get(run[-1].stop if run else self.rows_read)):
            if part.source["stream"] != identity or not are_unchanged(part.source["files"]):
                break
            if not has_its_files(part):
                break
            run.append(part)
        return run

    def reuse(self, part: Part) -> None:
        self._append(self._stored.pop(part.start))
        self.resumed_rows += part.stop - part.start

    def add(self, part: Part, *, reusable: bool) -> None:
        self._append(self.attempt.keep(part, reusable=reusable))

    def _append(self, part: Part) -> None:
        if part.rows and part.features is not None:
            where = f"rows {part.start:,} to {part.stop - 1:,}"
            self.features = columns.joined(self.features or part.features, part.features, where)
        self.parts.append(part)

    def forget(self, part: Part) -> None:
        self.attempt.forget(self._stored.pop(part.start))

    def forget_the_rest(self) -> None:
        for part in list(self._stored.values()):
            self.forget(part)

    def start_again(self) -> None:
        self.attempt.retire()
        self.forget_the_rest()
        for part in self.parts:
            self._drop(part)
        self.parts, self.features, self.resumed_rows = [], None, 0

    def _drop(self, part: Part) -> None:
        self.attempt.forget(part)
        if part.file is not None and self.attempt.is_private:
            part.file.unlink()

    def result(self, without_rows: Features) -> Result:
        self.forget_the_rest()
        features = self.features or without_rows
        self.parts = [self._in_types(part, features) for part in self.parts]
        found = [part.file for part in self.parts if part.file is not None]
        if not found:  # load_from_disk needs a file
            empty = files.write([], features.arrow_schema, self.attempt.scratch)
            found = [empty.replace(self.attempt.folder / "rows.arrow")]
        table = concat_tables([MemoryMappedTable.from_file(str(file)) for file in found])
        fingerprint = xxhash.xxh3_64_hexdigest(repr([file.parts[-2:] for file in found]).encode())
        return streams.like(self._stream, table, features, fingerprint), found

    def _in_types(self, part: Part, features: Features) -> Part:
        """For a segment that was written before a later one widened a column."""
        if part.file is None or part.features is None or schema.same(part.features, features):
            return part
        rows = files.recast(
            (columns.with_all(table, features) for table in files.read_batches(part.file)), features
        )
        file = files.write(rows, features.arrow_schema, self.attempt.scratch)
        converted = replace(part, file=file, size=file.stat().st_size, features=features)
        converted = self.attempt.keep(converted, reusable=not (self.attempt.folder / "final").exists())
        self._drop(part)
        return converted
