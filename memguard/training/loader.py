"""`memguard.loader`: a torch DataLoader over a Dataset on disk."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from memguard.core.arrow import internals, lazy_rows
from memguard.core.arrow.sizes import row_sizes
from memguard.core.errors import MemGuardError
from memguard.core.options import is_count
from memguard.core.units import count_text, size_text
from memguard.training.collator import Collator, collator, require_torch
from memguard.training.rows import Rows

SHARED_MEMORY = "/dev/shm"
_SIZED_ROWS = 64  # to guess the longest by: few, since each may be decoded
_SAFE_SHARE = 0.8  # of the free shared memory, since the sample may miss the longest row
_SEEDS = 2**62  # as many as fit well within torch's int64
_BATCHES_SORTED_TOGETHER = 50  # enough to save most padding, while each epoch's batches still differ
_LISTED_AT_ONCE = 10_000  # indices: a Python int takes several times the memory of NumPy's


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
    """Make a `torch.utils.data.DataLoader` whose batches are dicts of padded tensors.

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
    named = [group_by_length] if isinstance(group_by_length, str) else []
    if dataset.format["type"] != "custom":  # a transform may make other columns
        named += columns or []
    for name in named:
        if name not in dataset.column_names:
            raise MemGuardError(f"There is no column {name!r}. The dataset has {dataset.column_names}.")
    if options.get("sampler") is None and options.get("batch_sampler") is None:
        if shuffle and seed is None:
            seed = int(torch.randint(_SEEDS, (), generator=options.get("generator")))
        lengths = None
        if isinstance(group_by_length, str):
            lengths = _lengths(dataset, group_by_length)
        elif group_by_length:
            lengths = _most_varied(dataset, columns or dataset.format["columns"])
        options["sampler"] = EpochSampler(len(dataset), batch_size, seed if shuffle else None, lengths)
    elif shuffle or group_by_length:
        raise MemGuardError("A sampler sets the order itself. Give it without shuffle or group_by_length.")
    rows, collate = Rows(dataset, columns), collate_fn or collator()
    collate = collate if isinstance(collate, Collator) else _WithTensors(collate)
    size = batch_size if options.get("batch_sampler") is None else 1
    made = torch.utils.data.DataLoader(rows, size, collate_fn=collate, **options)
    if made.num_workers and len(dataset):
        _check_shared_memory(rows, min(batch_size, len(dataset)), made.num_workers, made.prefetch_factor)
    return made


class EpochSampler:
    """This torch sampler orders each epoch. With `lengths`, each run of `batch_size` rows is of about one length."""

    def __init__(self, rows: int, batch_size: int, seed: int | None, lengths: Any = None) -> None:
        self._rows, self._batch_size, self._seed, self._lengths = rows, batch_size, seed, lengths
        self._epoch = 0

    def __len__(self) -> int:
        return self._rows

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[int]:
        order = self._order()
        self._epoch += 1
        for start in range(0, self._rows, _LISTED_AT_ONCE):
            yield from order[start : start + _LISTED_AT_ONCE].tolist()

    def _order(self) -> Any:
        if self._seed is None:
            return (
                np.arange(self._rows) if self._lengths is None else np.argsort(-self._lengths, kind="stable")
            )
        generator = np.random.default_rng([self._seed, self._epoch])
        order = generator.permutation(self._rows)
        if self._lengths is None:
            return order
        # The odd rows are drawn by chance, so that drop_last does not always lose the shortest.
        whole, size = self._rows - self._rows % self._batch_size, _BATCHES_SORTED_TOGETHER * self._batch_size
        for start in range(0, whole, size):
            group = order[start : min(start + size, whole)]
            group[:] = group[np.argsort(-self._lengths[group], kind="stable")]
        generator.shuffle(order[:whole].reshape(-1, self._batch_size))
        return order


@dataclass(frozen=True)
class _WithTensors:
    """Another collator gets rows as datasets' torch format gives them, and may write to them."""

    collate: Callable[[list[dict[str, Any]]], Any]

    def __call__(self, rows: list[dict[str, Any]]) -> Any:
        formatter = lazy_rows.torch_formatter()
        return self.collate([formatter.recursive_tensorize(_writable(row)) for row in rows])


def _writable(row: dict[str, Any]) -> dict[str, Any]:
    return {name: np.array(value) if isinstance(value, np.ndarray) else value for name, value in row.items()}


def _lengths(dataset: Dataset, name: str, *, numbers_are_lengths: bool = True) -> Any:
    """Measure each row from Arrow's offsets or its media's header, or take its number as its length."""
    column = dataset.data.table[name]
    if numbers_are_lengths and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        sizes = column.fill_null(0).to_numpy().astype(np.float64)
    else:
        sizes = row_sizes(column, dataset.features[name])
    places = internals.stored_places(dataset)
    return sizes if places is None else sizes[places]


def _most_varied(dataset: Dataset, names: Sequence[str]) -> Any:
    found = (_lengths(dataset, name, numbers_are_lengths=False) for name in names)
    return max(found, key=lambda sizes: sizes.std() if len(sizes) else 0)


def _check_shared_memory(rows: Rows, batch_size: int, workers: int, prefetch: int) -> None:
    """Warn if shared memory is too small. Workers hand batches over through it, and containers often allow only 64 MB."""
    with suppress(OSError, MemGuardError):
        free, plain = shutil.disk_usage(SHARED_MEMORY).free, collator()
        sample = np.unique(np.linspace(0, len(rows) - 1, _SIZED_ROWS).astype(int)).tolist()
        longest = max(sum(getattr(v, "nbytes", 0) for v in plain([rows[index]]).values()) for index in sample)
        needed = longest * batch_size * (workers * prefetch + 1)
        if needed > _SAFE_SHARE * free:
            warnings.warn(
                f"memguard: {count_text(workers, 'worker')} would hold about {size_text(needed)} of batches in "
                f"{SHARED_MEMORY}, which has {size_text(free)} free, and die with a bus error. Use num_workers=0, "
                "a smaller batch_size or prefetch_factor, or a container with a larger --shm-size.",
                stacklevel=3,
            )
