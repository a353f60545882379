"""What the probes saw pass through the function: plain data for the rules."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from memguard.core.source.fixes import Spot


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
    spot: Spot | None = None  # of `code`, where its source is known
    characters: float = 0  # in its average text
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
    mask_covers_it: bool


@dataclass(frozen=True)
class Returned:
    """What one call of the function handed back, before datasets stored it."""

    split: int
    rows: int  # that it was given
    lengths: dict[str, int]  # of each column, in a batched map
    widths: dict[str, int]  # the longest row of each column of flat lists
    floats: tuple[str, ...]  # the columns that hold them
    images: dict[str, str]  # column, and its images' mode
    buried_images: tuple[str, ...]  # columns that hold one inside a dict


@dataclass(frozen=True)
class Stored:
    """What datasets made of some rows."""

    features: Any
    rows: int
    growth: dict[str, tuple[float, float]] = field(default_factory=dict)  # an image's bytes, before and after


@dataclass(frozen=True)
class Observations:
    calls: tuple[Seen, ...] = ()
    returned: tuple[Returned, ...] = ()
    stored: Stored | None = None
    columns: tuple[Column, ...] = ()
    rows: int = 0  # in the sample that gave `columns`
    seconds: float = 0  # spent in the function for them
    read: tuple[str, ...] | None = None  # columns that it looked at, where it was handed them all decoded
    boxed_output: tuple[str, float] | None = None  # a column returned as Python floats, and how many a row
    gather_seconds: float = 0  # a row, for reading through a shuffled index
    unstable: dict[str, str] = field(default_factory=dict)  # variable, and why datasets cannot hash it alike

    def of_kind(self, kind: str) -> list[Seen]:
        return [seen for seen in self.calls if seen.kind == kind]
