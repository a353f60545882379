"""What a call tells whatever shows it, from its first stage to its outcome."""

from __future__ import annotations

from memguard.mapping.summary.assess import Assessment
from memguard.report.progress import Listener
from memguard.report.report import SkippedRow


class Display(Listener):
    """Shows nothing. The terminal and the notebook each draw it their own way.

    Its attributes are what it has been told, and are there only to be drawn.
    """

    title = ""
    runs = False  # and does not only profile
    assessment: Assessment | None = None
    ending = ""  # "done", "interrupted" or "failed"
    outcome: str | None = None
    skipped: tuple[SkippedRow, ...] = ()

    def begin(self, title: str, *, runs: bool) -> None:
        self.title, self.runs, self.assessment = title, runs, None

    def report(self, report: Assessment) -> None:
        """Shows the forecast and the plan, before the run starts."""
        self.assessment = report

    def proving(self, report: Assessment) -> None:
        """Says that the fixes in `report` are about to be tried."""

    def end(
        self, report: Assessment | None, ending: str, outcome: str | None, skipped: tuple[SkippedRow, ...]
    ) -> None:
        self.assessment, self.ending, self.outcome, self.skipped = report, ending, outcome, skipped
        self.finish()

    def finish(self) -> None:
        """Draws the last state."""
