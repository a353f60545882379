"""Show a call in a script or a terminal, as text and a progress bar on stderr."""

from __future__ import annotations

import sys
from typing import Any

from datasets import are_progress_bars_disabled
from tqdm.std import tqdm

from memguard.core.units import count_text, duration_text, size_text
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.card import report_text, skipped_lines
from memguard.mapping.summary.display import Display
from memguard.report.card import advice_text
from memguard.report.progress import Progress
from memguard.report.report import Run


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no background thread in a process that forks


class Console(Display):
    """Prints the report once, then a progress bar, and then the outcome."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._shown: Assessment | None = None

    def report(self, report: Assessment) -> None:
        super().report(report)
        if self._shown is None:  # a run that is planned again tells its own news
            self._shown = report
            if not report.is_brief:
                self.notice(self.named(report_text(report)))

    def progress(self, progress: Progress) -> None:
        if self._shown is not None and self._shown.is_done:
            return
        if self._bar is None:
            self._bar = _Bar(
                total=None if progress.is_open else progress.total,
                initial=progress.done,
                unit=" rows",
                desc=self.desc or "memguard",
                file=sys.stderr,
                miniters=0,
                mininterval=0.1 if sys.stderr.isatty() else 2.0,
                disable=are_progress_bars_disabled(),
            )
        self._bar.set_postfix_str(
            f"RAM {size_text(progress.used)} of {size_text(progress.limit)}", refresh=False
        )
        self._bar.update(progress.done - self._bar.n)

    def notice(self, text: str) -> None:
        _Bar.write(text, file=sys.stderr)

    def write(self, text: str) -> None:
        _Bar.write(text, file=sys.stdout, end="")

    def finish(self) -> None:
        report, outcome = self.assessment, self.outcome
        if self._bar is not None:
            self._bar.close()
        if report is not None and self._shown is not None and not report.is_brief:
            if self._shown.awaits_proof:
                self.notice(advice_text(report.findings, report.rewrite, with_messages=False))
            for change in report.changes:
                if change not in self._shown.changes:
                    self.notice(f"Changed: {change}")
        for text in skipped_lines(self.skipped):
            self.notice(text)
        if outcome:
            outcome = self.named(outcome)
            self.notice(f"memguard: {outcome}" if report is not None and report.is_brief else outcome)


def outcome_text(run: Run, rows: int, rows_out: int, found: Assessment) -> str:
    counts = count_text(rows, "row") + (f" in and {rows_out:,} out," if rows_out != rows else "")
    text = f"Done: {counts} in {duration_text(run.seconds)}, "
    text += f"with a peak of {size_text(run.extra_ram)} more RAM" if run.extra_ram > 0 else "with no more RAM"
    if (
        (ram := run.report.tuned.extra_ram)
        and (seconds := run.report.tuned.seconds)
        and not (run.resumed_rows or found.is_done)
    ):
        when = " after the first chunks" if found.is_corrected else ""
        text += f" (forecast: {duration_text(seconds.expected)}{when}, {size_text(ram.expected)})"
    if run.resumed_rows:
        text += f"; {count_text(run.resumed_rows, 'row')} reused"
    if run.skipped:
        text += f"; {count_text(len(run.skipped), 'row')} skipped, listed in memguard.runs()"
    return text + "."
