"""One-hot encoding makes a dense column for each of a great many values."""

from __future__ import annotations

import math
from collections.abc import Iterator

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Frame, Site
from memguard.cells.explain.values import attribute, is_sparse, shape_text
from memguard.core.source import splices
from memguard.core.source.syntax import argument, last_name
from memguard.core.units import size_text

_ID_SHARE = 1 / 10  # a column with more values than this share of its rows names rows, and is no category


def check(scene: Scene) -> Cause | None:
    if encoder := scene.library_frames("sklearn.preprocessing._encoders", "transform"):
        return _of_sklearn(scene, encoder[0])
    frames = scene.library_frames("pandas.core.reshape.encoding", "get_dummies")
    inner = scene.library_frames("pandas.core.reshape.encoding", "_get_dummies_1d")
    if not frames or frames[0].local("sparse"):
        return None
    counts = {  # of the values of each column that it had come to
        each.columns[0].rpartition("_")[0]: each.shape[1]
        for each in (frames[0].local("with_dummies") or [])[1:]
        if each.shape[1]
    }
    if inner and (levels := inner[0].local("levels")) is not None:
        counts[str(attribute(inner[0].local("data"), "_name") or "")] = len(levels)
    rows = len(frames[0].local("data"))
    if not counts or not scene.is_large(size := max(rows * sum(counts.values()), scene.figures.asked)):
        return None
    name = max(counts, key=lambda each: counts[each])
    return Cause(
        f"One-hot encoding {repr(name) if name else 'it'} makes a column for each of its {counts[name]:,} values, "
        f"and with {rows:,} rows that takes at least {size_text(size)}.",
        "Leave that column out or encode it as one number, or pass sparse=True.",
        _fixes(scene.caller_of(frames[0]), frames[0], name, is_id=counts[name] > _ID_SHARE * rows),
    )


def _fixes(call: Site | None, frame: Frame, name: str, *, is_id: bool) -> Iterator[Fix]:
    if call is None or last_name(call.node) != "get_dummies":
        return
    columns = list(getattr(frame.local("data_to_encode"), "columns", []))
    others = [each for each in columns if each != name]
    can_be_named = all(type(each) is str for each in columns) and not argument(call.node, 1, "prefix")
    if is_id and name in columns and others and can_be_named:
        effect = f"{name!r} stays one column, and the others are encoded as before."
        yield Fix(effect, [splices.with_keywords(call, columns=repr(others))])
    yield Fix("The columns are sparse, with the same values.", [splices.with_keywords(call, sparse="True")])


def _of_sklearn(scene: Scene, frame: Frame) -> Cause | None:
    matrix = frame.local("out")
    if not is_sparse(matrix) or not scene.is_large(size := math.prod(matrix.shape) * matrix.dtype.itemsize):
        return None
    return Cause(
        f"The one-hot encoding is dense: {shape_text(matrix.shape)} values take {size_text(size)}, and nearly all are zero.",
        "Keep it sparse, with sparse_output=True.",
        _sparse_output(scene, scene.caller_of(frame)),
    )


def _sparse_output(scene: Scene, call: Site | None) -> Iterator[Fix]:
    if call is not None and last_name(call.node) == "fit_transform":
        made = editing.origin(scene, call.at(call.node.func.value))
        if last_name(made.node) == "OneHotEncoder":
            yield Fix(
                "The result is a sparse matrix, with the same values.",
                [splices.with_keywords(made, sparse_output="True")],
            )
