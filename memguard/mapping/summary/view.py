"""Make the public `Report` of a map."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.html import report_html
from memguard.mapping.summary.text import report_text
from memguard.report.report import Report


@dataclass(frozen=True)
class MapView:
    assessment: Assessment

    def text(self) -> str:
        return report_text(self.assessment)

    def html(self) -> str:
        return report_html(self.assessment, with_plots=True)


def report_of(found: Assessment) -> Report:
    return Report(
        verdict=found.verdict,
        as_written=found.as_written,
        tuned=found.tuned,
        plan=found.plan,
        findings=found.findings,
        changes=found.changes,
        rewrite=found.rewrite.cell if found.rewrite else None,
        lines=found.lines,
        _summary=found.headline,
        _free_ram=found.free_ram,
        _notes=found.notes,
        _view=MapView(found),
    )
