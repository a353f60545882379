"""A report is what a feature tells the user: plain frozen data, and the view that draws it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Range:
    """A range is a forecast figure."""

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
    """Returns a forecast with no figure, for this reason."""
    return Forecast(unmeasured=dict.fromkeys(FIGURES, why))


@dataclass(frozen=True)
class Plan:
    """A plan has the recommended settings, with code that gives them to plain datasets."""

    batch_size: int | None
    num_proc: int
    writer_batch_size: int | None
    threads: int
    code: str
    _arguments: dict[str, Any] = field(repr=False)

    def map_arguments(self) -> dict[str, Any]:
        """Returns the recommendation, as keyword arguments for plain `Dataset.map`."""
        return dict(self._arguments)


@dataclass(frozen=True)
class Finding:
    """A finding is one cause of a failure, a wrong result or waste, with what to do about it."""

    rule: str
    message: str
    fix: str
    proven: bool = False  # its fix was run on the probe rows, and did what it says


DECODING, WRITING = "decoding the input", "writing the result"
LIBRARY_FUNCTION = "the function, outside your own code"


@dataclass(frozen=True)
class Line:
    """This is one line of the user's code. Decoding and writing are lines too, with no file."""

    file: str
    line: int
    code: str
    ram: int  # the most that it adds in one batch or write, as written
    seconds: float  # over the whole job


@dataclass(frozen=True)
class SkippedRow:
    """This is a row that `on_error="skip"` left out."""

    row: int
    error: str
    split: str | None = None
    # Its number in the table behind a filtered or shuffled input.
    source_row: int | None = field(default=None, compare=False)
    values: str = field(default="", compare=False)  # a short view, for the first rows that were skipped


@dataclass(frozen=True)
class TorchPeak:
    """Bytes, as `torch.cuda.max_memory_allocated` and `max_memory_reserved` would give them."""

    allocated: int
    reserved: int


class View(Protocol):
    """A view lays out one feature's report."""

    def text(self) -> str: ...

    def html(self) -> str: ...


@dataclass(frozen=True, repr=False, kw_only=True)
class Report:
    verdict: str  # as written: "fits", "tight", "too_big", "fails" or "unknown"
    as_written: Forecast
    tuned: Forecast
    plan: Plan
    findings: tuple[Finding, ...] = ()
    changes: tuple[str, ...] = ()
    rewrite: str | None = None  # one cell to paste in place of the user's, with every proven fix
    lines: tuple[Line, ...] = ()  # the function's costliest lines
    torch_peak: TorchPeak | None = None  # of a preflight for a GPU
    _summary: str
    _free_ram: int
    _notes: tuple[str, ...] = ()
    _view: View

    def to_dict(self) -> dict[str, Any]:
        """Returns the report as plain JSON values."""
        plan = {name: value for name, value in asdict(self.plan).items() if not name.startswith("_")}
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "summary": self._summary,
            "free_ram": self._free_ram,
            "as_written": asdict(self.as_written),
            "tuned": asdict(self.tuned),
            "plan": {**plan, "map_arguments": self.plan.map_arguments()},
            "findings": [asdict(finding) for finding in self.findings],
            "rewrite": self.rewrite,
            "lines": [asdict(line) for line in self.lines],
            "torch_peak": self.torch_peak and asdict(self.torch_peak),
            "changes": list(self.changes),
            "notes": list(self._notes),
        }

    def __repr__(self) -> str:
        return self._view.text()

    def _repr_html_(self) -> str:
        return self._view.html()


@dataclass(frozen=True)
class Run:
    """A run is what `last_run()` returns."""

    report: Report = field(repr=False)
    extra_ram: int
    seconds: float
    resumed_rows: int
    skipped: tuple[SkippedRow, ...]
    name: str  # the call's `desc`; or else its method, function and line


_last_report: Report | None = None


def last_report() -> Report | None:
    """Returns the latest report, of a profile or a run; None before any."""
    return _last_report


def keep(report: Report | None) -> None:
    global _last_report
    _last_report = report
