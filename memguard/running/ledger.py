"""Which rows of one split are done, and which of an earlier run's chunks may stand for them."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from memguard.call import Split
from memguard.calling.plain import mixed_none_error
from memguard.store.part import Part
from memguard.store.store import Attempt


class Ledger:
    def __init__(self, split: Split, attempt: Attempt, acceptable: Callable[[Part], bool]) -> None:
        self.split = split
        self.attempt = attempt
        self.parts: list[Part] = []  # in order, never overlapping
        self.done = 0
        self._resumed: set[int] = set()
        self._stateful: set[int] = set()
        self._first_by_none: dict[bool, Part] = {}
        for part in sorted(attempt.stored, key=lambda part: (part.start, -part.stop)):
            follows = not self.parts or part.start >= self.parts[-1].stop
            if follows and part.stop <= split.rows and acceptable(part):
                self._insert(part)
                self._resumed.add(part.start)

    @property
    def resumed_rows(self) -> int:
        return sum(part.stop - part.start for part in self.parts if part.start in self._resumed)

    def skipped(self) -> dict[int, str]:
        return {row: reason for part in self.parts for row, reason in sorted(part.skipped.items())}

    def gaps(self) -> list[tuple[int, int]]:
        stops = [0, *(part.stop for part in self.parts)]
        starts = [*(part.start for part in self.parts), self.split.rows]
        return [(stop, start) for stop, start in zip(stops, starts) if stop < start]

    def add(self, part: Part, *, stateful: bool) -> Part:
        self._check_none(part)
        part = self.attempt.keep(part, reusable=not stateful)
        self._insert(part)
        if stateful:
            self._stateful.add(part.start)
        return part

    def remove(self, part: Part) -> None:
        self.parts.remove(part)
        self.done -= part.stop - part.start
        self._resumed.discard(part.start)
        self._stateful.discard(part.start)
        self.attempt.forget(part)

    def remove_from(self, row: int) -> None:
        """Later parts were made without the state that the function has by `row`."""
        for part in [part for part in self.parts if part.start >= row]:
            self.remove(part)

    def remove_stateful(self) -> None:
        for part in [part for part in self.parts if part.start in self._stateful]:
            self.remove(part)
            if part.file is not None:
                part.file.unlink()

    def _insert(self, part: Part) -> None:
        self._check_none(part)
        bisect.insort(self.parts, part, key=lambda part: part.start)
        self.done += part.stop - part.start

    def _check_none(self, part: Part) -> None:
        if part.returned_none or part.features is not None:
            self._first_by_none.setdefault(part.returned_none, part)
        if len(self._first_by_none) == 2:
            without, with_values = self._first_by_none[True], self._first_by_none[False]
            raise mixed_none_error(*(self.split.describe(p.start, p.stop) for p in (without, with_values)))
