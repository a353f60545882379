"""Which rows of one split are done, and by which parts."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import numpy as np

from memguard.core.process.transcript import Said
from memguard.core.store.part import Part
from memguard.core.store.store import Attempt
from memguard.mapping.call.map_call import Split
from memguard.mapping.call.shapes import mixed_none_error


class DoneRows:
    def __init__(self, split: Split, attempt: Attempt) -> None:
        self.split = split
        self.attempt = attempt
        self.parts: list[Part] = []  # in order, never overlapping
        self.salvage: list[Part] = []  # stored parts that left rows out. Only those rows are called again
        self.done = 0
        self._resumed: dict[str, int] = {}  # by a part's name: its rows that come from an earlier run
        self._said: list[Said] = []  # by the rows of parts that may yet be thrown away
        self.heard = 0  # what the rows before this one said has been passed on
        self._first_by_none: dict[bool, Part] = {}

    def adopt(self, acceptable: Callable[[Part], bool]) -> None:
        """Take up an earlier run's parts."""
        for part in sorted(self.attempt.stored, key=lambda part: (part.start, -part.stop)):
            follows = not self.parts or part.start >= self.parts[-1].stop
            if follows and part.stop <= self.split.shards[-1].stop and acceptable(part):
                self._insert(part)
                self._resumed[part.name] = part.stop - part.start

    def take_up(self, part: Part, name: str) -> None:
        """For a whole shard that is in the cache of datasets."""
        self.remove_if(lambda other: part.start <= other.start < part.stop)
        self._insert(replace(part, name=name))
        self._resumed[name] = part.stop - part.start

    def parts_in(self, shard: range) -> list[Part]:
        return [part for part in self.parts if part.start in shard]

    def note_said(self, said: list[Said], parts: list[Part]) -> None:
        """Rows outside `parts` will be called again, and say it again."""
        self._said += [
            each
            for each in said
            if each.row >= self.heard and any(p.start <= each.row < p.stop for p in parts)
        ]

    def take_said(self, *, past_gaps: bool = False) -> list[Said]:
        """In the order of the rows, as far as every earlier row is done."""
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

    def reusable_rows(self) -> int:
        """Before the run: the rows of the parts that it took up, and the good rows of the salvage."""
        reusable = np.zeros(self.split.shards[-1].stop if self.salvage else 0, bool)
        for part in sorted(self.salvage, key=lambda part: -len(part.skipped)):
            reusable[part.start : part.stop], reusable[list(part.skipped)] = True, False
        return self.resumed_rows + sum(int(reusable[start:stop].sum()) for start, stop in self.gaps())

    def resumed_parts(self) -> list[Part]:
        return [part for part in self.parts if part.name in self._resumed]

    def skipped(self) -> dict[int, str]:
        return {row: reason for part in self.parts for row, reason in sorted(part.skipped.items())}

    def gaps(self) -> list[tuple[int, int]]:
        """No gap crosses from one shard to the next."""
        stops = [0, *(part.stop for part in self.parts)]
        starts = [*(part.start for part in self.parts), self.split.shards[-1].stop]
        between = [(stop, start) for stop, start in zip(stops, starts) if stop < start]
        cut = [(max(a, shard.start), min(b, shard.stop)) for a, b in between for shard in self.split.shards]
        return [(start, stop) for start, stop in cut if start < stop]

    def salvage_at(self, row: int) -> Part | None:
        holding = (part for part in self.salvage if part.start <= row < part.stop)
        return min(holding, key=lambda part: len(part.skipped), default=None)

    def add(self, part: Part, *, reusable: bool = True, resumed_rows: int = 0) -> Part:
        self._check_none(part)
        if not part.name:
            part = self.attempt.keep(part, reusable=reusable)
        self._insert(part)
        if resumed_rows:
            self._resumed[part.name] = resumed_rows
        return part

    def merge(self, parts: list[Part], whole: Part) -> None:
        """Put one part in the place of several."""
        resumed = sum(self._resumed.get(part.name, 0) for part in parts)
        self.add(whole, resumed_rows=resumed)
        said = self._said
        self.remove_if(lambda part: any(part is old for old in parts))
        self._said = said

    def remove_if(self, condition: Callable[[Part], bool]) -> None:
        removed = [part for part in self.parts if condition(part)]
        names, is_private = {part.name for part in removed}, bool(removed) and self.attempt.is_private
        self.parts = [part for part in self.parts if part.name not in names]
        self._first_by_none = {
            key: part for key, part in self._first_by_none.items() if part.name not in names
        }
        for part in removed:
            self.done -= part.stop - part.start
            self._resumed.pop(part.name, None)
            self.attempt.forget(part)
            self._said = [each for each in self._said if not part.start <= each.row < part.stop]
            if is_private and part.file is not None and part.file.parent == self.attempt.folder:
                with suppress(PermissionError):  # Windows, while it is still mapped
                    part.file.unlink()

    def remove_made_from(self, row: int) -> None:
        """Of this run's own parts, which were all made by sealed workers."""
        self.remove_if(lambda part: part.stop > row and part.name not in self._resumed)

    def remove_resumed_from(self, row: int) -> None:
        """They were made without the state that the function has by `row`."""
        self.remove_if(lambda part: part.start >= row and part.name in self._resumed)
        self.salvage = []

    def remove_all(self) -> None:
        self.remove_if(lambda _: True)
        self.salvage = []
        for part in self.attempt.stored:
            self.attempt.forget(part)

    def _insert(self, part: Part) -> None:
        self._check_none(part)
        if part.returned_none or part.features is not None:
            self._first_by_none.setdefault(part.returned_none, part)
        bisect.insort(self.parts, part, key=lambda part: part.start)
        self.done += part.stop - part.start

    def _check_none(self, part: Part) -> None:
        other = self._first_by_none.get(not part.returned_none)
        if other is not None and (part.returned_none or part.features is not None):
            pair = (part, other) if part.returned_none else (other, part)
            raise mixed_none_error(*(self.split.describe(p.start, p.stop) for p in pair))
