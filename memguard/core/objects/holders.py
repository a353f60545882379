"""Find objects that would keep an old function after its definition has run again, such as a partial."""

from __future__ import annotations

import ast
import gc
from collections.abc import Callable
from types import FunctionType, ModuleType

from memguard.core.libraries import is_library
from memguard.core.objects import models, values

_MOST_OBJECTS = 20_000  # a function lies near the top of what holds it


def holds(root: object, is_old: Callable[[object], bool]) -> bool:
    pending, seen = [root], set()
    for item in pending:
        if is_old(item):
            return True
        if id(item) in seen or type(item) in values.ATOMS or len(pending) > _MOST_OBJECTS:
            continue
        seen.add(id(item))
        if isinstance(item, FunctionType):  # its globals are looked up afresh
            pending += [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
        elif not (
            isinstance(item, ModuleType)
            or models.is_library_model(item)
            or (isinstance(item, type) and is_library(item.__module__))
        ):
            pending += gc.get_referents(item)
    return False


def only_joins(node: ast.AST) -> bool:
    """Tell whether a statement calls nothing, `partial` aside, so that running it again can lose or repeat nothing."""
    if isinstance(node, ast.Call) and not ast.unparse(node.func).endswith("partial"):
        return False
    return isinstance(node, ast.Lambda) or all(map(only_joins, ast.iter_child_nodes(node)))
