"""Run the user's cell as IPython would, but let its exceptions reach the magic."""

from __future__ import annotations
import __future__

import ast
import inspect
import io
import sys
import tokenize
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.source.cell_text import note_typed

_NOT_CODE = (tokenize.NEWLINE, tokenize.NL, tokenize.COMMENT, tokenize.ENDMARKER, tokenize.DEDENT)
_LONGEST_QUOTE = 60  # characters of a chain of calls, so that each fits on a line


class Cell:
    """The body of a cell under a magic is run one statement at a time."""

    def __init__(self, shell: Any, text: str, first_line: int) -> None:
        self._shell, self.text, self.is_whole = shell, text, first_line > 1
        # Blank lines in place of the magic's own keep line numbers as the user sees them.
        padding = "\n" * (first_line - 1)
        self.python = padding + shell.transform_cell(text)
        self.name = shell.compile.cache(self.python, shell.displayhook.prompt_count or 0)
        note_typed(self.name, self.python, padding + text)
        self.tree = shell.transform_ast(ast.parse(self.python, self.name))

    def run(self, local_names: dict[str, Any] | None) -> Any:
        """Return the value of a last expression, unless a semicolon silences it."""
        body = list(self.tree.body)
        last = body.pop() if body and isinstance(body[-1], ast.Expr) else None
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT | self._shell.compile.flags
        steps = []
        for statement in body:
            steps.append(compile(ast.Module([statement], []), self.name, "exec", flags, dont_inherit=True))
            flags |= steps[-1].co_flags & __future__.annotations.compiler_flag
        if isinstance(last, ast.Expr):
            steps.append(compile(ast.Expression(last.value), self.name, "eval", flags, dont_inherit=True))
        if any(step.co_flags & inspect.CO_COROUTINE for step in steps):
            raise MemGuardError("A magic cannot await. Move the lines with await to a cell of their own.")
        value = None
        for step in steps:
            value = eval(step, self._shell.user_global_ns, local_names)
        tokens = [
            t for t in tokenize.generate_tokens(io.StringIO(self.python).readline) if t.type not in _NOT_CODE
        ]
        return None if tokens and tokens[-1].string == ";" else value

    def calls_not_reached(self) -> list[str]:
        """List the cell's other map and filter calls, from the statement that is running now."""
        frame: Any = sys._getframe()
        lines = []
        while frame is not None:
            lines += [frame.f_lineno] if frame.f_code.co_filename == self.name else []
            frame = frame.f_back
        if not lines:
            return []
        calls = [node for node in ast.walk(self.tree) if isinstance(node, ast.Call) and _is_map(node)]
        calls.sort(key=lambda node: (node.end_lineno, node.end_col_offset))  # the order in which they run
        current = next((node for node in calls if node.lineno <= lines[0] <= (node.end_lineno or 0)), None)
        statement = next(node for node in self.tree.body if (node.end_lineno or 0) >= lines[-1])
        # A call inside a helper that is still running, or inside what follows it.
        later = [
            node for node in calls if node.lineno >= min(statement.lineno, lines[0]) and node is not current
        ]
        later = [node for node in later if (node.end_lineno or 0) >= lines[0]]
        return [
            f"line {node.func.end_lineno}: {ast.unparse(node.func)[-_LONGEST_QUOTE:]}(...)" for node in later
        ]


def _is_map(node: ast.Call) -> bool:
    return isinstance(node.func, ast.Attribute) and node.func.attr in ("map", "filter")
