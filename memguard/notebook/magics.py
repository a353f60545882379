"""Parse a `%memguard` or `%%memguard` line, make its call, and display the outcome."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic import Magics, line_cell_magic, magics_class, needs_local_scope, no_var_expand
from IPython.display import display

from memguard.core.errors import MemGuardError
from memguard.core.guard.armed import armed_source, trim, without_our_frames
from memguard.core.patching import guarded_calls_made
from memguard.core.source.fixes import GUARDED_CODE
from memguard.guarding import Guarding, explainer_for
from memguard.mapping import pipeline
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.rules import removed_argument
from memguard.notebook.always_on import AlwaysOn
from memguard.notebook.arguments import COMMANDS, PARSER, MagicLine, parse_line, suggestion
from memguard.notebook.cell import Cell
from memguard.notebook.cell_inputs import CellInputs
from memguard.notebook.display import default_display
from memguard.notebook.error_card import free_text, show_card
from memguard.notebook.history import facts_of, running_cells
from memguard.notebook.preflight import run_preflight
from memguard.notebook.status import clean_text, status_bundle

HELP = f"""Profile, tune and safely run each Dataset.map and filter in a cell.

::

    %%memguard [run] [options]        profile, tune and run each call, under a live panel
    %%memguard profile [options]      report on the first call, and stop the cell there
    %%memguard preflight [--gpu NAME] forecast whether the cell's models fit; run nothing for real, bind nothing
    %memguard run|profile|preflight [options] STATEMENT
    %memguard on [options]            guard all that follows, until %memguard off
    %memguard status                  whether the guard is on, the real limits, and who holds the memory
    %memguard free                    release what only IPython's Out, an old traceback or torch's cache holds
    %memguard clean [--all]           delete stored runs that are not in use; with --all, also unfinished ones

{PARSER.format_help()}"""


_WITHOUT_CODE = ("status", "free", "clean", "on", "off")


class _Profiled(BaseException):
    """Ends the cell at its first call, so that no name is bound to something that is not the result."""


class _MagicCell(Guarding):
    """Runs a cell under a magic, which also tells of what it left alone."""

    def __init__(self, line: MagicLine, cell: Cell) -> None:
        super().__init__(line.options, line.batch_size, default_display)
        self._profiles, self._cell = line.command == "profile", cell
        self._told: set[str] = set()

    def run(self, shell: Any, local_names: dict[str, Any] | None) -> Any:
        before = guarded_calls_made()
        # A profile's limit is that of some other machine.
        limit = None if self._profiles else self.options.memory_limit
        facts = facts_of(shell, "".join(running_cells()[:1]))
        facts["file"] = self._cell.name if self._cell.is_whole else "-"  # a statement's line is not known
        inputs = CellInputs(self._cell.python, shell.user_ns) if self._profiles else None
        explainer = explainer_for(
            shell.user_ns, self._cell.text, replace(self.options, memory_limit=limit), show_card
        )
        armed = armed_source("cell", self._cell.text, limit, shell.user_ns, explainer.on_stop, **facts)
        try:
            with explainer.explaining(), self.watching(), armed:
                value = self._cell.run(local_names)
        except _Profiled:
            if inputs is not None and (names := inputs.restore()):
                print(
                    f"memguard: put back {', '.join(names)}, so that this cell or its rewrite can run next."
                )
            return None
        except AttributeError as error:
            if advice := removed_argument.for_missing_method(str(error)):
                print(f"memguard: removed-argument: {advice.message}\n{advice.words}")
            raise
        if self.options.output and self._result is None:
            self._tell(
                "nothing was written to --output, which is for a Dataset's own map. memguard.map takes output=."
            )
        if guarded_calls_made() == before and not self._told:
            print("memguard: this cell stayed within its limit, and called no Dataset.map or filter.")
        return value

    def on_call(self, call: MapCall, data: Any) -> Any:
        if not self._profiles:
            return super().on_call(call, data)
        pipeline.report_on(call, self.options, default_display())
        print(f"memguard: the cell stopped at this {call.kind}, and its result was not bound to any name.")
        if later := self._cell.calls_not_reached():
            print("Not reached:", *later, sep="\n  ")
        raise _Profiled

    def on_large_call(self, summary: str) -> None:
        self._tell(summary)
        if self._profiles:
            print("memguard: the cell stopped before this call.")
            raise _Profiled

    def on_streaming(self) -> None:
        self._tell(
            "a streaming dataset maps lazily, as it is read, so its call was left as it is. "
            "memguard.map(stream, function) runs it in workers, and writes it to disk."
        )

    def _tell(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            print(f"memguard: {text}")


@magics_class
class MemGuardMagics(Magics):
    def __init__(self, shell: Any) -> None:
        super().__init__(shell)
        self.always_on = AlwaysOn(shell)

    @no_var_expand
    @needs_local_scope
    @line_cell_magic
    def memguard(self, line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> Any:
        __tracebackhide__ = True
        try:
            return self._dispatch(parse_line(line, self.always_on.words), cell, local_ns)
        except MemGuardError as error:
            trim(error)
            raise UsageError(str(error)) from None
        except BaseException as error:
            trim(error)
            error.__traceback__ = without_our_frames(error)
            raise

    memguard.__doc__ = HELP

    def _dispatch(self, line: MagicLine, body: str | None, local_names: dict[str, Any] | None) -> Any:
        if line.command == "help":
            return print(HELP.replace("::\n\n", ""))
        if line.statement and (body is not None or line.command in ("", *_WITHOUT_CODE)):
            word = line.statement.split()[0]
            raise MemGuardError(f"{word!r} is not a command or an option.{suggestion(word, list(COMMANDS))}")
        if line.command in _WITHOUT_CODE:
            if body is not None:
                raise MemGuardError(
                    f"{line.command} takes no cell. Use %memguard {line.command}, with one %."
                )
            if line.command == "status":
                display(status_bundle(line.options, self.shell.user_ns, self.always_on.is_on), raw=True)
            elif line.command == "free":
                print(free_text(self.shell))
            elif line.command == "clean":
                print(clean_text(everything=line.everything))
            else:
                print(self.always_on.start(line) if line.command == "on" else self.always_on.stop())
            return None
        if body is None and not line.statement:
            raise MemGuardError("There is no statement to run. For a whole cell, start it with %%memguard.")
        outer = GUARDED_CODE.set("the %memguard line" if body is None else "your cell")
        try:
            with self.always_on.suspended():
                if line.command == "preflight":
                    return run_preflight(self.shell, line, body, local_names)
                text, first_line = (line.statement, 1) if body is None else (body, 2)
                return _MagicCell(line, Cell(self.shell, text, first_line)).run(self.shell, local_names)
        finally:
            GUARDED_CODE.reset(outer)
