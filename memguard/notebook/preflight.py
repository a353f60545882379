"""`%%memguard preflight`: its card, and sliders that trace the cell again with other settings."""

from __future__ import annotations

from typing import Any

from IPython.display import display

from memguard.forecast.hollow.cards import CARDS
from memguard.models.explorer import Explorer
from memguard.models.job import of_cell
from memguard.models.picture import picture_html
from memguard.models.preflight import SEARCH_SECONDS, preflight
from memguard.models.target import read_target
from memguard.models.view import headline, peak_text
from memguard.notebook.arguments import Line
from memguard.report import markup
from memguard.report.report import Report

_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024)
_LENGTHS = (32, 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 4096, 8192, 16384, 32768)


class ReportOutput:
    """One output of the cell, which each call replaces."""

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


def run_preflight(shell: Any, line: Line, body: str | None, local_names: dict[str, Any] | None) -> None:
    text, names = line.statement if body is None else body, shell.user_global_ns
    if local_names is not None and local_names is not names:
        names = {**names, **local_names}
    # IPython drops a cell's opening blank lines, and the magic's own line comes before them.
    first_line = 1 if body is None else 2 + text[: len(text) - len(text.lstrip())].count("\n")
    job = of_cell(shell.transform_cell(text), names, first_line)
    target = read_target(line.gpu, line.options.gpu_memory_limit, line.options.memory_limit)
    output, is_live = ReportOutput(), getattr(shell, "kernel", None) is not None
    report, explorer = preflight(job, target, output.stage if is_live else lambda _: None)
    output(report)
    if is_live and report.verdict != "unknown":
        from memguard.notebook import sliders  # ipywidgets is slow to import

        if (widget := _sliders(explorer, report.plan.batch_size)) is not None:
            sliders.show_until_the_next_cell(widget)


def _sliders(explorer: Explorer, largest_batch: int | None) -> Any:
    import ipywidgets as widgets

    class Box(widgets.VBox):
        def close(self) -> None:
            explorer.session.close()
            super().close()

    def slider(name: str, options: dict[str, Any], value: Any) -> Any:
        style = {"style": {"description_width": "5em"}, "layout": {"width": "32em", "max_width": "98%"}}
        return widgets.SelectionSlider(
            options=list(options.items()), value=value, description=name, continuous_update=False, **style
        )

    def numbers(usual: tuple[int, ...], most: int, *others: int | None) -> dict[str, int]:
        return {
            f"{size:,}": size
            for size in sorted({*(size for size in usual if size <= most), *filter(None, others)})
        }

    facts, card, controls = explorer.written.trace.facts, explorer.card, {}
    if facts.batch_size:
        sizes = numbers(_BATCHES, explorer.most_rows, facts.batch_size, largest_batch)
        controls["rows"] = slider("batch", sizes, facts.batch_size)
    if facts.length:
        lengths = numbers(_LENGTHS, facts.longest_allowed or max(_LENGTHS), facts.length)
        controls["length"] = slider("length", lengths, facts.length)
    if card is not None and explorer.written.gpu is not None:
        cards = {**{each.name: each for each in CARDS if each.is_common}, card.name: card}
        controls["card"] = slider("card", dict(sorted(cards.items(), key=lambda item: item[1].memory)), card)
    answer = widgets.HTML()

    def redraw(_change: object) -> None:
        answer.value = markup.frame(markup.line("Tracing…", markup.QUIET))
        explorer.allow(SEARCH_SECONDS)
        found = explorer.resized(**{name: control.value for name, control in controls.items()})
        details = markup.line(peak_text(found)) + picture_html(found) if found.binding else ""
        answer.value = markup.frame(markup.verdict(found.verdict, headline(found)) + details)

    for control in controls.values():
        control.observe(redraw, "value")
    heading = widgets.HTML(
        markup.frame(markup.line("Try other settings, until the next cell runs", markup.STRONG))
    )
    return Box([heading, *controls.values(), answer], layout={"padding": "0 0 0 14px"}) if controls else None
