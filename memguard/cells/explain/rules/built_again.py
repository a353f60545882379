"""A model or other large value is built again while the old one, or its optimizer, is still held."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.holders import Scope
from memguard.cells.explain.loops import growths, running_loops
from memguard.cells.explain.model_run import is_building_a_model, parameters, trained_weights
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import attribute, entries_of, is_module
from memguard.core.objects.footprints import Sizer
from memguard.core.objects.variables import variables_in
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.syntax import names_bound, names_read
from memguard.core.units import MB, size_text

_SECONDS = 0.05  # for each variable, to find whether it leads to the old value


def check(scene: Scene) -> Cause | None:
    if scene.home is None:
        return None
    statement = Site(scene.home, scene.home.statements[0])
    return _old_value(scene, statement) or _old_weights(scene, statement)


def _old_value(scene: Scene, statement: Site) -> Cause | None:
    """Python binds a name only once its new value is whole."""
    if not isinstance(statement.node, ast.Assign):
        return None
    for name in sorted(names_bound(*statement.node.targets) - names_read(statement.node)):
        old = scene.namespace.get(name)
        model = old if is_module(old) else attribute(old, "model")
        if not (is_building_a_model(scene) if is_module(model) else _has_run_before(scene, statement)):
            continue
        names = _names_reaching(scene, parameters(model) if is_module(model) else [old])
        # A list that gathers one on each turn holds many, and the last of them is only the last straw.
        if any(names_read(growth.target) & names.keys() for growth in growths(scene) if growth.method != "+"):
            continue
        size = _held_by(scene, names)
        # A new value that has outgrown the old one is no second copy of it.
        if name in names and scene.is_enough(size) and (is_module(model) or scene.working < 2 * size):
            others = [f"`{each}`" for each in names if each != name]
            also = f", with {', '.join(others)}," if others else ""
            message = (
                f"The old `{name}`{also} still holds {size_text(size)} while the new one is being built."
            )
            return _cause(scene, statement, message, [*sorted(set(names) - {name}), name], size)
    return None


def _has_run_before(scene: Scene, statement: Site) -> bool:
    return any(statement.code in text for text in scene.namespace.get("_ih", [])[:-1])


def _old_weights(scene: Scene, statement: Site) -> Cause | None:
    """An optimizer keeps the weights of a model whose name has gone to another."""
    for name, value in variables_in(scene.namespace):
        if not (weights := trained_weights(value)) or not _belongs_to_a_replaced_model(scene, weights):
            continue
        names = _names_reaching(scene, weights)
        if scene.is_enough(size := _held_by(scene, names)) and names_read(statement.node).isdisjoint(names):
            message = (
                f"`{name}` still holds {size_text(size)} for an old model that has since been built again."
            )
            return _cause(scene, statement, message, sorted(names), size)
    return None


def _held_by(scene: Scene, names: dict[str, Any]) -> int:
    return sum(map(scene.held_by, {id(each): each for each in names.values()}.values()))


def _belongs_to_a_replaced_model(scene: Scene, weights: list[Any]) -> bool:
    """Tells whether a named model has weights of the same shapes, and none has these."""
    named = [each for _, value in scene.variables() if is_module(value) for each in parameters(value)]
    shapes = {each.shape for each in named}
    is_alike = all(each.shape in shapes for each in weights)
    return is_alike and set(map(id, named)).isdisjoint(map(id, weights))


def _names_reaching(scene: Scene, targets: list[Any]) -> dict[str, Any]:
    found = {}
    for name, value in variables_in(scene.namespace):
        sizer = Sizer(_SECONDS)
        sizer.add(value)
        if any(map(sizer.has_met, targets)):
            found[name] = value
    return found


def _cause(scene: Scene, statement: Site, message: str, names: list[str], size: int) -> Cause:
    release = " = ".join([*names, "None"])
    return Cause(message, f"Let go of it first: `{release}`.", _fixes(scene, statement, names, release, size))


def _fixes(scene: Scene, statement: Site, names: list[str], release: str, size: int) -> Iterator[Fix]:
    loops = [loop.node for loop in running_loops(scene) if loop.frame is statement.frame]
    for name in names:
        if name not in names_bound(statement.node) and _is_a_collection(scene.namespace[name]):
            raise CannotEdit(f"{name} may hold results that cannot be made again")
        if name in names_read(*loops) - names_bound(*loops):
            raise CannotEdit(f"the loop's next turn uses the old {name}")
        later = [
            each for each in editing.bindings(statement.source, name) if each.lineno >= statement.node.lineno
        ]
        stores = [(each.lineno, each.col_offset) for each in later]
        reads = [(each.node.lineno, each.node.col_offset) for each in editing.later_reads(statement, name)]
        if reads and (not stores or min(reads) < min(stores)):
            raise CannotEdit(f"the cell goes on to use the old {name}")
    gc, imports = editing.imported(scene, "gc")
    quoted = ", ".join(f"`{name}`" for name in names)
    edits = [*imports, splices.before(statement, release, f"{gc}.collect()")]
    if scene.held(scope=Scope.IPYTHON) < MB and not _is_an_output(scene, names):
        yield Fix(f"What {quoted} held before is lost.", edits, frees=size)
    else:
        effect = f"What {quoted} held before is lost, and IPython forgets the earlier outputs."
        yield Fix(effect, edits, first_line="%memguard free", frees=size)


def _is_a_collection(value: object) -> bool:
    return type(value) in (list, tuple, dict, set, defaultdict)


def _is_an_output(scene: Scene, names: list[str]) -> bool:
    """A cell that ends in `model.to(device)` or `model.eval()` leaves the model in `Out`."""
    outputs = {id(each) for each in entries_of(scene.namespace.get("_oh")).values()}
    return any(id(scene.namespace[name]) in outputs for name in names)
