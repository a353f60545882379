"""Put back what a profiled cell has replaced, so that the same cell, or its rewrite, can run next.

A profile runs the statements before the map. After `data = data.rename_column(...)`, a second run would fail.
"""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Iterable, Iterator
from types import FunctionType, SimpleNamespace
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset

from memguard.core.source import timed
from memguard.core.source.syntax import names_in_code

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)
_CONTAINERS = (list, set, dict, DatasetDict)
_DATA = (Dataset, DatasetDict, IterableDataset)
_MOST_COPIED = 100_000  # items; a copy of more would take RAM that the forecast counts as in use


class CellInputs:
    """Remembers the variables that a cell reads before it binds them. Any other it can simply bind again."""

    def __init__(self, python: str, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        names = _read_first(ast.parse(timed.unwrapped(python)), namespace)
        self._values = {name: namespace[name] for name in names if name in namespace}
        self._contents = {name: _Contents(value, namespace) for name, value in self._values.items()}

    def restore(self) -> list[str]:
        """Returns the names that it had to put back."""
        changed = []
        for name, value in self._values.items():
            was_rebound = name not in self._namespace or self._namespace[name] is not value
            self._namespace[name] = value
            if self._contents[name].restore() or was_rebound:
                changed.append(name)
        return changed


class _Contents:
    """Remembers what a value holds, for `columns.remove("id")` or `job.data = job.data.select(...)`.

    Of an object's attributes only the datasets are put back. The others may have to agree with state that is not seen.
    """

    def __init__(self, value: Any, namespace: dict[str, Any]) -> None:
        self._copies: list[tuple[Any, Any]] = []
        self._datasets: list[tuple[dict[str, Any], str, Any]] = []
        pending, seen, room = deque([value]), {id(namespace)}, _MOST_COPIED
        while pending:
            if id(item := pending.popleft()) in seen:
                continue
            if type(item) in _CONTAINERS and len(item) <= room:
                room -= len(item)
                self._copies.append((item, dict(item) if isinstance(item, dict) else item.copy()))
                pending.extend(item.values() if isinstance(item, dict) else item)
            elif type(item) is SimpleNamespace or _is_the_notebooks(type(item), namespace):
                attributes = vars(item) if type(item).__dictoffset__ else {}
                found = {name: each for name, each in attributes.items() if issubclass(type(each), _DATA)}
                self._datasets += [(attributes, name, each) for name, each in found.items()]
                pending.extend(found.values())
            else:
                continue
            seen.add(id(item))

    def restore(self) -> bool:
        """Returns whether anything had changed."""
        refilled = [(held, copy) for held, copy in self._copies if _identities(held) != _identities(copy)]
        for container, copy in refilled:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(copy)
        replaced = [
            (owner, name, data) for owner, name, data in self._datasets if owner.get(name) is not data
        ]
        for owner, name, data in replaced:
            owner[name] = data
        return bool(refilled or replaced)


def _is_the_notebooks(kind: type, namespace: dict[str, Any]) -> bool:
    return kind.__module__ == namespace.get("__name__")


def _identities(container: Any) -> list[int] | set[int]:
    """Returns what tells a container's items apart without their own `==`, which an array cannot answer."""
    if isinstance(container, set):
        return set(map(id, container))
    items = (*container, *container.values()) if isinstance(container, dict) else container
    return list(map(id, items))


def _read_first(tree: ast.Module, namespace: dict[str, Any]) -> list[str]:
    """Lists the names that may be read before they are bound, by the cell or by a function that it names."""
    bound: set[str] = set()
    read: dict[str, None] = {}
    bodies: dict[str, list[str]] = {}  # what each of the cell's own functions reads, once it is called
    for statement in _in_order(tree.body):
        if isinstance(statement, _FUNCTIONS):
            bodies[statement.name] = list(_reads(statement))
        else:
            pending = deque(_reads(statement))
            while pending:
                name = pending.popleft()
                pending += bodies.pop(name, ())
                if name not in bound and name not in read:
                    read[name] = None
                    pending += _globals_of(namespace.get(name), namespace)
        bound.update(_surely_bound(statement))
    return list(read)


def _in_order(statements: Iterable[ast.stmt]) -> Iterator[ast.AST]:
    """Opens each `with`, since its body is sure to run."""
    for statement in statements:
        if isinstance(statement, ast.With):
            yield from (*statement.items, *_in_order(statement.body))
        else:
            yield statement


def _reads(statement: ast.AST) -> Iterator[str]:
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target.id


def _surely_bound(statement: ast.AST) -> list[str]:
    """Leaves out what a branch or a loop binds, since that may not run."""
    if isinstance(statement, _DEFINITIONS):
        return [statement.name]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
    targets: list[ast.expr] = []
    if isinstance(statement, ast.Assign):
        targets = statement.targets
    elif isinstance(statement, ast.AnnAssign) and statement.value:
        targets = [statement.target]
    elif isinstance(statement, ast.withitem) and statement.optional_vars:
        targets = [statement.optional_vars]
    nodes = (node for target in targets for node in ast.walk(target))
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def _globals_of(value: object, namespace: dict[str, Any]) -> list[str]:
    """Lists the names in a function from an earlier cell."""
    if type(value) is not FunctionType or value.__globals__ is not namespace:
        return []
    return names_in_code(value.__code__)
