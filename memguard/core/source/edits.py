"""Apply the edits of several fixes to one text."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterable
from dataclasses import replace

from asttokens.util import replace as replace_spans

from memguard.core.source.call_text import edited_call
from memguard.core.source.fixes import CallEdit, Spot, Swap
from memguard.core.source.text import Source

Edit = CallEdit | Swap


def _merged(edits: Iterable[Edit]) -> dict[Spot, Edit]:
    found: dict[Spot, Edit] = {}
    for edit in edits:
        known = found.get(edit.spot)
        if isinstance(known, CallEdit) and isinstance(edit, CallEdit):
            edit = replace(
                edit,
                keywords={**known.keywords, **edit.keywords},
                defaults={**known.defaults, **edit.defaults},
                first=tuple(dict.fromkeys(known.first + edit.first)),
                new_first=edit.new_first or known.new_first,
                owner=tuple(dict.fromkeys(known.owner + edit.owner)),
                whole=tuple(dict.fromkeys(known.whole + edit.whole)),
                instead=edit.instead or known.instead,
            )
        found[edit.spot] = edit
    return found


def edited(source: Source, edits: Iterable[Edit], span: tuple[int, int] | None = None) -> str:
    """The text within `span`, or all of it. An edit inside another, as in a lambda, is made first."""
    by_span = {_span(source, edit): edit for edit in _merged(edits).values() if edit.spot.file == source.file}

    def within(start: int, stop: int, but: tuple[int, int] | None) -> str:
        spans, reached = [], start
        for inner in sorted(by_span, key=lambda inner: (inner[0], -inner[1])):
            if inner != but and reached <= inner[0] and inner[1] <= stop:
                edit, reached = by_span[inner], inner[1]
                new = edit.text if isinstance(edit, Swap) else edited_call(within(*inner, inner), edit)
                spans.append((inner[0] - start, inner[1] - start, new))
        return replace_spans(source.text[start:stop], spans)

    return within(*(span or (0, len(source.text))), None)


def _span(source: Source, edit: Edit) -> tuple[int, int]:
    if isinstance(edit, Swap) and not edit.text:
        start, stop = source.whole_lines(source.statements(source.node(edit.spot))[0])
        return start, stop + source.text.startswith("\n", stop)
    return source.span(edit.spot)


def dedented(statement: str) -> str:
    """Lines inside a string keep their spaces."""
    margin = statement[: len(statement) - len(statement.lstrip(" \t"))]
    if not margin:
        return statement
    texts = [
        node
        for node in ast.walk(ast.parse(f"if 1:\n{statement}"))
        if isinstance(node, ast.Constant | ast.JoinedStr)
    ]
    kept = {line for node in texts for line in range(node.lineno - 1, (node.end_lineno or 0) - 1)}
    lines = statement.split("\n")
    return "\n".join(
        line if number in kept else line.removeprefix(margin) for number, line in enumerate(lines)
    )


def comment(text: str) -> str:
    """Whatever the text holds, it stays a comment."""
    lines = textwrap.wrap(
        " ".join(text.split()).replace("\0", ""), 108, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(f"# {line}" for line in lines)
