"""Show the card of an out-of-memory error in a notebook, and release what only IPython holds."""

from __future__ import annotations

import gc
import sys
from typing import Any

from IPython.display import display

from memguard.core.machine import cuda, memory
from memguard.core.objects.variables import is_output_name
from memguard.core.process.native import trim_heap
from memguard.core.units import MB, size_text
from memguard.report.report import Report


def show_card(report: Report) -> None:
    display({"text/plain": repr(report), "text/html": report._repr_html_()}, raw=True)


def free_text(shell: Any) -> str:
    """Forgets the cells' outputs and the last traceback, empties torch's cache, and says what that gave back."""
    ram, gpus = memory.tree_use(), cuda.read_use()
    _forget_outputs(shell)
    _forget_last_error(shell)
    gc.collect()
    cuda.release()
    trim_heap()
    freed = {"of RAM": ram - memory.tree_use()}
    for before, after in zip(gpus, cuda.read_use()):
        freed[f"on GPU {before.device}"] = before.reserved - after.reserved
    parts = [f"{size_text(size)} {place}" for place, size in freed.items() if size >= MB]
    if not parts:
        return "There was nothing to free but your variables, which %memguard status lists."
    return f"Freed {' and '.join(parts)}. Your variables are as they were."


def _forget_outputs(shell: Any) -> None:
    """Drop IPython's cached outputs. IPython's own flush would also clear a `_` that the user has assigned."""
    names = shell.user_ns
    for name in [name for name in list(names) if type(name) is str and is_output_name(name, names)]:
        if name.strip("_"):
            del names[name]
            shell.user_ns_hidden.pop(name, None)
        else:
            names[name] = shell.user_ns_hidden[name] = ""
    for name in ("_", "__", "___"):
        setattr(shell.displayhook, name, "")
        if shell.user_ns_hidden.get(name) is not names.get(name):
            shell.user_ns_hidden[name] = ""
    names.get("_oh", {}).clear()


def _forget_last_error(shell: Any) -> None:
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
    shell.InteractiveTB.tb = shell.last_execution_result = None
