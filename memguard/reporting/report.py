"""What a profile or a run tells the user: plain frozen data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from memguard.records.forecast import Finding, Forecast, Line, Plan, SkippedRow
from memguard.reporting.assess import Assessment
from memguard.reporting.html import report_html
from memguard.reporting.text import report_text

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    verdict: str  # as written: "fits", "tight", "too_big", "fails" or "unknown"
    as_written: Forecast
    tuned: Forecast
    plan: Plan
    findings: tuple[Finding, ...]
    changes: tuple[str, ...]
    _assessment: Assessment

    @classmethod
    def of(cls, found: Assessment) -> Report:
        return cls(
            found.verdict, found.as_written, found.tuned, found.plan, found.findings, found.changes, found
        )

    @property
    def rewrite(self) -> str | None:
        """One cell to paste in place of the user's, with every proven fix."""
        return self._assessment.rewrite.cell if self._assessment.rewrite else None

    @property
    def lines(self) -> tuple[Line, ...]:
        """The function's costliest lines."""
        return self._assessment.lines

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        plan = {name: value for name, value in asdict(self.plan).items() if not name.startswith("_")}
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "summary": self._assessment.headline,
            "free_ram": self._assessment.free_ram,
            "as_written": asdict(self.as_written),
            "tuned": asdict(self.tuned),
            "plan": {**plan, "map_arguments": self.plan.map_arguments()},
            "findings": [asdict(finding) for finding in self.findings],
            "rewrite": self.rewrite,
            "lines": [asdict(line) for line in self.lines],
            "changes": list(self.changes),
            "notes": list(self._assessment.notes),
        }

    def __repr__(self) -> str:
        return report_text(self._assessment)

    def _repr_html_(self) -> str:
        return report_html(self._assessment, with_plots=True)


@dataclass(frozen=True)
class Run:
    """What `last_run()` returns."""

    report: Report = field(repr=False)
    extra_ram: int
    seconds: float
    resumed_rows: int
    skipped: tuple[SkippedRow, ...]
