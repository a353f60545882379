"""Define what a call tells whatever shows it, from its first stage to its outcome."""

from __future__ import annotations

from memguard.core.source.fixes import Rewrite
from memguard.mapping.summary.assess import Assessment
from memguard.report.progress import Listener
from memguard.report.report import Run, SkippedRow


class Display(Listener):
    """Shows nothing. The terminal and the notebook each draw it their own way.

    Its attributes are what it has been told, and are there only to be drawn.
    """

    title = desc = ""
    runs = False  # and does not only profile
    assessment: Assessment | None = None
    ending = ""  # "done", "interrupted" or "failed"
    outcome: str | None = None
    run: Run | None = None

    @property
    def skipped(self) -> tuple[SkippedRow, ...]:
        return () if self.run is None else self.run.skipped

    def named(self, text: str) -> str:
        """Puts the call's `desc` before a text, as datasets does before its bar."""
        return f"{self.desc}: {text}" if self.desc else text

    def begin(self, title: str, desc: str, *, runs: bool) -> None:
        self.title, self.desc, self.runs, self.assessment = title, desc, runs, None

    def report(self, report: Assessment) -> None:
        """Shows the forecast and the plan, before the run starts."""
        self.assessment = report

    def proving(self, report: Assessment) -> None:
        """Says that the fixes in `report` are about to be tried."""

    def end(self, report: Assessment | None, ending: str, outcome: str | None, run: Run | None) -> None:
        self.assessment, self.ending, self.outcome, self.run = report, ending, outcome, run
        self.finish()

    def finish(self) -> None:
        """Draws the last state."""

    def replace_rewrite(self, rewrite: Rewrite) -> None:
        """Shows the rewrite of a later call in the same cell, which has this call's fixes too."""
