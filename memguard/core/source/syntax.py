"""Answer small questions about parsed and compiled code."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from types import CodeType


def last_name(node: ast.AST | None) -> str:
    """Returns "mean" for `np.mean` or `x.mean(0)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return str(getattr(node, "attr", getattr(node, "id", "")))


def argument(call: ast.Call, position: int | None, *names: str) -> ast.expr | None:
    """Returns what the call is given at this position, or else under one of these names."""
    if position is not None and position < len(call.args):
        return call.args[position]
    return next((word.value for word in call.keywords if word.arg in names), None)


def calls_in(*nodes: ast.AST) -> list[ast.Call]:
    return [each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Call)]


def _names(*nodes: ast.AST) -> Iterator[ast.Name]:
    return (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))


def all_names(*nodes: ast.AST) -> set[str]:
    return {each.id for each in _names(*nodes)}


def names_read(*nodes: ast.AST) -> set[str]:
    return {each.id for each in _names(*nodes) if isinstance(each.ctx, ast.Load)}


def names_bound(*nodes: ast.AST) -> set[str]:
    return {each.id for each in _names(*nodes) if isinstance(each.ctx, ast.Store)}


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """Yields the code, and that of every function, class and comprehension inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def names_in_code(code: CodeType) -> list[str]:
    """Lists the globals and attributes that the code names, at any depth."""
    return [name for each in nested_code(code) for name in each.co_names]
