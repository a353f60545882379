"""Keep finished results in the cache of `datasets`, where they are found, reused and cleaned by its rules.

The call as written has a name there, which `datasets` makes from a hash of the function. A result stands under it
only if it is what that call gives. One in other batches, or of an edited helper, gets a name of its own beside it.
A small record in our store ties each file to our own key, which also covers imported helpers and the input's files.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset, is_caching_enabled
from datasets.table import Table

from memguard.core.arrow import internals
from memguard.core.log import log
from memguard.core.process.failure import Failure
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Workers, request
from memguard.core.store import results
from memguard.core.store.results import Record
from memguard.core.units import MB
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.host import Host
from memguard.mapping.function.policy import Policy, Traits
from memguard.mapping.run import reuse
from memguard.mapping.run.assemble import opened
from memguard.mapping.run.recheck import StoredRows, recheck
from memguard.mapping.run.tasks import Task
from memguard.mapping.run.worker import Worker

_HASHED_IN_KERNEL = 50 * MB  # datasets pickles all that the function captures, at twice its size
_SUFFIX = "_{rank:05d}_of_{num_proc:05d}"
_CHECKED_PLACES, _CHECKED_ROWS = 3, 3  # in what plain `map` has cached, and at each of those places
_REPEATED_ROWS = 32  # so many that even a coin's toss shows

Helper = Callable[[Any, Setup], Workers]  # starts a process in which a server can work


@dataclass(frozen=True)
class Name:
    """This is the name under which a result is stored and recorded."""

    file: Path
    fingerprint: str | None  # None for a result whose rows another run need not repeat
    record: str


@dataclass(frozen=True)
class Provenance:
    """This says how a split's rows were made, which decides the name that they may have."""

    is_as_written: bool  # they are those of plain datasets
    is_whole: bool  # no row and no padding was left out, which the next call might be able to mend
    is_pure: bool
    resumes: bool


@dataclass(frozen=True)
class PlainEntry:
    """This is one split's entry in the cache, as plain `datasets` would name it."""

    name: Name | None  # before any shard's suffix; None where the function could not be hashed
    cached: Dataset | None = None


class ResultCache:
    """Finds and names the results of one call's splits, which it knows by their numbers."""

    def __init__(
        self, call: MapCall, traits: Traits, keys: list[str], helper: Helper, *, may_check: bool
    ) -> None:
        """`may_check` says whether the function may be called in a sealed child, to check what plain `map` left."""
        self._call, self._traits, self._keys, self._helper = call, traits, keys, helper
        self._may_check = may_check
        self._plain: dict[int, PlainEntry] = {}
        self._records: dict[int, tuple[str, Record]] = {}  # of the results in hand, with their names
        self.unchecked = False  # it has taken rows from plain `map` without computing any again

    def holds(self, number: int) -> bool:
        """Returns whether plain `datasets` would cache this split's result."""
        split = self._call.splits[number]
        if not split.rows or self._call.stream is not None:
            return False
        return bool(split.cache_file) or (is_caching_enabled() and not self._call.in_memory(split))

    def find(self, number: int) -> Dataset | None:
        """Returns the cached result, if any. The hash covers the function's state, which an earlier split may change."""
        self._records.pop(number, None)
        split, plain = self._call.splits[number], self._look_up(number)
        self._plain[number] = plain
        if not reuse.is_wanted(self._call):
            return None
        cached = None if plain.cached is None else internals.formatted_as(plain.cached, split.dataset)
        if split.cache_file:  # datasets reuses a named file for any function
            return cached
        names = (self._own_name(number, is_pure=is_pure).record for is_pure in (True, False))
        own = [(name, record) for name in names if (record := results.read(name))]
        own.sort(key=lambda each: each[1].time)
        if (
            cached is not None
            and plain.name is not None
            and not (self._call.auto_batch and self._call.batched)
        ):
            is_latest = not own or own[-1][1].time < results.newest(self._files_of(cached))
            if is_latest and self._take_if_current(number, plain.name, cached):
                return cached
        if not own:
            return None
        _, record = self._records[number] = own[-1]
        return opened(self._call, split, list(record.files), record.fingerprint)

    def _look_up(self, number: int) -> PlainEntry:
        reader = _PlainReader(self._call, folders=())
        if sum(self._traits.captured.values()) < _HASHED_IN_KERNEL or self._traits.uses_cuda:
            return reader.look_up(number)
        with closing(self._helper(reader, Setup(1, sealed=False))) as workers:
            found = workers.call(request(_PlainReader.look_up, number)).value
        if isinstance(found, Failure):
            return PlainEntry(_plain_name(self._call.splits[number].cache_file, None))
        return found

    def _table_of(self, result: Dataset) -> Table:
        indices = internals.index_table(result) if self._call.kind == "filter" else None
        return result.data if indices is None else indices

    def _files_of(self, cached: Dataset) -> list[Path]:
        return internals.files_of(self._table_of(cached))

    def _take_if_current(self, number: int, name: Name, cached: Dataset) -> bool:
        """Returns whether it took the result. datasets' hash misses an edit to imported code, and a remade input."""
        if (record := results.read(name.record)) is None:
            if self._is_stale(number, cached):
                return False
            self.note(number, name, self._files_of(cached), str(name.fingerprint), is_pure=False)
            return True
        if not self._stands_for(number, record):
            return False
        self._records[number] = (name.record, record)
        return True

    def _stands_for(self, number: int, record: Record) -> bool:
        """Returns whether the result may be reused. One that is not pure is run again only for the user's own edit."""
        is_unedited = not record.is_pure and record.helpers == self._traits.helpers
        return is_unedited or record.key == self._keys[number]

    def _is_stale(self, number: int, cached: Dataset) -> bool:
        is_stale = None
        if self._may_check:
            with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as name:
                folders, as_pure = (Path(name),), Policy(None, in_kernel=False, resumes=False)
                worker = Worker(self._call, self._traits, as_pure, False, folders)
                with closing(self._helper(worker, Setup(1, sealed=True, folders=folders))) as workers:
                    check = _StalenessCheck(
                        self._call, number, cached, self._traits.rounding, workers, Path(name)
                    )
                    is_stale = check.is_stale()
        log.debug("datasets has cached split %d; its rows are stale: %s", number, is_stale)
        self.unchecked |= is_stale is None
        return bool(is_stale)

    def _own_name(self, number: int, *, is_pure: bool) -> Name:
        call, plain = self._call, self._plain[number].name
        if is_pure and not self._traits.opaque:
            identity = repr((self._keys[number], call.arguments["writer_batch_size"]))
        else:
            identity = repr(
                ((plain and plain.fingerprint) or os.urandom(8), self._traits.helpers, call.auto_batch)
            )
        fingerprint = xxhash.xxh3_64_hexdigest(identity.encode())
        folder = Path(call.splits[number].dataset.cache_files[0]["filename"]).parent
        file = folder / f"cache-{fingerprint}.arrow"
        return Name(file, call.arguments.get("new_fingerprint") or fingerprint, str(file))

    def name_for(self, number: int, made: Provenance) -> Name:
        plain = self._plain[number]
        if self._call.splits[number].cache_file and plain.name is not None:
            return plain.name
        own = self._own_name(number, is_pure=made.is_pure)
        if not made.is_whole:
            return Name(own.file.with_name(f"cache-{os.urandom(8).hex()}.arrow"), None, self._keys[number])
        is_taken = plain.cached is not None and reuse.is_wanted(self._call)
        return plain.name if made.is_as_written and plain.name is not None and not is_taken else own

    def is_plain(self, number: int, name: Name) -> bool:
        return name == self._plain[number].name

    def confirm(self, number: int, fresh: Callable[[], Dataset], *, is_pure: bool) -> Dataset | None:
        """Returns the cached result, if its rows were computed again for nothing. Later steps then stay cached."""
        name, cached = self._plain[number].name, self._plain[number].cached
        if cached is None or name is None or not reuse.is_wanted(self._call):
            return None
        if not self._table_of(fresh()).table.equals(self._table_of(cached).table, check_metadata=True):
            return None
        self.note(number, name, self._files_of(cached), str(name.fingerprint), is_pure=is_pure)
        return internals.formatted_as(cached, self._call.splits[number].dataset)

    def has_incomplete(self, number: int) -> bool:
        """Returns whether a result that left rows or padding out is still cached. Its chunks may then be reused."""
        return self.holds(number) and results.read(self._keys[number]) is not None

    def shard_files(self, number: int, file: Path) -> list[Path]:
        """Returns the files of a result, as datasets names those of its processes."""
        count = len(self._call.splits[number].shards)
        suffix = self._call.arguments.get("suffix_template", _SUFFIX)
        if count == 1:
            return [file]
        return [file.with_stem(file.stem + suffix.format(rank=rank, num_proc=count)) for rank in range(count)]

    def finished_shards(self, number: int) -> dict[int, Path]:
        """Returns their files by rank. After an error in one process, `datasets` keeps the other shards."""
        plain = self._plain.get(number)
        if plain is None or plain.name is None or plain.cached is not None or not reuse.is_wanted(self._call):
            return {}
        record = results.read(plain.name.record)
        if record is not None and not self._stands_for(number, record):
            return {}
        return {
            rank: file for rank, file in enumerate(self.shard_files(number, plain.name.file)) if file.exists()
        }

    def note(self, number: int, name: Name, files: list[Path], fingerprint: str, *, is_pure: bool) -> None:
        """Records that these files hold this call's result."""
        record = Record(tuple(files), fingerprint, self._keys[number], self._traits.helpers, is_pure)
        self._records[number] = (name.record, record)
        results.write(name.record, record)

    def summaries(self) -> list[dict[str, Any] | None]:
        """Returns the summaries of the runs that made the results in hand."""
        return [record.summary for _, record in self._records.values()]

    def add_summary(self, summary: dict[str, Any]) -> None:
        for name, record in self._records.values():
            if record.summary is None:
                results.write(name, replace(record, summary=summary))


def _plain_name(file: str | None, fingerprint: str | None) -> Name | None:
    return Name(Path(file), fingerprint, str(Path(file))) if file else None


class _PlainReader(Host):
    """Asks plain `datasets` what it would call a result. That hashes the function, so it may need a child's room."""

    def look_up(self, number: int) -> PlainEntry:
        call, split = self.call, self.call.splits[number]
        cached, fingerprint, file = internals.if_cached(
            lambda: call.run_plain(split, call.arguments["num_proc"])
        )
        name = _plain_name(file or split.cache_file, fingerprint)
        return PlainEntry(name, None if cached is None else internals.unformatted(cached))


@dataclass(frozen=True)
class _StalenessCheck:
    """Computes a few rows of what plain `map` has cached again."""

    call: MapCall
    number: int
    cached: Dataset
    rounding: float
    workers: Workers
    folder: Path

    def is_stale(self) -> bool | None:
        """Returns whether they now come out otherwise, time and again, or None if they could not be computed."""
        split = self.call.splits[self.number]
        count = min(_CHECKED_ROWS, len(split.shards[0]))
        found: Dependence | Failure = Dependence.NONE
        if self.call.batched:
            found = self._compare(range(count))
            if found in (Dependence.OTHER, Dependence.UNKNOWN):  # a few rows may differ for their batch alone
                found = self._compare(split.batch_at(0))
        else:
            for start in np.unique(np.linspace(0, split.rows - count, _CHECKED_PLACES).astype(int)).tolist():
                if found in (Dependence.NONE, Dependence.PADDING):
                    found = self._compare(range(start, start + count))
        if isinstance(found, Failure):
            return None
        return found in (Dependence.OTHER, Dependence.UNKNOWN) and self._is_deterministic()

    def _task(self, rows: range) -> Task:
        features = self.cached.features if self.call.kind == "map" else None
        return Task(self.number, rows.start, rows.stop, len(rows), features)

    def _compare(self, rows: range) -> Dependence | Failure:
        if self.call.kind == "filter":
            places = internals.stored_places(self.cached)
            table = pa.table({"indices": np.arange(len(self.cached)) if places is None else places})
        else:
            table = self.cached.data.table.slice(rows.start)
        stored = StoredRows(rows.start, rows.stop, table, lines_up=not self.call.batched)
        return recheck(self.call, self._task(rows), stored, self.rounding, self.workers, self.folder)

    def _is_deterministic(self) -> bool | None:
        """Computes some rows twice, since an unseeded generator changes no variable.

        A random split is as good as it ever was, and so is not stale.
        """
        task = self._task(range(min(_REPEATED_ROWS, len(self.call.splits[self.number].shards[0]))))
        first = self.workers.call(request(Worker.run, task, self.folder)).value
        if isinstance(first, Failure) or first.failure is not None:
            return None
        if first.state:
            return False
        stored = StoredRows.of(first.chunks[0], lines_up=False)
        task = replace(task, stop=stored.stop)
        found = recheck(self.call, task, stored, self.rounding, self.workers, self.folder)
        return None if isinstance(found, Failure) else found in (Dependence.NONE, Dependence.UNKNOWN)
