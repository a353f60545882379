"""Replace, insert and indent stretches of the user's text, and leave the rest as it was typed.

Each splice counts its place in the original text, so several can be made apart and applied together.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from memguard.core.source.edits import CannotEdit, edited_call
from memguard.core.source.fixes import NOWHERE, CallEdit
from memguard.core.source.text import Source

_INDENT = "    "


class Located(Protocol):
    """This is a node, with the source that it is in."""

    @property
    def source(self) -> Source: ...

    @property
    def node(self) -> Any: ...


@dataclass(frozen=True)
class Splice:
    source: Source
    start: int
    stop: int
    text: str


def _span(place: Located) -> tuple[int, int]:
    return place.source.span(place.source.spot(place.node))


def swap(place: Located, text: str) -> Splice:
    return Splice(place.source, *_span(place), text)


def after(place: Located, text: str) -> Splice:
    end = _span(place)[1]
    return Splice(place.source, end, end, text)


def with_keywords(call: Located, **keywords: str | None) -> Splice:
    """Sets keyword arguments to the given code. None takes one out."""
    return swap(call, edited_call(call.source.code(call.node), CallEdit(NOWHERE, keywords)))


def before(statement: Located, *lines: str) -> Splice:
    """Puts lines above a statement and its decorators, at its own indent."""
    text, start = statement.source.text, statement.source.whole_lines(statement.node)[0]
    shares_its_line = start > 0 and text[start - 1] != "\n"
    if shares_its_line or text.startswith("elif", _span(statement)[0]):
        raise CannotEdit("the statement does not begin its line")
    margin = text[start : start + statement.node.col_offset]
    return Splice(statement.source, start, start, "".join(f"{margin}{line}\n" for line in lines))


def under(statement: Located, header: str, last: ast.stmt | None = None) -> list[Splice]:
    """Puts a statement into a block, with those after it up to `last`. The lines inside a string keep their spaces."""
    source, opening = statement.source, before(statement, header)
    strings = [each for each in source.nodes() if isinstance(each, ast.Constant | ast.JoinedStr)]
    in_strings = {line for each in strings for line in range(each.lineno + 1, (each.end_lineno or 0) + 1)}
    start, stop = opening.start, source.whole_lines(last or statement.node)[1]
    lines = source.text[start:stop].split("\n")
    indent = "\t" if any(line.startswith("\t") for line in lines) else _INDENT
    found = [opening]
    for number, line in enumerate(lines, source.text.count("\n", 0, start) + 1):
        if line.strip() and number not in in_strings:
            found.append(Splice(source, start, start, indent))
        start += len(line) + 1
    return found


def tight(place: Located) -> str:
    """Returns its code, in brackets if a method or an index could not follow it."""
    code = place.source.code(place.node)
    return (
        code if isinstance(place.node, ast.Name | ast.Attribute | ast.Subscript | ast.Call) else f"({code})"
    )


def code_with(place: Located, splices: Iterable[Splice]) -> str:
    return applied(place.source, splices, _span(place))


def applied(source: Source, splices: Iterable[Splice], span: tuple[int, int] | None = None) -> str:
    """Returns the new text within `span`, or all of it. A splice that lies inside another is left out."""
    reached, stop = span or (0, len(source.text))
    own = dict.fromkeys(
        (each.start, each.stop, each.text) for each in splices if each.source.file == source.file
    )
    pieces = []
    for begins, ends, text in sorted(own, key=lambda splice: splice[:2]):
        if reached <= begins and ends <= stop:
            pieces += [source.text[reached:begins], text]
            reached = ends
    return "".join([*pieces, source.text[reached:stop]])
