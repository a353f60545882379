"""The work that goes to a worker, and what comes back."""

from __future__ import annotations

from dataclasses import dataclass, field

from datasets import Features

from memguard.records.failure import Failure
from memguard.store.part import Part


@dataclass(frozen=True)
class Task:
    split: int
    start: int
    stop: int
    window: int
    features: Features | None = None  # the types to write; None infers them for each window
    skip: dict[int, str] = field(default_factory=dict)
    recast: Part | None = None  # convert this part instead of calling the function
    sort_by: str | None = None  # batch the rows by the size of this column
    borrowed: int = 0  # leading columns that the function is expected to leave alone
    # What recovery knows about these rows:
    unpinned: bool = False
    alone: bool = False
    strikes: int = 0
    shrunk: bool = False
    inquiry: Failure | None = None  # find the rows to blame for this, instead of running

    @property
    def rows(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class Outcome:
    parts: list[Part]
    changed: dict[str, str]  # label and name of each variable that the function has changed
    check_seconds: float
