"""The report as static HTML, which a saved or exported notebook keeps."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memguard.core.source.fixes import Rewrite
from memguard.core.units import count_text, duration_text, size_text
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.fixes import explanation
from memguard.mapping.summary.text import fix_in_words, needs_a_cause, skipped_lines
from memguard.report import markup
from memguard.report.markup import AMBER, BLUE, GREEN, GREY, QUIET, RED, STRONG, Bar
from memguard.report.parts import DECODING, Finding, Forecast, Line, SkippedRow
from memguard.report.progress import Progress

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
    report: Assessment, title: str = "", events: Sequence[str] = (), *, with_plots: bool = False
) -> str:
    """The full view, for a profile."""
    sections = [
        markup.line(title, QUIET) * bool(title),
        markup.verdict(report.verdict, report.headline),
        _figures(report, None),
        _advice_html(report),
        markup.folded("The costliest lines", _lines_html(report.lines), opened=needs_a_cause(report)),
        markup.section(
            markup.line(report.plan_text, STRONG) + _changes_html(report) + markup.lines(report.notes, QUIET)
        ),
        markup.folded("What if, in plain datasets", _scenarios_html(report), opened=True),
        markup.folded("Where the memory goes", _memory_html(report, with_plots)),
        markup.folded("The plan as code", _plan_html(report)),
        markup.lines(events),
    ]
    return markup.frame("".join(sections), markup.VERDICTS[report.verdict][1])


@dataclass(frozen=True)
class RunView:
    """What a run adds to its report."""

    title: str
    state: str  # "running", "done", "interrupted" or "failed"
    sentence: str
    events: Sequence[str] = ()
    skipped: Sequence[SkippedRow] = ()
    actual: Mapping[str, float] | None = None
    history: str = ""


def run_html(report: Assessment, run: RunView) -> str:
    """One line where all is well, and otherwise a card that opens with the outcome."""
    is_rescue = report.verdict not in ("fits", "unknown")
    needs_care = bool(report.warnings or run.skipped or report.has_wrong_result)
    state = "done, but" if run.state == "done" and needs_care else run.state
    notes = [note for note in (*report.notes, *run.events) if note not in report.cautions]
    details = "".join(
        [
            _figures(report, run.actual),
            markup.line(report.plan_text) + markup.lines(dict.fromkeys(notes), QUIET),
            markup.folded("The costliest lines", _lines_html(report.lines)),
            markup.folded("Where the memory goes", _memory_html(report, False) + run.history),
            markup.folded("The plan as code", _plan_html(report)),
        ]
    )
    cause = markup.line(report.headline)
    if state in ("running", "done") and not (is_rescue or needs_care or report.findings or report.cautions):
        changed = f" {count_text(len(report.changes), 'change')}, inside." * bool(report.changes)
        inner = cause + _changes_html(report) + details
        return markup.frame(
            markup.one_line(state, f"{run.title}: {run.sentence}{changed}", inner), "transparent"
        )
    sections = [
        markup.line(run.title, QUIET),
        markup.verdict(state, run.sentence),
        cause * (is_rescue or run.state == "running"),
        markup.lines(report.cautions, STRONG),
        markup.lines(skipped_lines(run.skipped)),
        _advice_html(report),
        _changes_html(report),
        markup.folded("Forecast and details", cause * (not is_rescue) + details),
    ]
    return markup.frame("".join(sections), markup.VERDICTS[state][1])


def _figures(report: Assessment, actual: Mapping[str, float] | None) -> str:
    limits = {"extra_ram": report.free_ram, "gpu": report.gpu_limit, "disk": report.free_disk}
    return figures_html({_AS_WRITTEN: report.as_written, "Tuned": report.tuned}, limits, actual)


def _advice_html(report: Assessment) -> str:
    findings = (
        markup.section(markup.tagged(f.rule, f.message) + _fix_html(report, f)) for f in report.findings
    )
    return (_rewrite_html(report.rewrite) if report.rewrite else "") + "".join(findings)


def _changes_html(report: Assessment) -> str:
    return markup.lines(f"Changed: {change}" for change in report.changes)


def _plan_html(report: Assessment) -> str:
    return markup.code(report.plan.code, "For plain datasets") * report.has_plan


def _scenarios_html(report: Assessment) -> str:
    """It stays when the sliders have gone."""
    if (explorer := report.explorer) is None:
        return ""
    rows = []
    for batch_size in explorer.telling_batch_sizes():
        found = explorer.scenario(batch_size, 1, explorer.present_limit)
        ram, seconds, disk = found.forecast.extra_ram, found.forecast.seconds, found.forecast.disk
        assert ram and seconds and disk
        figures = size_text(ram.expected), duration_text(seconds.expected), size_text(disk.expected)
        rows.append([explorer.label(batch_size), *figures, found.verdict.replace("_", " ")])
    return markup.table([explorer.call.batch_size_argument, "Extra RAM", "Time", "Disk", "Verdict"], rows)


def _rewrite_html(rewrite: Rewrite) -> str:
    inner = (
        markup.line("The fix, for plain datasets", STRONG)
        + markup.diff(rewrite.diff)
        + markup.line(rewrite.proof, QUIET)
    )
    return markup.section(
        inner + markup.folded("The whole cell", markup.code(rewrite.cell, "To paste in place of yours"))
    )


def _fix_html(report: Assessment, finding: Finding) -> str:
    if report.awaits_proof and report.advice[finding.rule].fixes:
        return markup.line("Its fix is shown once it has been tried on your rows.", QUIET)
    if words := fix_in_words(report, finding):
        return markup.line(f"Fixed above. {words}", QUIET)
    if all(line.startswith("#") for line in finding.fix.split("\n")):
        return markup.line(explanation(finding.fix))
    code = markup.code(finding.fix, "The fix" if finding.proven else "An untested fix")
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
        from memguard.mapping.summary import plots

        groups.append(f"<div>{plots.plots_html(report, report.explorer)}</div>")
    return "".join(groups)
