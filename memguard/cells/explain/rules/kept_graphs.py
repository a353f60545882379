"""Outputs or losses are kept with their autograd graphs, in a list or in a running sum."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.gradient_flow import cell_needs_gradients
from memguard.cells.explain.holders import Scope
from memguard.cells.explain.loops import Growth, growths, running_loops
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.values import entries_of, is_array, is_tensor, length_of
from memguard.core.objects.footprints import Use
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import all_names, calls_in, last_name, names_bound, names_read
from memguard.core.units import MB, size_text

_ADVICE = "Keep only the values, with .item() or .detach(), or run the model under torch.no_grad()."
_SLIGHT = 50_000  # bytes beside each item, which are not worth a copy


def check(scene: Scene) -> Cause | None:
    if not scene.is_large(scene.held(Use.GRAPH)):
        return None
    for growth in growths(scene):
        if scene.is_large(size := _piled_up(scene, growth)):
            how = "sums" if growth.method == "+" and is_tensor(growth.value) else "keeps"
            return Cause(
                f"`{growth.name}` {how} each turn's tensor with its whole autograd graph, and those graphs hold "
                f"{size_text(size)} by now.",
                _ADVICE,
                _fixes(scene, growth),
                is_of_a_model=True,
            )
    for name, value in scene.variables():
        if (length_of(value) or 0) <= 2 or is_array(value) or not scene.is_large(scene.held_by(value)):
            continue
        if scene.is_enough(size := _graphs_between_the_ends(scene, value)):
            return Cause(
                f"`{name}` keeps tensors with their autograd graphs, which hold {size_text(size)}.",
                _ADVICE,
                _detached_now(scene, name, value),
                is_of_a_model=True,
            )
    return None


def _piled_up(scene: Scene, growth: Growth) -> int:
    """Returns the bytes of the graphs of earlier turns."""
    if not is_tensor(growth.value):
        return _graphs_between_the_ends(scene, growth.value)
    # A backward pass in each turn frees that turn's graph. And a residual sum is one pass through a model.
    is_freed = any(
        last_name(call) == "backward" and not call.keywords for call in calls_in(growth.loops[-1].node)
    )
    if is_freed or ast.unparse(growth.target) in names_read(growth.added):
        return 0
    return min(scene.size_of(growth.value, Use.GRAPH), scene.held(Use.GRAPH))


def _graphs_between_the_ends(scene: Scene, items: Any) -> int:
    """The layers' outputs of one pass share one graph, which the last of them holds. Those of many passes do not."""
    ends = list(entries_of(items).values()) or (items if type(items) in (list, tuple) else [])
    tensors = [each for each in (*ends[:1], *ends[-1:]) if is_tensor(each)]
    beyond = scene.size_of(items, Use.GRAPH, beyond=tensors)
    return min(scene.size_of(items, Use.GRAPH), scene.held(Use.GRAPH)) if beyond > MB else 0


def _fixes(scene: Scene, growth: Growth) -> Iterator[Fix]:
    added, outermost = growth.statement.at(growth.added), growth.loops[0]
    edits = _detaching(scene, growth.name, growth.value) if _lasts_from_before(scene, growth) else []
    last: Any = growth.value[-1] if type(growth.value) is list else None
    # A slice keeps the whole output alive, with or without its graph.
    is_slice = (
        is_tensor(last)
        and last.untyped_storage().nbytes() > 2 * last.nbytes + _SLIGHT
        and growth.method == "append"
    )
    copy = ".clone()" if is_slice else ""
    again = " What it has already kept stays in it." if edits else ""
    keeps_tensors = any(map(is_tensor, (last, growth.value, added.frame.value(added.node))))
    if not cell_needs_gradients(scene):
        torch, imports = editing.imported(scene, "torch")
        edits += [*imports, *splices.under(outermost, f"with {torch}.no_grad():")]
        edits += [splices.swap(added, f"{splices.tight(added)}{copy}")] if copy else []
        yield Fix(
            f"No graphs are made, and the values are the same.{again}", edits, frees=_in_variables(scene)
        )
    elif keeps_tensors and not _is_differentiated(growth):
        edits.append(splices.swap(added, f"{splices.tight(added)}.detach(){copy}"))
        yield Fix(
            f"`{growth.name}` gets the same values, without their graphs.{again}",
            edits,
            frees=_in_variables(scene),
        )


def _in_variables(scene: Scene) -> int:
    """Returns the graphs that outlast the error. Those of a function's locals go with its frame."""
    return scene.held(Use.GRAPH, scope=Scope.VARIABLE)


def _is_differentiated(growth: Growth) -> bool:
    """Tells whether the kept tensors go into a backward pass, through any later names."""
    scope, reached = growth.statement.source.scope(growth.statement.node), all_names(growth.target)
    assignments = [each for each in ast.walk(scope) if isinstance(each, ast.Assign)]
    for node in sorted(assignments, key=lambda each: each.lineno):
        if names_read(node.value) & reached:
            reached |= names_bound(*node.targets)
    calls = [call for call in calls_in(scope) if last_name(call) in ("backward", "grad")]
    return bool(names_read(*calls) & reached)


def _lasts_from_before(scene: Scene, growth: Growth) -> bool:
    root = growth.variable
    home = editing.running_statement(scene)
    assigned = [each for each in home.source.tree.body if isinstance(each, ast.Assign)]
    return (
        root in scene.namespace
        and root not in names_bound(*assigned)
        and root not in growth.statement.frame.live.f_code.co_varnames
    )


def _detaching(scene: Scene, name: str, value: Any) -> list[Splice]:
    if is_tensor(value):
        return [editing.at_the_top(scene, f"{name} = {name}.detach()")]
    if type(value) is list and all(map(is_tensor, value)):
        return [editing.at_the_top(scene, f"{name}[:] = [each.detach() for each in {name}]")]
    raise CannotEdit("what it holds cannot be detached")


def _detached_now(scene: Scene, name: str, value: Any) -> Iterator[Fix]:
    if (
        scene.namespace.get(name) is value
        and not running_loops(scene)
        and name not in names_read(editing.running_statement(scene).source.tree)
    ):
        yield Fix(
            f"`{name}` keeps its values, and loses their graphs.",
            _detaching(scene, name, value),
            frees=_in_variables(scene),
        )
