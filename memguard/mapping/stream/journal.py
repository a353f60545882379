"""Record the finished segments of one stream: this run's, and those that an earlier run left."""

from __future__ import annotations

from dataclasses import replace

import xxhash
from datasets import Features, IterableDataset
from datasets.table import MemoryMappedTable, concat_tables

from memguard.core.arrow import files, streams
from memguard.core.machine.disk import discard
from memguard.core.store.chunk import Chunk
from memguard.core.store.layout import Result
from memguard.core.store.store import Attempt
from memguard.mapping.run import schema
from memguard.mapping.run.reuse import what_changed
from memguard.mapping.stream import output_columns
from memguard.mapping.stream.source import are_unchanged


class Journal:
    """Holds one stream's finished segments, in order."""

    def __init__(self, attempt: Attempt, stream: IterableDataset) -> None:
        self.attempt, self._stream = attempt, stream
        self.chunks: list[Chunk] = []
        self.features: Features | None = None
        self.resumed_rows = 0
        self.was_finished = (attempt.folder / "finished").exists()
        self._stored: dict[int, Chunk] = {}
        for chunk in attempt.stored:
            # A stop must not repeat good rows, but a finished run tries its failed ones again.
            if not (chunk.skipped and self.was_finished) and chunk.start not in self._stored:
                self._stored[chunk.start] = chunk
            else:
                attempt.forget(chunk)

    @property
    def rows_read(self) -> int:
        return self.chunks[-1].stop if self.chunks else 0

    @property
    def next_stored(self) -> Chunk | None:
        return self._stored.get(self.rows_read)

    @property
    def rows_to_next_stored(self) -> float:
        later = (start - self.rows_read for start in self._stored if start > self.rows_read)
        return min(later, default=float("inf"))

    def stored_run(self, identity: str | None) -> list[Chunk]:
        """Returns the stored segments that follow without a gap, as far as they are of this very stream."""
        run: list[Chunk] = []
        if not all(are_unchanged(chunk.source["files"]) for chunk in self.chunks):  # they may still be open
            return run
        while identity and (chunk := self._stored.get(run[-1].stop if run else self.rows_read)):
            if chunk.source["stream"] != identity or not are_unchanged(chunk.source["files"]):
                break
            if what_changed([chunk]):
                break
            run.append(chunk)
        return run

    def reuse(self, chunk: Chunk) -> None:
        self._append(self._stored.pop(chunk.start))
        self.resumed_rows += chunk.stop - chunk.start

    def add(self, chunk: Chunk, *, reusable: bool) -> None:
        self._append(self.attempt.keep(chunk, reusable=reusable))

    def _append(self, chunk: Chunk) -> None:
        if chunk.rows and chunk.features is not None:
            where = f"rows {chunk.start:,} to {chunk.stop - 1:,}"
            self.features = output_columns.joined(self.features or chunk.features, chunk.features, where)
        self.chunks.append(chunk)

    def forget(self, chunk: Chunk) -> None:
        self.attempt.forget(self._stored.pop(chunk.start))

    def forget_the_rest(self) -> None:
        for chunk in list(self._stored.values()):
            self.forget(chunk)

    def start_again(self) -> None:
        self.attempt.retire()
        self.forget_the_rest()
        for chunk in self.chunks:
            self._drop(chunk)
        self.chunks, self.features, self.resumed_rows = [], None, 0

    def _drop(self, chunk: Chunk) -> None:
        self.attempt.forget(chunk)
        if chunk.file is not None and self.attempt.is_private:
            discard(chunk.file)

    def result(self, without_rows: Features) -> Result:
        self.forget_the_rest()
        features = self.features or without_rows
        self.chunks = [self._in_types(chunk, features) for chunk in self.chunks]
        found = [chunk.file for chunk in self.chunks if chunk.file is not None]
        if not found:  # load_from_disk needs a file
            empty = files.write([], features.arrow_schema, self.attempt.scratch)
            found = [empty.replace(self.attempt.folder / "rows.arrow")]
        table = concat_tables([MemoryMappedTable.from_file(str(file)) for file in found])
        fingerprint = xxhash.xxh3_64_hexdigest(repr([file.parts[-2:] for file in found]).encode())
        return streams.like(self._stream, table, features, fingerprint), found

    def _in_types(self, chunk: Chunk, features: Features) -> Chunk:
        """Converts a segment that was written before a later one widened a column."""
        if chunk.file is None or chunk.features is None or schema.same(chunk.features, features):
            return chunk
        rows = files.recast(
            (output_columns.with_all(table, features) for table in files.read_batches(chunk.file)), features
        )
        file = files.write(rows, features.arrow_schema, self.attempt.scratch)
        converted = replace(chunk, file=file, size=file.stat().st_size, features=features)
        converted = self.attempt.keep(converted, reusable=not (self.attempt.folder / "final").exists())
        self._drop(chunk)
        return converted
