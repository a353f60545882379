"""Quote the user's own code back to them: their names, and their calls with an argument changed."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from memguard.libraries import is_library_file
from memguard.usercode.preprocessors import INPUT_KEYWORDS

DROP = object()


def user_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if not is_library_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


def name_of(value: object, fallback: str) -> str:
    """A global name of the value. Reading a frame's locals would keep them alive past a `del`."""
    for frame in user_frames():
        for name, candidate in list(frame.f_globals.items()):
            if candidate is value and name.isidentifier() and not name.startswith("_"):
                return name
    return fallback


def function_code(function: Any) -> str:
    """An expression for the function: its name, or a lambda's own text."""
    own_name = getattr(function, "__name__", "")
    if own_name == "<lambda>":
        code = function.__code__
        found = [
            n
            for n in _nodes(code.co_filename)
            if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno
        ]
        return name_of(function, ast.unparse(found[0]) if len(found) == 1 else "function")
    return (
        "None" if function is None else name_of(function, own_name if own_name.isidentifier() else "function")
    )


def calling_code(is_target: Callable[[object], bool]) -> tuple[str, str]:
    """The user's call that is running now: where it is, and its text if the source can be found."""
    frame = next(user_frames(), None)
    if frame is None:
        return "", ""
    name = frame.f_code.co_name
    place = f"line {frame.f_lineno}" + ("" if name.startswith("<") else f" ({name})")
    for node in _nodes(frame.f_code.co_filename):
        on_the_line = isinstance(node, ast.Call) and node.lineno <= frame.f_lineno <= (node.end_lineno or 0)
        if on_the_line and isinstance(node, ast.Call) and is_target(_resolve(node.func, frame)):
            return place, ast.unparse(node)
    return place, ""


def _nodes(filename: str) -> list[ast.AST]:
    return _calls_and_lambdas("".join(linecache.getlines(filename)))


@functools.lru_cache(maxsize=4)
def _calls_and_lambdas(text: str) -> list[ast.AST]:
    with suppress(SyntaxError, ValueError):
        return [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Call | ast.Lambda)]
    return []


def _resolve(node: ast.expr, frame: FrameType) -> object:
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        with suppress(Exception):
            return getattr(_resolve(node.value, frame), node.attr)
    return None


def edit_call(code: str, first: str = "{}", **keywords: object) -> str:
    """`first` wraps the call's input, at {}. A keyword is set to its value, or removed by DROP."""
    call = ast.parse(code, mode="eval").body
    assert isinstance(call, ast.Call)

    def wrapped(node: ast.expr) -> ast.expr:
        simple = isinstance(
            node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.List | ast.ListComp
        )
        return _expression(first.replace("{}", ast.unparse(node) if simple else f"({ast.unparse(node)})"))

    if call.args:
        call.args[0] = call.args[0] if isinstance(call.args[0], ast.Starred) else wrapped(call.args[0])
    elif given := [word for name in INPUT_KEYWORDS for word in call.keywords if word.arg == name]:
        given[0].value = wrapped(given[0].value)
    call.keywords = [word for word in call.keywords if word.arg not in keywords]
    call.keywords += [
        ast.keyword(name, _expression(repr(v))) for name, v in keywords.items() if v is not DROP
    ]
    return ast.unparse(call)


def callee(code: str) -> str:
    call = ast.parse(code, mode="eval").body
    return ast.unparse(call.func) if isinstance(call, ast.Call) else code


def _expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body
