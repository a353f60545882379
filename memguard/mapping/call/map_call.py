"""Hold one captured `map` or `filter` call, with its arguments normalised once."""

from __future__ import annotations

import bisect
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, Features, dataset_dict
from numpy.typing import NDArray

from memguard.core.arrow import files, internals
from memguard.core.libraries import is_library_file
from memguard.core.process.child import plain_start_method, starts_processes
from memguard.core.source.site import Site

DEFAULT_BATCH_SIZE = 1000
OUR_OPTIONS = (
    "memory_limit",
    "gpu_memory_limit",
    "output",
    "on_error",
    "engine",
    "probe",
    "row_timeout",
    "storage_options",
)
OBJECT_ARGUMENTS = ("features", "fn_kwargs")
_LONGEST_NAME = 40
_LONG_STREAM = 100
KEPT = "(kept)"  # a filter's answer
RESULT = " (result)"  # after the name of an input column, or the writer would force a value into its old type


@dataclass(frozen=True)
class Split:
    """A split is one Dataset of a call, cut as plain datasets would cut it."""

    name: str | None  # None for a lone Dataset
    dataset: Dataset
    shards: tuple[range, ...]  # the rows that reach the function, as each of datasets' processes gets them
    batch_size: int  # rows that plain datasets holds at once: a batch, or a per-row map's write buffer
    cache_file: str | None
    fingerprint: str
    in_files: bool
    bytes_in_ram: int
    is_derived: bool = False  # from a chain of calls, so no variable of the user's has these rows
    first: int = 0  # the row at which `dataset` begins: a worker on another machine has only its own
    offset: int = 0  # the rows of its stream that came before it

    @functools.cached_property
    def rows(self) -> int:
        return sum(map(len, self.shards))

    @functools.cached_property
    def features(self) -> Features:
        """Returns the features, which must not be changed. `Dataset.features` copies every column's on each use."""
        return self.dataset.features

    def rank_of(self, row: int) -> int | None:
        return None if len(self.shards) == 1 else self._shard_number(row)

    def shard_of(self, row: int) -> range:
        return self.shards[self._shard_number(row)]

    def _shard_number(self, row: int) -> int:
        return bisect.bisect_right(self.shards, row, key=lambda shard: shard.start) - 1

    def batch_at(self, row: int) -> range:
        """Returns the batch, or the write, that plain datasets would put this row in."""
        shard = self.shard_of(row)
        start = row - (row - shard.start) % self.batch_size
        return range(start, min(start + self.batch_size, shard.stop))

    def places(self, start: int, stop: int) -> NDArray[np.int64]:
        """Returns where these rows lie in the dataset's stored table."""
        places = internals.stored_places(self.dataset, start, stop)
        return np.arange(start, stop) if places is None else places

    def batches(self, start: int, stop: int, size: int, *, or_fewer: bool = False) -> Iterator[pa.Table]:
        return files.batches(self.dataset, start - self.first, stop - self.first, size, or_fewer=or_fewer)

    def describe(self, start: int, stop: int) -> str:
        first, last = self.offset + start, self.offset + stop - 1
        rows = f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"
        rows += "" if self.name is None else f" of split {self.name!r}"
        source = self.source_row(start) if stop - start == 1 else None
        if self.is_derived or source is not None:
            rows += f" {'of' if self.name is None else 'in'} this call's input"
        return rows if source is None else f"{rows} (row {source:,} of the table behind it, .data)"

    def source_row(self, row: int) -> int | None:
        """Returns the row's place in the stored table, or None where that is not known or is the same."""
        if self.dataset is None or self.first or not 0 <= row < len(self.dataset):
            return None
        place = int(self.places(row, row + 1)[0])
        return None if place == row else place


@dataclass(frozen=True)
class MapCall:
    """This is a `map` or `filter` with all its arguments."""

    kind: str  # "map" or "filter"
    function: Callable[..., Any] | None
    splits: tuple[Split, ...]
    is_dict: bool
    arguments: Mapping[str, Any]  # every argument of the installed method, defaults included
    named: frozenset[str]  # those that the caller gave
    auto_batch: bool
    code: Mapping[str, str]  # how the user would write the data, the function, features and fn_kwargs
    site: Site | None = None
    overridden: Mapping[str, Any] = field(default_factory=dict)  # arguments that its text does not give
    is_loaded: bool = False  # its data is what `memguard.load` made of a source
    row_timeout: float | None = None
    stream: StreamTerms | None = None  # where its rows are one segment of a stream

    @property
    def batched(self) -> bool:
        return bool(self.arguments["batched"])

    @property
    def rows(self) -> int:
        return sum(split.rows for split in self.splits)

    @property
    def is_a_librarys(self) -> bool:
        """Returns whether an installed package makes the call, with a function of its own."""
        code = getattr(self.function, "__code__", None)
        return self.site is None and code is not None and is_library_file(code.co_filename)

    @property
    def times_longer(self) -> int:
        """Returns how many times longer the job is than its rows in hand.

        A stream of unknown length is planned for as a long one.
        """
        return 1 if self.stream is None or self.stream.is_whole else _LONG_STREAM

    @property
    def batch_size(self) -> int:
        return max((min(split.batch_size, split.rows) for split in self.splits), default=0)

    @property
    def batch_size_argument(self) -> str:
        """Names the argument that sets how many rows are held at once."""
        return "batch_size" if self.batched or self.kind == "filter" else "writer_batch_size"

    @property
    def processes(self) -> int:
        return max(1, self.arguments["num_proc"] or 1)

    @property
    def is_ranked(self) -> bool:
        return self.is_sharded and bool(self.arguments["with_rank"])

    @property
    def has_processes(self) -> bool:
        """Returns whether plain datasets would call the function outside the kernel. A stream's own map never does."""
        return self.stream is None and starts_processes(self.arguments["num_proc"])

    @property
    def plain_forks(self) -> bool:
        return self.has_processes and plain_start_method() == "fork"

    @property
    def is_sharded(self) -> bool:
        return any(len(split.shards) > 1 for split in self.splits)

    def unsharded(self) -> MapCall:
        """Returns the call with the batches and the rank of a serial one."""
        serial = {**self.arguments, "num_proc": None}
        splits = tuple(
            replace(split_of(self.kind, s.name, s.dataset, serial, s.cache_file), is_derived=s.is_derived)
            for s in self.splits
        )
        return replace(self, splits=splits)

    @property
    def desc(self) -> str:
        return str(self.arguments.get("desc") or "")

    @property
    def title(self) -> str:
        """Returns the name that tells it from the other calls of its cell."""
        line = f", line {self.site.node.func.end_lineno}" if self.site else ""
        if self.desc:
            return self.desc + line
        function = self.code["function"]
        if self.site and (given := self.site.node.args[bool(self.site.through) :]):
            function = " ".join(self.site.source.code(given[0]).split())
        kind = "filter" if self.stream and self.stream.is_filter else self.kind
        return (
            f"{kind}({function if len(function) <= _LONGEST_NAME else function[:_LONGEST_NAME] + '…'}){line}"
        )

    def data(self) -> Dataset | DatasetDict:
        return (
            DatasetDict({s.name: s.dataset for s in self.splits}) if self.is_dict else self.splits[0].dataset
        )

    def columns(self, argument: str) -> list[str] | None:
        value = self.arguments.get(argument)
        return None if value is None else [value] if isinstance(value, str) else list(value)

    def in_memory(self, split: Split) -> bool:
        """Returns whether plain datasets would keep this split's output in RAM."""
        on_disk = split.in_files or split.cache_file
        return bool(self.arguments["keep_in_memory"] or not on_disk)

    def is_simple(self, split: Split) -> bool:
        """Returns whether it is a map that hands plain Python values to a plain function."""
        plain = split.dataset.format["type"] is None and not inspect.iscoroutinefunction(self.function)
        guards_index = self.batched and split.dataset.list_indexes()
        return self.kind == "map" and plain and not guards_index and not self.arguments["disable_nullable"]

    def detached(self) -> MapCall:
        """Returns enough to forecast and to write code, without keeping the user's data or model alive."""
        splits = tuple(replace(split, dataset=None) for split in self.splits)
        return replace(
            self,
            function=None,
            splits=splits,
            arguments={**self.arguments, **dict.fromkeys(OBJECT_ARGUMENTS)},
        )

    def check_data(self) -> None:
        """Raises what datasets raises for a column that is not there, or a search index that is."""
        wanted = set((self.columns("input_columns") or []) + (self.columns("remove_columns") or []))
        for split in self.splits:
            if not wanted <= set(split.dataset.column_names):
                self.run_plain(split)
            if split.dataset.list_indexes() and self.kind == "filter":
                self.run_plain(split)
            if split.dataset.list_indexes() and len(split.shards) > 1:
                split.dataset.shard(len(split.shards), 0)

    def run_plain(self, split: Split, num_proc: int | None = None) -> Dataset:
        """Hands a split to datasets, for the cases in which it answers without calling the function."""
        accepted = inspect.signature(getattr(Dataset, self.kind)).parameters
        arguments = {name: value for name, value in self.arguments.items() if name in accepted}
        arguments.update(num_proc=num_proc, cache_file_name=split.cache_file)
        function = self.function
        if self.arguments.get("with_split"):
            function = dataset_dict.bind(function, split.name)
        return getattr(split.dataset, self.kind)(function, **arguments)


def _shards(rows: int, processes: int) -> tuple[range, ...]:
    """Cuts the rows as `Dataset.shard` does: side by side, with the remainder going to the first."""
    count = max(min(processes, rows), 1)
    size, remainder = divmod(rows, count)
    edges = [number * size + min(number, remainder) for number in range(count + 1)]
    return tuple(itertools.starmap(range, itertools.pairwise(edges)))


def split_of(kind: str, name: str | None, dataset: Dataset, arguments: Mapping[str, Any], file: Any) -> Split:
    if file is not None and arguments["keep_in_memory"]:
        raise ValueError("keep_in_memory and cache_file_name exclude each other. Use one of them.")
    shards = _shards(len(dataset), arguments["num_proc"] or 1)
    if arguments["batched"] or kind == "filter":
        batch_size = max(int(arguments["batch_size"] or 0), 0) or max(len(shards[0]), 1)
        if arguments.get("drop_last_batch") and (arguments["batch_size"] or 0) > 0:
            # datasets passes a shard with no whole batch through unmapped. Serial batches lose less.
            shards = shards if len(shards[-1]) >= batch_size else (range(len(dataset)),)
            shards = tuple(shard[: len(shard) - len(shard) % batch_size] for shard in shards)
    else:
        batch_size = max(int(arguments["writer_batch_size"] or DEFAULT_BATCH_SIZE), 1)
    in_files = bool(dataset.cache_files)
    in_ram = 0 if in_files else dataset.data.nbytes
    return Split(
        name,
        dataset,
        shards,
        batch_size,
        file and str(file),
        internals.fingerprint_of(dataset),
        in_files,
        in_ram,
    )


@dataclass(frozen=True)
class StreamTerms:
    """This is what a worker must know to treat a segment's rows as their stream's own `map` would."""

    is_filter: bool
    input_columns: tuple[str, ...] | None
    removed: tuple[str, ...]
    features: Features | None  # those that the call names for its result
    format: str | None
    declared: Features | None  # the stream's own
    seen_columns: tuple[str, ...]  # in any row so far; a row that lacks one gets None
    is_whole: bool = False  # the rows in hand are all that the stream has


def result_column(name: str, stored: Collection[str]) -> str:
    """Returns the name under which a segment with these `stored` columns writes a column of its result."""
    return name + RESULT if name in stored else name
