"""Two arrays are broadcast against each other into one that is far larger than either."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from memguard.cells.explain import row_wise
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.row_wise import Chain
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import is_tensor, shape_of, shape_text
from memguard.core.source import splices
from memguard.core.source.syntax import last_name
from memguard.core.units import size_text

_TIMES_LARGER = 8
_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


def check(scene: Scene) -> Cause | None:
    site, nodes, values = _in_a_loss(scene) or _in_an_operator(scene) or (None, (), ())
    shapes = [shape_of(each) for each in values]
    if site is None or not all(shapes):
        return None
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        return None
    size = math.prod(shape) * max(getattr(getattr(each, "dtype", None), "itemsize", 8) for each in values)
    is_far_larger = math.prod(shape) >= _TIMES_LARGER * max(map(math.prod, shapes))
    if not is_far_larger or not scene.is_large(min(size, 2 * scene.working)):
        return None
    message = f"Shapes {shapes[0]} and {shapes[1]} broadcast to {shape_text(shape)} values, which take {size_text(size)}."
    is_meant = any(_adds_an_axis(site.at(node)) for node in nodes)
    if sorted(shapes) == [shape[:1], (shape[0], 1)] and not is_meant:
        column = site.at(nodes[shapes.index((shape[0], 1))])
        effect = f"Each value meets only the one of its own row, so there are {shape[0]:,} results."
        return Cause(
            f"{message} One is a column and the other is flat, so each value meets all the others.",
            "If they should pair up row by row, flatten the column with .squeeze(-1).",
            [Fix(effect, [splices.swap(column, f"{splices.tight(column)}.squeeze(-1)")])],
        )
    advice = "Work through the first axis in slices, and reduce each before the next."
    return Cause(message, advice, _fixes(scene, site, nodes, values, size))


def _in_an_operator(scene: Scene) -> tuple[Site, tuple[Any, ...], tuple[Any, ...]] | None:
    if (site := scene.operation) is None or isinstance(getattr(site.node, "op", None), ast.MatMult):
        return None
    match site.node:
        case ast.BinOp(left, _, right) | ast.Compare(left, [_], [right]):
            return site, (left, right), (site.frame.value(left), site.frame.value(right))
    return None


def _in_a_loss(scene: Scene) -> tuple[Site, tuple[Any, ...], tuple[Any, ...]] | None:
    for frame in scene.library_frames("torch.nn.functional", *_LOSSES):
        if (call := scene.caller_of(frame)) and len(call.node.args) == 2:
            return call, tuple(call.node.args), (frame.local("input"), frame.local("target"))
    return None


def _adds_an_axis(operand: Site) -> bool:
    nodes = list(ast.walk(operand.node))
    is_named = any(last_name(each) in ("newaxis", "unsqueeze", "reshape", "view") for each in nodes)
    return is_named or any(isinstance(each, ast.Constant) and each.value is None for each in nodes)


def _fixes(
    scene: Scene, site: Site, nodes: tuple[Any, ...], values: tuple[Any, ...], size: int
) -> Iterator[Fix]:
    shapes = [shape_of(each) for each in values]
    shape = np.broadcast_shapes(*shapes)
    with_the_rows = [node for node, each in zip(nodes, shapes) if len(each) == len(shape) and each[0] > 1]
    if len(with_the_rows) == 1 and not isinstance(site.node, ast.Call):
        chain = Chain(site, len(shape), is_torch=is_tensor(values[0]))
        yield from row_wise.in_slices(scene, chain, site.at(with_the_rows[0]), shape[0], size)
