"""Roughly how much RAM a value holds. It runs none of the user's own code."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from datasets.table import InMemoryTable

from memguard.core.libraries import is_instance
from memguard.core.units import MB

_SAMPLES = (200, 20, 5, 2)  # items looked at, by depth; they multiply, so deeper levels get fewer
_SAMPLED_ROWS = 1000  # of a frame, whose strings pandas sizes one by one
_MOST_LISTED = 5  # variables; the few largest are the ones worth deleting
_IPYTHONS_OWN = ("In", "Out")


def largest_variables(namespace: Mapping[str, Any], count: int = _MOST_LISTED) -> list[tuple[str, str, int]]:
    """Name, type and bytes. An object with several names is listed once."""
    named = {
        id(v): (n, v) for n, v in reversed(list(namespace.items())) if n[:1] != "_" and n not in _IPYTHONS_OWN
    }
    found = [(name, type(value).__name__, footprint(value)) for name, value in named.values()]
    return sorted((item for item in found if item[2] >= MB), key=lambda item: -item[2])[:count]


def footprint(value: Any, depth: int = 0) -> int:
    kind = type(value)
    if kind in (str, bytes, bytearray, int, float):
        return sys.getsizeof(value)
    if issubclass(kind, np.ndarray):
        boxed = _items(value.flat, value.size, depth) if value.dtype.hasobject else 0
        return 0 if issubclass(kind, np.memmap) else value.nbytes + boxed
    if is_instance(value, "torch", "Tensor"):
        return value.nbytes if value.device.type == "cpu" and not value.is_sparse else 0
    if is_instance(value, "PIL.Image", "Image"):
        return value.width * value.height * (4 if len(value.getbands()) > 1 else 1)
    if is_instance(value, "torch.nn", "Module"):
        return sum(map(footprint, itertools.chain(value.parameters(), value.buffers())))
    if is_instance(value, "pandas", "DataFrame") or is_instance(value, "pandas", "Series"):
        sample = value.iloc[:: max(len(value) // _SAMPLED_ROWS, 1)].copy()
        return int(np.sum(sample.memory_usage(deep=True, index=False)) * len(value) / max(len(sample), 1))
    if issubclass(kind, Dataset):
        rows = getattr(value.data, "blocks", [[value.data]])
        return sum(block.nbytes for row in rows for block in row if isinstance(block, InMemoryTable))
    if issubclass(kind, pa.Table | pa.Array | pa.ChunkedArray):
        return int(value.nbytes)
    if is_instance(value, "collections", "UserDict"):
        return footprint(vars(value).get("data"), depth)
    if issubclass(kind, dict):
        count = dict.__len__(value)
        return dict.__sizeof__(value) + sum(
            _items(items, count, depth) for items in (dict.keys(value), dict.values(value))
        )
    if kind in (list, tuple, set, frozenset):
        spread = value[:: max(len(value) // _SAMPLES[0], 1)] if kind in (list, tuple) else value
        return sys.getsizeof(value) + _items(spread, len(value), depth)
    return 0


def _items(items: Any, count: int, depth: int) -> int:
    if depth >= len(_SAMPLES):
        return 0
    sample = list(itertools.islice(items, _SAMPLES[depth]))
    distinct = {id(item): item for item in sample}.values()
    return sum(footprint(item, depth + 1) for item in distinct) * count // max(len(sample), 1)
