"""A sparse matrix is made dense."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import shape_text
from memguard.core.source import splices
from memguard.core.source.syntax import last_name
from memguard.core.units import size_text


def check(scene: Scene) -> Cause | None:
    frames = scene.library_frames("scipy.sparse", "toarray", "todense")
    if not frames:
        return None
    matrix = frames[0].local("self")
    size = math.prod(matrix.shape) * matrix.dtype.itemsize
    if not scene.is_large(size) or 2 * matrix.nnz > math.prod(matrix.shape):
        return None
    call = scene.caller_of(frames[0])
    is_own = call is not None and last_name(call.node) in ("toarray", "todense")
    return Cause(
        f"{scene.name_of(matrix, 'A sparse matrix')} is being made dense: {shape_text(matrix.shape)} values of "
        f"{matrix.dtype} take {size_text(size)}, and only {matrix.nnz:,} of them are not zero.",
        "Keep it sparse, which most of scikit-learn accepts, or make a few rows dense at a time.",
        _fixes(call) if call and is_own else (),
    )


def _fixes(call: Site) -> Iterator[Fix]:
    matrix, outer = call.at(call.node.func.value), call.at(call.parent)
    if isinstance(outer.node, ast.Call) and last_name(outer.node) == "DataFrame":
        maker = outer.at(outer.node.func)
        edits = [splices.swap(maker, f"{maker.code}.sparse.from_spmatrix"), splices.swap(call, matrix.code)]
        # pandas 3 fills a frame of floats with NaN where the matrix has zeros.
        edits.append(splices.after(outer, ".fillna(0)"))
        yield Fix("The frame's columns are sparse, with the same values.", edits, needs_proof=True)
    else:
        name = editing.assigned_name(call)
        is_used = not name or bool(editing.later_reads(call, name))
        yield Fix(
            "The matrix stays sparse, with the same values.",
            [splices.swap(call, matrix.code)],
            needs_proof=is_used,
        )
