"""Find the costly rows, and the batches that they really fall in, without decoding any.

Random samples miss the rows that set the peak, so every row is sized, from Arrow's offsets or from media headers.
Past a time budget only a share is, and the ranges widen.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from numpy.typing import NDArray

from memguard.core import clock
from memguard.core.arrow import headers, internals
from memguard.core.arrow.edge_case_rows import hollow_rows
from memguard.core.arrow.sizes import Floats, column_sizes
from memguard.core.units import MB
from memguard.forecast.sampling import MOST_MEMBERS, Batch, Sample, batch_of, blocks
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.profile.measurements import Sizes

MOST_ROWS = 12_000_000  # past this, rows are sampled: each costs time, and several arrays' worth of RAM
_MOST_GATHERED = 20_000  # in a sample through a shuffled index, which fetches rows one by one
_MOST_GATHERED_BYTES = 32 * MB
_MOST_HOLLOW = 12  # rows of one split; each costs the check a call of its own
_HEAVIER = 1.1  # times the first batch; a closer rival is not worth a search of its own
_SIZE_STEP, _MOST_SIZE_STEPS = 4, 13  # the batch sizes at which figures are tabled; others are interpolated
_STRETCHES = 200  # in a split's density: fine enough for the time left, and small to send

_MOST_FILES = 10**6  # more than time would allow, and a bound on the list of them
_LISTING_SHARE = 1 / 4  # of the time, for stored sizes, which cost far less than headers
_LARGEST_STORED = 64  # files whose headers come first, since the longest row is likely among them
_FEWEST_HEADERS = 8 * _LARGEST_STORED  # read however slow the disk, so that the sample means something

Rows = NDArray[np.int64]


@dataclass(frozen=True)
class Scan:
    """A scan has the rows' sizes, and the batches that are worth a probe."""

    sizes: Sizes
    worst: list[Batch]
    heaviest: Batch
    typical: Batch  # rows from all over the data, under a batch's usual longest row
    everywhere: Batch


@dataclass(frozen=True)
class _Measured:
    """This holds the sizes of one split's rows."""

    number: int
    split: Split
    rows: Rows | None  # None where every row was measured
    sizes: Floats
    column: str

    def row(self, index: Any) -> Any:
        return index if self.rows is None else self.rows[index]


def scan(call: MapCall, columns: Sequence[str] | None, seconds: float, most_rows: int) -> Scan:
    splits = [(number, split) for number, split in enumerate(call.splits) if split.rows]
    measured = [
        _measure(number, split, columns, seconds * split.rows / call.rows, most_rows // len(splits))
        for number, split in splits
    ]
    main = max(measured, key=lambda m: m.split.rows)
    holder = max(measured, key=lambda m: m.sizes.max())
    candidates = [_worst_batches(m) for m in measured]
    _, padded = max((most_padded for most_padded, _ in candidates), key=itemgetter(0))
    _, heaviest = max((most_in_all for _, most_in_all in candidates), key=itemgetter(0))
    longest = _batch_at(holder, int(holder.sizes.argmax()) // holder.split.batch_size)
    worst = [padded]
    # The longest row may sit in a short last batch, and long rows may crowd together elsewhere.
    if longest.longest > _HEAVIER * padded.longest:
        worst.append(longest)
    if heaviest.mean * heaviest.rows > _HEAVIER * padded.mean * padded.rows:
        worst.append(heaviest)
    everywhere = _batch(main, 0, len(main.sizes), main.split.rows)
    steps = (_SIZE_STEP**power for power in range(_MOST_SIZE_STEPS))
    batches = sorted({size for size in steps if size < _SIZE_STEP**3 * call.batch_size} | {call.batch_size})
    stride = max(len(main.sizes) // MOST_MEMBERS, 1)
    percentiles = np.percentile(main.sizes[::stride], range(101))
    mean = sum(float(m.sizes.mean(dtype=np.float64)) * m.split.rows for m in measured) / call.rows
    sizes = Sizes(
        column=holder.column,
        boxed=_is_boxed(holder.split.dataset, holder.column),
        mean=mean,
        median=float(percentiles[50]),
        longest=longest.longest,
        longest_row=longest.anchor,
        longest_split=holder.number,
        coverage=sum(len(m.sizes) for m in measured) / call.rows,
        mean_longest={size: _mean_longest(main.sizes, size) for size in batches},
        heaviest_mean={size: max(_heaviest_mean(m.sizes, size) for m in measured) for size in batches},
        percentiles=tuple(percentiles.tolist()),
        density={m.number: _density(m.sizes, mean) for m in measured if mean},
    )
    return Scan(
        sizes, worst, heaviest, _typical(main, everywhere, sizes.mean_longest[call.batch_size]), everywhere
    )


def empty_samples(call: MapCall, columns: Sequence[str] | None) -> list[Sample]:
    """Returns each split's null, empty and NaN rows, if it has any."""
    samples = []
    for number, split in enumerate(call.splits):
        dataset, rows = split.dataset, min(split.rows, MOST_ROWS)
        names = [name for name in columns or () if name in dataset.column_names] or dataset.column_names
        table, places = dataset.data.table.select(names), internals.stored_places(dataset, 0, rows)
        found = hollow_rows(table.slice(0, rows if places is None else MOST_ROWS))
        if places is not None and found:
            # The stored table's first such rows may not be among those selected, so a sample is searched too.
            count = min(
                rows, _MOST_GATHERED, _MOST_GATHERED_BYTES * len(table) // max(dataset.data.nbytes, 1) + 1
            )
            gathered = [hollow_rows(batch.select(names)) for batch in split.batches(0, count, max(count, 1))]
            found = [
                *(int(at) for place in found for at in np.flatnonzero(places == place)[:1]),
                *itertools.chain(*gathered),
            ]
        samples += [Sample(number, list(dict.fromkeys(found))[:_MOST_HOLLOW])] if found else []
    return samples


def _measure(
    number: int, split: Split, columns: Sequence[str] | None, seconds: float, most: int
) -> _Measured:
    dataset = split.dataset
    names = [name for name in columns or () if name in dataset.column_names] or dataset.column_names
    table, rows = dataset.data.table.select(names), None
    stored = internals.stored_places(dataset, 0, split.rows)
    if table.num_rows > most:
        rows = blocks(split.rows, most if stored is None else min(most, _MOST_GATHERED))
        raw = dataset.with_format("arrow")
        runs = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
        table = pa.concat_tables([raw[int(run[0]) : int(run[-1]) + 1] for run in runs]).select(names)
        stored = None
    count = split.rows if rows is None else len(rows)
    features = dataset.features
    readers = {name: headers.media_reader(features[name], table[name]) for name in names}
    total, weights = np.zeros(count, np.float32), {}
    for name in (name for name in names if readers[name] is None):
        sizes = column_sizes(table[name], boxed=dataset.format["type"] is None)
        sizes = sizes[:count] if stored is None else sizes[stored]
        total += sizes
        weights[name] = float(sizes.mean(dtype=np.float64))
    if in_files := {name: reader for name, reader in readers.items() if reader is not None}:
        read, by_column = _read_headers(table, stored, count, in_files, seconds)
        total = total[read] + sum(by_column.values())
        weights.update({name: float(sizes.mean()) for name, sizes in by_column.items()})
        rows = (read if len(read) < count else None) if rows is None else rows[read]
    return _Measured(number, split, rows, total, max(weights, key=weights.__getitem__, default=""))


def _is_boxed(dataset: Dataset, column: str) -> bool:
    """Returns whether the column's numbers reach the function as Python objects."""
    kind = dataset.data.schema.field(column).type if column else pa.null()
    is_list = hasattr(kind, "value_type")
    while hasattr(kind, "value_type"):
        kind = kind.value_type
    return (
        dataset.format["type"] is None
        and is_list
        and (pa.types.is_floating(kind) or pa.types.is_integer(kind))
    )


def _read_headers(
    table: Any, stored: Any, count: int, readers: dict[str, headers.SizeReader], seconds: float
) -> tuple[Rows, dict[str, Floats]]:
    """Reads as many as time allows: first the largest files, which cost little to find, and then at random."""
    began = clock.now()
    columns = {name: table[name] for name in readers}
    order = np.random.default_rng(0).choice(count, min(count, _MOST_FILES), replace=False).tolist()

    def stored_row(index: int) -> int:
        return index if stored is None else int(stored[index])

    on_disk = {}
    for index in order:
        on_disk[index] = sum(headers.stored_size(column[stored_row(index)]) for column in columns.values())
        if clock.now() - began > _LISTING_SHARE * seconds:
            break
    largest = sorted(on_disk, key=on_disk.__getitem__, reverse=True)[:_LARGEST_STORED]
    found: dict[int, list[float]] = {}
    for index in (*largest, *order):
        if index not in found:
            found[index] = [readers[name](column[stored_row(index)]) for name, column in columns.items()]
        if len(found) > _FEWEST_HEADERS and clock.now() - began > seconds:
            # Keep the sample fair: of the rows picked for their size, only the very largest stays.
            drawn = set(order[: len(found) - _LARGEST_STORED]) | {max(found, key=lambda i: sum(found[i]))}
            found = {index: sizes for index, sizes in found.items() if index in drawn}
            break
    read = np.array(sorted(found))
    return read, {name: np.array([found[i][k] for i in read], np.float32) for k, name in enumerate(columns)}


def _worst_batches(measured: _Measured) -> list[tuple[float, Batch]]:
    """Returns the batch with the most rows times longest row, and the one with the most in all, with those scores."""
    sizes, batch_size = measured.sizes, measured.split.batch_size
    if batch_size == 1:
        return [(float(sizes.max()), _batch_at(measured, int(sizes.argmax())))] * 2
    starts = np.arange(0, len(sizes), batch_size)
    counts = np.diff(starts, append=len(sizes))
    scores = (np.maximum.reduceat(sizes, starts) * counts, np.add.reduceat(sizes, starts))
    return [(float(score.max()), _batch_at(measured, int(score.argmax()))) for score in scores]


def _batch_at(measured: _Measured, number: int) -> Batch:
    split, start = measured.split, number * measured.split.batch_size
    stop = min(start + split.batch_size, len(measured.sizes))
    anchor = int(measured.row(start + int(measured.sizes[start:stop].argmax())))
    real_start = anchor - anchor % split.batch_size
    return _batch(measured, start, stop, min(split.batch_size, split.rows - real_start), real_start)


def _batch(measured: _Measured, start: int, stop: int, rows: int, real_start: int | None = None) -> Batch:
    batch = batch_of(measured.sizes[start:stop], measured.number, real_start, rows)
    return replace(batch, members=measured.row(batch.members + start))


def _typical(measured: _Measured, everywhere: Batch, usual_longest: float) -> Batch:
    count = int(np.abs(everywhere.sizes - usual_longest).argmin()) + 1
    count = int(np.searchsorted(everywhere.sizes, everywhere.sizes[count - 1], side="right"))
    rows = min(measured.split.batch_size, measured.split.rows)
    real_start = 0 if rows == measured.split.rows else None
    return Batch(
        measured.number,
        real_start,
        rows,
        everywhere.mean,
        everywhere.members[:count],
        everywhere.sizes[:count],
    )


def _density(sizes: Floats, mean: float) -> tuple[float, ...]:
    stretches = np.array_split(sizes, min(_STRETCHES, len(sizes)))
    return tuple(float(stretch.mean(dtype=np.float64)) / mean for stretch in stretches)


def _full_batches(sizes: Floats, batch_size: int) -> Floats:
    batch_size = min(batch_size, len(sizes))
    return sizes[: len(sizes) // batch_size * batch_size].reshape(-1, batch_size)


def _mean_longest(sizes: Floats, batch_size: int) -> float:
    batches = _full_batches(sizes, batch_size)
    return float(batches[:: max(len(batches) // MOST_MEMBERS, 1)].max(axis=1).mean(dtype=np.float64))


def _heaviest_mean(sizes: Floats, batch_size: int) -> float:
    batches = _full_batches(sizes, batch_size)
    return float(
        sizes.max()
        if batch_size == 1
        else (batches @ np.ones(batches.shape[1], np.float32)).max() / batches.shape[1]
    )
