"""Find the expression that an instruction belongs to."""

from __future__ import annotations

import ast
import dis
import re
import sys
from collections.abc import Iterator
from types import CodeType

from memguard.core.source.text import Source

_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_OPERATION = re.compile(r"CALL_\w+|BINARY_(?!SUBSCR)\w+|COMPARE_OP|IS_OP|CONTAINS_OP")


def running_node(source: Source, code: CodeType, line: int, offset: int) -> ast.expr | None:
    if sys.version_info < (3, 11):
        return _operation_by_order(source, code, line, offset)
    nodes = [node for node in source.nodes() if isinstance(node, ast.expr)]
    first_line, end_line, column, end_column = list(code.co_positions())[offset // 2]
    ending = [node for node in nodes if (node.end_lineno, node.end_col_offset) == (end_line, end_column)]
    exact = [node for node in ending if (node.lineno, node.col_offset) == (first_line, column)]
    # In a chain over several lines, a method's call starts at the method's name.
    return next(iter(exact or [node for node in ending if isinstance(node, ast.Call)][-1:]), None)


def _operation_by_order(source: Source, code: CodeType, line: int, offset: int) -> ast.expr | None:
    """Python 3.10 has no columns, but a statement's calls and operators are compiled in the order in which they run."""
    around = [
        each
        for each in source.nodes()
        if isinstance(each, ast.stmt) and each.lineno <= line <= (each.end_lineno or 0)
    ]
    if not around:
        return None
    statement, operations = around[-1], list(_operations(around[-1]))
    if code.co_name.startswith("<") and code.co_name.endswith(("comp>", "genexpr>", "lambda>")):
        inner = [each for each in operations if isinstance(each, _COMPREHENSIONS)]
        if len(inner) != 1:
            return None
        operations = list(
            _operations(ast.Expr(inner[0].value if isinstance(inner[0], ast.DictComp) else inner[0].elt))
        )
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
