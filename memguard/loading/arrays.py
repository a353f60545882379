"""Read Parquet, .npy and .pt files a slice at a time. No pickled code is ever run."""

from __future__ import annotations

import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import Features

from memguard.core.arrow.files import BATCH_BYTES, empty
from memguard.core.errors import MemGuardError
from memguard.core.libraries import is_instance
from memguard.loading import python_objects
from memguard.loading.reading import Reading

_MOST_PARQUET_ROWS = 4096  # its metadata counts a repeated value once
_MOST_COLUMNS = 8  # a longer list of tensors is a list of rows
_PARQUET_BUFFER_BYTES = 2**20  # with no buffer, a row group's whole column is read at once
_FEATURE_AXES = range(2, 6)  # datasets has Array2D to Array5D
_SAFE_TORCH = "2.6"  # before it, weights_only can still run pickled code


def read_parquet(path: Path, reading: Reading) -> Iterator[pa.Table]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False) as file:
            schema, names = file.schema_arrow, reading.named(file.schema_arrow.names)
            if b"huggingface" in (schema.metadata or {}):
                for name, feature in zip(names, Features.from_arrow_schema(schema).values()):
                    if not isinstance(feature, datasets.Value):  # those widen by themselves
                        reading.declare(name, feature)
            yield empty(schema).rename_columns(names)
            for number in range(file.num_row_groups):
                group = file.metadata.row_group(number)
                rows = min(
                    BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1) + 1, _MOST_PARQUET_ROWS
                )
                for batch in file.iter_batches(rows, [number], use_threads=False):
                    yield pa.Table.from_batches([batch]).rename_columns(names)
    except (pa.ArrowException, OSError) as error:
        raise MemGuardError(f"{str(path)!r} is not a whole Parquet file: {error}") from error


def read_npy(path: Path, reading: Reading) -> Iterator[pa.Table]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError) as error:
        cause = (
            "holds Python objects, which could run code"
            if "object" in str(error)
            else f"is no whole .npy file ({error})"
        )
        raise MemGuardError(
            f"{str(path)!r} {cause}. Save an array of numbers or text with np.save."
        ) from None
    return read_array(array, reading)


def read_pt(path: Path, reading: Reading) -> Iterator[pa.Table]:
    try:
        import torch
    except ImportError:
        raise MemGuardError("Reading a .pt file needs torch. Install it with: pip install torch") from None
    if torch.__version__ < _SAFE_TORCH:
        raise MemGuardError(
            f"Before version {_SAFE_TORCH}, torch can run a file's pickled code even with weights_only. Upgrade it."
        )
    if not zipfile.is_zipfile(path):
        raise MemGuardError(
            f"{str(path)!r} is cut short, or not in torch.save's zip format, so it cannot be mapped."
        )
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise MemGuardError(
            f"{str(path)!r} holds Python objects, which could run code. Save a tensor, or a dict of tensors."
        ) from None
    except RuntimeError as error:
        raise MemGuardError(f"{str(path)!r} cannot be read by torch: {error}") from error
    if isinstance(saved, tuple | list) and _holds_columns(saved, path, reading):
        saved = {f"column_{index}": column for index, column in enumerate(saved)}
    if isinstance(saved, Mapping):
        if all(map(is_array, saved.values())):
            return read_arrays(saved, reading)
        return python_objects.read_columns(saved, reading)
    if isinstance(saved, tuple | list):
        return python_objects.read_rows(saved, reading)
    return read_array(saved, reading)


def _holds_columns(items: Any, path: Path, reading: Reading) -> bool:
    if not 0 < len(items) <= _MOST_COLUMNS or not all(map(is_array, items)) or len(set(map(len, items))) > 1:
        return False
    if reading.options.names is not None:
        return len(reading.options.names) == len(items)
    if isinstance(items, list) and len({(item.dtype, item.ndim) for item in items}) == 1:
        raise MemGuardError(
            f"The {len(items)} tensors in {str(path)!r} may be columns or rows. "
            "Give names=, with a name for each column, or one name if they are rows."
        )
    return True


def is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or is_instance(value, "torch", "Tensor")) and value.ndim > 0


def read_array(array: Any, reading: Reading) -> Iterator[pa.Table]:
    if not is_array(array):
        raise MemGuardError(f"The data is one {type(array).__name__} value, with no rows.")
    kind = array.dtype if isinstance(array, np.ndarray) else np.dtype(float)
    if kind.hasobject:
        return python_objects.read_rows(array, reading)
    if kind.names:
        return read_arrays({name: array[name] for name in kind.names}, reading)
    return read_arrays({"text" if kind.kind == "U" else "value": array}, reading)


def read_arrays(columns: Mapping[Any, Any], reading: Reading) -> Iterator[pa.Table]:
    """Read an array for each column. The first axis counts the rows."""
    arrays = dict(zip(reading.named([str(name) for name in columns]), columns.values()))
    has_objects = any(getattr(array.dtype, "hasobject", False) for array in arrays.values())
    if has_objects or len(set(map(len, arrays.values()))) != 1:
        yield from python_objects.read_columns(columns, reading)
        return
    rows = len(next(iter(arrays.values())))
    step = max(BATCH_BYTES * rows // max(sum(array.nbytes for array in arrays.values()), 1), 1)
    for start in range(0, max(rows, 1), step):
        yield pa.table(
            {name: _column(name, array[start : start + step], reading) for name, array in arrays.items()}
        )


def _column(name: str, rows: Any, reading: Reading) -> pa.Array:
    if "bfloat16" in str(rows.dtype):
        reading.note(f"Arrow has no bfloat16, so {name!r} is stored as float32, which holds the same values.")
        rows = rows.float()
    try:
        rows = rows if isinstance(rows, np.ndarray) else rows.detach().cpu().numpy()
        gaps = np.ma.getmaskarray(rows).reshape(-1) if np.ma.isMaskedArray(rows) else None
        array = pa.array(np.ascontiguousarray(rows, rows.dtype.newbyteorder("=")).reshape(-1), mask=gaps)
    except (pa.ArrowException, TypeError) as error:
        raise MemGuardError(
            f"Column {name!r} holds {rows.dtype} values, which Arrow cannot store."
        ) from error
    for axis in reversed(range(1, rows.ndim)):
        offsets = np.arange(np.prod(rows.shape[:axis]) + 1) * rows.shape[axis]
        array = pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), array)
    # These features are many times quicker than nested lists, in datasets' own numpy and torch formats.
    if rows.ndim - 1 in _FEATURE_AXES and rows.dtype.kind in "biuf" and all(rows.shape[1:]):
        feature = getattr(datasets, f"Array{rows.ndim - 1}D")(rows.shape[1:], rows.dtype.name)
        reading.declare(name, feature)
        return feature().wrap_array(array)
    return array
