"""`%%memguard preflight`: read the cell, and show its card."""

from __future__ import annotations

from typing import Any

from IPython.display import display

from memguard.models.job import of_cell
from memguard.models.preflight import preflight
from memguard.models.target import read_target
from memguard.notebook.arguments import MagicLine
from memguard.report import markup
from memguard.report.report import Report


class ReportOutput:
    """This is one output of the cell, which each call replaces."""

    def __init__(self) -> None:
        self._handle: Any = None

    def __call__(self, report: Report) -> None:
        self._show(repr(report), report._repr_html_())

    def stage(self, text: str) -> None:
        self._show(f"{text}…", markup.frame(markup.line(f"{text}…"), markup.GREY))

    def _show(self, text: str, html: str) -> None:
        bundle = {"text/plain": text, "text/html": html}
        if self._handle is None:
            self._handle = display(bundle, raw=True, display_id=True)
        else:
            self._handle.update(bundle, raw=True)


def run_preflight(shell: Any, line: MagicLine, body: str | None, local_names: dict[str, Any] | None) -> None:
    text, names = line.statement if body is None else body, shell.user_global_ns
    if local_names is not None and local_names is not names:
        names = {**names, **local_names}
    # IPython drops a cell's opening blank lines, and the magic's own line comes before them.
    first_line = 1 if body is None else 2 + text[: len(text) - len(text.lstrip())].count("\n")
    job = of_cell(shell.transform_cell(text), names, first_line)
    target = read_target(line.gpu, line.options.gpu_memory_limit, line.options.memory_limit)
    output, is_live = ReportOutput(), getattr(shell, "kernel", None) is not None
    output(preflight(job, target, output.stage if is_live else lambda _: None))
