"""Put back what a profiled cell has replaced, so that the same cell, or its rewrite, can run next.

A profile runs the statements before the map. After `data = data.rename_column(...)`, a second run would fail.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from datasets import DatasetDict

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_CONTAINERS = (list, set, dict, DatasetDict)
_MOST_COPIED = 100_000  # items; a copy of more would take RAM that the forecast counts as in use


class CellInputs:
    """Remembers the variables that a cell reads before it binds them. Any other it can simply bind again."""

    def __init__(self, tree: ast.Module, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._values = {name: namespace[name] for name in _read_first(tree) if name in namespace}
        # These may be changed in place, as by `columns.remove("id")` or `data["train"] = data["train"].select(...)`.
        self._copies = {
            name: dict(value) if isinstance(value, dict) else value.copy()
            for name, value in self._values.items()
            if type(value) in _CONTAINERS and len(value) <= _MOST_COPIED
        }

    def restore(self) -> list[str]:
        """Returns the names that it had to put back."""
        changed = [name for name, value in self._values.items() if not self._is_unchanged(name, value)]
        for name in changed:
            value = self._namespace[name] = self._values[name]
            if name in self._copies:
                value.clear()
                refill = value.extend if isinstance(value, list) else value.update
                refill(self._copies[name])
        return changed

    def _is_unchanged(self, name: str, value: Any) -> bool:
        if name not in self._namespace or self._namespace[name] is not value:
            return False
        return name not in self._copies or _identities(value) == _identities(self._copies[name])


def _identities(container: Any) -> list[int] | set[int]:
    """Returns what tells a container's items apart without their own `==`, which an array cannot answer."""
    if isinstance(container, set):
        return set(map(id, container))
    items = (*container, *container.values()) if isinstance(container, dict) else container
    return list(map(id, items))


def _read_first(tree: ast.Module) -> list[str]:
    bound: set[str] = set()
    read: list[str] = []
    for statement in tree.body:
        names = list(_names(statement))
        read += [name for name, is_read in names if is_read and name not in bound]
        bound.update(name for name, is_read in names if not is_read)
    return list(dict.fromkeys(read))


def _names(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yields each name, with whether it is read. A function's body is left out, since it runs later."""
    if isinstance(node, ast.Name):
        yield node.id, not isinstance(node.ctx, ast.Store)
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target.id, True
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name, False
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0], False
    if not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _names(child)
