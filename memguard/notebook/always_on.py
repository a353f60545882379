"""`%memguard on`: guard each cell through IPython's events, and leave the running of it to IPython."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from IPython.core.error import UsageError

from memguard.errors import MemGuardError
from memguard.guarding import Guarding
from memguard.guards.memory.guard import MemoryGuard, guarding_memory, missing_part
from memguard.guards.tracebacks import as_shown
from memguard.machine import read_machine
from memguard.notebook.arguments import Line
from memguard.notebook.display import default_display
from memguard.patching import replaced
from memguard.planning.budget import check_room
from memguard.store.store import default_folder
from memguard.units import size_text

_ON_A_GPU = "Once CUDA has started, a cell that grows is stopped, but one huge request is not refused."


class AlwaysOn:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._line: Line | None = None
        self._memory: MemoryGuard | None = None
        self._while_on, self._while_cell = ExitStack(), ExitStack()
        self._depth = 0  # %%capture and %rerun run a cell inside a cell
        self._title = ""
        self._shown: BaseException | None = None  # in place of the cell's own error

    @property
    def words(self) -> tuple[str, ...]:
        return self._line.words if self._line else ()

    def start(self, line: Line) -> str:
        if line.options.output:
            raise MemGuardError("--output holds one result, so it is for one cell: %%memguard --output DIR.")
        machine, asked = read_machine(default_folder()), line.options.memory_limit
        check_room(machine, asked)
        self.stop()
        self._line = line
        self._memory = self._while_on.enter_context(guarding_memory(asked, self._shell.user_ns))
        for event, callback in (("pre_run_cell", self._before), ("post_run_cell", self._after)):
            self._shell.events.register(event, callback)
            self._while_on.callback(self._shell.events.unregister, event, callback)
        limit = size_text(machine.kernel_ram + machine.free_ram(asked))
        partly = missing_part() or _ON_A_GPU * bool(machine.gpus)
        return f"memguard is on for every later cell, with a limit of {limit}. {partly}".rstrip()

    def stop(self) -> str:
        self._while_cell.close()
        self._while_on.close()
        self._line, self._memory, self._depth = None, None, 0
        return "memguard is off."

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """While a magic guards its own code, by its own options."""
        self._while_cell.close()
        try:
            yield
        finally:
            if self._depth:
                self._watch()

    def _before(self, _info: Any = None) -> None:
        if threading.current_thread() is threading.main_thread():
            self._depth += 1
            if self._depth == 1:
                self._title, self._shown = f"cell [{self._shell.execution_count}]", None
                self._watch()

    def _watch(self) -> None:
        assert self._line is not None
        guarding = Guarding(self._line.options, self._line.batch_size, default_display)
        self._while_cell.enter_context(guarding.watching(self._memory, self._title))
        # IPython has no event between an error and its traceback.
        show = partial(self._show, self._shell.showtraceback, watch := [True])
        self._while_cell.enter_context(replaced(self._shell, "showtraceback", show))
        self._while_cell.callback(watch.clear)  # another extension may have wrapped it, and keep it

    def _show(self, usual: Any, watch: list[bool], exc_tuple: Any = None, *args: Any, **kwargs: Any) -> Any:
        error = (exc_tuple or sys.exc_info())[1]
        if (
            not watch
            or error is None
            or isinstance(error, SyntaxError | UsageError)
            or not error.__traceback__
        ):
            return usual(exc_tuple, *args, **kwargs)
        shown, frames = as_shown(error, self._memory)
        # An interrupt keeps its library frames, as it does with no guard.
        if not isinstance(error, KeyboardInterrupt):
            shown.__traceback__ = frames or error.__traceback__
        self._shown = shown
        return usual((type(shown), shown, shown.__traceback__), *args, **kwargs)

    def _after(self, result: Any = None) -> None:
        if self._depth and threading.current_thread() is threading.main_thread():
            self._depth -= 1
            if self._shown is not None and result is not None and result.error_in_exec is not None:
                result.error_in_exec = self._shown
            self._shown = None
            if not self._depth:
                self._while_cell.close()
