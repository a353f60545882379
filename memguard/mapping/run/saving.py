"""Write a finished split where it is to stay: in the cache of `datasets`, in the store, or in an `output`."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
from datasets import Dataset, DatasetDict

from memguard.core.arrow import files, internals
from memguard.core.arrow.joining import Join
from memguard.core.errors import disk_full_error
from memguard.core.machine.disk import read_disk
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.core.store.chunk import Chunk
from memguard.core.store.layout import Result
from memguard.core.store.store import Attempt
from memguard.core.units import MB
from memguard.mapping.run import assemble, schema
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.result_cache import Helper, Provenance
from memguard.mapping.run.stored_work import StoredWork

_ROWS_FILE = "rows.arrow"
_DISK_MARGIN = 1.1
_WORTH_JOINING_AHEAD = 100 * MB  # a smaller result is joined in a tenth of a second
_ROOM_FOR_JOINING_AHEAD = 3  # times the result: its chunks, its copy, and the forecast's error
_JOINING_SECONDS = 0.025  # at a time, since a worker may be waiting for its next task


class ResultWriter:
    """Turns each split's chunks into its result. Like plain `map`, it leaves one file for each shard."""

    def __init__(self, stored_work: StoredWork) -> None:
        self._stored_work, self._call, self._cache = stored_work, stored_work.call, stored_work.cache
        self._is_output = stored_work.is_output
        self._joined: dict[int, Dataset] = {}  # by number: the splits that are in their final files
        self._begun: dict[Path, Join] = {}  # by the first chunk's file

    def join_ahead(self, number: int, expected_bytes: float) -> None:
        """Copies a little of a large result while the workers are busy, so that the end does not wait for all of it."""
        done_rows = self._stored_work.done_by_split[number]
        if expected_bytes < _WORTH_JOINING_AHEAD or self._is_output or not self._cache.holds(number):
            return
        scratch, until = done_rows.attempt.scratch, time.monotonic() + _JOINING_SECONDS
        disk = read_disk(scratch)
        if disk.is_ram or disk.free < _ROOM_FOR_JOINING_AHEAD * expected_bytes:
            while self._begun:
                self._begun.popitem()[1].discard()
            return
        if not _is_cached_beside(done_rows):
            return
        first_gap = min((start for start, _ in done_rows.gaps()), default=math.inf)
        for shard in done_rows.split.shards:
            chunks = [chunk for chunk in done_rows.chunks_in(shard) if chunk.stop <= first_gap]
            if sources := assemble.chunk_files(chunks):
                if sources[0] not in self._begun:
                    self._begun[sources[0]] = Join(
                        assemble.schema_of(self._call, done_rows.split, chunks), scratch
                    )
                join = self._begun[sources[0]]
                if join.leads_to(sources, join.schema):
                    join.copy(sources, until - time.monotonic())

    def cache_split(self, number: int, made: Provenance) -> None:
        """Caches a finished split where plain `map` would. An output that can be resumed is a cache of its own."""
        cache, done_rows = self._cache, self._stored_work.done_by_split[number]
        is_done = number in self._stored_work.ready or number in self._joined
        if is_done or not cache.holds(number) or done_rows.returned_none:
            return
        if self._is_output and made.resumes and not done_rows.split.cache_file:
            return
        if made.is_whole:
            same = cache.confirm(
                number, lambda: assemble.assemble(self._call, done_rows), is_pure=made.is_pure
            )
            if same is not None:
                self._note_joined(number, same, is_whole=True)
                return
        name = cache.name_for(number, made)
        file = name.file
        if done_rows.split.cache_file:
            file.parent.mkdir(parents=True, exist_ok=True)
        elif not _has_room(done_rows, file.parent):
            name = cache.name_for(number, replace(made, is_as_written=False))
            file = done_rows.attempt.folder / _ROWS_FILE
        fingerprint = name.fingerprint or assemble.fingerprint_of(self._call, done_rows)
        written = self._join(number, file, fingerprint, is_whole=made.is_whole)
        cache.note(number, name, written, fingerprint, is_pure=made.is_pure)

    def cache_finished_shards(self, number: int, made: Provenance) -> None:
        """Caches the shards that ended well, for a run that has failed in some of its processes."""
        cache, done_rows = self._cache, self._stored_work.done_by_split[number]
        if not (cache.holds(number) and made.is_as_written and made.is_whole) or done_rows.returned_none:
            return
        name, written = cache.name_for(number, replace(made, is_pure=False)), []
        for shard, target in zip(done_rows.split.shards, cache.shard_files(number, name.file)):
            chunks = done_rows.chunks_in(shard)
            kinds = [chunk.features for chunk in chunks if chunk.features is not None]
            is_finished = sum(chunk.stop - chunk.start for chunk in chunks) == len(shard)
            if is_finished and all(schema.same(kinds[0], kind) for kind in kinds):
                target.parent.mkdir(parents=True, exist_ok=True)
                self._copy(done_rows, chunks, assemble.schema_of(self._call, done_rows.split, chunks), target)
                written.append(target)
        if written and cache.is_plain(number, name):
            cache.note(number, name, written, "", is_pure=False)

    def result(self, keeps_in_ram: Callable[[float], bool]) -> Dataset | DatasetDict:
        """Returns the whole call's result, and publishes it if there is an output."""
        call, stored_work = self._call, self._stored_work
        wanted = [
            each for each in stored_work.done_by_split if call.in_memory(each.split) and not self._is_output
        ]
        fits = keeps_in_ram(sum(chunk.size for done_rows in wanted for chunk in done_rows.chunks))
        stored_work.is_on_disk = not (wanted and fits)
        results = [
            self._result(number, in_ram=fits and done_rows in wanted)
            for number, done_rows in enumerate(stored_work.done_by_split)
        ]
        if self._is_output:
            stored_work.destination.publish(
                [
                    standing_alone(result, _own_files(done_rows), done_rows.attempt, stored_work.helper)
                    for done_rows, result in zip(stored_work.done_by_split, results)
                ]
            )
        if call.is_dict:
            return DatasetDict({split.name: result for split, result in zip(call.splits, results)})
        return results[0]

    def _result(self, number: int, *, in_ram: bool) -> Dataset:
        call, stored_work = self._call, self._stored_work
        done_rows = stored_work.done_by_split[number]
        if number in stored_work.ready:
            return stored_work.ready[number]
        if number in self._joined:
            return self._joined[number]
        if self._is_output or call.stream is not None:
            assemble.compact(done_rows)
            return assemble.assemble(call, done_rows)
        if in_ram or done_rows.returned_none:
            stored_work.spent.add(number)
            return assemble.assemble(call, done_rows, in_ram=in_ram)
        fingerprint = assemble.fingerprint_of(call, done_rows)
        self._join(number, done_rows.attempt.folder / _ROWS_FILE, fingerprint, is_whole=True)
        return self._joined[number]

    def _join(self, number: int, file: Path, fingerprint: str, *, is_whole: bool) -> list[Path]:
        call, done_rows = self._call, self._stored_work.done_by_split[number]
        written = self._cache.shard_files(number, file)
        columns = assemble.schema_of(call, done_rows.split, done_rows.chunks)
        for shard, target in zip(done_rows.split.shards, written):
            self._copy(done_rows, done_rows.chunks_in(shard), columns, target)
        self._note_joined(
            number, assemble.opened(call, done_rows.split, written, fingerprint), is_whole=is_whole
        )
        return written

    def _copy(self, done_rows: DoneRows, chunks: Sequence[Chunk], columns: pa.Schema, target: Path) -> None:
        """Copies chunks into one file. They stay until the whole is there, unless the disk cannot hold both."""
        sources, attempt = assemble.chunk_files(chunks), done_rows.attempt
        join = self._begun.pop(sources[0], None) if sources else None
        if join is not None and not join.leads_to(sources, columns):
            join.discard()
            join = None
        is_tight = read_disk(target.parent).free < _DISK_MARGIN * sum(chunk.size for chunk in chunks)
        own = [file for file in sources if file.parent == attempt.folder]
        consumed = own if is_tight and attempt.is_private else ()
        (join or Join(columns, target.parent)).finish(sources, target, consumed)

    def _note_joined(self, number: int, result: Dataset, *, is_whole: bool) -> None:
        self._joined[number] = result
        if is_whole and not self._is_output:
            self._stored_work.spent.add(number)


def _is_cached_beside(done_rows: DoneRows) -> bool:
    """Returns whether the result goes to the disk that its chunks are on, so that a draft can be moved there."""
    split = done_rows.split
    folder = Path(split.cache_file or split.dataset.cache_files[0]["filename"]).parent
    return folder.exists() and folder.stat().st_dev == done_rows.attempt.scratch.stat().st_dev


def _has_room(done_rows: DoneRows, folder: Path) -> bool:
    if not os.access(folder, os.W_OK):
        return False
    is_same_disk = (
        folder.stat().st_dev == done_rows.attempt.folder.stat().st_dev
    )  # each chunk can go once copied
    return is_same_disk or read_disk(folder).free > sum(chunk.size for chunk in done_rows.chunks)


def _own_files(done_rows: DoneRows) -> list[Path]:
    """Returns the chunks' files, or none if any is elsewhere, or has gone to make room for the cached copy."""
    found = assemble.chunk_files(done_rows.chunks)
    return found if all(file.parent == done_rows.attempt.folder and file.exists() for file in found) else []


def standing_alone(result: Dataset, written: list[Path], attempt: Attempt, helper: Helper) -> Result:
    """Returns an output's result, with files that hold its rows in order, and its media as `save_to_disk` would."""
    if written and not internals.is_reordered(result) and not files.names_media(result):
        return result, written
    # Outside the kernel, like all work that takes memory.
    saver = files.Saver(internals.unformatted(result))
    with closing(helper(saver, Setup(1, sealed=False))) as workers:
        value = workers.call(request(files.Saver.save, attempt.scratch)).value
    if isinstance(value, Failure):
        raise disk_full_error() if value.cause is Cause.DISK_FULL else value.exception("saving the result")
    return result, [value.replace(attempt.folder / _ROWS_FILE)]
