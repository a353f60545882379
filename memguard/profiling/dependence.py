"""Compare what the same rows became in different batches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.records.profile import Dependence
from memguard.tables.files import read_batches

_ROUNDING = 2e-5  # of a row's largest value: what float32 sums in another order can move
_HALF_ROUNDING = 4e-3


@dataclass(frozen=True)
class Outputs:
    files: list[Path] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    returned_none: bool = False
    state: dict[str, str] = field(default_factory=dict)


def compare(one: Outputs, other: Outputs) -> tuple[Dependence, tuple[str, ...]]:
    """The dependence, and the columns that show it."""
    if (sorted(one.kept), one.returned_none, one.state) != (
        sorted(other.kept),
        other.returned_none,
        other.state,
    ):
        return Dependence.OTHER, ()
    first, second = _rows(one.files), _rows(other.files)
    if len(first) != len(second) or any(a.keys() != b.keys() for a, b in zip(first, second)):
        return Dependence.OTHER, ()
    if one.files and not first:
        return Dependence.UNKNOWN, ()  # such as packing into blocks longer than the whole sample
    found: dict[Dependence, dict[str, None]] = {kind: {} for kind in Dependence}
    for a, b in zip(first, second):
        for name in a:
            if name not in found[Dependence.OTHER] and not a[name].equals(b[name]):
                found[_relation(_value(a[name]), _value(b[name]))][name] = None
    worst = next((kind for kind in (Dependence.OTHER, Dependence.PADDING) if found[kind]), Dependence.NONE)
    return worst, () if worst is Dependence.NONE else tuple(found[worst])


def _rows(files: Sequence[Path]) -> list[dict[str, Any]]:
    tables = [table for file in files for table in read_batches(file)]
    return [
        {name: table[name][row] for name in table.column_names}
        for table in tables
        for row in range(len(table))
    ]


def _value(scalar: Any) -> Any:
    if not scalar.is_valid:
        return None
    if isinstance(scalar, pa.ExtensionScalar):
        return _value(scalar.value)
    if isinstance(scalar, pa.StructScalar):
        return {name: _value(scalar[name]) for name in scalar}
    if not isinstance(scalar, pa.ListScalar):
        return scalar.as_py()
    items, shape = scalar.values, [len(scalar.values)]
    while (
        pa.types.is_list(items.type)
        and not items.null_count
        and len(set(items.value_lengths().to_pylist())) == 1
    ):
        shape.append(len(items[0]))
        items = items.flatten()
    if (pa.types.is_integer(items.type) or pa.types.is_floating(items.type)) and not items.null_count:
        return items.to_numpy(zero_copy_only=False).reshape(shape)
    return [_value(item) for item in scalar.values]


def _relation(a: Any, b: Any) -> Dependence:
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.ndim == b.ndim:
        return _array_relation(a, b)
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        return _worst([_relation(a[key], b[key]) for key in a])
    if isinstance(a, list | np.ndarray) and isinstance(b, list | np.ndarray):
        return _list_relation(list(a), list(b))
    if isinstance(a, float) and isinstance(b, float):
        return _array_relation(np.array([a]), np.array([b]))
    equal = not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray) and a == b
    return Dependence.NONE if equal else Dependence.OTHER


def _array_relation(a: Any, b: Any) -> Dependence:
    if a.shape == b.shape:
        return Dependence.NONE if _close(a, b) else Dependence.OTHER
    short, long = sorted((a, b), key=lambda array: array.shape)
    if all(few <= many for few, many in zip(short.shape, long.shape)):
        right = tuple(slice(few) for few in short.shape)
        left = tuple(slice(many - few, None) for few, many in zip(short.shape, long.shape))
        for content in (right, left):
            is_padding = np.ones(long.shape, bool)
            is_padding[content] = False
            if _close(short, long[content]) and len(np.unique(long[is_padding])) <= 1:
                return Dependence.PADDING
    return Dependence.OTHER


def _list_relation(a: list[Any], b: list[Any]) -> Dependence:
    short, long = sorted((a, b), key=len)
    extra = len(long) - len(short)
    for content, padding in ((long[: len(short)], long[len(short) :]), (long[extra:], long[:extra])):
        found = [_relation(x, y) for x, y in zip(short, content)] + [Dependence.PADDING] * bool(extra)
        if _worst(found) is not Dependence.OTHER and all(
            _relation(padding[0], x) is Dependence.NONE for x in padding
        ):
            return _worst(found)
    return Dependence.OTHER


def _close(a: Any, b: Any) -> bool:
    if a.dtype.kind != "f" and b.dtype.kind != "f":
        return bool(np.array_equal(a, b))
    rounding = _HALF_ROUNDING if np.float16 in (a.dtype, b.dtype) else _ROUNDING
    finite = np.abs(a[np.isfinite(a)])
    # Values that float32 cannot hold were computed in double precision, which rounds far less.
    if a.dtype == np.float64 and not np.array_equal(finite, finite.astype(np.float32)):
        rounding = 1e-9
    return bool(np.allclose(a, b, rtol=0, atol=rounding * float(finite.max(initial=0)), equal_nan=True))


def _worst(found: list[Dependence]) -> Dependence:
    return max(found, key=lambda kind: kind.value, default=Dependence.NONE)
