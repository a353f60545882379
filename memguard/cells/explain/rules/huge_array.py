"""One array is too large, by its shape and its dtype."""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.holders import Scope
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import attribute, dtype_text, shape_text
from memguard.core.guard.shortage import IF_ONLY_RESERVED
from memguard.core.source import splices
from memguard.core.source.syntax import argument, last_name
from memguard.core.units import size_text

_TAKES_A_DTYPE = (
    "zeros",
    "ones",
    "empty",
    "full",
    "eye",
    "identity",
    "array",
    "asarray",
    "stack",
    "vstack",
    "concatenate",
    "zeros_like",
    "ones_like",
)
_MAKES_A_TENSOR = ("zeros", "ones", "empty", "rand", "randn")
_JOINING = ("array", "asarray", "stack", "vstack", "concatenate", "cat")
_ONLY_RESERVING = (
    "zeros",
    "empty",
    "zeros_like",
    "empty_like",
)  # their pages take no RAM until they are written
_MOST_OF_THE_ROOM = 0.85


def check(scene: Scene) -> Cause | None:
    figures, site = scene.figures, scene.operation
    if not scene.is_large(figures.asked) or 3 * figures.asked < scene.held() - scene.held(scope=Scope.CALL):
        return None
    shape, dtype = _requested(scene, site)
    if not shape:
        return None
    call = site if site and isinstance(site.node, ast.Call) else None
    cause = _cause(call, shape, dtype, figures.free)
    if call and last_name(call.node) in _ONLY_RESERVING and not scene.is_on_gpu:
        return replace(cause, advice=f"{cause.advice} {IF_ONLY_RESERVED}")
    return cause


def _cause(call: Site | None, shape: tuple[int, ...], dtype: Any, free: int) -> Cause:
    size = math.prod(shape) * dtype.itemsize
    message = f"One array of {shape_text(shape)} values of {dtype_text(dtype)} takes {size_text(size)}."
    if getattr(dtype, "kind", "") in ("U", "S"):
        return Cause(
            f"{message} NumPy gives every text the room of the longest.",
            "Keep the texts as objects, with dtype=object.",
            _with_dtype(call, "object", "The array holds the same texts, as Python's own strings."),
        )
    if call and (joined := _list_joined_by(call)):
        message += f" It is a second copy of `{joined.code}`."
    if isinstance(dtype, np.dtype) and dtype == np.float64 and size / 2 < _MOST_OF_THE_ROOM * free:
        fixes = _with_dtype(call, '"float32"', "The values are float32, with about 7 digits.")
        return Cause(message, f"As float32 it takes {size_text(size / 2)}.", fixes)
    return Cause(
        message,
        "Check that this shape is what you meant. If it is, work on a part at a time, or keep it in a np.memmap.",
    )


def _list_joined_by(call: Site) -> Site | None:
    if last_name(call.node) not in _JOINING or not call.node.args:
        return None
    first = call.at(call.node.args[0])
    return first if type(call.frame.value(first.node)) is list else None


def _requested(scene: Scene, site: Site | None) -> tuple[tuple[int, ...], Any]:
    """NumPy's error has the shape. torch's has only the bytes, which the call's own arguments must bear out."""
    if type(scene.error).__module__.startswith("numpy"):
        return tuple(attribute(scene.error, "shape")), attribute(scene.error, "dtype")
    is_a_factory = site and isinstance(site.node, ast.Call) and last_name(site.node) in _MAKES_A_TENSOR
    if site is None or not is_a_factory or "torch" not in sys.modules:
        return (), None
    given = [site.frame.value(each) for each in site.node.args]
    shape = tuple(given[0] if len(given) == 1 and type(given[0]) is tuple else given)
    dtype = site.frame.value(argument(site.node, None, "dtype")) or sys.modules["torch"].get_default_dtype()
    if not all(type(each) is int for each in shape):
        return (), None
    is_borne_out = math.isclose(math.prod(shape) * dtype.itemsize, scene.figures.asked, rel_tol=0.05)
    return (shape, dtype) if is_borne_out else ((), None)


def _with_dtype(call: Site | None, dtype: str, effect: str) -> Iterator[Fix]:
    if call is None:
        return
    name = last_name(call.node)
    if name == "astype" and call.node.args:
        yield Fix(effect, [splices.swap(call.at(call.node.args[0]), dtype)])
    elif name in _TAKES_A_DTYPE and getattr(np, name) is call.frame.value(call.node.func):
        yield Fix(effect, [splices.with_keywords(call, dtype=dtype)])
