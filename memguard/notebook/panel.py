"""Show a call in a notebook. It is HTML that is redrawn in place, so a saved notebook keeps its last state.

It is drawn from the cell's own thread, since Colab drops updates from others. It holds no widget: one
shows only an error once its kernel is gone, and clicks wait while a cell runs, so Interrupt is the stop button.
"""

from __future__ import annotations

import time
from dataclasses import replace
from html import escape
from typing import Any

from IPython.display import display

from memguard.core.source.fixes import Rewrite
from memguard.core.units import count_text, size_text
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.card import (
    RunView,
    actual_figures,
    report_html,
    report_text,
    run_html,
    skipped_lines,
)
from memguard.mapping.summary.display import Display
from memguard.notebook.timeline import Timeline
from memguard.report import markup
from memguard.report.progress import Progress

_REDRAW_SECONDS = 0.4  # often enough to look live, without flooding the front end
_MOST_EVENTS = 8  # while live, so that the panel keeps its height; the final report has them all
_NO_NEWS = "No news for a while. If the kernel was restarted, run the cell again."


class _Output:
    """This is one output of the cell, which can be replaced."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, text: str, html: str) -> None:
        bundle = {"text/plain": text, "text/html": html}
        if self._handle is not None:
            self._handle.update(bundle, raw=True)
        elif html:
            self._handle = display(bundle, raw=True, display_id=True)


class Panel(Display):
    """Shows one call in a notebook: its stages, its report, its progress and its outcome."""

    def __init__(self) -> None:
        super().__init__()
        self._summary, self._live = _Output(), _Output()  # apart, since a redraw closes what is unfolded
        self._last: Progress | None = None
        self._ram, self._gpu = Timeline("RAM"), Timeline("GPU")
        self._events: list[str] = []
        self._drawn_at, self._began = 0.0, time.monotonic()

    def stage(self, text: str) -> None:
        texts = [*self._events, f"{self.title}: {text}…"]
        self._summary.show("\n".join(texts), markup.frame(markup.lines(texts), markup.GREY))

    def report(self, report: Assessment) -> None:
        super().report(report)
        self._events = [event for event in self._events if event not in report.notes]
        if not report.is_done:
            self._show(report, "running", "Running.", report_text(report))

    def proving(self, report: Assessment) -> None:
        text = "Trying the fixes on your rows…"
        self._live.show("", "")
        self._show(report, "running", text, f"{report_text(report)}\n{text}")

    def _show(self, report: Assessment, state: str, sentence: str, text: str) -> None:
        if not self.runs:
            is_last = state != "running"
            events = [*self._events, *([] if sentence == "Running." else [sentence])]
            return self._summary.show(text, report_html(report, self.title, events, is_final=is_last))
        last, run, actual = self._last, self.run, None
        if last is not None and run is not None and last.done == last.total and not run.resumed_rows:
            actual = actual_figures(run, last.written, self._gpu.peak)
        history = self._ram.image() + self._gpu.image()
        view = RunView(self.title, state, sentence, self._events, self.skipped, actual, history)
        return self._summary.show(text, run_html(report, view))

    def progress(self, progress: Progress) -> None:
        if self.assessment is not None and self.assessment.is_done:
            return
        self._last = progress
        self._record(progress)
        if time.monotonic() - self._drawn_at > _REDRAW_SECONDS:
            self._draw(progress)

    def _draw(self, progress: Progress) -> None:
        self._drawn_at = time.monotonic()
        bars = []
        for split in progress.splits:
            count = f"{'' if split.name is None else f'{split.name}: '}{split.count_text}"
            speed = markup.until_stale(f" · {progress.speed_text(split)}", "")
            bars.append(
                markup.progress_bar(
                    0 if split.is_open else split.done / split.total if split.total else 1,
                    escape(count) + speed,
                )
            )
        work = f"{count_text(progress.workers, 'worker')} · {size_text(progress.written)} written · Interrupt stops the run"
        parts = [*bars, self._ram.svg(), self._gpu.svg(), markup.section(markup.until_stale(work, _NO_NEWS))]
        text = "\n".join([progress.rows_text, *self._events[-_MOST_EVENTS:]])
        self._live.show(
            text, markup.frame("".join(parts) + markup.lines(self._events[-_MOST_EVENTS:]), "transparent")
        )

    def _record(self, progress: Progress) -> None:
        seconds = time.monotonic() - self._began  # with the profile, as the outcome counts it
        self._ram.add(seconds, progress.used)
        self._ram.limit = progress.limit
        if progress.gpu_used is not None:
            self._gpu.add(seconds, progress.gpu_used)
        if (report := self.assessment) is not None:
            ram, gpu = report.tuned.extra_ram, report.tuned.gpu
            self._ram.forecast = None if ram is None or progress.remote else progress.baseline + ram.expected
            self._gpu.forecast, self._gpu.limit = None if gpu is None else gpu.expected, report.gpu_limit

    def notice(self, text: str) -> None:
        """Shows the event at once, since the next row may be the kernel's last."""
        self._events.append(text)
        if self.assessment is None:
            self.stage("Starting")
        elif not self.assessment.is_done:
            self._draw(self._last or Progress())

    def finish(self) -> None:
        self._live.show("", "")
        if (report := self.assessment) is None:
            return self._summary.show("", "")
        outcome = self.outcome or ""
        if self.ending == "interrupted" and self._last is not None:
            outcome += f" It had done {self._last.rows_text}."
        if report.is_brief:
            lines = [*skipped_lines(self.skipped), f"memguard: {self.named(outcome)}"]
        else:
            lines = [self.named(report_text(report)), *self._events, *skipped_lines(self.skipped), outcome]
        text = "\n".join(lines)
        self._show(report, self.ending, outcome, text.rstrip())
        return None

    def replace_rewrite(self, rewrite: Rewrite) -> None:
        if self.assessment is not None and (own := self.assessment.rewrite) is not None:
            self.assessment = replace(
                self.assessment, rewrite=replace(own, cell=rewrite.cell, diff=rewrite.diff)
            )
            self.finish()
