"""Describe what is traced: the user's cell or function, and each variant of it that the kernel asks about."""

from __future__ import annotations

import ast
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.source.edits import dedented
from memguard.core.source.syntax import calls_in, last_name
from memguard.forecast.hollow.cards import Card

# Calls that show or store results. Code that is made only of these holds no memory worth a forecast.
_REPORTING = re.compile(
    r"(print|display|save|push_to_hub|write|dump|close|log|to_csv|to_json|add_scalar)(_\w+)?|savefig|plot|show|open"
    r"|info|makedirs|state_dict|format|len|round|str|float|item|append|mean|finish|time"
    r"|(batch_)?decode|tolist|argmax|cpu|numpy|classification_report|confusion_matrix|(accuracy|f1|roc_auc)_score"
)


@dataclass(frozen=True)
class Job:
    text: str  # the cell, or the function's definition; empty if that cannot be read
    namespace: dict[str, Any]
    function: Callable[[], Any] | None = None
    file: str = "<preflight>"
    first_line: int = 1  # of the text, as the user sees it numbered

    @property
    def noun(self) -> str:
        return "cell" if self.function is None else "function"

    def statements(self, tree: ast.AST | None = None) -> list[ast.stmt]:
        """Returns the top-level statements of the cell or the function, numbered from the start of the text."""
        body: Any = (tree or ast.parse(self.text)).body  # type: ignore[attr-defined]
        return body[0].body if self.function is not None and body else body

    def only_reports_from(self, line: int) -> bool:
        """Tells whether nothing of weight is left to run, once the statement on this line has failed."""
        line -= self.first_line - 1
        left = [each for each in self.statements() if (each.end_lineno or 0) >= line]
        if not left or line < left[0].lineno:
            return False
        return not any(map(does_work, left))  # the one that failed may not have reached its own work


@dataclass(frozen=True)
class Resize:
    """This asks for other batches than the code's own."""

    rows: int | None = None
    written_rows: int | None = None  # of the batches that are meant
    has_loader: bool = False
    trains: bool = False  # then a Trainer's evaluation keeps its own size


@dataclass(frozen=True)
class Variant:
    """A variant is the job on one card, perhaps with other text or other batches."""

    card: Card | None
    text: str | None = None  # in place of the job's own
    resize: Resize = Resize()


def does_work(node: ast.AST) -> bool:
    return any(not _REPORTING.fullmatch(last_name(call)) for call in calls_in(node))


def of_cell(text: str, namespace: dict[str, Any], first_line: int = 1) -> Job:
    compile("\n" * (first_line - 1) + text, Job.file, "exec")  # a SyntaxError is the user's own
    return Job(text, namespace, first_line=first_line)


def of_function(function: Any) -> Job:
    if not callable(function):
        raise MemGuardError(
            f"preflight was given a {type(function).__name__}. Pass a function that loads and runs the model, "
            "without calling it: memguard.preflight(train)."
        )
    with suppress(ValueError):  # a builtin may have no signature
        try:
            inspect.signature(function).bind()
        except TypeError as error:
            raise MemGuardError(
                f"preflight calls the function with no arguments, and it is {error}. Wrap it: lambda: train(...)."
            ) from None
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise MemGuardError(
            "Calling this function would not run it. Pass one that runs the model when called."
        )
    if not isinstance(function, FunctionType):
        return Job("", {}, function)
    code, text = function.__code__, ""
    with suppress(OSError, SyntaxError):
        found = dedented(inspect.getsource(code))
        definition = ast.parse(found).body[0]
        if isinstance(definition, ast.FunctionDef) and definition.name == code.co_name:
            text = found
    return Job(text, {}, function, code.co_filename, code.co_firstlineno)
