"""The notebook's display: widgets while the call runs, then HTML that a saved notebook keeps."""

from __future__ import annotations

import time
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from memguard.notebook.sliders import what_if
from memguard.notebook.timeline import Timeline
from memguard.records.events import Progress
from memguard.reporting import markup
from memguard.reporting.assess import Assessment
from memguard.reporting.display import Display
from memguard.reporting.html import actual_figures, report_html
from memguard.reporting.text import report_text
from memguard.units import count_text, size_text

_REDRAW_SECONDS = 0.4  # often enough to look live, without flooding the front end
_WORTH_PLOTS_SECONDS = 30  # they take most of a second, with matplotlib's import
_MOST_EVENTS = 8  # while live, so that the panel keeps its height; the final report has them all


class _Live:
    def __init__(self, progress: Progress) -> None:
        self._bars = [
            widgets.FloatProgress(max=1, layout={"width": "28%", "flex": "none"}) for _ in progress.splits
        ]
        self._texts = [widgets.HTML() for _ in progress.splits]
        self._charts = widgets.HTML()
        rows = [widgets.HBox(pair, layout={"align_items": "center"}) for pair in zip(self._bars, self._texts)]
        self.box = widgets.VBox([*rows, self._charts], layout={"padding": "0 0 0 14px", "max_width": "60em"})

    def draw(self, progress: Progress, charts: str, events: list[str]) -> None:
        for bar, text, split in zip(self._bars, self._texts, progress.splits):
            bar.value = split.done / split.total if split.total else 1
            name = "" if split.name is None else f"{split.name}: "
            text.value = markup.frame(
                markup.line(f"{name}{split.done:,} of {split.total:,} · {progress.speed_text(split)}")
            )
        work = f"{count_text(progress.workers, 'worker')} · {size_text(progress.written)} written · Interrupt stops the run"
        self._charts.value = markup.frame(
            charts + markup.line(work, markup.QUIET) + markup.lines(events[-_MOST_EVENTS:])
        )


class Panel(Display):
    """Shows one call in a notebook: its stages, its report, its progress and its outcome."""

    def __init__(self) -> None:
        super().__init__()
        self._summary: Any = None  # a handle, so that the saved notebook has its last state
        self._live: _Live | None = None
        self._live_handle: Any = None
        self._last: Progress | None = None
        self._ram, self._gpu = Timeline("RAM"), Timeline("GPU")
        self._events: list[str] = []
        self._drawn_at = 0.0

    def _show(self, text: str, html: str) -> None:
        bundle = {"text/plain": text, "text/html": html}
        if self._summary is None:
            self._summary = display(bundle, raw=True, display_id=True)
        else:
            self._summary.update(bundle, raw=True)

    def stage(self, text: str) -> None:
        texts = [*self._events, f"memguard: {text}…"]
        self._show("\n".join(texts), markup.frame(markup.lines(texts), markup.GREY))

    def report(self, report: Assessment) -> None:
        super().report(report)
        self._events = [event for event in self._events if event not in report.notes]
        if not report.is_done:
            self._show(report_text(report), report_html(report))

    def proving(self) -> None:
        if (report := self.assessment) is not None:
            text = "Trying the fixes on your rows…"
            self._show(f"{report_text(report)}\n{text}", report_html(report, [*self._events, text]))

    def progress(self, progress: Progress) -> None:
        if self.assessment is not None and self.assessment.is_done:
            return
        self._last = progress
        self._record(progress)
        if time.monotonic() - self._drawn_at < _REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        if self._live is None:
            self._live = _Live(progress)
            self._live_handle = _display_widget(self._live.box)
        self._live.draw(progress, self._ram.svg() + self._gpu.svg(), self._events)

    def _record(self, progress: Progress) -> None:
        self._ram.add(progress.seconds, progress.used)
        self._ram.limit = progress.limit
        if progress.gpu_used is not None:
            self._gpu.add(progress.seconds, progress.gpu_used)
        if (report := self.assessment) is not None:
            ram, gpu = report.tuned.extra_ram, report.tuned.gpu
            self._ram.forecast = None if ram is None or progress.remote else progress.baseline + ram.expected
            self._gpu.forecast, self._gpu.limit = None if gpu is None else gpu.expected, report.gpu_limit

    def notice(self, text: str) -> None:
        self._events.append(text)
        self._drawn_at = 0.0

    def finish(self) -> None:
        report, outcome = self.assessment, self.outcome
        if self._live is not None:
            if self._live_handle is not None:
                self._live_handle.update({"text/plain": "", "text/html": ""}, raw=True)
            _close(self._live.box)
        if report is None:
            if self._summary is not None:
                self._show("", "")
            return
        if report.is_brief and outcome:
            line = f"memguard: {outcome}"
            self._show(line, markup.frame(markup.folded(line, report_html(report, self._events))))
            return
        last = self._last
        whole = (
            last is not None and last.done == last.total and not any(split.resumed for split in last.splits)
        )
        html = report_html(
            report,
            self._events,
            outcome,
            actual_figures(last, self._gpu.peak) if last is not None and whole else None,
            self._ram.image() + self._gpu.image(),
            with_plots=last is None or last.seconds > _WORTH_PLOTS_SECONDS or report.verdict != "fits",
        )
        self._show("\n".join([report_text(report), *self._events, *([outcome] if outcome else [])]), html)
        if last is None and report.explorer is not None:  # nothing ran, so the settings are still open
            # Static, since a reopened notebook shows only an error where a widget was.
            title = markup.line("What if, in plain datasets", markup.STRONG)
            title += markup.line(
                "These sliders need a live kernel. In a reopened notebook, run the cell again.", markup.QUIET
            )
            display({"text/html": markup.frame(title, "transparent"), "text/plain": ""}, raw=True)
            _display_widget(what_if(report.explorer))


def _display_widget(widget: Any) -> Any:
    """By hand, since ipywidgets 7 ignores display_id, and both versions save a repr as the widget's text."""
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    return display(
        {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}, raw=True, display_id=True
    )


def _close(widget: Any) -> None:
    for child in (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ):
        if child is not None:
            _close(child)
    widget.close()
