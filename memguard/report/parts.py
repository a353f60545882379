"""The parts of a report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Range:
    low: float
    expected: float
    high: float


@dataclass(frozen=True)
class Forecast:
    """Bytes and seconds. A figure that was not measured is None, and `unmeasured` says why."""

    extra_ram: Range | None = None
    gpu: Range | None = None
    seconds: Range | None = None
    disk: Range | None = None
    breakdown: dict[str, int] = field(default_factory=dict)  # sums to extra_ram.expected
    unmeasured: dict[str, str] = field(default_factory=dict)


FIGURES = ("extra_ram", "gpu", "seconds", "disk")


def unmeasured(why: str) -> Forecast:
    return Forecast(unmeasured=dict.fromkeys(FIGURES, why))


@dataclass(frozen=True)
class Plan:
    batch_size: int | None
    num_proc: int
    writer_batch_size: int | None
    threads: int
    code: str
    _arguments: dict[str, Any] = field(repr=False)

    def map_arguments(self) -> dict[str, Any]:
        """The recommendation, as keyword arguments for plain `Dataset.map`."""
        return dict(self._arguments)


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    fix: str
    proven: bool = False  # its fix was run on the probe rows, and did what it says


DECODING, WRITING = "decoding the input", "writing the result"
LIBRARY_FUNCTION = "the function, outside your own code"


@dataclass(frozen=True)
class Line:
    """One line of the user's code. Decoding and writing are lines too, with no file."""

    file: str
    line: int
    code: str
    ram: int  # the most that it adds in one batch or write, as written
    seconds: float  # over the whole job


@dataclass(frozen=True)
class SkippedRow:
    row: int
    error: str
    split: str | None = None
    source_row: int | None = field(
        default=None, compare=False
    )  # in the table behind a filtered or shuffled input
    values: str = field(default="", compare=False)  # a short view, for the first rows that were skipped
