"""Manage one call's place in the store: what earlier runs left there, and what this one leaves."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset, Features

from memguard.core.arrow import files
from memguard.core.log import log
from memguard.core.store.chunk import Chunk
from memguard.core.store.destination import Destination
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.policy import Traits
from memguard.mapping.run import reuse, skipped_rows
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.result_cache import Helper, ResultCache
from memguard.report.report import SkippedRow


@dataclass(frozen=True)
class EarlierRun:
    """This is a run of ours that finished the whole call."""

    report: Any  # as it was stored, and not yet checked
    has_same_splits: bool  # it may have had others beside these


class StoredWork:
    """Holds each split's finished rows, whether they are chunks in the store or a result in the cache."""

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
        self.call, self.destination, self.helper = call, destination, helper
        self.is_output = destination.is_output
        self._keys = [
            reuse.split_key(call, split, traits.key, portable=self.is_output) for split in call.splits
        ]
        # The size of the first write decides the types, which only a run can infer again.
        self._signature = {"keys": self._keys, "write": call.arguments["writer_batch_size"]}
        self.cache = ResultCache(call, traits, self._keys, helper, may_check=may_check)
        self.done_by_split: list[DoneRows] = []
        self.ready: dict[int, Dataset] = {}  # by number: the splits that need no call of the function
        self.spent: set[int] = set()  # those whose chunks are of no more use
        self.is_on_disk = False  # whether the result is, even where plain datasets would keep it in RAM
        self._opened = ExitStack()
        self._damaged = 0  # records that a first look found, and removed

    @property
    def resumed_rows(self) -> int:
        cached = sum(self.call.splits[number].rows for number in self.ready)
        return cached + sum(done_rows.resumed_rows for done_rows in self.done_by_split)

    @property
    def skipped(self) -> tuple[SkippedRow, ...]:
        return tuple(row for done_rows in self.done_by_split for row in skipped_rows.listed(done_rows))

    @property
    def folders(self) -> tuple[Path, ...]:
        """Returns the folders in which workers write."""
        return tuple(done_rows.attempt.scratch for done_rows in self.done_by_split)

    @property
    def has_chunks(self) -> bool:
        """Returns whether an earlier run of this call left any."""
        return any(done_rows.attempt.stored for done_rows in self.done_by_split) or self.damaged > 0

    @property
    def damaged(self) -> int:
        return self._damaged + sum(done_rows.attempt.damaged for done_rows in self.done_by_split)

    @property
    def is_answered(self) -> bool:
        return len(self.ready) == len(self.done_by_split)

    def cache_note(self) -> str:
        """Says what was taken from the cache, if any row was."""
        if not any(self.call.splits[number].rows for number in self.ready):
            return ""
        text = "datasets' own cache was used"
        if not self.is_answered:
            text += " for some splits"
        if self.cache.unchecked:
            text += ", and no row was computed again to check it"
        return text

    def find_earlier_run(self, *, resumes: bool) -> EarlierRun | None:
        """Opens the stored work, and returns the run of ours that finished this call, if there is one."""
        if resumes and (summary := self._open_finished_output()):
            return self._earlier_run(summary)
        self.open(resume=resumes)
        summaries = self.cache.summaries()
        if self.is_output or not self.is_answered or not summaries or not isinstance(summaries[0], dict):
            return None
        return self._earlier_run(summaries[0])

    def _earlier_run(self, summary: dict[str, Any]) -> EarlierRun:
        return EarlierRun(summary.get("report"), summary.get("keys") == self._keys)

    def open(self, *, resume: bool, with_cache: bool = True) -> None:
        call = self.call
        for number, (split, key) in enumerate(zip(call.splits, self._keys)):
            if not split.rows:
                self.ready[number] = call.run_plain(split)
            elif with_cache:
                self.look_in_cache(number)
            resumes = resume and reuse.is_wanted(call) and number not in self.ready
            is_kept = reuse.outlives_its_run(call, split) and (
                self.is_output or self.cache.has_incomplete(number)
            )
            attempt = self.destination.open(split.name, key, resume=resumes, reuse_finished=is_kept)
            self._opened.callback(attempt.close)
            self.done_by_split.append(DoneRows(split, attempt))

    def look_in_cache(self, number: int) -> None:
        if self.cache.holds(number):
            self.ready.pop(number, None)
            if (cached := self.cache.find(number)) is not None:
                self.ready[number] = cached

    def _open_finished_output(self) -> dict[str, Any] | None:
        """Takes up the output's chunks and returns its summary, if it has every row from an earlier run."""
        call = self.call
        if not self.is_output or not call.rows or not reuse.is_wanted(call):
            return None
        summaries = {}
        for number in (number for number, split in enumerate(call.splits) if split.rows):
            if (summary := self._finished_summary(number)) is None:
                return None
            summaries[number] = summary
        self.open(resume=True, with_cache=False)
        for number, summary in summaries.items():
            self.done_by_split[number].adopt(partial(_is_among, frozenset(summary.get("parts", ()))))
        taken_up = [self.done_by_split[number] for number in summaries]
        if any(done_rows.gaps() or done_rows.attempt.damaged for done_rows in taken_up):
            self._damaged = sum(done_rows.attempt.damaged for done_rows in self.done_by_split)
            self.close()
            return None
        log.debug("an earlier run finished this call, so the function is not called")
        return next(iter(summaries.values()))

    def _finished_summary(self, number: int) -> dict[str, Any] | None:
        split, key = self.call.splits[number], self._keys[number]
        if not reuse.outlives_its_run(self.call, split):
            return None
        self.destination.fetch(split.name, key, finished_too=True)
        summary = self.destination.store(split.name).summary(key)
        return summary if summary and summary.get("write") == self._signature["write"] else None

    def take_cached_shards(self, number: int) -> None:
        """Takes up the shards that the other processes of a failed run with `num_proc` finished."""
        done_rows, split = self.done_by_split[number], self.call.splits[number]
        for rank, file in self.cache.finished_shards(number).items():
            shard, rows = split.shards[rank], sum(map(len, files.read_batches(file)))
            features = Features.from_arrow_schema(files.schema_in(file)) if self.call.kind == "map" else None
            chunk = Chunk(
                shard.start, shard.stop, split.batch_size, rows, file, file.stat().st_size, features
            )
            done_rows.take_up(chunk, f"shard-{rank}")

    def finish(self, report: dict[str, Any] | None) -> None:
        """Marks the run as finished. With a `report`, the same call will return at once."""
        if report is not None:
            self.cache.add_summary({**self._signature, "report": report})
        for number, done_rows in enumerate(self.done_by_split):
            # A function that returns nothing is there for what it does, so datasets never caches its call.
            if done_rows.returned_none:
                done_rows.attempt.retire()
            if self.is_output and report is not None and done_rows.chunks and not done_rows.skipped():
                names = [chunk.name for chunk in done_rows.chunks]
                done_rows.attempt.finish({**self._signature, "parts": names, "report": report})
            elif self.is_output or not (number in self.spent or number in self.ready):
                done_rows.attempt.finish(None)

    def close(self) -> None:
        for number, done_rows in enumerate(self.done_by_split):
            is_empty = not (done_rows.chunks or done_rows.attempt.stored or self.is_output)
            if number in self.spent or is_empty:
                done_rows.attempt.discard_chunks()
        self._opened.close()
        self.done_by_split.clear()
        self.ready.clear()


def _is_among(names: frozenset[str], chunk: Chunk) -> bool:
    return chunk.name in names
