"""The notebook's display: widgets while the call runs, then HTML that a saved notebook keeps."""

from __future__ import annotations

import time
from html import escape
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from memguard.display import Display, Progress
from memguard.notebook.markup import lines_html, report_html
from memguard.report import Report
from memguard.units import count_text, size_text

_REDRAW_SECONDS = 0.25


class _Meter:
    def __init__(self, name: str) -> None:
        self._bar = widgets.FloatProgress(min=0, max=1, layout=widgets.Layout(width="38%", flex="none"))
        self._text = widgets.HTML()
        label = widgets.HTML(escape(name), layout=widgets.Layout(width="6em", flex="none", overflow="hidden"))
        self.row = widgets.HBox([label, self._bar, self._text])

    def show(self, value: float, most: float, text: str) -> None:
        self._bar.value = min(value / most, 1.0) if most else 1.0
        self._text.value = escape(text)


class Panel(Display):
    def __init__(self) -> None:
        super().__init__()
        self._summary: Any = None  # a handle, so that the saved notebook has its last state
        self._live: Any = None
        self._box: Any = None
        self._meters: list[_Meter] = []
        self._events: list[str] = []
        self._log: Any = None
        self._drawn_at = 0.0

    def _show(self, text: str, html: str) -> None:
        bundle = {"text/plain": text, "text/html": html}
        if self._summary is None:
            self._summary = display(bundle, raw=True, display_id=True)
        else:
            self._summary.update(bundle, raw=True)

    def stage(self, text: str) -> None:
        lines = [*self._events, f"memguard: {text}…"]
        self._show("\n".join(lines), lines_html(lines))

    def report(self, report: Report) -> None:
        self._events = [event for event in self._events if event not in report._notes]
        self._show(repr(report), report_html(report))

    def progress(self, progress: Progress) -> None:
        if time.monotonic() - self._drawn_at < _REDRAW_SECONDS and progress.done < progress.total:
            return
        self._drawn_at = time.monotonic()
        if self._box is None:
            self._open(progress)
        for meter, split in zip(self._meters, progress.splits):
            left = f" · {progress.time_left()}" if 0 < split.done < split.total else ""
            meter.show(split.done, split.total, f"{split.done:,} of {split.total:,}{left}")
        memory = f"{size_text(progress.used)} of {size_text(progress.limit)} · {count_text(progress.workers, 'worker')}"
        self._meters[-1].show(progress.used, progress.limit, memory)

    def _open(self, progress: Progress) -> None:
        self._meters = [_Meter(split.name or "Rows") for split in progress.splits] + [_Meter("RAM")]
        self._log = widgets.HTML(lines_html(self._events))
        self._box = widgets.VBox([*(meter.row for meter in self._meters), self._log])
        self._live = display(self._box, display_id=True)

    def notice(self, text: str) -> None:
        self._events.append(text)
        if self._log is not None:
            self._log.value = lines_html(self._events)

    def finish(self, report: Report | None, outcome: str | None) -> None:
        if self._box is not None:
            if self._live is not None:
                self._live.update({"text/plain": "", "text/html": ""}, raw=True)
            _close(self._box)
        if report is not None:
            text = "\n".join([repr(report), *self._events, *([outcome] if outcome else [])])
            self._show(text, report_html(report, self._events, outcome))
        elif self._summary is not None:
            self._show("", "")


def _close(widget: Any) -> None:
    for part in (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ):
        if part is not None:
            _close(part)
    widget.close()
