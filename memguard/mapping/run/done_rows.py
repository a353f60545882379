"""Record which rows of one split are done, and by which chunks."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from memguard.core.process.transcript import Said
from memguard.core.store.chunk import Chunk
from memguard.core.store.store import Attempt
from memguard.mapping.call.map_call import Split
from memguard.mapping.call.shapes import mixed_none_error


class DoneRows:
    """Holds one split's finished chunks, and what their rows printed."""

    def __init__(self, split: Split, attempt: Attempt) -> None:
        self.split = split
        self.attempt = attempt
        self.chunks: list[Chunk] = []  # in order, never overlapping
        self.retried: list[Chunk] = []  # stored chunks that left rows out. Only those rows are called again
        self.done = 0
        self._resumed: dict[str, int] = {}  # by a chunk's name: its rows that come from an earlier run
        self._said: list[Said] = []  # by the rows of chunks that may yet be thrown away
        self.heard = 0  # what the rows before this one said has been passed on
        self._first_by_none: dict[bool, Chunk] = {}

    def adopt(self, acceptable: Callable[[Chunk], bool]) -> None:
        """Takes up an earlier run's chunks."""
        for chunk in sorted(self.attempt.stored, key=lambda chunk: (chunk.start, -chunk.stop)):
            follows = not self.chunks or chunk.start >= self.chunks[-1].stop
            if follows and chunk.stop <= self.split.shards[-1].stop and acceptable(chunk):
                self._insert(chunk)
                self._resumed[chunk.name] = chunk.stop - chunk.start

    def take_up(self, chunk: Chunk, name: str) -> None:
        """Takes up a whole shard that is in the cache of datasets."""
        self.remove_if(lambda other: chunk.start <= other.start < chunk.stop)
        self._insert(replace(chunk, name=name))
        self._resumed[name] = chunk.stop - chunk.start

    def chunks_in(self, shard: range) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.start in shard]

    def note_said(self, said: list[Said], chunks: list[Chunk]) -> None:
        """Keeps what the rows of `chunks` printed. Any other row will be called again, and print it again."""
        self._said += [
            each
            for each in said
            if each.row >= self.heard and any(p.start <= each.row < p.stop for p in chunks)
        ]

    def take_said(self, *, past_gaps: bool = False) -> list[Said]:
        """Returns what was printed, in the order of the rows, as far as every earlier row is done."""
        if not self._said:
            return []
        until = self.split.shards[-1].stop if past_gaps or not (gaps := self.gaps()) else gaps[0][0]
        due = sorted((each for each in self._said if each.row < until), key=lambda each: each.row)
        self._said = [each for each in self._said if each.row >= until]
        self.heard = max(self.heard, until if due else 0)
        return due

    @property
    def resumed_rows(self) -> int:
        return sum(self._resumed.values())

    @property
    def returned_none(self) -> bool:
        return any(chunk.returned_none for chunk in self.chunks)

    def reusable_rows(self) -> int:
        """Counts, before the run, the rows of the chunks taken up, and the good rows of those to be retried."""
        reusable = np.zeros(self.split.shards[-1].stop if self.retried else 0, bool)
        for chunk in sorted(self.retried, key=lambda chunk: -len(chunk.skipped)):
            reusable[chunk.start : chunk.stop], reusable[list(chunk.skipped)] = True, False
        return self.resumed_rows + sum(int(reusable[start:stop].sum()) for start, stop in self.gaps())

    def resumed_chunks(self) -> list[Chunk]:
        return [chunk for chunk in self.chunks if chunk.name in self._resumed]

    def skipped(self) -> dict[int, str]:
        return {row: reason for chunk in self.chunks for row, reason in sorted(chunk.skipped.items())}

    def gaps(self) -> list[tuple[int, int]]:
        """Returns the ranges that are still to do. None crosses from one shard to the next."""
        stops = [0, *(chunk.stop for chunk in self.chunks)]
        starts = [*(chunk.start for chunk in self.chunks), self.split.shards[-1].stop]
        between = [(stop, start) for stop, start in zip(stops, starts) if stop < start]
        cut = [(max(a, shard.start), min(b, shard.stop)) for a, b in between for shard in self.split.shards]
        return [(start, stop) for start, stop in cut if start < stop]

    def retried_at(self, row: int) -> Chunk | None:
        holding = (chunk for chunk in self.retried if chunk.start <= row < chunk.stop)
        return min(holding, key=lambda chunk: len(chunk.skipped), default=None)

    def add(self, chunk: Chunk, *, reusable: bool = True, resumed_rows: int = 0) -> Chunk:
        self._check_none(chunk)
        if not chunk.name:
            chunk = self.attempt.keep(chunk, reusable=reusable)
        self._insert(chunk)
        if resumed_rows:
            self._resumed[chunk.name] = resumed_rows
        return chunk

    def merge(self, chunks: list[Chunk], whole: Chunk) -> None:
        """Puts one chunk in the place of several."""
        resumed = sum(self._resumed.get(chunk.name, 0) for chunk in chunks)
        self.add(whole, resumed_rows=resumed)
        said = self._said
        self.remove_if(lambda chunk: any(chunk is old for old in chunks))
        self._said = said

    def remove_if(self, condition: Callable[[Chunk], bool]) -> None:
        removed = [chunk for chunk in self.chunks if condition(chunk)]
        names, is_private = {chunk.name for chunk in removed}, bool(removed) and self.attempt.is_private
        self.chunks = [chunk for chunk in self.chunks if chunk.name not in names]
        self._first_by_none = {
            key: chunk for key, chunk in self._first_by_none.items() if chunk.name not in names
        }
        for chunk in removed:
            self.done -= chunk.stop - chunk.start
            self._resumed.pop(chunk.name, None)
            self.attempt.forget(chunk)
            self._said = [each for each in self._said if not chunk.start <= each.row < chunk.stop]
            if is_private and chunk.file is not None and chunk.file.parent == self.attempt.folder:
                with suppress(PermissionError):  # Windows, while it is still mapped
                    chunk.file.unlink()

    def remove_made_from(self, row: int) -> None:
        """Removes this run's own chunks from `row` on. They were all made by sealed workers."""
        self.remove_if(lambda chunk: chunk.stop > row and chunk.name not in self._resumed)

    def remove_resumed_from(self, row: int) -> None:
        """Removes an earlier run's chunks from `row` on, which were made without the function's present state."""
        self.remove_if(lambda chunk: chunk.start >= row and chunk.name in self._resumed)
        self.retried = []

    def remove_all(self) -> None:
        self.remove_if(lambda _: True)
        self.retried = []
        for chunk in self.attempt.stored:
            self.attempt.forget(chunk)

    def _insert(self, chunk: Chunk) -> None:
        self._check_none(chunk)
        if chunk.returned_none or chunk.features is not None:
            self._first_by_none.setdefault(chunk.returned_none, chunk)
        bisect.insort(self.chunks, chunk, key=lambda chunk: chunk.start)
        self.done += chunk.stop - chunk.start

    def _check_none(self, chunk: Chunk) -> None:
        other = self._first_by_none.get(not chunk.returned_none)
        if other is not None and (chunk.returned_none or chunk.features is not None):
            pair = (chunk, other) if chunk.returned_none else (other, chunk)
            raise mixed_none_error(*(self.split.describe(p.start, p.stop) for p in pair))
