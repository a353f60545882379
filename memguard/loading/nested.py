"""Arrays inside a row's lists and dicts, copied whole. datasets makes a Python object of each innermost run."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.core.arrow import lazy_rows


def nested_array(values: list[Any]) -> Any:
    given = [value for value in values if value is not None]
    kinds, gaps = set(map(type, given)), pa.array([value is None for value in values], pa.bool_())
    if kinds == {np.ndarray}:
        forms = {(array.dtype, array.ndim) for array in given}
        if len(forms) == 1 and given[0].ndim and given[0].dtype.kind in "biuf" and given[0].dtype.isnative:
            return _joined(values, given, gaps)
    elif kinds == {dict}:
        keys = list(dict.fromkeys(itertools.chain.from_iterable(given)))
        if set(map(type, keys)) == {str}:
            keys = [field.name for field in pa.infer_type([dict.fromkeys(keys)])]  # some releases sort them
            fields = [nested_array([value.get(key) if value else None for value in values]) for key in keys]
            return pa.StructArray.from_arrays(fields, keys, mask=gaps)
    elif given and all(type(value) in (list, tuple) or getattr(value, "ndim", 0) > 1 for value in given):
        items = nested_array(list(itertools.chain.from_iterable(given)))
        return _lists([0 if value is None else len(value) for value in values], items, gaps)
    return pa.array(lazy_rows.typed_sequence([values])).flatten()


def _joined(values: list[Any], arrays: list[Any], gaps: Any) -> Any:
    """The arrays may differ in shape."""
    shapes = np.array([array.shape for array in arrays])
    items = pa.array(np.concatenate([array.reshape(-1) for array in arrays]))
    for axis in reversed(range(1, shapes.shape[1])):
        items = _lists(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)), items)
    return _lists([0 if value is None else len(value) for value in values], items, gaps)


def _lists(lengths: Any, items: Any, gaps: Any = None) -> Any:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=gaps)
