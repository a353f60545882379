"""`%memguard on`: guard each cell through IPython's events, and leave the running of it to IPython."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from types import TracebackType
from typing import Any

from memguard.cells.explain.explainer import Explainer
from memguard.core.errors import MemGuardError
from memguard.core.guard.armed import trim
from memguard.core.guard.block import Block
from memguard.core.guard.guard import MemoryGuard, guarding_memory, missing_part
from memguard.core.guard.reach import Reach
from memguard.core.machine import read_machine
from memguard.core.patching import replaced
from memguard.core.process.native import trim_heap
from memguard.core.store.store import default_folder
from memguard.core.units import size_text
from memguard.guarding import Guarding, explainer_for
from memguard.mapping.plan.schedule import check_room
from memguard.models.watch import watching_trainers
from memguard.notebook.arguments import MagicLine
from memguard.notebook.display import default_display
from memguard.notebook.error_card import show_card
from memguard.notebook.history import facts_of, running_cells
from memguard.notebook.preflight import ReportOutput

_ON_A_GPU = "In a cell that uses the GPU, growth is stopped, but one huge request is not refused."


class AlwaysOn:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._line: MagicLine | None = None
        self._memory: MemoryGuard | None = None
        self._block: Block | None = None
        self._while_on, self._while_cell = ExitStack(), ExitStack()
        self._depth = 0  # %%capture and %rerun run a cell inside a cell
        self._suspensions = 0
        self._cell = ""
        self._shown: BaseException | None = None  # in place of the cell's own error
        self._unloaded: tuple[MagicLine, int] | None = (
            None  # the line that was in force, and the cell's number
        )

    @property
    def words(self) -> tuple[str, ...]:
        return self._line.words if self._line else ()

    @property
    def is_on(self) -> bool:
        return self._line is not None

    def start(self, line: MagicLine) -> str:
        if line.options.output:
            raise MemGuardError("--output holds one result, so it is for one cell: %%memguard --output DIR.")
        self._while_cell.close()
        trim_heap()
        machine, asked = read_machine(default_folder()), line.options.memory_limit
        try:
            check_room(machine, asked)
            self._switch_on(line)
        finally:
            self._watch()
        limit = size_text(machine.kernel_ram + machine.free_ram(asked))
        partly = missing_part() or (_ON_A_GPU if machine.gpus else "")
        return f"memguard is on from here, with a limit of {limit}. {partly}".rstrip()

    def _switch_on(self, line: MagicLine) -> None:
        if not self.is_on:
            self._memory = self._while_on.enter_context(guarding_memory())
            for event, callback in (("pre_run_cell", self._before), ("post_run_cell", self._after)):
                self._shell.events.register(event, callback)
                self._while_on.callback(self._shell.events.unregister, event, callback)
            cells = running_cells() if threading.current_thread() is threading.main_thread() else []
            self._depth, self._cell = len(cells), "".join(cells[:1])
        self._line = line

    def stop(self) -> str:
        self._while_cell.close()
        self._while_on.close()
        self._line, self._memory, self._depth = None, None, 0
        return "memguard is off."

    def unload(self) -> None:
        if self._line is not None:
            self._unloaded = self._line, self._shell.execution_count
        self.stop()

    def take_over(self, former: AlwaysOn) -> None:
        """Carry the guard over a reload. A reload is an unload and a load in one cell, and leaves the guard on."""
        line, count = former._unloaded or (None, None)
        if line is not None and count == self._shell.execution_count:
            self._switch_on(line)
            self._watch()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Stand aside while a magic guards its own code, by its own options."""
        self._while_cell.close()
        self._suspensions += 1
        try:
            yield
        finally:
            self._suspensions -= 1
            self._watch()

    def _before(self, info: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            self._depth += 1
            if self._depth == 1:
                self._cell, self._shown = info.raw_cell, None
                self._watch()

    def _watch(self) -> None:
        """Guard what is left of the cell, if one is running."""
        if self._line is None or not self._depth or self._suspensions:
            return
        options, names, enter = self._line.options, self._shell.user_ns, self._while_cell.enter_context
        enter(Guarding(options, self._line.batch_size, default_display).watching())
        enter(watching_trainers(options, names, ReportOutput))
        explainer = explainer_for(names, self._cell, options, show_card)
        # IPython has no event between an error and its traceback.
        show = partial(self._show, self._shell.showtraceback, explainer, watch := [True])
        enter(replaced(self._shell, "showtraceback", show))
        self._while_cell.callback(watch.clear)  # another extension may have wrapped it, and keep it
        if self._memory is not None:
            reach, facts = Reach(self._cell, names), facts_of(self._shell, self._cell)
            self._block = enter(self._memory.holding("cell", options.memory_limit, names, reach, **facts))
            self._block.explain = explainer.on_stop
            self._while_cell.callback(setattr, self, "_block", None)

    def _show(
        self,
        usual: Any,
        explainer: Explainer,
        watch: list[bool],
        exc_tuple: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        error = (exc_tuple or sys.exc_info())[1]
        if not watch or error is None or isinstance(error, SyntaxError) or not error.__traceback__:
            return usual(exc_tuple, *args, **kwargs)
        is_main = threading.current_thread() is threading.main_thread()
        guard, shown = self._memory if is_main else None, error
        if guard and self._block and (shown := guard.outcome(self._block, error) or error) is not error:
            _lead_in(shown)
        with guard.paused() if guard else nullcontext():
            if is_main:
                explainer.on_error(shown)
            trim(shown)
            self._shown = shown
            return usual((type(shown), shown, shown.__traceback__), *args, **kwargs)

    def _after(self, result: Any = None) -> None:
        if not self._depth or threading.current_thread() is not threading.main_thread():
            return
        self._depth -= 1
        has_failed = result is not None and result.error_in_exec is not None
        if self._shown is not None and has_failed:
            result.error_in_exec = self._shown
        self._shown, late = None, None
        if self._depth:
            return
        if self._block and self._memory and not has_failed:
            late = self._memory.outcome(self._block, None)
        self._while_cell.close()
        if late is not None:
            _lead_in(late)
            self._shell.showtraceback((type(late), late, late.__traceback__))
            self._shell.last_execution_succeeded = False
            if result is not None:
                result.error_in_exec = late


def _lead_in(error: BaseException) -> None:
    """Put an entry of IPython's before the traceback.

    IPython shows a traceback without its first entry, which it expects to be its own.
    """
    frame = sys._getframe()
    while frame.f_back and not frame.f_globals.get("__name__", "").startswith("IPython."):
        frame = frame.f_back
    error.__traceback__ = TracebackType(error.__traceback__, frame, frame.f_lasti, frame.f_lineno)
