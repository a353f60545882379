"""Describe what a call shows while it works. The terminal and the notebook each draw it their own way."""

from __future__ import annotations

from dataclasses import dataclass, field

from memguard.core.units import duration_text, rough_duration_text


@dataclass
class SplitProgress:
    name: str | None
    total: int
    done: int = 0
    resumed: int = 0
    seconds: float = 0.0  # spent on this split
    is_open: bool = False  # a stream that has not ended, so `total` is only the rows read so far

    @property
    def count_text(self) -> str:
        return f"{self.done:,} so far" if self.is_open else f"{self.done:,} of {self.total:,}"

    @property
    def rows_per_second(self) -> float | None:
        return (
            (self.done - self.resumed) / self.seconds if self.done > self.resumed and self.seconds else None
        )


@dataclass
class Progress:
    splits: list[SplitProgress] = field(default_factory=list)
    seconds: float = 0.0
    baseline: int = 0  # RAM in use before the call
    used: int = 0
    peak: int = 0
    limit: int = 0
    written: int = 0  # bytes on disk
    gpu_used: int | None = None
    workers: int = 0
    remote: bool = False  # the workers are on a cluster, and their memory is not in these figures

    @property
    def done(self) -> int:
        return sum(split.done for split in self.splits)

    @property
    def total(self) -> int:
        return sum(split.total for split in self.splits)

    @property
    def is_open(self) -> bool:
        return any(split.is_open for split in self.splits)

    @property
    def rows_text(self) -> str:
        return f"{self.done:,} rows" if self.is_open else f"{self.done:,} of {self.total:,} rows"

    def speed_text(self, split: SplitProgress) -> str:
        """Says how fast a split goes. A split that has yet to start is timed by the one before it."""
        rate = split.rows_per_second
        if split.is_open:
            return "starting" if rate is None else _rate_text(rate)
        if split.done >= split.total:
            return "reused" if rate is None else f"{_rate_text(rate)} · took {duration_text(split.seconds)}"
        if rate is not None:
            return f"{_rate_text(rate)} · {duration_text((split.total - split.done) / rate)} left"
        rate = next((other.rows_per_second for other in self.splits if other.rows_per_second), None)
        return (
            "starting" if rate is None else f"next · {rough_duration_text((split.total - split.done) / rate)}"
        )


def _rate_text(rate: float) -> str:
    return f"{rate:,.0f} rows/s" if rate >= 10 else f"{rate:.2g} rows/s"


class Listener:
    """Shows nothing. Every method is called from the caller's own thread."""

    def stage(self, text: str) -> None:
        """Says what is going on before there is a report."""

    def progress(self, progress: Progress) -> None:
        """Takes the latest figures, about ten times a second."""

    def notice(self, text: str) -> None:
        """Tells of an event, in plain words."""

    def write(self, text: str) -> None:
        """Passes on the function's own output."""
        print(text, end="", flush=True)
