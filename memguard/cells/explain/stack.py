"""Read the frames of an error, and find the statement and the expression that each was running."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

from memguard.cells.explain.values import is_module, value_of
from memguard.core.guard.frames import entries_of, is_users
from memguard.core.source import timed
from memguard.core.source.text import Source, parsed, source_of

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_OPERATION = re.compile(r"CALL_\w+|BINARY_(?!SUBSCR)\w+|COMPARE_OP|IS_OP|CONTAINS_OP")


@dataclass(eq=False)
class Frame:
    live: FrameType
    line: int
    offset: int | None  # of its instruction; None where the stop came later than the shortage
    source: Source | None  # for the user's own code

    @property
    def module(self) -> str:
        return str(self.live.f_globals.get("__name__"))

    @property
    def function(self) -> str:
        return self.live.f_code.co_name

    @property
    def is_in_a_model(self) -> bool:
        return self.function in ("forward", "_call_impl") and is_module(self.local("self"))

    def local(self, name: str) -> Any:
        return self.live.f_locals.get(name)

    def value(self, node: ast.AST | None) -> Any:
        return value_of(node, self.live)

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        """Lists the statements of its own function that were running, from the inside out."""
        if self.source is None:
            return []
        on_line = _statements_on(self.source, self.line)
        if (start := self.node or (on_line[-1] if on_line else None)) is None:
            return []
        around = self.source.statements(start)
        return list(itertools.takewhile(lambda each: not isinstance(each, _DEFINITIONS), around))

    @property
    def scope(self) -> ast.AST | None:
        """Returns the function or the cell that it runs, where that is known."""
        return self.source.scope(self.statements[0]) if self.source and self.statements else None

    @property
    def calls(self) -> list[ast.Call]:
        """Lists the calls of its own function or cell, without those of any function defined there."""
        if self.source is None or (scope := self.scope) is None:
            return []
        return [call for call in self.source.calls if self.source.scope(call) is scope]

    @functools.cached_property
    def node(self) -> ast.expr | None:
        """Returns the expression that was being evaluated, where that is known."""
        if self.source is None or self.offset is None:
            return None
        return _running_node(self.source, self.live.f_code, self.line, self.offset)


@dataclass(frozen=True)
class Site:
    """A site is a node of the user's code, with the frame in which its names have their values."""

    frame: Frame
    node: Any

    @property
    def source(self) -> Source:
        assert self.frame.source is not None
        return self.frame.source

    @property
    def code(self) -> str:
        return self.source.code(self.node)

    @property
    def parent(self) -> Any:
        return next(self.source.above(self.node))

    @property
    def statement(self) -> Site:
        return self.at(self.source.statements(self.node)[0])

    def at(self, node: ast.AST) -> Site:
        return Site(self.frame, node)

    def within(self, source: Source, node: ast.AST) -> Site:
        """Returns a node of another cell, whose names are looked up in the same frame."""
        return Site(Frame(self.frame.live, 0, None, source), node)


def read_frames(errors: Sequence[BaseException], lines: Mapping[int, int]) -> list[Frame]:
    """Lists the frames from the user's outermost in. `lines` has where some were, by their ids, at the shortage.

    The first error has the innermost frames, and any that a library raised in its place has those around them.
    """
    entries: dict[int, TracebackType] = {}
    for error in errors:
        outer = {id(entry.tb_frame): entry for entry in entries_of(error.__traceback__)}
        keys, first = list(outer), next(iter(entries), None)
        if first in outer:
            entries = {key: outer[key] for key in keys[: keys.index(first)]} | entries
        elif not any(is_users(entry.tb_frame) for entry in entries.values()):
            entries = outer | entries
    running = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe())}
    frames: list[Frame] = []
    timed_text = ""
    for key, entry in entries.items():
        live, file = entry.tb_frame, entry.tb_frame.f_code.co_filename
        package = str(live.f_globals.get("__name__")).partition(".")[0]
        if package == "IPython" and live.f_code.co_name == "time":
            timed_text = live.f_locals.get("expr", "")
        if key in running or package in ("IPython", "memguard") or not (frames or is_users(live)):
            continue
        if file in timed.FILES:
            source: Source | None = parsed(timed.FILES[0], timed_text)
        else:
            source = source_of(file) if is_users(live) else None
        line = lines.get(key, entry.tb_lineno) or 0
        frames.append(Frame(live, line, entry.tb_lasti if line == entry.tb_lineno else None, source))
    return frames


def _statements_on(source: Source, line: int) -> list[ast.stmt]:
    """Lists the statements that cover a line, from the outside in."""
    statements = (each for each in source.nodes() if isinstance(each, ast.stmt))
    return [each for each in statements if each.lineno <= line <= (each.end_lineno or 0)]


def _running_node(source: Source, code: CodeType, line: int, offset: int) -> ast.expr | None:
    if sys.version_info < (3, 11):
        return _operation_by_order(source, code, line, offset)
    nodes = [node for node in source.nodes() if isinstance(node, ast.expr)]
    first_line, end_line, column, end_column = list(code.co_positions())[offset // 2]
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end_column)]
    exact = [node for node in ending if (node.lineno, node.col_offset) == (first_line, column)]
    if exact:
        return exact[0]
    # In a chain over several lines, a method's call starts at the method's name.
    return next((node for node in reversed(ending) if isinstance(node, ast.Call)), None)


def _operation_by_order(source: Source, code: CodeType, line: int, offset: int) -> ast.expr | None:
    """Python 3.10 has no columns, but a statement's calls and operators are compiled in the order in which they run."""
    around = _statements_on(source, line)
    if not around:
        return None
    statement, operations = around[-1], list(_operations(around[-1]))
    if code.co_name.startswith("<") and code.co_name.endswith(("comp>", "genexpr>", "lambda>")):
        inner = [each for each in operations if isinstance(each, _COMPREHENSIONS)]
        if len(inner) != 1:
            return None
        item = inner[0].value if isinstance(inner[0], ast.DictComp) else inner[0].elt
        operations = list(_operations(ast.Expr(item)))
    lines = range(statement.lineno, max((each.end_lineno or 0 for each in operations), default=0) + 1)
    spans = [range(start, stop) for start, stop, number in code.co_lines() if number in lines]
    offsets = [
        each.offset
        for each in dis.get_instructions(code)
        if _OPERATION.fullmatch(each.opname) and any(each.offset in span for span in spans)
    ]
    # Leaving a `with` makes further calls.
    is_matched = len(offsets) == len(operations) or isinstance(statement, ast.With)
    return dict(zip(offsets, operations)).get(offset) if is_matched else None


def _operations(node: ast.AST) -> Iterator[ast.expr]:
    children = [node.generators[0].iter] if isinstance(node, _COMPREHENSIONS) else ast.iter_child_nodes(node)
    for child in children:
        if not isinstance(child, ast.stmt | ast.Lambda):
            yield from _operations(child)
    is_folded = not any(isinstance(each, ast.Name) for each in ast.walk(node))
    if isinstance(node, ast.Call | ast.BinOp | ast.Compare | _COMPREHENSIONS) and not is_folded:
        yield node
