"""What the probes saw pass through the function: plain data for the rules."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Clips:
    """Audio, as an extractor would read it."""

    shape: tuple[int, ...]  # of the input as a whole; only the count, where clips differ in length
    lengths: tuple[int, ...]  # of the first clips
    is_batch: bool
    is_array: bool  # one array, as against a list that the user built
    dtype: str
    peak: float
    has_nan: bool
    padded_by_hand: bool


@dataclass(frozen=True)
class Seen:
    """One call of a tokenizer, an extractor or a model."""

    kind: str  # "text", "audio", "image" or "model"
    owner: str  # its class
    place: str  # "line 4 (prepare)"
    code: str  # the user's call
    split: int
    row: int  # the first of those being mapped
    arguments: dict[str, Any] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)  # the preprocessor's own
    clips: Clips | None = None
    source_rates: dict[int | None, int] = field(default_factory=dict)  # the rows' true rates, by frames
    # Known only if the call returned:
    width: int = 0  # of its longest sequence
    padding: float = 0  # the share that its mask leaves out
    seconds: float = 0


@dataclass(frozen=True)
class Column:
    """A column of flat sequences that came out all of one length."""

    name: str
    width: int
    item_bytes: int
    padding: float  # the share that lies in constant tails
    filler: float
    mask_covers_it: bool


@dataclass(frozen=True)
class Observations:
    calls: tuple[Seen, ...] = ()
    columns: tuple[Column, ...] = ()
    rows: int = 0  # in the sample that gave `columns`
    seconds: float = 0  # spent in the function for them
    read: tuple[str, ...] | None = None  # columns that it looked at, where it was handed them all decoded
    boxed_output: tuple[str, float] | None = None  # a column returned as Python floats, and how many a row
    gather_seconds: float = 0  # a row, for reading through a shuffled index
    unstable: dict[str, str] = field(default_factory=dict)  # variable, and why datasets cannot hash it alike

    def of_kind(self, kind: str) -> list[Seen]:
        return [seen for seen in self.calls if seen.kind == kind]
