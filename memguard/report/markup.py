"""Build small pieces of HTML. All text goes through `escape` here.

Text takes the page's own colour, and fills are translucent or mid-toned, so both themes work.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

GREEN, AMBER, RED, BLUE, GREY = "#2e9e5b", "#c98500", "#e0483e", "#3b8ae6", "#7d8590"
VERDICTS = {
    "fits": ("✓", GREEN),
    "tight": ("!", AMBER),
    "too_big": ("✕", RED),
    "fails": ("✕", RED),
    "unknown": ("?", GREY),
    # How a run stands.
    "running": ("…", BLUE),
    "done": ("✓", GREEN),
    "done, but": ("!", AMBER),
    "interrupted": ("■", AMBER),
    "failed": ("✕", RED),
}
STRONG, QUIET = "font-weight:600", "opacity:0.75;font-size:92%"
FAR_LIMIT = 4  # times the largest figure; a drawing that reached further would flatten the figures
_FRESH_SECONDS = 6
_TINT = "background-color:rgba(128,128,128,0.14)"
_CELL = "display:inline-block;vertical-align:middle"


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    colour: str
    high: float = 0  # the top of its range


def line(text: str, style: str = "") -> str:
    return f'<div style="margin:3px 0;{style}">{escape(text)}</div>'


def lines(texts: Iterable[str], style: str = "") -> str:
    return "".join(line(text, style) for text in texts)


def code(text: str, label: str) -> str:
    return code_block(escape(text), label)


def code_block(inner: str, label: str) -> str:
    return line(f"{label}. A click selects it all, to copy.", QUIET) + _block(inner, "user-select:all")


def one_line(state: str, text: str, inner: str) -> str:
    mark, colour = VERDICTS[state]
    summary = f'<span style="color:{colour}">{mark}</span> {escape(text)}'
    return f'<details><summary style="cursor:pointer;display:list-item">{summary}</summary>{inner}</details>'


def progress_bar(share: float, inner: str) -> str:
    filled = _layer(100 * share, f"background-color:{BLUE}")
    bar = f'<span style="{_CELL};width:28%;height:10px;position:relative;{_TINT}">{filled}</span>'
    return (
        f'<div style="margin:3px 0">{bar}<span style="{_CELL};width:68%;margin-left:2%">{inner}</span></div>'
    )


def until_stale(fresh: str, stale: str) -> str:
    """Shows `fresh`, until no redraw has come for a while. The browser then shows `stale`, as a dead kernel cannot."""
    frames = "@keyframes memguard-on{from,to{font-size:1em}}@keyframes memguard-off{from,to{font-size:0}}"
    return (
        f"<style>{frames}</style>"
        f'<span style="font-size:0;animation:memguard-on {_FRESH_SECONDS}s">{escape(fresh)}</span>'
        f'<span style="animation:memguard-off {_FRESH_SECONDS}s">{escape(stale)}</span>'
    )


def diff(text: str) -> str:
    tints = {"+": "rgba(46,158,91,0.22)", "-": "rgba(224,72,62,0.2)"}
    rows = (
        f'<span style="display:block;background-color:{tints.get(row[:1], "transparent")}">{escape(row) or " "}</span>'
        for row in text.split("\n")
    )
    return _block("".join(rows), "")


def source_line(number: str, text: str, *, is_code: bool, costs: Sequence[tuple[float, str, str]]) -> str:
    """Draws a line of code with its costs. Each cost is a share of the largest, its figure and a colour."""
    cells = "".join(
        f'<span style="{_CELL};width:9%;height:10px;position:relative;{_TINT}">'
        f"{_layer(100 * share, f'background-color:{colour}')}</span>"
        f'<span style="{_CELL};width:12%;margin-left:1%">{escape(figure)}</span>'
        for share, figure, colour in costs
    )
    style = "font-family:monospace;font-size:90%" if is_code else "font-style:italic"
    return (
        f'<div style="margin:2px 0">{cells}<span style="{_CELL};width:5%;{QUIET}">{escape(number)}</span>'
        f'<span style="{_CELL};width:50%;{style}">{escape(text)}</span></div>'
    )


def _block(inner: str, more: str) -> str:
    style = f"margin:4px 0;padding:6px 8px;border-radius:4px;{_TINT};white-space:pre-wrap;color:inherit"
    return f'<pre style="{style};font-size:90%;line-height:1.35;{more}">{inner}</pre>'


def tagged(tag: str, text: str) -> str:
    style = f"padding:1px 6px;border-radius:4px;{_TINT};font-family:monospace;{STRONG}"
    return f'<div style="margin:3px 0"><span style="{style}">{escape(tag)}</span> {escape(text)}</div>'


def prose(text: str, style: str = "", tag: str = "") -> str:
    """Shows what stands between backticks as code."""
    pieces = [escape(piece) for piece in text.split("`")]
    pieces[1::2] = [f'<span style="font-family:monospace">{piece}</span>' for piece in pieces[1::2]]
    label = (
        f'<span style="padding:1px 6px;border-radius:4px;{_TINT};font-family:monospace">{escape(tag)}</span> '
    )
    return f'<div style="margin:3px 0;{style}">{label if tag else ""}{"".join(pieces)}</div>'


def shares(title: str, note: str, items: Sequence[Bar], whole: float) -> str:
    """Draws each item as its share of the whole, with room for a long label."""
    rows = "".join(
        f'<div><span style="{_CELL};width:20%;height:10px;position:relative;{_TINT}">'
        f"{_layer(max(100 * item.value / whole, 0.4), f'background-color:{item.colour}')}</span>"
        f'<span style="{_CELL};width:11%;text-align:right">{escape(item.text)}</span>'
        f'<span style="{_CELL};width:66%;margin-left:2%">{escape(item.label)}</span></div>'
        for item in items
    )
    heading = f'<span style="{STRONG}">{escape(title)}</span> <span style="{QUIET}">{escape(note)}</span>'
    return f'<div style="max-width:52em;margin:0 0 8px">{heading}{rows}</div>'


def verdict(name: str, sentence: str) -> str:
    mark, colour = VERDICTS[name]
    return (
        f'<div style="margin:4px 0 8px;font-size:108%;{STRONG}">'
        f'<span style="color:{colour}">{mark}</span> {escape(sentence)}</div>'
    )


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], style: str) -> str:
        each = f'<span style="{_CELL};width:{96 / len(cells):.0f}%;{style}">'
        return "<div>" + "".join(f"{each}{escape(cell)}</span>" for cell in cells) + "</div>"

    return (
        f'<div style="max-width:46em">{row(headings, QUIET)}{"".join(row(cells, "") for cells in rows)}</div>'
    )


def section(inner: str) -> str:
    return f'<div style="margin:10px 0">{inner}</div>' if inner else ""


def folded(title: str, inner: str, *, opened: bool = False) -> str:
    if not inner:
        return ""
    summary = f'<summary style="cursor:pointer;display:list-item;{STRONG}">{escape(title)}</summary>'
    return f'<details style="margin:6px 0"{" open" if opened else ""}>{summary}{inner}</details>'


def image(source: str, description: str, width: int) -> str:
    return f'<img src="{source}" alt="{escape(description)}" width="{width}" style="max-width:99%;margin:4px 1% 0 0">'


def bars(title: str, items: Sequence[Bar], limit: float | None = None, limit_text: str = "") -> str:
    """Draws bars against a limit. A limit far beyond every bar is named but not drawn, since it would flatten them."""
    longest = max(max(item.value, item.high) for item in items)
    drawn = limit if limit is not None and limit < FAR_LIMIT * longest else None
    scale = 100 / (1.02 * max(longest, drawn or 0) or 1)
    rows = []
    for item in items:
        layers = _layer(item.high * scale, f"background-color:{item.colour};opacity:0.3")
        layers += _layer(max(item.value * scale, 0.4), f"background-color:{item.colour}")
        if drawn is not None:
            layers += _layer(drawn * scale, "border-right:2px solid;top:-3px;height:16px")
        rows.append(
            f'<div><span style="{_CELL};width:36%">{escape(item.label)}</span>'
            f'<span style="{_CELL};width:38%;height:10px;position:relative;{_TINT}">{layers}</span>'
            f'<span style="{_CELL};width:23%;margin-left:2%">{escape(item.text)}</span></div>'
        )
    note = limit_text if drawn is None else f"{limit_text}, at the mark"
    heading = f'<span style="{STRONG}">{escape(title)}</span> <span style="{QUIET}">{escape(note)}</span>'
    return f'<div style="{_CELL};vertical-align:top;width:29em;max-width:100%;margin:0 0 8px">{heading}{"".join(rows)}</div>'


def _layer(percent: float, style: str) -> str:
    return f'<span style="position:absolute;left:0;top:0;height:10px;width:{percent:.1f}%;{style}"></span>'


def frame(inner: str, colour: str | None = None) -> str:
    edge = f"border-left:4px solid {colour};padding:2px 0 2px 12px;" if colour else ""
    style = f"{edge}max-width:66em;line-height:1.45;font-size:13px;overflow-wrap:anywhere"
    # The classes keep MathJax from reading a $ in the user's text as a formula.
    return f'<div class="memguard tex2jax_ignore mathjax_ignore" style="{style}">{inner}</div>'
