"""Lay out a map's card: as static HTML, which a saved notebook keeps; as text; and as the public `Report`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memguard.core.units import INSTANT, MB, count_text, disk_text, duration_text, size_text
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.sliders import sliders_html
from memguard.report import markup
from memguard.report.card import AS_WRITTEN, advice_html, advice_text, figures_html
from memguard.report.markup import AMBER, BLUE, GREY, QUIET, STRONG, Bar
from memguard.report.report import DECODING, Line, Report, Run, SkippedRow

_SMALLEST_BAR = 0.005  # of the total; less would draw as nothing
_LARGEST_PARTS = 3  # of the RAM, as many as fit on a line
_MOST_LINES, _SMALL_RAM = 4, 10 * MB
_MOST_SKIPPED = 5
_SLOW_SECONDS = 5  # a job that is quicker, and fits, has no cause to look for


def actual_figures(run: Run, written: int, gpu_peak: int | None) -> dict[str, float]:
    """Takes the RAM and the time from the run's own record, so that the bars agree with its outcome."""
    figures = {"extra_ram": run.extra_ram, "seconds": run.seconds, "disk": written}
    return {**figures, "gpu": gpu_peak} if gpu_peak else figures


def report_html(
    report: Assessment, title: str = "", events: Sequence[str] = (), *, is_final: bool = False
) -> str:
    """Returns a profile's card, which shows everything. Only the final one is worth its plots and sliders."""
    sections = [
        markup.line(title, QUIET) if title else "",
        markup.verdict(report.verdict, report.headline),
        _tip_html(report),
        _figures(report, None),
        _advice_html(report),
        markup.folded("The costliest lines", _lines_html(report.lines), opened=needs_a_cause(report)),
        markup.section(
            markup.line(report.plan_text, STRONG)
            + _changes_html(report)
            + markup.lines(_other_notes(report), QUIET)
        ),
        markup.folded("What if, in plain datasets", _what_if_html(report, is_final), opened=True),
        markup.folded("Where the memory goes", _memory_html(report, is_final)),
        markup.folded("The plan as code", _plan_html(report)),
        markup.lines(events),
    ]
    return markup.frame("".join(sections), markup.VERDICTS[report.verdict][1])


@dataclass(frozen=True)
class RunView:
    """This shows what a run adds to its report."""

    title: str
    state: str  # "running", "done", "interrupted" or "failed"
    sentence: str
    events: Sequence[str] = ()
    skipped: Sequence[SkippedRow] = ()
    actual: Mapping[str, float] | None = None
    history: str = ""


def run_html(report: Assessment, run: RunView) -> str:
    """Returns one line where all is well, and otherwise a card that opens with the outcome."""
    is_rescue = report.verdict not in ("fits", "unknown")
    needs_care = bool(report.warnings or run.skipped or report.has_wrong_result)
    state = "done, but" if run.state == "done" and needs_care else run.state
    notes = [note for note in (*_other_notes(report), *run.events) if note not in report.cautions]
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
    has_news = is_rescue or needs_care or report.findings or report.cautions or report.tip
    if state in ("running", "done") and not has_news:
        changed = f" {count_text(len(report.changes), 'change')}, inside." if report.changes else ""
        inner = cause + _changes_html(report) + details
        return markup.frame(
            markup.one_line(state, f"{run.title}: {run.sentence}{changed}", inner), "transparent"
        )
    sections = [
        markup.line(run.title, QUIET),
        markup.verdict(state, run.sentence),
        _tip_html(report),
        cause if is_rescue or run.state == "running" else "",
        markup.lines(report.cautions, STRONG),
        markup.lines(skipped_lines(run.skipped)),
        _advice_html(report),
        _changes_html(report),
        markup.folded("Forecast and details", details if is_rescue else cause + details),
    ]
    return markup.frame("".join(sections), markup.VERDICTS[state][1])


def _figures(report: Assessment, actual: Mapping[str, float] | None) -> str:
    limits = {"extra_ram": report.free_ram, "gpu": report.gpu_limit, "disk": report.free_disk}
    return figures_html({AS_WRITTEN: report.as_written, "Tuned": report.tuned}, limits, actual)


def _tip_html(report: Assessment) -> str:
    return markup.line(report.tip, STRONG) if report.tip else ""


def _other_notes(report: Assessment) -> list[str]:
    return [note for note in report.notes if note != report.tip]


def _advice_html(report: Assessment) -> str:
    pending = [rule for rule, advice in report.advice.items() if advice.fixes]
    return advice_html(report.findings, report.rewrite, title="The fix, for plain datasets", pending=pending)


def _changes_html(report: Assessment) -> str:
    return markup.lines(f"Changed: {change}" for change in report.changes)


def _plan_html(report: Assessment) -> str:
    return markup.code(report.plan.code, "For plain datasets") if report.has_plan else ""


def _what_if_html(report: Assessment, with_sliders: bool) -> str:
    """Draws the forecasts at other batch sizes.

    The table is for where sliders cannot move, as in a notebook that is not trusted.
    """
    if (explorer := report.explorer) is None:
        return ""
    rows = []
    for batch_size in explorer.telling_batch_sizes():
        found = explorer.scenario(batch_size, 1)
        ram, seconds, disk = found.forecast.extra_ram, found.forecast.seconds, found.forecast.disk
        assert ram and seconds and disk
        figures = size_text(ram.expected), duration_text(seconds.expected), size_text(disk.expected)
        verdict = explorer.verdict(found, explorer.present_limit).replace("_", " ")
        rows.append([explorer.label(batch_size), *figures, verdict])
    table = markup.table([explorer.call.batch_size_argument, "Extra RAM", "Time", "Disk", "Verdict"], rows)
    return table + markup.section(sliders_html(explorer)) if with_sliders else table


def _lines_html(lines: Sequence[Line]) -> str:
    if not lines:
        return ""
    most_ram, most_seconds = max(line.ram for line in lines) or 1, max(line.seconds for line in lines) or 1
    in_order = sorted(lines, key=lambda line: (line.code != DECODING, not line.file, line.file, line.line))
    rows = [
        markup.source_line(
            str(line.line or ""),
            line.code,
            is_code=bool(line.file),
            costs=[
                (line.ram / most_ram, size_text(line.ram) if line.ram else "", BLUE),
                (
                    line.seconds / most_seconds,
                    duration_text(line.seconds) if line.seconds >= INSTANT else "",
                    AMBER,
                ),
            ],
        )
        for line in in_order
    ]
    return markup.line("RAM at once, and time over the whole job, as written.", QUIET) + "".join(rows)


def _memory_html(report: Assessment, with_plots: bool) -> str:
    groups = []
    for title, forecast, colour in ((AS_WRITTEN, report.as_written, GREY), ("Tuned", report.tuned, BLUE)):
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


def report_text(found: Assessment) -> str:
    lines, written = [found.headline], found.as_written
    if found.tip:
        lines.append(found.tip)
    if written.seconds and written.disk:
        largest = sorted(written.breakdown.items(), key=lambda item: -item[1])[:_LARGEST_PARTS]
        parts = ", ".join(f"{name} {size_text(size)}" for name, size in largest) or "next to none"
        lines.append(
            f"  As written, it would take {duration_text(written.seconds.expected)} "
            f"and {disk_text(written.disk.expected)}. RAM: {parts}."
        )
    if needs_a_cause(found):
        costly = [line for line in found.lines[1:_MOST_LINES] if line.ram > _SMALL_RAM or line.seconds > 1]
        lines += [f"  {_line_text(line)}" for line in (*found.lines[:1], *costly)]
    if found.awaits_proof:
        lines += [f"  {finding.rule}: {finding.message}" for finding in found.findings]
    else:
        lines += filter(None, [advice_text(found.findings, found.rewrite)])
    lines.append(found.plan_text)
    lines += [f"Changed: {change}" for change in found.changes]
    return "\n".join([*lines, *_other_notes(found)])


def needs_a_cause(found: Assessment) -> bool:
    seconds = found.as_written.seconds
    return found.verdict != "fits" or bool(seconds and seconds.expected > _SLOW_SECONDS)


def _line_text(line: Line) -> str:
    costs = [size_text(line.ram)] if line.ram else []
    costs += [duration_text(line.seconds)] if line.seconds >= INSTANT else []
    place = f"line {line.line}, " if line.file else ""
    return f"{' and '.join(costs) or 'Next to nothing'}: {place}{line.code}"


def skipped_lines(skipped: Sequence[SkippedRow]) -> list[str]:
    lines = []
    for each in skipped[:_MOST_SKIPPED]:
        split = "" if each.split is None else f", split {each.split!r}"
        source = (
            "" if each.source_row is None else f" (row {each.source_row:,} of the table behind it, .data)"
        )
        lines.append(
            f"Skipped row {each.row:,} of this call's input{split}{source}: {each.error}. It has {each.values}"
        )
    if len(skipped) > _MOST_SKIPPED:
        lines.append(f"… and {len(skipped) - _MOST_SKIPPED:,} more.")
    return lines


@dataclass(frozen=True)
class MapView:
    """Draws the `Report` of a map."""

    assessment: Assessment

    def text(self) -> str:
        return report_text(self.assessment)

    def html(self) -> str:
        return report_html(self.assessment, is_final=True)


def report_of(found: Assessment) -> Report:
    return Report(
        verdict=found.verdict,
        as_written=found.as_written,
        tuned=found.tuned,
        plan=found.plan,
        findings=found.findings,
        changes=found.changes,
        rewrite=found.rewrite.cell if found.rewrite else None,
        lines=found.lines,
        _summary=found.headline,
        _free_ram=found.free_ram,
        _notes=found.notes,
        _view=MapView(found),
    )
