"""Quote the user's own code back to them: their names, and the call that is running."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from memguard.core.source.fixes import Spot
from memguard.core.source.text import resolve, running_call, source_frame, source_of, user_frames


def name_of(value: object, fallback: str) -> str:
    """Returns a global name of the value. Reading a frame's locals would keep them alive past a `del`."""
    for frame in user_frames():
        for name, candidate in list(frame.f_globals.items()):
            if candidate is value and name.isidentifier() and not name.startswith("_"):
                return name
    return fallback


def function_code(function: Any) -> str:
    """Returns an expression for the function: its name, or a lambda's own text."""
    own_name = getattr(function, "__name__", "")
    if own_name == "<lambda>" and (code := getattr(function, "__code__", None)):
        nodes = source_of(code.co_filename).nodes()
        found = [n for n in nodes if isinstance(n, ast.Lambda) and n.lineno == code.co_firstlineno]
        return name_of(function, ast.unparse(found[0]) if len(found) == 1 else "function")
    return (
        "None" if function is None else name_of(function, own_name if own_name.isidentifier() else "function")
    )


def calling_code(is_target: Callable[[object], bool]) -> tuple[str, str, Spot | None]:
    """Returns the user's running call: its place in words, and its text and spot if the source is there."""
    frame = next(user_frames(), None)
    if frame is None:
        return "", "", None
    name = frame.f_code.co_name
    place = f"line {frame.f_lineno}" + ("" if name.startswith("<") else f" ({name})")
    node = running_call(frame, lambda node: is_target(resolve(node.func, frame)))
    if node is None:
        return place, "", None
    return place, ast.unparse(node), source_of(source_frame(frame).f_code.co_filename).spot(node)


def callee(code: str) -> str:
    call = ast.parse(code, mode="eval").body
    return ast.unparse(call.func) if isinstance(call, ast.Call) else code
