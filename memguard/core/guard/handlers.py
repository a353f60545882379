"""Read from its source what a running line is part of: a handler meant for a stop, one that would lose it, or clean-up."""

from __future__ import annotations

import ast
import enum
import functools
import linecache
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType

from memguard.core.libraries import is_library_file

_MEANT = frozenset({"MemoryError", "ArrowMemoryError", "MemGuardError"})
_BROAD = frozenset({"Exception", "BaseException"})


class Part(enum.Enum):
    ORDINARY = enum.auto()
    MEANT = enum.auto()  # the body of an `except MemoryError`
    SWALLOWING = enum.auto()  # the body of any other handler that may raise nothing
    CLEAN_UP = enum.auto()  # an error raised here would skip a `finally` or a `with`'s exit
    BESIDE = enum.auto()  # in a loop, but outside its `try` that is meant for a stop
    UNKNOWN = enum.auto()


def is_batch_size_search(frame: FrameType) -> bool:
    """accelerate's loop for auto_find_batch_size, which tries a smaller batch after a RuntimeError."""
    return (
        frame.f_code.co_name == "decorator" and frame.f_globals.get("__name__") == "accelerate.utils.memory"
    )


def _names_the_error(frame: FrameType) -> bool:
    return not _MEANT.isdisjoint(frame.f_code.co_names)


def has_meant_handler(frame: FrameType) -> bool:
    if not _names_the_error(frame):
        return False
    parts = _parts(_source_of(frame))
    return parts is None or any(parts.get(line or 0) is Part.MEANT for *_, line in frame.f_code.co_lines())


def part_of(frame: FrameType) -> Part:
    """Libraries' files are large, so one is read only where it may hold a handler that is meant for a stop."""
    names_it = _names_the_error(frame)
    if is_library_file(frame.f_code.co_filename) and not names_it:
        return Part.UNKNOWN
    parts = _parts(_source_of(frame))
    if parts is None:
        return Part.MEANT if names_it else Part.UNKNOWN
    return parts.get(frame.f_lineno, Part.ORDINARY)


def _source_of(frame: FrameType) -> str:
    """IPython keeps no source for the body of a %%time cell, but the magic holds it while it runs."""
    if frame.f_code.co_filename != "<timed exec>":
        return "".join(linecache.getlines(frame.f_code.co_filename))
    magic = next((each for each, _ in walk_stack(frame) if each.f_code.co_name == "time"), None)
    return str(magic.f_locals.get("expr", "")) if magic else ""


@functools.lru_cache(maxsize=16)
def _parts(source: str) -> dict[int, Part] | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    parts: dict[int, Part] = {}
    for node in ast.walk(tree):  # outer nodes come first, so inner ones have the last word
        for lines, part in _marks(node):
            parts.update(dict.fromkeys(lines, part))
    return parts if source else None


def _marks(node: ast.AST) -> Iterator[tuple[range, Part]]:
    if isinstance(node, ast.ExceptHandler):
        yield range(node.lineno, node.body[0].lineno), Part.CLEAN_UP
        yield _lines(node.body), _kind_of(node)
    elif isinstance(node, ast.With | ast.AsyncWith):
        # Python comes back to this line to leave the block, and contextlib.suppress does its work there.
        is_meant = _MEANT & _names(node.items[-1])
        lines = range(node.lineno, max(node.body[0].lineno, node.lineno + 1))
        yield lines, Part.MEANT if is_meant else Part.CLEAN_UP
    elif isinstance(node, ast.For | ast.While) and any(map(_is_meant_try, node.body)):
        yield _lines([node]), Part.BESIDE
    elif isinstance(node, ast.Try):
        if _is_meant_try(node):
            yield _lines(node.body), Part.ORDINARY
        # Python 3.11 leaves this line out of the handlers around it.
        yield range(node.lineno, node.body[0].lineno), Part.CLEAN_UP
        if node.finalbody:
            yield _lines(node.finalbody), Part.CLEAN_UP


def _is_meant_try(node: ast.AST) -> bool:
    return isinstance(node, ast.Try) and Part.MEANT in map(_kind_of, node.handlers)


def _always_raises(body: list[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_raises(last.body) and _always_raises(last.orelse)
    return isinstance(last, ast.Raise)


def _kind_of(handler: ast.ExceptHandler) -> Part:
    names = _names(handler.type) if handler.type else _BROAD
    if isinstance(handler.body[-1], ast.Raise) and handler.body[-1].exc is None:
        return Part.CLEAN_UP
    if names & _MEANT:
        return Part.MEANT
    # A handler on one line is reached while its type is tested, before it is known to match.
    may_not_match = handler.lineno == handler.body[0].lineno and not names & _BROAD
    if may_not_match or _always_raises(handler.body):
        return Part.CLEAN_UP
    return Part.SWALLOWING


def _names(tree: ast.AST) -> frozenset[str]:
    return frozenset(getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree))


def _lines(body: list[ast.stmt]) -> range:
    return range(body[0].lineno, (body[-1].end_lineno or body[-1].lineno) + 1)
