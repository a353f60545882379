"""Scan the sizes of a dataset's rows, and choose the costliest batch that its sampler can make."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from memguard.core.arrow.sizes import column_sizes, row_sizes

SCAN_SECONDS = 5.0  # for rows that can be read only one at a time
_MOST_HEADERS = 20_000  # of images or clips; beyond that, a file's length stands for its decoded size
_ALIKE_IMAGES = 32  # after which they are taken to be resized
_MOST_BATCHES = 2_000_000  # a sampler may never end


def scan(dataset: Any, saved: Path) -> tuple[Any, int]:
    """Returns a size for each row and column, and how many rows were read. Later traces find both in `saved`."""
    if not saved.exists():
        sizes, scanned = _scan(dataset)
        np.savez(saved, sizes=sizes, scanned=scanned)
    with np.load(saved) as found:
        return found["sizes"], int(found["scanned"])


def _scan(dataset: Any) -> tuple[Any, int]:
    if isinstance(dataset, torch.utils.data.Subset) and isinstance(dataset.dataset, datasets.Dataset):
        return _of_arrow(dataset.dataset)[np.asarray(dataset.indices)], len(dataset)
    if isinstance(dataset, datasets.Dataset):
        return _of_arrow(dataset), len(dataset)
    if isinstance(dataset, torch.utils.data.TensorDataset | torch.Tensor):
        return np.ones((len(dataset), 1)), len(dataset)
    found: list[list[int]] = []
    deadline, count = time.monotonic() + SCAN_SECONDS, len(dataset)
    scanned = count
    for index in range(count):
        found.append(_sizes(row := dataset[index]))
        if index == _ALIKE_IMAGES and _is_an_image(row) and all(each == found[0] for each in found):
            break
        if time.monotonic() > deadline:
            scanned = len(found)
            break
    sizes = np.zeros((count, max(max(map(len, found)), 1)), np.float32)
    for index, each in enumerate(found):
        sizes[index, : len(each)] = each
    return sizes, scanned


def _of_arrow(dataset: Any) -> Any:
    columns = []
    for name in dataset.column_names:
        column = dataset.data.column(name)
        is_few = len(column) <= _MOST_HEADERS
        columns.append(
            row_sizes(column, dataset.features[name]) if is_few else column_sizes(column, boxed=False)
        )
        if name == "attention_mask" and pa.types.is_list(column.type) and np.ptp(columns[-1]) == 0:
            # The rows are padded already, and a collator may cut that off again.
            masks = (
                chunk.flatten().to_numpy().reshape(len(chunk), -1)
                for chunk in column.iterchunks()
                if len(chunk)
            )
            columns.append(np.concatenate([mask.sum(1) for mask in masks]))
    sizes = np.stack(columns, 1)
    return sizes if dataset._indices is None else sizes[dataset._indices.column(0).to_numpy()]


def _parts(row: Any) -> list[Any]:
    if isinstance(row, Mapping):
        return [part for value in row.values() for part in _parts(value)]
    is_nest = isinstance(row, list | tuple) and len(row) > 0 and not isinstance(row[0], int | float)
    return (
        [part for value in row for part in _parts(value)] if is_nest and len(row) < _ALIKE_IMAGES else [row]
    )


def _sizes(row: Any) -> list[int]:
    sizes = []
    for part in _parts(row):
        if hasattr(part, "shape") or hasattr(part, "getbands"):  # an array, or one of Pillow's images
            sizes.append(math.prod(part.shape if hasattr(part, "shape") else part.size))
        else:
            sizes.append(len(part) if isinstance(part, Sequence) else 1)
    return sizes


def _is_an_image(row: Any) -> bool:
    return any(getattr(part, "ndim", 0) >= 3 for part in _parts(row))


def batches_of(batch_sampler: Any, size: int | None) -> list[Any]:
    """Returns the rows of each batch in one pass, regrouped if `size` is not the sampler's own."""
    found = [np.asarray(batch) for batch in itertools.islice(batch_sampler, _MOST_BATCHES)]
    if not found or size is None or size == getattr(batch_sampler, "batch_size", size):
        return found
    order = np.concatenate(found)
    return [order[start : start + size] for start in range(0, len(order), size)]


def costliest(sizes: Any, order: list[Any], *, is_shuffled: bool) -> list[int]:
    """A batch is padded to its longest row in each column. A shuffle can put all those rows together."""
    members, counts = np.concatenate(order), np.array([len(batch) for batch in order])
    shares = sizes[members] / np.maximum(sizes.max(0), 1)
    if is_shuffled:
        by_total = np.argsort(-shares.sum(1), kind="stable")[: counts.max()]
        varying = [column for column in np.argsort(-sizes.max(0)) if np.ptp(shares[:, column]) > 0]
        chosen = list(dict.fromkeys([*(shares[:, column].argmax() for column in varying), *by_total]))
        return members[chosen[: counts.max()]].tolist()
    return order[int(_padded_sizes(sizes, order).argmax())].tolist()


def typical(sizes: Any, order: list[Any]) -> list[int] | None:
    """Returns the batch whose padded size is nearest to the mean, unless all rows are alike."""
    padded = _padded_sizes(sizes, order)
    chosen = int(np.abs(padded - padded.mean()).argmin())
    return order[chosen].tolist() if np.ptp(sizes, 0).any() else None


def _padded_sizes(sizes: Any, order: list[Any]) -> Any:
    counts = np.array([len(batch) for batch in order])
    return np.maximum.reduceat(sizes[np.concatenate(order)], np.cumsum(counts) - counts).sum(1) * counts
