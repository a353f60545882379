"""The report as HTML. Every piece of text goes through `escape`, and colours follow the theme."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from memguard.report import Report

_MARKS = {"fits": "✓", "tight": "!", "too_big": "✕", "fails": "✕", "unknown": "?"}
_COLOURS = {
    "fits": "#2e9e5b",
    "tight": "#d08700",
    "too_big": "#e0483e",
    "fails": "#e0483e",
    "unknown": "#888",
}
_CODE = "margin:4px 0;padding:6px 8px;background:rgba(128,128,128,.12);white-space:pre-wrap;color:inherit"


def _line(text: str, style: str = "") -> str:
    return f'<div style="margin:3px 0;{style}">{escape(text)}</div>'


def lines_html(texts: Sequence[str]) -> str:
    return "".join(_line(text, "line-height:1.45") for text in texts)


def report_html(report: Report, events: Sequence[str] = (), outcome: str | None = None) -> str:
    parts = [_line(f"{_MARKS[report.verdict]} {report._headline}", "font-weight:600")]
    for finding in report.findings:
        parts.append(
            f'<div style="margin:6px 0"><code>{escape(finding.rule)}</code> {escape(finding.message)}'
            f'<pre style="{_CODE}">{escape(finding.fix)}</pre></div>'
        )
    parts.append(_line(report._outlook, "font-weight:600"))
    parts += [_line(f"Changed: {change}") for change in report.changes]
    parts += [_line(note, "opacity:.75") for note in report._notes]
    parts.append(
        "<details><summary>The plan, for plain datasets</summary>"
        f'<pre style="{_CODE}">{escape(report.plan.code)}</pre></details>'
    )
    parts += [lines_html(events), _line(outcome, "font-weight:600") if outcome else ""]
    frame = (
        f"border-left:4px solid {_COLOURS[report.verdict]};padding:2px 12px;max-width:56em;line-height:1.45"
    )
    # The classes keep MathJax from reading a $ in the user's text as a formula.
    return f'<div class="memguard tex2jax_ignore mathjax_ignore" style="{frame}">{"".join(parts)}</div>'
