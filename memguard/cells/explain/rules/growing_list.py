"""A list, a dict or a frame grows on each turn of a loop, and would not fit by the end."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.holders import Scope
from memguard.cells.explain.loops import Growth, Loop, growths, running_comprehension
from memguard.cells.explain.model_run import find_run, is_building_a_model
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import is_array, is_tensor, length_of, shape_of, shape_text
from memguard.core.machine.disk import read_disk
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.syntax import last_name
from memguard.core.units import BOXED_NUMBER, MB, count_text, size_text

_ADVICE = "Write each result to disk as it is made, or keep only what you need of it."
_STACKING = ("array", "asarray", "stack")


def check(scene: Scene) -> Cause | None:
    sized = [(_size(scene, growth), growth) for growth in growths(scene)]
    size, growth = max(sized, key=lambda item: item[0], default=(0, None))
    # Joining arrays holds the old one and the new one at once.
    if growth is None or not scene.is_large(size) or (size < scene.working and growth.method != "cat"):
        return _comprehension(scene)
    share = growth.share_done()
    in_ipython = scene.held(scope=Scope.IPYTHON)
    if share and scene.is_large(in_ipython) and size / share < size + scene.figures.free + in_ipython:
        return None  # all of it would fit, but for what IPython keeps
    message = f"`{growth.name}` grows on each turn of the loop, and holds {size_text(size)}"
    if count := length_of(growth.value) or 0:
        message += f" in {count_text(count, 'row' if shape_of(growth.value) else 'item')}"
    if share:
        message += (
            f", {max(share, 0.01):.0%} of the way. All of it would take about {size_text(size / share)}"
        )
    last: Any = growth.value[-1] if type(growth.value) is list and growth.method == "append" else None
    if is_array(last) and (whole := scene.size_of(last)) > 2 * last.nbytes and size > whole * count / 2:
        copy = ".clone()" if is_tensor(last) else ".copy()"
        return Cause(
            f"{message}. Each item is a slice of {size_text(last.nbytes)} that keeps its whole {size_text(whole)} alive.",
            f"Keep a copy of the slice, with {copy}.",
            _converted(scene, growth, copy, "Each item is a copy, with the same values."),
        )
    advice = (
        "Move each result to RAM with .cpu(), or keep only what you need of it."
        if scene.is_on_gpu
        else _ADVICE
    )
    if endless := [loop.node for loop in growth.loops if isinstance(loop.node, ast.While)]:
        advice = f"Check that the `while` on line {endless[0].lineno} ever ends. {advice}"
    return Cause(f"{message}.", advice, _fixes(scene, growth, last, size / share if share else math.inf))


def _size(scene: Scene, growth: Growth) -> int:
    """Views of another variable take nothing, so it counts only what its own variable holds."""
    root = next(each for each in ast.walk(growth.target) if isinstance(each, ast.Name))
    held = scene.held_by(growth.statement.frame.value(root))
    if held < MB or (growth.method == "=" and is_array(growth.value)):
        return 0
    return held if root is growth.target else min(held, scene.size_of(growth.value))


def _lasting_size(scene: Scene, growth: Growth) -> int:
    """Returns what outlasts the error. A function's own list goes with its frame."""
    return min(_size(scene, growth), scene.held(scope=Scope.VARIABLE))


def _made_here(scene: Scene, growth: Growth) -> Site:
    """Returns the empty list, which the pasted cell must make again to let go of the items so far."""
    made = editing.origin(scene, growth.statement.at(growth.target))
    if made.source is not growth.statement.source or ast.unparse(made.node) not in ("[]", "list()"):
        raise CannotEdit("the list is made elsewhere")
    return made


def _converted(scene: Scene, growth: Growth, method: str, effect: str) -> Iterator[Fix]:
    _made_here(scene, growth)
    added = growth.statement.at(growth.added)
    yield Fix(
        effect, [splices.swap(added, splices.tight(added) + method)], frees=_lasting_size(scene, growth)
    )


def _fixes(scene: Scene, growth: Growth, last: Any, whole: float) -> Iterator[Fix]:
    if not is_array(last) or whole == math.inf:
        return
    is_used_later = bool(editing.later_reads(growth.loops[0], growth.name))
    copies = 2.2 if is_used_later else 1.2  # a later use may copy it
    room = (scene.figures.free + _size(scene, growth)) / copies
    if scene.is_on_gpu:
        if 2 * whole < scene.figures.free_ram:
            yield from _converted(scene, growth, ".cpu()", "The items are kept in RAM, with the same values.")
    elif not is_tensor(last) and last.dtype == np.float64 and whole / 2 < room:
        yield from _converted(
            scene, growth, '.astype("float32")', "The items are float32, with about 7 digits."
        )
    elif not is_tensor(last) and not last.dtype.hasobject and growth.is_one_a_turn and len(growth.loops) == 1:
        yield from _on_disk(scene, growth, last, whole)


def _on_disk(scene: Scene, growth: Growth, last: Any, whole: float) -> Iterator[Fix]:
    loop, name, made = growth.loops[0], growth.name, _made_here(scene, growth)
    path, disk = Path(f"{name}.npy"), read_disk(Path.cwd())
    is_even = all(
        is_array(each) and each.shape == last.shape and each.dtype == last.dtype for each in growth.value
    )
    may_skip = any(isinstance(each, ast.Break | ast.Continue) for each in ast.walk(loop.node))
    if not is_even or may_skip or path.exists() or disk.is_ram or disk.free < 2 * whole:
        return
    numpy, imports = editing.imported(scene, "numpy")
    row, shape = editing.fresh_name(scene, "row"), (loop.turns, *last.shape)
    target, items = loop.at(loop.node.target), loop.at(loop.node.iter)
    edits = [
        *imports,
        splices.swap(made, f'{numpy}.lib.format.open_memmap("{path}", "w+", "{last.dtype}", {shape})'),
        splices.swap(target, f"{row}, {splices.tight(target)}"),
        splices.swap(items, f"enumerate({items.code})"),
        splices.swap(growth.statement, f"{name}[{row}] = {growth.statement.at(growth.added).code}"),
    ]
    for use in editing.later_reads(loop, name):
        if isinstance(use.parent, ast.Call) and last_name(use.parent) != "len":
            if last_name(use.parent) not in _STACKING or len(use.parent.args) + len(use.parent.keywords) > 1:
                return
            edits.append(splices.swap(use.at(use.parent), name))
    effect = f"`{name}` is one array with the same values, in the file {path} of {size_text(whole)}."
    yield Fix(effect, edits, frees=_lasting_size(scene, growth))


def _comprehension(scene: Scene) -> Cause | None:
    """Python frees an unfinished list before its error can be seen, so its size is what has gone since."""
    site, size = running_comprehension(scene), scene.figures.temporary
    still_held = scene.working - size - scene.figures.request
    if not scene.is_large(size) or size < 4 * (still_held + scene.figures.asked):
        return None
    if site is None:
        return _in_one_call(scene, size)
    loop = Loop(site.frame, site.node.generators[0])
    done, turns = _items_made(scene, loop), loop.turns
    # One item's own temporary values go the same way, so some items must have been made.
    if (done is not None and done < 4) or is_building_a_model(scene):
        return None
    if (run := find_run(scene)) and (run.has_graph or (done is None and run.is_batch_large)):
        return None
    message = f"The comprehension on line {site.node.lineno} had built {size_text(size)}"
    if done and turns and len(site.node.generators) == 1:
        message += f" after {done:,} of {turns:,} items. All of them would take about {size_text(size * turns / done)}"
    elif turns:
        message += f" before the end of its {turns:,} items"
    return Cause(f"{message}.", _ADVICE, _lazily(site))


def _in_one_call(scene: Scene, size: int) -> Cause | None:
    call = scene.operation
    if call is None or not isinstance(call.node, ast.Call) or call.frame is not scene.frames[-1]:
        return None
    owner = call.frame.value(getattr(call.node.func, "value", None))
    if last_name(call.node) == "tolist" and (shape := shape_of(owner)):
        whole = size_text(math.prod(shape) * BOXED_NUMBER)
        message = f"tolist makes a Python object of each of {shape_text(shape)} values, which would take about {whole}."
        return Cause(message, "Keep the array, or convert a slice of it at a time.")
    if call.frame.value(call.node.func) is list:
        message = f"list() had gathered {size_text(size)} of items, and there were more to come."
        return Cause(
            message, "Loop over the items without gathering them, or take only some with itertools.islice."
        )
    return None


def _items_made(scene: Scene, loop: Loop) -> int | None:
    """Before Python 3.12 a comprehension has a frame, which keeps its iterator."""
    iterators = [frame.local(".0") for frame in scene.own_frames if frame.source is loop.source]
    for iterator in iterators:
        if loop.turns and type(iterator).__name__ in ("list_iterator", "range_iterator", "tuple_iterator"):
            return int(loop.turns - iterator.__length_hint__() - 1)
    return None


def _lazily(site: Site) -> Iterator[Fix]:
    name = editing.assigned_name(site)
    uses = editing.later_reads(site, name) if name else [site]
    if not isinstance(site.node, ast.ListComp) or len(uses) > 1:
        return
    for use in uses:
        is_looped_over = isinstance(use.parent, ast.For | ast.comprehension) and use.parent.iter is use.node
        if not (is_looped_over or last_name(use.parent) in ("sum", "min", "max", "any", "all")):
            return
        if any(isinstance(each, ast.For | ast.While) for each in site.source.statements(use.node)[1:]):
            return
    effect = (
        f"`{name}` makes each item as it is read, and can be read only once."
        if name
        else "The result is the same."
    )
    yield Fix(effect, [splices.swap(site, f"({site.code[1:-1]})")])
