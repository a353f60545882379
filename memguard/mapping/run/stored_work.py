"""One call's place in the store: what earlier runs left there, and the result that its chunks make."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, Features

from memguard.core.arrow import files
from memguard.core.log import log
from memguard.core.store.chunk import Chunk
from memguard.core.store.destination import Destination
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.function.policy import Traits
from memguard.mapping.run import assemble, reuse, saving, schema
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.result_cache import Helper, ResultCache
from memguard.mapping.run.reuse import split_key
from memguard.mapping.run.skipped_rows import preview_row
from memguard.report.report import SkippedRow

_MOST_SHOWN = 100  # skipped rows of a split, with their values


@dataclass(frozen=True)
class Making:
    """How a split's rows were made, which decides the name that they may have."""

    is_as_written: bool  # they are those of plain datasets
    is_whole: bool  # no row and no padding was left out
    is_pure: bool
    resumes: bool


class StoredWork:
    def __init__(
        self,
        call: MapCall,
        traits: Traits,
        destination: Destination,
        helper: Helper,
        *,
        may_check: bool = False,
    ) -> None:
        """`helper` gives a process in which a server may hash the function, check rows or copy them."""
        self._call, self.destination, self._helper = call, destination, helper
        self._is_output = destination.is_output
        self._keys = [split_key(call, split, traits.key, portable=self._is_output) for split in call.splits]
        # The size of the first write decides the types, which only a run can infer again.
        self._signature = {"keys": self._keys, "write": call.arguments["writer_batch_size"]}
        self.cache = ResultCache(call, traits, self._keys, helper, may_check=may_check)
        self.done_by_split: list[DoneRows] = []
        self.ready: dict[int, Dataset] = {}  # splits that need no call of the function
        self._joined: dict[int, Dataset] = {}  # splits whose chunks have been copied into their final files
        self._spent: list[DoneRows] = []  # those whose chunks are of no more use
        self.is_on_disk = False  # whether the result is, even where plain datasets would keep it in RAM
        self._opened = ExitStack()
        self._damaged = 0  # records that a first look found, and removed

    @property
    def resumed_rows(self) -> int:
        cached = sum(self._call.splits[number].rows for number in self.ready)
        return cached + sum(done_rows.resumed_rows for done_rows in self.done_by_split)

    @property
    def skipped(self) -> tuple[SkippedRow, ...]:
        return tuple(
            SkippedRow(
                row,
                reason,
                split.name,
                split.source_row(row),
                preview_row(split.dataset, row) if at < _MOST_SHOWN else "",
            )
            for split, skipped in ((done_rows.split, done_rows.skipped()) for done_rows in self.done_by_split)
            for at, (row, reason) in enumerate(skipped.items())
        )

    @property
    def folders(self) -> tuple[Path, ...]:
        """Where workers write."""
        return tuple(done_rows.attempt.scratch for done_rows in self.done_by_split)

    @property
    def has_chunks(self) -> bool:
        """Whether an earlier run of this call left any."""
        return any(done_rows.attempt.stored for done_rows in self.done_by_split) or self.damaged > 0

    @property
    def damaged(self) -> int:
        return self._damaged + sum(done_rows.attempt.damaged for done_rows in self.done_by_split)

    @property
    def is_answered(self) -> bool:
        return len(self.ready) == len(self.done_by_split)

    def open(self, *, resume: bool, with_cache: bool = True) -> None:
        call, wanted = self._call, reuse.is_wanted(self._call)
        for number, (split, key) in enumerate(zip(call.splits, self._keys)):
            if not split.rows:
                self.ready[number] = call.run_plain(split)
            elif with_cache:
                self.look_in_cache(number)
            is_kept = reuse.outlives_its_run(call, split) and (
                self._is_output or self.cache.has_unmended(number)
            )
            attempt = self.destination.open(
                split.name, key, resume=resume and wanted and number not in self.ready, reuse_finished=is_kept
            )
            self._opened.callback(attempt.close)
            self.done_by_split.append(DoneRows(split, attempt))

    def look_in_cache(self, number: int) -> None:
        if self.cache.holds(number):
            self.ready.pop(number, None)
            if (cached := self.cache.find(number)) is not None:
                self.ready[number] = cached

    def cached_report(self) -> tuple[dict[str, Any], bool] | None:
        """If the cache has every split from a run of ours: its report, and whether that was of these very splits."""
        summaries = self.cache.summaries()
        if self._is_output or not self.is_answered or not summaries or summaries[0] is None:
            return None
        return summaries[0]["report"], summaries[0]["keys"] == self._keys

    def _summary(self, split: Split, key: str) -> dict[str, Any] | None:
        self.destination.fetch(split.name, key, finished_too=True)
        return self.destination.store(split.name).summary(key)

    def open_finished_output(self) -> tuple[dict[str, Any], bool] | None:
        """If the output has every row from an earlier run: its report, and whether that was of these very splits."""
        call = self._call
        if not self._is_output or not call.rows or not reuse.is_wanted(call):
            return None
        summaries = {}
        for number, (split, key) in enumerate(zip(call.splits, self._keys)):
            if split.rows:
                found = self._summary(split, key) if reuse.outlives_its_run(call, split) else None
                if found is None or found["write"] != self._signature["write"]:
                    return None
                summaries[number] = found
        self.open(resume=True, with_cache=False)
        for number, summary in summaries.items():
            self.done_by_split[number].adopt(partial(_is_among, frozenset(summary["parts"])))
        if any(
            self.done_by_split[number].gaps() or self.done_by_split[number].attempt.damaged
            for number in summaries
        ):
            self._damaged = sum(done_rows.attempt.damaged for done_rows in self.done_by_split)
            self.close()
            return None
        log.debug("an earlier run finished this call, so the function is not called")
        first = next(iter(summaries.values()))
        return first["report"], first["keys"] == self._keys

    def take_cached_shards(self, number: int) -> None:
        done_rows = self.done_by_split[number]
        for rank, file in self.cache.finished_shards(number).items():
            shard, rows = done_rows.split.shards[rank], sum(map(len, files.read_batches(file)))
            features = Features.from_arrow_schema(files.schema_in(file)) if self._call.kind == "map" else None
            chunk = Chunk(
                shard.start, shard.stop, done_rows.split.batch_size, rows, file, file.stat().st_size, features
            )
            done_rows.take_up(chunk, f"shard-{rank}")

    def cache_finished_shards(self, number: int, making: Making) -> None:
        """For a run that has failed in some of its processes."""
        done_rows = self.done_by_split[number]
        if not (
            self.cache.holds(number) and making.is_as_written and making.is_whole
        ) or assemble.returned_none(done_rows):
            return
        name = self.cache.name_for(number, is_as_written=True, is_whole=True, is_pure=False)
        written = []
        for shard, target in zip(done_rows.split.shards, self.cache.shard_files(number, name.file)):
            chunks = done_rows.chunks_in(shard)
            kinds = [chunk.features for chunk in chunks if chunk.features is not None]
            is_finished = sum(chunk.stop - chunk.start for chunk in chunks) == len(shard)
            if is_finished and all(schema.same(kinds[0], kind) for kind in kinds):
                target.parent.mkdir(parents=True, exist_ok=True)
                saving.join(
                    done_rows, chunks, assemble.schema_of(self._call, done_rows.split, chunks), target
                )
                written.append(target)
        if written and name.record == self.cache.plain_record(number):
            self.cache.note(number, name, written, "", is_pure=False)

    def cache_split(self, number: int, making: Making) -> None:
        """Where plain `map` would cache a finished split. An output that can be resumed is a cache of its own."""
        done_rows = self.done_by_split[number]
        is_done = number in self.ready or number in self._joined
        if is_done or not self.cache.holds(number) or assemble.returned_none(done_rows):
            return
        if self._is_output and making.resumes and not done_rows.split.cache_file:
            return
        fresh = partial(assemble.assemble, self._call, done_rows)
        if (
            making.is_whole
            and (same := self.cache.confirm(number, fresh, is_pure=making.is_pure)) is not None
        ):
            self._joined[number] = same
            self._spent += [] if self._is_output else [done_rows]
            return
        name = self.cache.name_for(
            number, is_as_written=making.is_as_written, is_whole=making.is_whole, is_pure=making.is_pure
        )
        file = name.file
        if done_rows.split.cache_file:
            file.parent.mkdir(parents=True, exist_ok=True)
        elif not saving.has_room(done_rows, file.parent):
            name = self.cache.name_for(
                number, is_as_written=False, is_whole=making.is_whole, is_pure=making.is_pure
            )
            file = done_rows.attempt.folder / saving.ROWS_FILE
        fingerprint = name.fingerprint or assemble.fingerprint_of(self._call, done_rows)
        written = self._join(number, file, fingerprint, is_whole=making.is_whole)
        self.cache.note(number, name, written, fingerprint, is_pure=making.is_pure)

    def _join(self, number: int, file: Path, fingerprint: str, *, is_whole: bool) -> list[Path]:
        """One file for each shard, as in plain `map`."""
        call, done_rows = self._call, self.done_by_split[number]
        written, kinds = (
            self.cache.shard_files(number, file),
            assemble.schema_of(call, done_rows.split, done_rows.chunks),
        )
        for shard, target in zip(done_rows.split.shards, written):
            saving.join(done_rows, done_rows.chunks_in(shard), kinds, target)
        self._joined[number] = assemble.opened(call, done_rows.split, written, fingerprint)
        if is_whole and not self._is_output:
            self._spent.append(done_rows)
        return written

    def result(self, keeps_in_ram: Callable[[float], bool]) -> Dataset | DatasetDict:
        call = self._call
        wanted = [
            done_rows
            for done_rows in self.done_by_split
            if call.in_memory(done_rows.split) and not self._is_output
        ]
        in_ram = (
            wanted
            if keeps_in_ram(sum(chunk.size for done_rows in wanted for chunk in done_rows.chunks))
            else []
        )
        self.is_on_disk = not in_ram
        results = [
            self._result(number, done_rows in in_ram) for number, done_rows in enumerate(self.done_by_split)
        ]
        if self._is_output:
            self.destination.publish(
                [
                    saving.standing_alone(result, self._own_files(done_rows), done_rows.attempt, self._helper)
                    for done_rows, result in zip(self.done_by_split, results)
                ]
            )
        return (
            DatasetDict({s.name: found for s, found in zip(call.splits, results)})
            if call.is_dict
            else results[0]
        )

    def _own_files(self, done_rows: DoneRows) -> list[Path]:
        """None where any is elsewhere, or has gone to make room for the cached copy."""
        found = assemble.chunk_files(done_rows.chunks)
        return (
            found if all(file.parent == done_rows.attempt.folder and file.exists() for file in found) else []
        )

    def _result(self, number: int, in_ram: bool) -> Dataset:
        call, done_rows = self._call, self.done_by_split[number]
        if number in self.ready:
            return self.ready[number]
        if number in self._joined:
            return self._joined[number]
        if self._is_output or call.stream is not None:
            assemble.compact(done_rows)
            return assemble.assemble(call, done_rows)
        if in_ram or assemble.returned_none(done_rows):
            self._spent.append(done_rows)
            return assemble.assemble(call, done_rows, in_ram=in_ram)
        self._join(
            number,
            done_rows.attempt.folder / saving.ROWS_FILE,
            assemble.fingerprint_of(call, done_rows),
            is_whole=True,
        )
        return self._joined[number]

    def finish(self, report: dict[str, Any] | None) -> None:
        """With a `report`, the same call will return at once."""
        if report is not None:
            self.cache.add_summary({**self._signature, "report": report})
        for number, done_rows in enumerate(self.done_by_split):
            # A function that returns nothing is there for what it does, so datasets never caches its call.
            if assemble.returned_none(done_rows):
                done_rows.attempt.retire()
            if self._is_output and report is not None and done_rows.chunks and not done_rows.skipped():
                chunks = [chunk.name for chunk in done_rows.chunks]
                done_rows.attempt.finish({**self._signature, "parts": chunks, "report": report})
            elif self._is_output or not (done_rows in self._spent or number in self.ready):
                done_rows.attempt.finish(None)

    def close(self) -> None:
        for done_rows in self.done_by_split:
            if done_rows in self._spent or not (
                done_rows.chunks or done_rows.attempt.stored or self._is_output
            ):
                done_rows.attempt.discard_chunks()
        self._opened.close()
        self.done_by_split.clear()
        self.ready.clear()
        self._joined.clear()


def _is_among(names: frozenset[str], chunk: Chunk) -> bool:
    return chunk.name in names
