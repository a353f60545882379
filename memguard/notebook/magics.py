"""`%memguard` and `%%memguard`: parse, call, display."""

from __future__ import annotations

import weakref
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from memguard import flow
from memguard.call import capture_call
from memguard.errors import MemGuardError
from memguard.guards.large_calls import LargeCalls
from memguard.guards.maps import intercepting
from memguard.notebook.arguments import COMMANDS, PARSER, Line, parse_line, suggestion
from memguard.notebook.cell import Cell, without_our_frames
from memguard.notebook.display import default_display
from memguard.notebook.status import clean_text, status_bundle
from memguard.patching import guarded_calls_made
from memguard.records.fixes import Fix, Rewrite
from memguard.records.forecast import Finding, Range
from memguard.reporting.assess import of_one_call
from memguard.rules import removed_argument

HELP = f"""Profile, tune and safely run each Dataset.map and filter in a cell.

::

    %%memguard [run] [options]        profile, tune and run each call, under a live panel
    %%memguard profile [options]      report on the first call, and stop the cell there
    %memguard run|profile [options] STATEMENT
    %memguard status                  this machine's real limits, and memguard's disk use
    %memguard clean                   delete the stored chunks that no live result uses

{PARSER.format_help()}"""


class _Profiled(BaseException):
    """Ends the cell at its first call, so that no name is bound to something that is not the result."""


def _keep_report(finding: Finding, need: Range, free_ram: int, rewrite: Rewrite | None) -> None:
    flow.keep(of_one_call(finding, need, free_ram, rewrite))


class _Session:
    """One execution of a guarded cell."""

    def __init__(self, line: Line, cell: Cell) -> None:
        self._line, self._cell = line, cell
        self._told: set[str] = set()
        self._fixes: list[Fix] = []
        self._result: weakref.ref[Any] | None = None

    def run(self, local_names: dict[str, Any] | None) -> Any:
        before = guarded_calls_made()
        try:
            with intercepting(self._on_call, self._on_streaming):
                value = self._cell.run(
                    local_names, LargeCalls(self._line.options, self._on_large_call, _keep_report).watching
                )
        except _Profiled:
            return None
        except AttributeError as error:
            if advice := removed_argument.for_missing_method(str(error)):
                print(f"memguard: removed-argument: {advice.message}\n{advice.words}")
            raise
        if guarded_calls_made() == before and not self._told:
            print("memguard: this cell ran as usual, and called no Dataset.map or filter.")
        return value

    def _on_call(self, kind: str, data: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = capture_call(kind, data, args, kwargs, self._line.batch_size)
        if self._line.command != "profile":
            if self._line.options.output and self._result is not None and self._result() is not data:
                raise MemGuardError(
                    "--output holds one result, and this cell makes a second from other data. "
                    "Give each its own cell and folder, or map them as one DatasetDict."
                )
            result = flow.run(call, self._line.options, default_display(), self._fixes)
            self._result = weakref.ref(result)
            return result
        flow.report_on(call, self._line.options, default_display())
        print(f"memguard: the cell stopped at this {kind}, and its result was not bound to any name.")
        if later := self._cell.calls_not_reached():
            print("Not reached:", *later, sep="\n  ")
        raise _Profiled

    def _on_large_call(self, summary: str) -> None:
        self._tell(summary)
        if self._line.command == "profile":
            print("memguard: the cell stopped before this call.")
            raise _Profiled

    def _on_streaming(self) -> None:
        self._tell("a streaming dataset maps lazily, as it is read, so its call was left as it is.")

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            print(f"memguard: {text}")


@magics_class
class MemGuardMagics(Magics):
    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def memguard(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        __tracebackhide__ = True
        try:
            return self._dispatch(parse_line(line), cell, local_ns)
        except MemGuardError as error:
            raise UsageError(str(error)) from None
        except BaseException as error:
            error.__traceback__ = without_our_frames(error)
            raise

    memguard.__doc__ = HELP

    def _dispatch(self, line: Line, body: str | None, local_names: dict[str, Any] | None) -> Any:
        if line.statement and (body is not None or line.command in ("", "status", "clean")):
            word = line.statement.split()[0]
            raise MemGuardError(f"{word!r} is not a command or an option.{suggestion(word, list(COMMANDS))}")
        if line.command in ("status", "clean"):
            if body is not None:
                raise MemGuardError(
                    f"{line.command} takes no cell. Use %memguard {line.command}, with one %."
                )
            if line.command == "status":
                display(status_bundle(line.options, self.shell.user_ns), raw=True)
            else:
                print(clean_text())
            return None
        if body is None and not line.statement:
            raise MemGuardError("There is no statement to run. For a whole cell, start it with %%memguard.")
        cell = Cell(self.shell, line.statement if body is None else body, first_line=1 if body is None else 2)
        return _Session(line, cell).run(local_names)
