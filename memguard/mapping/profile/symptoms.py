"""Measure what only the rules need: what the function read, what it returned, and what was stored."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Features, Image
from datasets.fingerprint import Hasher

from memguard.core import clock
from memguard.core.arrow import internals, lazy_rows
from memguard.core.libraries import is_instance
from memguard.core.units import MB
from memguard.mapping.call.plain import Caller
from memguard.mapping.function.variables import MISSING, Captured
from memguard.mapping.profile.measurements import Column, Returned, Stored

_SHORTEST_TAIL = 3  # equal values at a row's end; fewer happen by chance
_GATHERED_ROWS, _GATHERED_BYTES = 500, 8 * MB  # enough to time, and cheap to fetch
_LARGEST_HASHED = 50 * MB  # hashing pickles a value, which takes time and a copy of it
_MOST_ITEMS = 8  # of each list, whose items are nearly always alike
_DEEPEST = 6


class _RecordingRow(dict[str, Any]):
    read: set[str]

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)

    def items(self) -> Any:
        self.read.update(self)
        return super().items()

    def values(self) -> Any:
        self.read.update(self)
        return super().values()


class CuriousCaller(Caller):
    """Notes which decoded columns the function looks at, and what it hands back."""

    read: set[str] | None = None
    boxed_output: tuple[str, float] | None = None
    seconds = 0.0

    def wrapped(self, *arguments: Any) -> Any:
        if type(arguments[0]) is dict and not self._call.columns("input_columns"):
            row = _RecordingRow(arguments[0])
            row.read = self.read = self.read or set()
            arguments = (row, *arguments[1:])
        began = clock.now()
        result = super().wrapped(*arguments)
        self.seconds += clock.now() - began
        if isinstance(result, _RecordingRow):  # the row itself came back, so all that it keeps is needed
            removed = self._call.columns("remove_columns") or ()
            result.read.update(
                name for name in result if name in self._split.features and name not in removed
            )
        if isinstance(result, Mapping):
            self._note_python_floats(dict(getattr(result, "data", result)))  # a lazy row, or an encoding
        return result

    def _note_python_floats(self, returned: dict[str, Any]) -> None:
        for name, value in returned.items():
            if name in self._split.features or not (count := _python_floats(value)):
                continue
            each_row = count / len(value) if self._call.batched else count
            if self.boxed_output is None or each_row > self.boxed_output[1]:
                self.boxed_output = (name, each_row)


def _python_floats(value: Any) -> int:
    if not isinstance(value, list) or not value:
        return 0
    return len(value) if isinstance(value[0], float | np.floating) else sum(map(_python_floats, value))


def padded_columns(table: pa.Table, source: Dataset) -> Iterator[Column]:
    """Yields the new columns whose rows have one length, and end in runs of one filler."""
    grids = {name: grid for name in table.column_names if (grid := _grid(table[name])) is not None}
    mask = grids.get("attention_mask")
    for name, grid in grids.items():
        if name in source.column_names or name.endswith(("mask", "type_ids")):
            continue
        differs = grid != grid[:, -1:]
        tails = np.where(differs.any(axis=1), differs[:, ::-1].argmax(axis=1), 0)
        tails[tails < _SHORTEST_TAIL] = 0
        if len(set(tails)) > 1 and len(set(grid[tails > 0, -1])) == 1:
            covered = mask is not None and mask.shape == grid.shape and bool(mask.all())
            yield Column(name, grid.shape[1], grid.itemsize, float(tails.sum() / grid.size), covered)


def _grid(column: pa.ChunkedArray) -> Any:
    if (
        not pa.types.is_list(column.type)
        or not pa.types.is_primitive(column.type.value_type)
        or column.null_count
    ):
        return None
    rows = column.combine_chunks()
    widths = set(rows.value_lengths().to_pylist())
    if len(widths) != 1 or min(widths) <= _SHORTEST_TAIL or rows.flatten().null_count:
        return None
    return rows.flatten().to_numpy(zero_copy_only=False).reshape(len(rows), -1)


def gather_seconds(dataset: Dataset) -> float:
    """Returns what a row costs for being read through a shuffled index, beyond being read in a run."""
    fitting = _GATHERED_BYTES * len(dataset.data) // max(dataset.data.nbytes, 1) + 1
    count = min(len(dataset), _GATHERED_ROWS, fitting)
    if (places := internals.stored_places(dataset, 0, count)) is None or (np.diff(places) == 1).all():
        return 0.0
    raw = dataset.with_format("arrow")
    began = clock.now()
    raw[len(dataset) - count :].combine_chunks()
    middle = clock.now()
    dataset.data.fast_slice(0, count)
    return max((middle - began) - (clock.now() - middle), 0) / count


def datasets_hashes(captured: Captured) -> dict[str, str | None]:
    """Returns the hash that datasets itself would give each captured value, or None where it has none."""
    hashes: dict[str, str | None] = {}
    for variable in captured.variables.values():
        value = variable.get()
        is_code = isinstance(value, FunctionType | ModuleType | type) or value is MISSING
        if not (is_code or variable.is_generator or captured.sizes.get(variable.name, 0) > _LARGEST_HASHED):
            hashes.setdefault(variable.name, None)
            with suppress(Exception):
                hashes[variable.name] = Hasher.hash(value)
    return hashes


def describe_result(result: Mapping[str, Any], split: int, rows: int | None) -> Returned:
    """Describes what one call returned. `rows` is None for a function that is given one row."""
    values = _read_values(result) if lazy_rows.is_lazy(result) else dict(result)
    widths, floats, images, buried_images = {}, [], {}, []
    for name, value in values.items():
        column = [value] if rows is None else value
        if len(column) and all(map(_is_flat, column)):
            widths[name] = max(map(len, column))
        leaves = list(_leaves(value, 0, False))
        if leaves and all(_is_float(leaf) and not buried for leaf, buried in leaves):
            floats.append(name)
        pictures = [(leaf, buried) for leaf, buried in leaves if is_instance(leaf, "PIL.Image", "Image")]
        if pictures and not pictures[0][1]:
            images[name] = pictures[0][0].mode
        if any(buried for _, buried in pictures):
            buried_images.append(name)
    lengths = {} if rows is None else {name: len(value) for name, value in values.items()}
    return Returned(split, rows or 1, lengths, widths, tuple(floats), images, tuple(buried_images))


def _read_values(row: Any) -> dict[str, Any]:
    unread = lazy_rows.unread_columns(row)
    return {name: value for name, value in lazy_rows.values_of(row).items() if name not in unread}


def _leaves(value: Any, depth: int, buried: bool) -> Iterator[tuple[Any, bool]]:
    """Yields the first values inside nested lists, each with whether it lies in a dict."""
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
    """Describes what datasets stored. `table` is what `rows` of `source` became."""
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
    sizes = [
        len(image["bytes"] or b"") or os.path.getsize(image["path"]) for image in column.to_pylist() if image
    ]
    return sum(sizes) / max(len(sizes), 1)
