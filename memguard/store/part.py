"""A finished range of rows on disk."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from datasets import Features


@dataclass(frozen=True)
class Part:
    """The output of input rows `start` to `stop`."""

    start: int
    stop: int
    window: int  # the batch size that made it
    rows: int = 0
    file: Path | None = None  # None where there are no rows
    size: int = 0
    features: Features | None = None
    returned_none: bool = False
    widened: bool = False  # its values did not fit the types of the rows before it
    skipped: dict[int, str] = field(default_factory=dict)
    borrowed: int = 0  # leading columns that are the input's own, and not in the file
