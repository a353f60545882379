"""Draw what the cards of all features share, as HTML and as text: a forecast's bars, the findings and the rewrite."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from memguard.core.source.fixes import Rewrite
from memguard.core.units import duration_text, size_text
from memguard.report import markup
from memguard.report.markup import BLUE, GREEN, GREY, QUIET, RED, STRONG, Bar
from memguard.report.report import Finding, Forecast, Plan, Report, unmeasured

AS_WRITTEN = "As written"
_LONGEST_OPEN_FIX = 4  # lines; a longer one is folded, so that the findings fit on a screen
_TITLES = {"extra_ram": "Extra RAM", "gpu": "GPU memory", "seconds": "Time", "disk": "Disk"}
_CODE_MARGIN = " " * 6


@dataclass(frozen=True, kw_only=True)
class Card:
    """A card is the report of anything that has no plan, such as a large call. It is its own view."""

    verdict: str
    headline: str
    as_written: Forecast
    tuned: Forecast = field(default_factory=lambda: unmeasured("there is no plan to forecast"))
    findings: tuple[Finding, ...] = ()
    rewrite: Rewrite | None = None
    notes: tuple[str, ...] = ()
    free_ram: int
    free_gpu: int | None = None

    def report(self) -> Report:
        return Report(
            verdict=self.verdict,
            as_written=self.as_written,
            tuned=self.tuned,
            plan=Plan(None, 1, None, 1, "", {}),
            findings=self.findings,
            rewrite=self.rewrite.cell if self.rewrite else None,
            _summary=self.headline,
            _free_ram=self.free_ram,
            _notes=self.notes,
            _view=self,
        )

    def text(self) -> str:
        return "\n".join(filter(None, [self.headline, advice_text(self.findings, self.rewrite), *self.notes]))

    def html(self) -> str:
        limits = {"extra_ram": self.free_ram, "gpu": self.free_gpu}
        sections = [
            markup.verdict(self.verdict, self.headline),
            figures_html({AS_WRITTEN: self.as_written, "With the fix": self.tuned}, limits),
            advice_html(self.findings, self.rewrite),
            markup.lines(self.notes, QUIET),
        ]
        return markup.frame("".join(sections), markup.VERDICTS[self.verdict][1])


def figures_html(
    forecasts: Mapping[str, Forecast],
    limits: Mapping[str, float | None],
    actual: Mapping[str, float] | None = None,
) -> str:
    """Draws a group of bars for each figure. `limits` and `actual` are keyed by the fields of `Forecast`."""
    groups = []
    for figure, title in _TITLES.items():
        text = duration_text if figure == "seconds" else size_text
        limit = limits.get(figure)
        bars = []
        for label, forecast in forecasts.items():
            if (span := getattr(forecast, figure)) is None:
                continue
            value, colour = text(span.expected), GREY if label == AS_WRITTEN else BLUE
            if limit is not None and span.expected > limit:
                value, colour = f"{value} ✕", RED
            bars.append(Bar(label, span.expected, value, colour, span.high))
        if actual and figure in actual:
            bars.append(Bar("Actual", actual[figure], text(actual[figure]), GREEN))
        if bars:
            groups.append(
                markup.bars(title, bars, limit, "" if limit is None else f"{size_text(limit)} free")
            )
    return "".join(groups)


def advice_html(
    findings: Sequence[Finding],
    rewrite: Rewrite | None,
    *,
    title: str = "The fix",
    pending: Collection[str] = (),
) -> str:
    """Shows the rewrite, and then each finding. `pending` names the rules whose fixes are still to be tried."""
    sections = [rewrite_html(rewrite, title)] if rewrite else []
    for finding in findings:
        if finding.rule in pending:
            fix = markup.line("Its fix is shown once it has been tried on your rows.", QUIET)
        else:
            fix = _fix_html(finding, rewrite)
        sections.append(markup.section(markup.tagged(finding.rule, finding.message) + fix))
    return "".join(sections)


def rewrite_html(rewrite: Rewrite, title: str) -> str:
    """Shows the diff and its proof, with the whole cell folded below."""
    cell = markup.folded("The whole cell", markup.code(rewrite.cell, rewrite.title))
    return markup.section(
        markup.line(title, STRONG) + markup.diff(rewrite.diff) + markup.line(rewrite.proof, QUIET) + cell
    )


def _fix_html(finding: Finding, rewrite: Rewrite | None) -> str:
    if _is_in(rewrite, finding):
        return markup.line(f"Fixed above. {_explanation(finding.fix)}", QUIET)
    if all(line.startswith("#") for line in finding.fix.split("\n")):
        return markup.line(_explanation(finding.fix))
    code = markup.code(finding.fix, "The fix" if finding.proven else "An untested fix")
    return code if finding.fix.count("\n") < _LONGEST_OPEN_FIX else markup.folded("Fix", code)


def advice_text(findings: Sequence[Finding], rewrite: Rewrite | None, *, with_messages: bool = True) -> str:
    """Gives the rewritten cell, and then each finding with its fix."""
    lines = []
    if rewrite is not None:
        lines.append(f"  {rewrite.title}. {rewrite.proof}")
        lines.append(textwrap.indent(rewrite.cell, _CODE_MARGIN))
    for finding in findings:
        fix = _explanation(finding.fix) if _is_in(rewrite, finding) else finding.fix
        fix = fix.replace("\n", f"\n{_CODE_MARGIN}")
        if with_messages:
            lines.append(f"  {finding.rule}: {finding.message}\n    Fix: {fix}")
        else:
            lines.append(f"  Fix for {finding.rule}: {fix}")
    return "\n".join(lines)


def _is_in(rewrite: Rewrite | None, finding: Finding) -> bool:
    return rewrite is not None and finding.rule in rewrite.rules


def _explanation(fix: str) -> str:
    """Returns the comment that opens a fix, as prose. The rewrite shows the proof and the code that follow it."""
    lines = takewhile(lambda line: line.startswith("#"), fix.partition("\n# Run on ")[0].split("\n"))
    return " ".join(line[2:] for line in lines)
