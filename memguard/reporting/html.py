"""The report as static HTML, which a saved or exported notebook keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from memguard.records.events import Progress
from memguard.records.fixes import Rewrite
from memguard.records.forecast import DECODING, Finding, Forecast, Line
from memguard.reporting import markup
from memguard.reporting.assess import Assessment
from memguard.reporting.markup import AMBER, BLUE, GREEN, GREY, QUIET, RED, STRONG, Bar
from memguard.reporting.text import fix_in_words, needs_a_cause
from memguard.units import duration_text, size_text

_LONGEST_OPEN_FIX = 4  # lines; a longer one is folded, so that the findings fit on a screen
_SMALLEST_BAR = 0.005  # of the total; less would draw as nothing
_AS_WRITTEN = "As written"
_TITLES = {"extra_ram": "Extra RAM", "gpu": "GPU memory", "seconds": "Time", "disk": "Disk"}


def figures_html(
    forecasts: Mapping[str, Forecast],
    limits: Mapping[str, float | None],
    actual: Mapping[str, float] | None = None,
) -> str:
    groups = []
    for figure, title in _TITLES.items():
        text, limit, items = duration_text if figure == "seconds" else size_text, limits.get(figure), []
        for label, forecast in forecasts.items():
            if (span := getattr(forecast, figure)) is not None:
                over = limit is not None and span.expected > limit
                colour = RED if over else GREY if label == _AS_WRITTEN else BLUE
                items.append(Bar(label, span.expected, text(span.expected) + " ✕" * over, colour, span.high))
        if actual and figure in actual:
            items.append(Bar("Actual", actual[figure], text(actual[figure]), GREEN))
        if items:
            groups.append(
                markup.bars(title, items, limit, "" if limit is None else f"{size_text(limit)} free")
            )
    return "".join(groups)


def actual_figures(last: Progress, gpu_peak: int | None) -> dict[str, float]:
    figures = {"extra_ram": last.peak - last.baseline, "seconds": last.seconds, "disk": last.written}
    return {**figures, "gpu": gpu_peak} if gpu_peak else figures


def report_html(
    report: Assessment,
    events: Sequence[str] = (),
    outcome: str | None = None,
    actual: Mapping[str, float] | None = None,
    history: str = "",
    *,
    with_plots: bool = False,
) -> str:
    limits = {"extra_ram": report.free_ram, "gpu": report.gpu_limit, "disk": report.free_disk}
    sections = [
        markup.verdict(report.verdict, report.headline),
        figures_html({_AS_WRITTEN: report.as_written, "Tuned": report.tuned}, limits, actual),
        _rewrite_html(report.rewrite) if report.rewrite else "",
        *(markup.section(markup.tagged(f.rule, f.message) + _fix_html(report, f)) for f in report.findings),
        markup.folded(
            "The costliest lines",
            _lines_html(report.lines),
            opened=needs_a_cause(report) and not (outcome and report.rewrite),
        ),
        markup.section(
            markup.line(report.outlook, STRONG)
            + markup.lines(f"Changed: {change}" for change in report.changes)
            + markup.lines(report.notes, QUIET)
        ),
        markup.folded(
            "Where the memory goes", _memory_html(report, with_plots), opened=with_plots and not outcome
        ),
        markup.folded(
            "The plan as code, for plain datasets", markup.code(report.plan.code) * report.has_plan
        ),
        markup.folded("Memory during the run", history),
        markup.section(markup.lines(events) + (markup.line(outcome, STRONG) if outcome else "")),
    ]
    return markup.frame("".join(sections), markup.VERDICTS[report.verdict][1])


def _rewrite_html(rewrite: Rewrite) -> str:
    inner = (
        markup.line("The fix, for plain datasets", STRONG)
        + markup.diff(rewrite.diff)
        + markup.line(rewrite.proof, QUIET)
    )
    return markup.section(
        inner + markup.folded("The whole cell, to paste in place of yours", markup.code(rewrite.cell))
    )


def _fix_html(report: Assessment, finding: Finding) -> str:
    if report.awaits_proof and report.advice[finding.rule].fixes:
        return markup.line("Its fix is shown once it has been tried on your rows.", QUIET)
    if words := fix_in_words(report, finding):
        return markup.line(f"Fixed above. {words}", QUIET)
    code = markup.code(finding.fix)
    return code if finding.fix.count("\n") < _LONGEST_OPEN_FIX else markup.folded("Fix", code)


def _lines_html(lines: Sequence[Line]) -> str:
    most_ram, most_seconds = (
        max((getattr(line, cost) for line in lines), default=0) or 1 for cost in ("ram", "seconds")
    )
    in_order = sorted(lines, key=lambda line: (line.code != DECODING, not line.file, line.file, line.line))
    rows = [
        markup.source_line(
            str(line.line or ""),
            line.code,
            is_code=bool(line.file),
            costs=[
                (line.ram / most_ram, size_text(line.ram) if line.ram else "", BLUE),
                (line.seconds / most_seconds, duration_text(line.seconds) if line.seconds else "", AMBER),
            ],
        )
        for line in in_order
    ]
    return (
        "".join([markup.line("RAM at once, and time over the whole job, as written.", QUIET), *rows])
        if rows
        else ""
    )


def _memory_html(report: Assessment, with_plots: bool) -> str:
    groups = []
    for title, forecast, colour in ((_AS_WRITTEN, report.as_written, GREY), ("Tuned", report.tuned, BLUE)):
        total = sum(forecast.breakdown.values())
        uses = sorted(forecast.breakdown.items(), key=lambda item: -item[1])
        items = [
            Bar(name, size, size_text(size), colour) for name, size in uses if size > _SMALLEST_BAR * total
        ]
        groups += [markup.bars(title, items)] if items else []
    if with_plots and report.explorer is not None:
        from memguard.reporting import plots

        groups.append(f"<div>{plots.plots_html(report, report.explorer)}</div>")
    return "".join(groups)
