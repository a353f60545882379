"""What a profile or a run tells the user: plain frozen data."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from memguard.records.forecast import Finding, Forecast, Plan, SkippedRow
from memguard.units import duration_text, size_text

if TYPE_CHECKING:
    from memguard.reporting.what_if import Explorer

FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class Report:
    verdict: str  # as written: "fits", "tight", "too_big", "fails" or "unknown"
    as_written: Forecast
    tuned: Forecast
    plan: Plan
    findings: tuple[Finding, ...]
    changes: tuple[str, ...]
    _headline: str
    _outlook: str  # the plan, or why there is none, in a sentence
    _notes: tuple[str, ...]
    _free_ram: int
    _has_plan: bool
    _gpu_limit: int | None
    _free_disk: int
    _explorer: Explorer | None = field(compare=False)  # None where nothing was measured

    def to_dict(self) -> dict[str, Any]:
        """Plain JSON values."""
        plan = {name: value for name, value in asdict(self.plan).items() if not name.startswith("_")}
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            "summary": self._headline,
            "free_ram": self._free_ram,
            "as_written": asdict(self.as_written),
            "tuned": asdict(self.tuned),
            "plan": {**plan, "map_arguments": self.plan.map_arguments()},
            "findings": [asdict(finding) for finding in self.findings],
            "changes": list(self.changes),
            "notes": list(self._notes),
        }

    def __repr__(self) -> str:
        lines, written = [self._headline], self.as_written
        if written.seconds and written.disk:
            largest = sorted(written.breakdown.items(), key=lambda item: -item[1])[:3]
            lines.append(
                f"  It would take {duration_text(written.seconds.expected)} and {size_text(written.disk.expected)} "
                f"of disk. RAM: {', '.join(f'{name} {size_text(size)}' for name, size in largest) or 'next to none'}."
            )
        for finding in self.findings:
            lines.append(f"  {finding.rule}: {finding.message}")
            lines.append("    Fix: " + finding.fix.replace("\n", "\n      "))
        lines.append(self._outlook)
        lines += [f"Changed: {change}" for change in self.changes]
        return "\n".join([*lines, *self._notes])

    def _repr_html_(self) -> str:
        from memguard.reporting.html import report_html

        return report_html(self, with_plots=True)


@dataclass(frozen=True)
class Run:
    """What `last_run()` returns."""

    report: Report = field(repr=False)
    extra_ram: int
    seconds: float
    resumed_rows: int
    skipped: tuple[SkippedRow, ...]
