"""What a cell had already changed when it failed, and a pasted cell would change again."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Iterator

from memguard.cells.explain.loops import growths, running_loops
from memguard.cells.explain.model_run import parameters, trained_weights
from memguard.cells.explain.scene import Scene, Site
from memguard.cells.explain.values import is_module, length_of, names_in
from memguard.core.objects.variables import variables_in


def repeated_changes(scene: Scene, running: Site) -> list[str]:
    """Returns a sentence on each. `running` is the cell's own statement that failed."""
    assignments = [each for each in running.source.nodes() if isinstance(each, ast.Assign)]
    made = {name for each in assignments for name in names_in(each, context=ast.Store) - names_in(each.value)}
    lasting = {name: value for name, value in variables_in(scene.namespace) if name not in made}
    return list(dict.fromkeys([*_updates(running), *_additions(scene, lasting), *_steps(scene, lasting)]))


def _updates(running: Site) -> Iterator[str]:
    """Tells of each statement before the failed one that gives a value from its own old value."""
    bound: set[str] = set()
    for statement in itertools.takewhile(lambda each: each is not running.node, running.source.tree.body):
        if isinstance(statement, ast.Assign | ast.AugAssign):
            targets = getattr(statement, "targets", None) or [statement.target]  # type: ignore[union-attr]
            read = {ast.unparse(each) for each in ast.walk(statement.value)}
            for target in targets:
                is_updated = isinstance(statement, ast.AugAssign) or ast.unparse(target) in read
                if is_updated and bound.isdisjoint(names_in(target) | names_in(target, context=ast.Store)):
                    yield f"`{ast.unparse(target)}` was changed before the error, and pasting changes it again."
        bound |= names_in(statement, context=ast.Store)


def _additions(scene: Scene, lasting: dict[str, object]) -> Iterator[str]:
    for growth in growths(scene):
        root = growth.name.partition("[")[0].partition(".")[0]
        is_lasting = root in lasting and growth.statement.frame.value(ast.Name(root)) is lasting[root]
        if is_lasting and growth.method not in ("=", "add", "update") and length_of(growth.value) != 0:
            yield f"`{growth.name}` keeps what was added before the error, and pasting adds to it again."


def _steps(scene: Scene, lasting: dict[str, object]) -> Iterator[str]:
    loops = running_loops(scene)
    if all(loop.turn == 0 for loop in loops):
        return
    stepped = {
        id(weight)
        for loop in loops
        for node in ast.walk(loop.node)
        if isinstance(node, ast.Attribute) and node.attr == "step"
        for weight in trained_weights(loop.frame.value(node.value)) or ()
    }
    for name, value in lasting.items():
        if is_module(value) and not stepped.isdisjoint(map(id, parameters(value))):
            yield f"`{name}` keeps any training steps from before the error, and pasting trains it further."
            return
