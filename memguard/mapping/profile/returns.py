"""Describe what a function returned and what was stored, so that the rules can tell the two apart."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, Image

from memguard.core.arrow import lazy_rows
from memguard.core.libraries import is_instance
from memguard.mapping.profile.observations import Returned, Stored

_MOST_ITEMS = 8  # of each list, whose items are nearly always alike
_DEEPEST = 6


def describe_result(result: Mapping[str, Any], split: int, rows: int | None) -> Returned:
    """`rows` is None for a function that is given one row."""
    values = dict(result) if not lazy_rows.is_lazy(result) else _read_values(result)
    leaves = {name: list(_leaves(value, 0, False)) for name, value in values.items()}
    pictures = {
        name: [(leaf, buried) for leaf, buried in found if is_instance(leaf, "PIL.Image", "Image")]
        for name, found in leaves.items()
    }
    by_row = {name: value if rows is not None else [value] for name, value in values.items()}
    return Returned(
        split,
        rows or 1,
        {name: len(value) for name, value in values.items()} if rows is not None else {},
        {
            name: max(map(len, column))
            for name, column in by_row.items()
            if len(column) and all(map(_is_flat, column))
        },
        tuple(
            name
            for name, found in leaves.items()
            if found and all(_is_float(leaf) and not buried for leaf, buried in found)
        ),
        {name: found[0][0].mode for name, found in pictures.items() if found and not found[0][1]},
        tuple(name for name, found in pictures.items() if any(buried for _, buried in found)),
    )


def _read_values(row: Any) -> dict[str, Any]:
    unread = lazy_rows.unread_columns(row)
    return {name: value for name, value in lazy_rows.values_of(row).items() if name not in unread}


def _leaves(value: Any, depth: int, buried: bool) -> Iterator[tuple[Any, bool]]:
    if isinstance(value, list | tuple | dict) and depth < _DEEPEST:
        is_dict = isinstance(value, dict)
        for item in value.values() if isinstance(value, dict) else value[:_MOST_ITEMS]:
            yield from _leaves(item, depth + 1, buried or is_dict)
    elif value is not None:
        yield value, buried


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float) or "float" in str(getattr(leaf, "dtype", ""))


def _is_flat(row: Any) -> bool:
    return (isinstance(row, list) and np.ndim(row[:1]) == 1) or getattr(row, "ndim", 0) == 1


def describe_stored(table: pa.Table | None, features: Features, source: Dataset, rows: list[int]) -> Stored:
    """`table` is what `rows` of `source` became."""
    if table is None:
        return Stored(features, 0)
    growth = {}
    pictures = [name for name in features if isinstance(features[name], Image)]
    for name in (name for name in pictures if isinstance(source.features.get(name), Image) and len(table)):
        with suppress(OSError):
            before = source.with_format("arrow")[rows][name]
            growth[name] = (_image_bytes(before), _image_bytes(table[name]))
    return Stored(features, len(table), growth)


def _image_bytes(column: pa.ChunkedArray) -> float:
    stored = [image for image in column.to_pylist() if image]
    return sum(len(image["bytes"] or b"") or os.path.getsize(image["path"]) for image in stored) / max(
        len(stored), 1
    )
