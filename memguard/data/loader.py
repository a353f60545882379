"""`memguard.loader`: a torch DataLoader over a Dataset on disk."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from datasets import Dataset

from memguard.data.collator import Collator, collator, require_torch
from memguard.data.order import Order
from memguard.data.reading import is_count
from memguard.data.rows import Rows
from memguard.errors import MemGuardError
from memguard.running.grouping import row_sizes
from memguard.units import count_text, size_text

SHARED_MEMORY = "/dev/shm"
_SIZED_ROWS = 64


def loader(
    dataset: Dataset,
    batch_size: int,
    shuffle: bool = False,
    *,
    seed: int | None = None,
    group_by_length: bool | str = False,
    columns: Sequence[str] | None = None,
    collate_fn: Callable[[list[dict[str, Any]]], Any] | None = None,
    **options: Any,
) -> Any:
    """A `torch.utils.data.DataLoader` whose batches are dicts of padded tensors.

    seed: fixes each epoch's shuffle. By default it is drawn from torch's own generator.
    group_by_length: batch rows of similar length, in the named column or else the largest.
    columns: those to read; by default, those of the dataset's format.
    collate_fn: by default `memguard.collator()`. Give it your tokenizer for the right pad values.
    options: DataLoader's own, such as num_workers, drop_last and pin_memory.
    """
    torch = require_torch()
    if not isinstance(dataset, Dataset):
        raise MemGuardError(
            f"The data is a {type(dataset).__name__}. Pass one Dataset: a split, or memguard.load(source)."
        )
    if not is_count(batch_size, 1):
        raise MemGuardError(f"batch_size is {batch_size!r}. Use a whole number of rows.")
    if seed is not None and not is_count(seed, 0):
        raise MemGuardError(f"seed is {seed!r}. Use a whole number, 0 or more.")
    columns = [columns] if isinstance(columns, str) else columns
    stored = [group_by_length] if isinstance(group_by_length, str) else []
    for name in stored + list(columns or []) * (dataset.format["type"] != "custom"):
        if name not in dataset.column_names:
            raise MemGuardError(f"There is no column {name!r}. The dataset has {dataset.column_names}.")
    if options.get("sampler") is None and options.get("batch_sampler") is None:
        if shuffle and seed is None:
            seed = int(torch.randint(2**62, (), generator=options.get("generator")))
        lengths = (
            _lengths(dataset, stored or columns or dataset.format["columns"]) if group_by_length else None
        )
        options["sampler"] = Order(len(dataset), batch_size, seed if shuffle else None, lengths)
    elif shuffle or group_by_length or options.get("batch_sampler") is not None:
        raise MemGuardError(
            "A sampler sets the order itself. Give it without shuffle, group_by_length or batch_sampler."
        )
    rows, collate = Rows(dataset, columns), collate_fn or collator()
    collate = collate if isinstance(collate, Collator) else _WithTensors(collate)
    made = torch.utils.data.DataLoader(rows, batch_size, collate_fn=collate, **options)
    if made.num_workers and len(dataset):
        _check_shared_memory(rows, min(batch_size, len(dataset)), made.num_workers, made.prefetch_factor)
    return made


@dataclass(frozen=True)
class _WithTensors:
    """Another collator gets rows as datasets' torch format gives them, and may write to them."""

    collate: Callable[[list[dict[str, Any]]], Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        return self.collate([{name: _tensors(value) for name, value in row.items()} for row in rows])


def _tensors(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "iuf":
        return require_torch().from_numpy(value.astype(np.float32 if value.dtype.kind == "f" else np.int64))
    return (
        list(map(_tensors, value))
        if isinstance(value, list) and value and isinstance(value[0], np.ndarray)
        else value
    )


def _lengths(dataset: Dataset, names: Sequence[str]) -> Any:
    """Of the column that varies the most, from Arrow's offsets or the media's headers."""
    sizes = max(
        (row_sizes(dataset.data.table[name], dataset.features[name]) for name in names),
        key=lambda s: s.std() if len(s) else 0,
    )
    return (
        sizes if dataset._indices is None else sizes[dataset._indices.column(0).to_numpy().astype(np.int64)]
    )


def _check_shared_memory(rows: Rows, batch_size: int, workers: int, prefetch: int) -> None:
    """Workers hand batches over through it, and containers often allow only 64 MB."""
    with suppress(OSError, MemGuardError):
        free, plain = shutil.disk_usage(SHARED_MEMORY).free, collator()
        sample = np.unique(np.linspace(0, len(rows) - 1, _SIZED_ROWS).astype(int)).tolist()
        longest = max(sum(getattr(v, "nbytes", 0) for v in plain([rows[index]]).values()) for index in sample)
        needed = longest * batch_size * (workers * prefetch + 1)
        if needed > 0.8 * free:
            warnings.warn(
                f"memguard: {count_text(workers, 'worker')} would hold about {size_text(needed)} of batches in "
                f"{SHARED_MEMORY}, which has {size_text(free)} free, and die with a bus error. Use num_workers=0, "
                "a smaller batch_size or prefetch_factor, or a container with a larger --shm-size.",
                stacklevel=3,
            )
