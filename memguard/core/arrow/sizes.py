"""Work out each row's decoded size from Arrow's offsets alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from memguard.core.arrow import headers
from memguard.core.units import BOXED_NUMBER

Floats = NDArray[np.float32]
_OTHER_BYTES = 8.0  # a pointer's worth, for a type whose offsets tell nothing


def column_sizes(column: pa.ChunkedArray, boxed: bool) -> Floats:
    sizes = np.empty(len(column), np.float32)
    start = 0
    for chunk in column.iterchunks():
        sizes[start : start + len(chunk)] = _sizes(chunk, boxed)
        start += len(chunk)
    return sizes


def _sizes(array: Any, boxed: bool) -> Any:
    """Returns an array with a size for each row, or one number where all are equal."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage, boxed)
    if pa.types.is_struct(kind):
        return sum(_sizes(array.field(index), boxed) for index in range(kind.num_fields))
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        return _numbers(pc.binary_length(array))
    if pa.types.is_fixed_size_list(kind):
        inner = _sizes(array.values.slice(array.offset * kind.list_size, len(array) * kind.list_size), boxed)
        return (
            inner.reshape(len(array), kind.list_size).sum(axis=1)
            if np.ndim(inner)
            else inner * kind.list_size
        )
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        if not len(array):
            return 0.0
        offsets = array.offsets.to_numpy(zero_copy_only=False).astype(np.int64)
        inner = _sizes(array.values.slice(offsets[0], offsets[-1] - offsets[0]), boxed)
        if not np.ndim(inner):
            return np.diff(offsets) * float(inner)
        return np.diff(np.concatenate([[0], np.cumsum(inner, dtype=np.float64)])[offsets - offsets[0]])
    if pa.types.is_primitive(kind) and not pa.types.is_null(kind):
        return float(BOXED_NUMBER if boxed else max(kind.bit_width // 8, 1))
    return _OTHER_BYTES


def _numbers(array: Any) -> Any:
    return (array.fill_null(0) if array.null_count else array).to_numpy().astype(np.float64)


def largest_offset(table: pa.Table) -> int:
    """Returns the highest 32-bit offset that the table would need as one record batch."""
    return max((sum(map(_largest_offset, column.iterchunks())) for column in table.columns), default=0)


def _largest_offset(array: Any) -> int:
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _largest_offset(array.storage)
    if pa.types.is_struct(kind):
        return max((_largest_offset(array.field(index)) for index in range(kind.num_fields)), default=0)
    if kind in (pa.string(), pa.binary()):
        return int(pc.sum(pc.binary_length(array)).as_py() or 0)
    if pa.types.is_list(kind):
        items = array.flatten()
        return max(len(items), _largest_offset(items))
    return 0


def row_sizes(column: pa.ChunkedArray, feature: Any) -> Floats:
    read = headers.media_reader(feature, column)
    if read is None:
        return column_sizes(column, boxed=False)
    return np.array([read(value) for value in column], np.float32)
