"""Compare what the same rows became in different batches, or in different workers."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.core.arrow.files import read_batches

_ROUNDING = 2e-5  # of a row's largest value: what float32 sums in another order can move
_HALF_ROUNDING = 4e-3
_DOUBLE_ROUNDING = 1e-9


class Dependence(enum.Enum):
    """This says how a row's output depends on the batch that it is in."""

    NONE = enum.auto()
    PADDING = enum.auto()
    OTHER = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Outputs:
    """This holds what a probe made of some rows."""

    files: list[Path] = field(default_factory=list)
    kept: list[int] = field(default_factory=list)
    returned_none: bool = False
    state: dict[str, str] = field(default_factory=dict)


def compare(one: Outputs, other: Outputs, rounding: float) -> tuple[Dependence, tuple[str, ...]]:
    """Returns the dependence, and the columns that show it."""
    if (sorted(one.kept), one.returned_none, one.state) != (
        sorted(other.kept),
        other.returned_none,
        other.state,
    ):
        return Dependence.OTHER, ()
    first, second = (
        [t for file in found.files for t in read_batches(file) if len(t)] for found in (one, other)
    )
    if one.files and not first and not second:
        return Dependence.UNKNOWN, ()  # such as packing into blocks longer than the whole sample
    return compare_tables(first, second, rounding, first)


def compare_tables(
    first: Sequence[pa.Table], second: Sequence[pa.Table], rounding: float, context: Sequence[pa.Table]
) -> tuple[Dependence, tuple[str, ...]]:
    """Returns the dependence, and its columns. `rounding` is the model's, and `context` shows how large values get."""
    if sum(map(len, first)) != sum(map(len, second)):
        return Dependence.OTHER, ()
    if len(first) == len(second) and all(a.equals(b) for a, b in zip(first, second)):
        return Dependence.NONE, ()
    found: dict[Dependence, dict[str, None]] = {kind: {} for kind in Dependence}
    judges: dict[str, _Judge] = {}
    for a, b in zip(_rows(first), _rows(second)):
        if a.keys() != b.keys():
            return Dependence.OTHER, ()
        for name in a:
            if name not in found[Dependence.OTHER] and not a[name].equals(b[name]):
                # A model's rounding follows its large values, also in an output that is near zero.
                judge = judges.get(name) or _Judge(rounding, _largest(context, name) if rounding else 0)
                judges[name] = judge
                found[judge.relation(_value(a[name]), _value(b[name]))][name] = None
    worst = next((kind for kind in (Dependence.OTHER, Dependence.PADDING) if found[kind]), Dependence.NONE)
    return worst, () if worst is Dependence.NONE else tuple(found[worst])


def _rows(tables: Sequence[pa.Table]) -> Iterator[dict[str, Any]]:
    for table in tables:
        columns = dict(zip(table.column_names, table.columns))
        yield from ({name: column[row] for name, column in columns.items()} for row in range(len(table)))


def _largest(tables: Sequence[pa.Table], name: str) -> float:
    """Returns the largest size in a column of single floats. A vector is its own measure."""
    columns = [table[name] for table in tables if pa.types.is_floating(table.schema.field(name).type)]
    sizes = [np.abs(column.to_numpy()) for column in columns]
    return max((float(found[np.isfinite(found)].max(initial=0)) for found in sizes), default=0)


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


@dataclass(frozen=True)
class _Judge:
    """Says how two values of one column differ, allowing for rounding."""

    rounding: float
    scale: float

    def relation(self, a: Any, b: Any) -> Dependence:
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) and a.ndim == b.ndim:
            return self._array_relation(a, b)
        if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
            return _worst([self.relation(a[key], b[key]) for key in a])
        if isinstance(a, list | np.ndarray) and isinstance(b, list | np.ndarray):
            return self._list_relation(list(a), list(b))
        if isinstance(a, float) and isinstance(b, float):
            return self._array_relation(np.array([a]), np.array([b]))
        equal = not isinstance(a, np.ndarray) and not isinstance(b, np.ndarray) and a == b
        return Dependence.NONE if equal else Dependence.OTHER

    def _array_relation(self, a: Any, b: Any) -> Dependence:
        if a.shape == b.shape:
            return Dependence.NONE if self._close(a, b) else Dependence.OTHER
        short, long = sorted((a, b), key=lambda array: array.shape)
        if all(few <= many for few, many in zip(short.shape, long.shape)):
            right = tuple(slice(few) for few in short.shape)
            left = tuple(slice(many - few, None) for few, many in zip(short.shape, long.shape))
            for content in (right, left):
                is_padding = np.ones(long.shape, bool)
                is_padding[content] = False
                if self._close(short, long[content]) and len(np.unique(long[is_padding])) <= 1:
                    return Dependence.PADDING
        return Dependence.OTHER

    def _list_relation(self, a: list[Any], b: list[Any]) -> Dependence:
        short, long = sorted((a, b), key=len)
        extra = len(long) - len(short)
        for content, padding in ((long[: len(short)], long[len(short) :]), (long[extra:], long[:extra])):
            found = [self.relation(x, y) for x, y in zip(short, content)]
            if extra:
                found.append(Dependence.PADDING)
            if _worst(found) is not Dependence.OTHER and all(
                self.relation(padding[0], x) is Dependence.NONE for x in padding
            ):
                return _worst(found)
        return Dependence.OTHER

    def _close(self, a: Any, b: Any) -> bool:
        if a.dtype.kind != "f" and b.dtype.kind != "f":
            return bool(np.array_equal(a, b))
        rounding = _HALF_ROUNDING if np.float16 in (a.dtype, b.dtype) else _ROUNDING
        finite = np.abs(a[np.isfinite(a)])
        # Values that float32 cannot hold were computed in double precision, which rounds far less.
        if a.dtype == np.float64 and not np.array_equal(finite, finite.astype(np.float32)):
            rounding = _DOUBLE_ROUNDING
        tolerance = max(rounding, self.rounding) * float(finite.max(initial=self.scale))
        return bool(np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True))


def _worst(found: list[Dependence]) -> Dependence:
    return max(found, key=lambda kind: kind.value, default=Dependence.NONE)
