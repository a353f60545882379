"""A distance or a similarity is computed for every pair of rows."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Any

from memguard.cells.explain import editing, row_wise
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.row_wise import Chain
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import dtype_text, is_sparse, is_tensor, shape_of, shape_text
from memguard.core.source import splices
from memguard.core.source.syntax import argument, calls_in, last_name
from memguard.core.units import MB, size_text

_NEIGHBOURS = 10
# The functions that take the rows first, and any other rows second, with the metric that each stands for.
_METRICS = {
    "cosine_similarity": "cosine",
    "cosine_distances": "cosine",
    "euclidean_distances": "euclidean",
    "manhattan_distances": "manhattan",
    "pairwise_distances": "",
    "cdist": "",
    "distance_matrix": "",
    "linear_kernel": "",
    "rbf_kernel": "",
    "cos_sim": "",
}
_PAIRWISE = (*_METRICS, "pdist", "linkage", "pairwise_kernels")
# Each library, and its names for the two sets of rows.
_LIBRARIES = {
    "sklearn.metrics.pairwise": ("X", "Y"),
    "scipy.spatial": ("XA", "XB"),
    "scipy.cluster.hierarchy": ("y", ""),
    "torch.functional": ("x1", "x2"),
    "sentence_transformers.util": ("a", "b"),
}
_ADVICE = (
    "Work through the rows in slices and keep only what you need of each, such as its nearest neighbours."
)


def check(scene: Scene) -> Cause | None:
    in_a_library = _in_a_library(scene)
    if (found := in_a_library or _product(scene)) is None:
        return None
    site, first, second = found
    if len(shape_of(first)) != 2 or len(shape_of(second)) != 2:
        return None
    rows, columns = first.shape[0], second.shape[0 if in_a_library else 1]
    item = 4 if dtype_text(getattr(first, "dtype", "")) == "float32" else 8
    size = rows * columns * item
    if 0.45 * size < scene.figures.asked < size:  # each pair only once, or a narrower dtype
        size = scene.figures.asked
    is_far_larger = rows * columns > 4 * (rows + columns) * first.shape[1] or is_sparse(first)
    if not is_far_larger or not scene.is_large(min(size, 2 * scene.working)):
        return None
    return Cause(
        f"Every pair of rows gets a value: {shape_text((rows, columns))} of them take about {size_text(size)}.",
        _ADVICE,
        _fixes(scene, site, first, size) if site else (),
    )


def _in_a_library(scene: Scene) -> tuple[Site | None, Any, Any] | None:
    for frame in scene.frames:
        for package, names in _LIBRARIES.items():
            if frame.module.startswith(package) and frame.function in _PAIRWISE:
                first, second = map(frame.local, names)
                candidates = (first, frame.local("X"), frame.local("x"))
                first = next((each for each in candidates if each is not None), None)
                second = next((each for each in (second, frame.local("y"), first) if shape_of(each)), None)
                return scene.caller_of(frame), first, second
    return None


def _product(scene: Scene) -> tuple[Site, Any, Any] | None:
    if (site := scene.operation) is None or (operands := _operands(site)) is None:
        return None
    return site, site.frame.value(operands[0]), site.frame.value(operands[1])


def _operands(site: Site) -> tuple[ast.expr, ast.expr] | None:
    match site.node:
        case ast.BinOp(left, ast.MatMult(), right):
            return left, right
        case ast.Call(ast.Attribute(_, "dot" | "matmul" | "mm"), [left, right]):
            return left, right
        case ast.Call(ast.Attribute(left, "dot" | "matmul" | "mm"), [right]):
            return left, right
    return None


def _fixes(scene: Scene, site: Site, first: Any, size: int) -> Iterator[Fix]:
    extra, name = [], last_name(site.node)
    if operands := _operands(site):
        rows, other = site.at(operands[0]), None
    elif name in _METRICS and site.node.args:
        rows, other = site.at(site.node.args[0]), argument(site.node, 1, "Y", "XB", "x2")
        if other is None:
            extra.append(splices.after(rows, f", {rows.code}"))
    else:
        return
    if calls_in(*(operands or site.node.args)):  # they would run again for each slice
        return
    if not (operands and is_sparse(first)):
        chain = Chain(site, 2, is_torch=is_tensor(first))
        yield from row_wise.in_slices(scene, chain, rows, first.shape[0], size, extra)
    if operands or is_tensor(first):
        return
    target = editing.assigned_name(site)
    metric = _METRICS[name] or site.frame.value(argument(site.node, 2, "metric"))
    if type(metric) is str and target and not editing.later_reads(site, target):
        yield _nearest(scene, site, rows.code, site.at(other).code if other else rows.code, metric)


def _nearest(scene: Scene, site: Site, rows: str, others: str, metric: str) -> Fix:
    """scikit-learn works in slices of 1 GB unless it is told of less."""
    target, megabytes = editing.assigned_name(site), max(min(scene.available // (16 * MB), 64), 1)
    imports = editing.at_the_top(scene, "import sklearn.neighbors")
    search = f"sklearn.neighbors.NearestNeighbors(n_neighbors={_NEIGHBOURS}, metric={metric!r}).fit({others})"
    text, what = f'{search}.kneighbors_graph({rows}, mode="distance")', "distances"
    if last_name(site.node) == "cosine_similarity":
        indent = " " * (site.statement.node.col_offset + 4)
        text, what = f"{text}\n{indent}{target}.data = 1 - {target}.data", "similarities"
    edits = [
        imports,
        *splices.under(site.statement, f"with sklearn.config_context(working_memory={megabytes}):"),
        splices.swap(site, text),
    ]
    return Fix(
        f"`{target}` is a sparse matrix, with only the {what} of each row's {_NEIGHBOURS} nearest.", edits
    )
