"""A forward hook adds to a list on every pass through the model."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from memguard.cells.explain.editing import Cause
from memguard.cells.explain.model_run import find_run, submodules
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.values import attribute, entries_of
from memguard.core.units import count_text, size_text

_TABLES = ("_forward_hooks", "_forward_pre_hooks")


def check(scene: Scene) -> Cause | None:
    if (run := find_run(scene)) is None:
        return None
    tables = (attribute(module, table) for module in submodules(run.model) for table in _TABLES)
    hooks = [hook for table in tables for hook in entries_of(table).values() if type(hook) is FunctionType]
    for hook in hooks:
        for name, items in _lists_added_to(hook):
            # With no more items than hooks, they may all come from one batch that is too large.
            if len(items) > len(hooks) and scene.is_enough(size := scene.held_by(items)):
                return Cause(
                    f"A forward hook of {run.name} adds to `{name}` on every pass, and that holds "
                    f"{size_text(size)} in {count_text(len(items), 'item')}.",
                    f"Empty it with {name}.clear(). Then keep less in the hook, or remove the hook with the "
                    "handle that registering it returned.",
                )
    return None


def _lists_added_to(hook: FunctionType) -> Iterator[tuple[str, list[Any]]]:
    """Reads the bytecode, since a hook is often a lambda, or comes from a cell whose text is gone."""
    known = inspect.getclosurevars(hook)
    values = {**known.globals, **known.nonlocals}
    for owner, method in itertools.pairwise(dis.get_instructions(hook)):
        is_adding = owner.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and method.argval in ("append", "extend")
        if is_adding and type(values.get(owner.argval)) is list:
            yield owner.argval, values[owner.argval]
