"""Read a running line's role from its source: it may handle a stop, swallow it, or clean up after it."""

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


class Role(enum.Enum):
    ORDINARY = enum.auto()
    MEANT = enum.auto()  # the body of an `except MemoryError`
    SUPPRESSING = enum.auto()  # the line of a `with suppress(MemoryError)`, which may hold its body too
    SWALLOWING = enum.auto()  # the body of any other handler that may raise nothing
    CLEAN_UP = enum.auto()  # an error raised here would skip a `finally` or a `with`'s exit
    BESIDE = enum.auto()  # in a loop, but outside its `try` that is meant for a stop
    UNKNOWN = enum.auto()


MEANT_ROLES = (Role.MEANT, Role.SUPPRESSING)


def is_batch_size_search(frame: FrameType) -> bool:
    """Tell whether the frame is accelerate's auto_find_batch_size loop, which tries a smaller batch after a RuntimeError."""
    return (
        frame.f_code.co_name == "decorator" and frame.f_globals.get("__name__") == "accelerate.utils.memory"
    )


def _names_the_error(frame: FrameType) -> bool:
    return not _MEANT.isdisjoint(frame.f_code.co_names)


def has_meant_handler(frame: FrameType) -> bool:
    if not _names_the_error(frame):
        return False
    roles = _roles(_source_of(frame))
    return roles is None or any(roles.get(line or 0) in MEANT_ROLES for *_, line in frame.f_code.co_lines())


def role_of(frame: FrameType) -> Role:
    """Return the role of the frame's running line.

    Libraries' files are large, so one is read only where it may hold a handler that is meant for a stop.
    """
    names_it = _names_the_error(frame)
    if is_library_file(frame.f_code.co_filename) and not names_it:
        return Role.UNKNOWN
    roles = _roles(_source_of(frame))
    if roles is None:
        return Role.MEANT if names_it else Role.UNKNOWN
    return roles.get(frame.f_lineno, Role.ORDINARY)


def _source_of(frame: FrameType) -> str:
    """Return the frame's source.

    IPython keeps no source for the body of a %%time cell, but the magic holds it while it runs.
    """
    if frame.f_code.co_filename != "<timed exec>":
        return "".join(linecache.getlines(frame.f_code.co_filename))
    magic = next((each for each, _ in walk_stack(frame) if each.f_code.co_name == "time"), None)
    return str(magic.f_locals.get("expr", "")) if magic else ""


@functools.lru_cache(maxsize=16)
def _roles(source: str) -> dict[int, Role] | None:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    roles: dict[int, Role] = {}
    for node in ast.walk(tree):  # outer nodes come first, so inner ones have the last word
        for lines, role in _marks(node):
            roles.update(dict.fromkeys(lines, role))
    return roles if source else None


def _marks(node: ast.AST) -> Iterator[tuple[range, Role]]:
    if isinstance(node, ast.ExceptHandler):
        yield range(node.lineno, node.body[0].lineno), Role.CLEAN_UP
        yield _lines(node.body), _kind_of(node)
    elif isinstance(node, ast.With | ast.AsyncWith):
        # Python comes back to this line to leave the block, and contextlib.suppress does its work there.
        is_meant = _MEANT & _names(node.items[-1])
        lines = range(node.lineno, max(node.body[0].lineno, node.lineno + 1))
        yield lines, Role.SUPPRESSING if is_meant else Role.CLEAN_UP
    elif isinstance(node, ast.For | ast.While) and any(map(_is_meant_try, node.body)):
        yield _lines([node]), Role.BESIDE
    elif isinstance(node, ast.Try):
        if _is_meant_try(node):
            yield _lines(node.body), Role.ORDINARY
        # Python 3.11 leaves this line out of the handlers around it.
        yield range(node.lineno, node.body[0].lineno), Role.CLEAN_UP
        if node.finalbody:
            yield _lines(node.finalbody), Role.CLEAN_UP


def _is_meant_try(node: ast.AST) -> bool:
    return isinstance(node, ast.Try) and Role.MEANT in map(_kind_of, node.handlers)


def _always_raises(body: list[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_raises(last.body) and _always_raises(last.orelse)
    return isinstance(last, ast.Raise)


def _kind_of(handler: ast.ExceptHandler) -> Role:
    names = _names(handler.type) if handler.type else _BROAD
    if isinstance(handler.body[-1], ast.Raise) and handler.body[-1].exc is None:
        return Role.CLEAN_UP
    if names & _MEANT:
        return Role.MEANT
    # A handler on one line is reached while its type is tested, before it is known to match.
    may_not_match = handler.lineno == handler.body[0].lineno and not names & _BROAD
    if may_not_match or _always_raises(handler.body):
        return Role.CLEAN_UP
    return Role.SWALLOWING


def _names(tree: ast.AST) -> frozenset[str]:
    return frozenset(getattr(node, "id", getattr(node, "attr", "")) for node in ast.walk(tree))


def _lines(body: list[ast.stmt]) -> range:
    return range(body[0].lineno, (body[-1].end_lineno or body[-1].lineno) + 1)
