"""Read the text of a cell or a file, and find the nodes in it."""

from __future__ import annotations

import ast
import functools
import itertools
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType

from asttokens import LineNumbers

from memguard.core.libraries import is_library_file
from memguard.core.source import timed
from memguard.core.source.fixes import Spot

Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class Source:
    """A source is a parsed cell or file. It is empty where the text is gone, or is no Python."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.text, self.tree = file, text, ast.Module([], [])
        with suppress(SyntaxError, ValueError):
            self.tree = ast.parse(text)
        self._lines = LineNumbers(text)
        self._parents = {child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)}
        self.calls = [node for node in self._parents if isinstance(node, ast.Call)]

    def nodes(self) -> Iterator[ast.AST]:
        return iter(self._parents)

    def spot(self, node: ast.expr | ast.stmt) -> Spot:
        return Spot(self.file, node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0)

    def node(self, spot: Spot) -> ast.expr | ast.stmt:
        """Returns the node at the spot: the innermost, where a statement is one expression."""
        found = [n for n in self._parents if isinstance(n, ast.expr | ast.stmt) and self.spot(n) == spot]
        return found[-1]

    def call(self, spot: Spot) -> ast.Call:
        return next(node for node in self.calls if self.spot(node) == spot)

    def span(self, spot: Spot) -> tuple[int, int]:
        return self._offset(spot.line, spot.column), self._offset(spot.end_line, spot.end_column)

    def _offset(self, line: int, column: int) -> int:
        return self._lines.line_to_offset(line, self._lines.from_utf8_col(line, column))

    def whole_lines(self, statement: ast.stmt) -> tuple[int, int]:
        """Returns the statement's span with its indent, decorators and last comment, unless it shares a line."""
        start, stop = self.span(self.spot(statement))
        if decorators := getattr(statement, "decorator_list", None):
            start = self.text.rindex("@", 0, self.span(self.spot(decorators[0]))[0])
        first, last = self.text.rfind("\n", 0, start) + 1, (self.text + "\n").index("\n", stop)
        is_last = self.text[stop:last].lstrip()[:1] in ("", "#")
        return start if self.text[first:start].strip() else first, last if is_last else stop

    def code(self, node: ast.expr | ast.stmt) -> str:
        return self.text[slice(*self.span(self.spot(node)))]

    def above(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yields the nodes that hold this one, its parent first."""
        while node in self._parents:
            yield (node := self._parents[node])

    def statements(self, node: ast.AST) -> list[ast.stmt]:
        """Returns the statements that hold the node, from the inside out."""
        return [each for each in (node, *self.above(node)) if isinstance(each, ast.stmt)]

    def scope(self, node: ast.AST) -> ast.AST:
        return next((each for each in self.above(node) if isinstance(each, Scope)), self.tree)


def source_of(file: str) -> Source:
    text = "".join(linecache.getlines(file))
    return parsed(file, timed.unwrapped(text) if "get_ipython()" in text and is_cell(file) else text)


@functools.lru_cache(maxsize=8)
def parsed(file: str, text: str) -> Source:
    return Source(file, text)


def is_cell(file: str) -> bool:
    """Tell whether a file name is a cell's.

    IPython keeps a cell's text in linecache with no time of change, or before version 8 in a table of its own.
    """
    if file in getattr(linecache, "_ipython_cache", ()):
        return True
    entry = linecache.cache.get(file, ())
    return len(entry) > 1 and entry[1] is None and file != "<string>" and not is_library_file(file)


def cells() -> list[str]:
    """Returns the file names of the cells that have run, the oldest first."""
    return [file for file in list(linecache.cache) if is_cell(file)]


def remember(file: str, text: str) -> None:
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)


def user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not is_library_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def source_frame(frame: FrameType) -> FrameType:
    """Returns the frame whose file holds this one's text: its own, or that of the cell that runs it under `%time`."""
    if frame.f_code.co_filename not in timed.FILES or not frame.f_code.co_name.startswith("<module"):
        return frame
    outer = frame.f_back
    while outer is not None and is_library_file(outer.f_code.co_filename):
        outer = outer.f_back
    return outer or frame


def _origin(frame: FrameType) -> tuple[Source, int, int] | None:
    """Returns the source that holds the frame's text, and by how many lines and columns it is moved there."""
    holder = source_frame(frame)
    source = source_of(holder.f_code.co_filename)
    moved = (0, 0) if holder is frame else timed.offset(source.text, holder.f_lineno)
    return None if moved is None else (source, *moved)


def running_call(frame: FrameType, fits: Callable[[ast.Call], bool]) -> ast.Call | None:
    """Returns the call that `frame` is making. Python 3.10 knows only its line, so there it must be the only one."""
    if (origin := _origin(frame)) is None:
        return None
    source, lines_down, columns_right = origin
    line = frame.f_lineno + lines_down
    calls: list[ast.Call] = []
    if sys.version_info >= (3, 11):
        _, last, _, column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        end = ((last or 0) + lines_down, (column or 0) + columns_right)
        calls = [node for node in source.calls if (node.end_lineno, node.end_col_offset) == end]
    # IPython may change the spaces between the words of a %time line, and so its columns.
    if sys.version_info < (3, 11) or (columns_right and not any(map(fits, calls))):
        calls = [node for node in source.calls if line in (node.lineno, node.func.end_lineno)]
    found = [node for node in calls if fits(node)]
    if len(found) > 1:
        found = [node for node in found if node.func.end_lineno == line]
    return found[0] if len(found) == 1 else None


def resolve(node: ast.expr, frame: FrameType) -> object:
    """Returns what a name or a dotted name stands for. Reading a frame's locals keeps them alive past a `del`."""
    if isinstance(node, ast.Name):
        is_local = node.id in (
            *frame.f_code.co_varnames,
            *frame.f_code.co_freevars,
            *frame.f_code.co_cellvars,
        )
        return (frame.f_locals if is_local else frame.f_globals).get(node.id)
    if isinstance(node, ast.Attribute):
        with suppress(Exception):
            return getattr(resolve(node.value, frame), node.attr)
    return None
