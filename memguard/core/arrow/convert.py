"""Turn what a function returned into an Arrow column of a known type."""

from __future__ import annotations

import marshal
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Value

from memguard.core.arrow import lazy_rows
from memguard.core.libraries import is_instance

# marshal writes a list of small ints or of floats as tagged records of one size, several times
# faster than Arrow walks it. The tags prove that every item had that exact type.
_RECORDS = {
    int: (ord("i"), np.dtype([("tag", "u1"), ("value", "<i4")])),
    float: (ord("g"), np.dtype([("tag", "u1"), ("value", "<f8")])),
}
_MARSHAL_VERSION, _LIST_HEADER = 2, 5


def to_arrow(values: Any, feature: Any) -> Any:
    """Returns what datasets' writer would make of `values`, errors included."""
    leaf, depth = feature, 0
    while getattr(leaf, "length", None) == -1 and hasattr(leaf, "feature"):
        leaf, depth = leaf.feature, depth + 1
    if depth and isinstance(leaf, Value) and len(values):
        array = _from_arrays(values, depth, leaf.pa_type)
        if array is None and depth == 1:
            array = _from_lists(values, leaf.pa_type)
        if array is not None:
            return array
    array = lazy_rows.as_written(values, feature)
    # Arrow may share an array's memory, which the function could fill again before it is written.
    return pa.concat_arrays([array]) if isinstance(array, pa.Array) else array


def _as_numpy(value: Any) -> Any:
    if is_instance(value, "torch", "Tensor") and str(value.layout) == "torch.strided":
        return value.detach().cpu().numpy() if "bfloat" not in str(value.dtype) else None
    return value if type(value) is np.ndarray else None


def _from_arrays(values: Any, depth: int, kind: Any) -> Any:
    if type(values) is not list:
        whole = _as_numpy(values)
        if whole is None or whole.ndim != depth + 1:
            return None
        return _nested(whole.flatten(), np.tile(whole.shape[1:], (len(whole), 1)), kind)
    if _as_numpy(values[0]) is None:
        return None
    rows = [_as_numpy(value) for value in values]
    if any(row is None or row.ndim != depth or row.dtype != rows[0].dtype for row in rows):
        return None
    flat = np.empty(sum(row.size for row in rows), rows[0].dtype)
    start = 0
    for row in rows:
        flat[start : start + row.size].reshape(row.shape)[...] = row
        start += row.size
    return _nested(flat, np.array([row.shape for row in rows]), kind)


def _from_lists(rows: Any, kind: Any) -> Any:
    if type(rows) is not list or set(map(type, rows)) != {list}:
        return None
    tag, record = _RECORDS[float if pa.types.is_floating(kind) else int]
    try:
        packed = b"".join([marshal.dumps(row, _MARSHAL_VERSION)[_LIST_HEADER:] for row in rows])
    except ValueError:
        return None
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    if len(packed) != lengths.sum() * record.itemsize:
        return None
    items = np.frombuffer(packed, record)
    return _nested(items["value"].copy(), lengths[:, None], kind) if (items["tag"] == tag).all() else None


def _nested(flat: Any, shapes: Any, kind: Any) -> Any:
    """Returns lists over `flat`, with a row of `shapes` for each row, or None unless the values fit as they are."""
    whole_numbers = flat.dtype.kind in "iu" and pa.types.is_integer(kind)
    if not (whole_numbers or (flat.dtype.kind == "f" and pa.types.is_floating(kind))):
        return None
    if not flat.dtype.isnative or not 0 < len(flat) < 2**31:
        return None
    array = pa.array(flat)
    if array.type != kind:
        if not whole_numbers:
            return None
        array = array.cast(kind)
    for axis in reversed(range(shapes.shape[1])):
        lengths = np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))
        offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
        array = pa.ListArray.from_arrays(offsets, array)
    return array
