"""What a worker must know to treat a segment's rows as their stream's own `map` would."""

from __future__ import annotations

from dataclasses import dataclass

from datasets import Features

KEPT = "(kept)"  # a filter's answer
RESULT = " (result)"  # after the name of an input column, or the writer would force a value into its old type


@dataclass(frozen=True)
class StreamTerms:
    is_filter: bool
    input_columns: tuple[str, ...] | None
    removed: tuple[str, ...]
    features: Features | None  # those that the call names for its result
    format: str | None
    declared: Features | None  # the stream's own
    seen_columns: tuple[str, ...]  # in any row so far; a row that lacks one gets None
    is_whole: bool = False  # the rows in hand are all that the stream has
