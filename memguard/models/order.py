"""What the kernel asks a sealed child to trace."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.forecast.hollow.cards import Card


@dataclass(frozen=True)
class Resize:
    """Other batches than the code's own."""

    rows: int | None = None
    written_rows: int | None = None  # of the batches that are meant
    has_loader: bool = False
    trains: bool = False  # then a Trainer's evaluation keeps its own size


@dataclass(frozen=True)
class Order:
    card: Card | None
    text: str | None = None  # in place of the job's own
    resize: Resize = Resize()
