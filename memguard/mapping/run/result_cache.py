"""Keep finished results in the cache of `datasets`, where they are found, reused and cleaned by its rules.

The call as written has a name there, which `datasets` makes from a hash of the function. A result stands under it
only if it is what that call gives. One in other batches, or of an edited helper, gets a name of its own beside it.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import xxhash
from datasets import Dataset, is_caching_enabled
from datasets.table import Table

from memguard.core.arrow import internals
from memguard.core.log import log
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Workers, request
from memguard.core.store import results
from memguard.core.store.results import Record
from memguard.core.units import MB
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.policy import Traits
from memguard.mapping.run import reuse
from memguard.mapping.run.assemble import opened
from memguard.mapping.run.plain_cache import CacheReader, PlainEntry

_HASHED_IN_KERNEL = 50 * MB  # datasets pickles all that the function captures, at twice its size
_SUFFIX = "_{rank:05d}_of_{num_proc:05d}"

Helper = Callable[[Any, Setup], Workers]


@dataclass(frozen=True)
class Name:
    """Under which a result is stored, and recorded."""

    file: Path
    fingerprint: str | None  # None for a result whose rows another run need not repeat
    record: str


class ResultCache:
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
        """Whether plain `datasets` would cache this split's result."""
        split = self._call.splits[number]
        if not split.rows or self._call.stream is not None:
            return False
        return bool(split.cache_file) or (is_caching_enabled() and not self._call.in_memory(split))

    def find(self, number: int) -> Dataset | None:
        """The hash covers the function's state, so this is asked again once an earlier split has changed that."""
        self._records.pop(number, None)
        if not self.holds(number):
            return None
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
        if cached is not None and not (self._call.auto_batch and self._call.batched):
            is_latest = not own or own[-1][1].time < results.newest(self._files_of(cached))
            if is_latest and self._is_current(number, cached):
                return cached
        if not own:
            return None
        self._records[number] = own[-1]
        return opened(self._call, split, list(own[-1][1].files), own[-1][1].fingerprint)

    def _look_up(self, number: int) -> PlainEntry:
        reader = CacheReader(self._call, self._traits.rounding, Path())
        if sum(self._traits.captured.values()) < _HASHED_IN_KERNEL or self._traits.uses_cuda:
            return reader.look_up(number)
        with closing(self._helper(reader, Setup(1, sealed=False))) as workers:
            found = workers.call(request(CacheReader.look_up, number)).value
        if isinstance(found, PlainEntry):
            return found
        named = self._call.splits[number].cache_file
        return PlainEntry(Path(named) if named else None)

    def _table_of(self, result: Dataset) -> Table:
        indices = internals.index_table(result) if self._call.kind == "filter" else None
        return result.data if indices is None else indices

    def _files_of(self, cached: Dataset) -> list[Path]:
        return internals.files_of(self._table_of(cached))

    def _is_current(self, number: int, cached: Dataset) -> bool:
        """datasets' hash misses an edit to imported code, and an input that was made again."""
        plain = self._plain[number]
        record = results.read(str(plain.file))
        if record is None:
            if self._is_stale(number, cached):
                return False
            files = tuple(self._files_of(cached))
            record = Record(files, str(plain.fingerprint), self._keys[number], self._traits.helpers, False)
            results.write(str(plain.file), record)
        elif not self._stands_for(number, record):
            return False
        self._records[number] = (str(plain.file), record)
        return True

    def _stands_for(self, number: int, record: Record) -> bool:
        """Running a pure function again does no harm. Any other is run again only for the user's own edit."""
        is_unedited = not record.is_pure and record.helpers == self._traits.helpers
        return is_unedited or record.key == self._keys[number]

    def _is_stale(self, number: int, cached: Dataset) -> bool:
        is_stale = None
        if self._may_check:
            with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as folder:
                reader = CacheReader(self._call, self._traits.rounding, Path(folder))
                with closing(self._helper(reader, Setup(1, sealed=True, folders=(Path(folder),)))) as workers:
                    asked = request(CacheReader.is_stale, number, internals.unformatted(cached))
                    is_stale = workers.call(asked).value
        log.debug("datasets has cached split %d; its rows are stale: %s", number, is_stale)
        self.unchecked |= not isinstance(is_stale, bool)
        return is_stale is True

    def _own_name(self, number: int, *, is_pure: bool) -> Name:
        call, plain = self._call, self._plain[number]
        if is_pure and not self._traits.opaque:
            identity = repr((self._keys[number], call.arguments["writer_batch_size"]))
        else:
            identity = repr((plain.fingerprint or os.urandom(8), self._traits.helpers, call.auto_batch))
        fingerprint = xxhash.xxh3_64_hexdigest(identity.encode())
        file = Path(call.splits[number].dataset.cache_files[0]["filename"]).with_name(
            f"cache-{fingerprint}.arrow"
        )
        return Name(file, call.arguments.get("new_fingerprint") or fingerprint, str(file))

    def name_for(self, number: int, *, is_as_written: bool, is_whole: bool, is_pure: bool) -> Name:
        """A result is not `is_whole` if it left rows or padding out, which the next call may be able to mend."""
        plain = self._plain[number]
        if self._call.splits[number].cache_file and plain.file is not None:
            return Name(plain.file, plain.fingerprint, str(plain.file))
        own = self._own_name(number, is_pure=is_pure)
        if not is_whole:
            return Name(own.file.with_name(f"cache-{os.urandom(8).hex()}.arrow"), None, self._keys[number])
        is_taken = plain.cached is not None and reuse.is_wanted(self._call)
        if is_as_written and plain.file is not None and not is_taken:
            return Name(plain.file, plain.fingerprint, str(plain.file))
        return own

    def confirm(self, number: int, fresh: Callable[[], Dataset], *, is_pure: bool) -> Dataset | None:
        """The cached result, if its rows were computed again for nothing. Under its name, later steps stay cached."""
        plain = self._plain[number]
        if plain.cached is None or plain.file is None or not reuse.is_wanted(self._call):
            return None
        if not self._table_of(fresh()).table.equals(self._table_of(plain.cached).table, check_metadata=True):
            return None
        name = Name(plain.file, plain.fingerprint, str(plain.file))
        self.note(number, name, self._files_of(plain.cached), str(plain.fingerprint), is_pure=is_pure)
        return internals.formatted_as(plain.cached, self._call.splits[number].dataset)

    def plain_record(self, number: int) -> str:
        return str(self._plain[number].file)

    def has_unmended(self, number: int) -> bool:
        """Whether a result that left rows or padding out is still in the cache, so that its chunks may be reused."""
        return self.holds(number) and results.read(self._keys[number]) is not None

    def shard_files(self, number: int, file: Path) -> list[Path]:
        """The files of a result, as datasets names those of its processes."""
        count = len(self._call.splits[number].shards)
        suffix = self._call.arguments.get("suffix_template", _SUFFIX)
        if count == 1:
            return [file]
        return [file.with_stem(file.stem + suffix.format(rank=rank, num_proc=count)) for rank in range(count)]

    def finished_shards(self, number: int) -> dict[int, Path]:
        """By rank. After an error in one process, `datasets` keeps the other shards, and does not do them again."""
        plain = self._plain.get(number)
        if plain is None or plain.file is None or plain.cached is not None or not reuse.is_wanted(self._call):
            return {}
        record = results.read(str(plain.file))
        if record is not None and not self._stands_for(number, record):
            return {}
        return {rank: file for rank, file in enumerate(self.shard_files(number, plain.file)) if file.exists()}

    def note(self, number: int, name: Name, files: list[Path], fingerprint: str, *, is_pure: bool) -> None:
        """For files that have just been written."""
        record = Record(tuple(files), fingerprint, self._keys[number], self._traits.helpers, is_pure)
        self._records[number] = (name.record, record)
        results.write(name.record, record)

    def summaries(self) -> list[dict[str, Any] | None]:
        """Of the runs that made the results in hand."""
        return [record.summary for _, record in self._records.values()]

    def add_summary(self, summary: dict[str, Any]) -> None:
        for name, record in self._records.values():
            if record.summary is None:
                results.write(name, replace(record, summary=summary))
