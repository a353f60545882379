"""What a feature tells the user: plain frozen data, and the view that draws it."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from memguard.report.parts import Finding, Forecast, Line, Plan, SkippedRow

FORMAT_VERSION = 1


class View(Protocol):
    """Each feature lays out its own report."""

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
            "changes": list(self.changes),
            "notes": list(self._notes),
        }

    def __repr__(self) -> str:
        return self._view.text()

    def _repr_html_(self) -> str:
        return self._view.html()


@dataclass(frozen=True)
class Run:
    """What `last_run()` returns."""

    report: Report = field(repr=False)
    extra_ram: int
    seconds: float
    resumed_rows: int
    skipped: tuple[SkippedRow, ...]


_last_report: Report | None = None


def last_report() -> Report | None:
    """Returns the latest report, of a profile or a run; None before any."""
    return _last_report


def keep(report: Report | None) -> None:
    global _last_report
    _last_report = report
