"""One call's place in the store: what earlier runs left there, and the result that its parts make."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset, DatasetDict

from memguard.call import MapCall, Split
from memguard.errors import disk_full_error
from memguard.log import log
from memguard.records.failure import Cause, Failure
from memguard.records.forecast import SkippedRow
from memguard.running.assemble import assemble, compact, part_files
from memguard.running.ledger import Ledger
from memguard.sandbox.workers import Workers, request
from memguard.store import reuse
from memguard.store.destination import Destination
from memguard.store.key import split_key
from memguard.store.part import Part
from memguard.tables import files, internals
from memguard.tables.glimpse import glimpse
from memguard.units import MB

_MOST_SHOWN = 100  # skipped rows of a split, with their values
_MOST_COMPARED = 200 * MB  # past this, computing a few rows again is quicker


class Shelf:
    def __init__(
        self, call: MapCall, function_key: str, destination: Destination, helper: Callable[[Any], Workers]
    ) -> None:
        """`helper` gives a process in which a server may copy rows."""
        self._call, self.destination, self._helper = call, destination, helper
        self._is_output = destination.is_output
        self._keys = [split_key(call, split, function_key, portable=self._is_output) for split in call.splits]
        # The size of the first write decides the types, which only a run can infer again.
        self._signature = {"keys": self._keys, "write": call.arguments["writer_batch_size"]}
        self.ledgers: list[Ledger] = []
        self.ready: dict[int, Dataset] = {}  # splits that datasets answers without the function
        self._in_ram: list[Ledger] = []
        self.is_on_disk = False  # whether the result is, even where plain datasets would keep it in RAM
        self._opened = ExitStack()
        self._cached_rows = 0
        self._damaged = 0  # records that a first look found, and removed

    @property
    def resumed_rows(self) -> int:
        return self._cached_rows + sum(ledger.resumed_rows for ledger in self.ledgers)

    @property
    def skipped(self) -> tuple[SkippedRow, ...]:
        return tuple(
            SkippedRow(
                row,
                reason,
                split.name,
                split.source_row(row),
                glimpse(split.dataset, row) if at < _MOST_SHOWN else "",
            )
            for split, skipped in ((ledger.split, ledger.skipped()) for ledger in self.ledgers)
            for at, (row, reason) in enumerate(skipped.items())
        )

    def _summary(self, split: Split, key: str) -> dict[str, Any] | None:
        self.destination.fetch(split.name, key, finished_too=True)
        return self.destination.store(split.name).summary(key)

    @property
    def has_parts(self) -> bool:
        """Whether an earlier run of this call left any."""
        return (
            any(ledger.attempt.stored or ledger.attempt.damaged for ledger in self.ledgers)
            or self._damaged > 0
        )

    @property
    def is_answered(self) -> bool:
        return len(self.ready) == len(self.ledgers)

    def open(self, *, resume: bool, cached: Mapping[int, Dataset] | None = None) -> None:
        """`cached` has the splits that datasets' own cache answers."""
        call, wanted = self._call, reuse.is_wanted(self._call)
        self.ready.update(cached or {})
        self._cached_rows = sum(call.splits[number].rows for number in self.ready)
        for number, (split, key) in enumerate(zip(call.splits, self._keys)):
            if not split.rows or (wanted and split.cache_file and Path(split.cache_file).exists()):
                self.ready[number] = call.run_plain(split)
            attempt = self.destination.open(
                split.name,
                key,
                resume=resume and wanted and number not in self.ready,
                reuse_finished=reuse.outlives_its_run(call, split),
            )
            self._opened.callback(attempt.close)
            self.ledgers.append(Ledger(split, attempt))

    def open_finished(
        self, newer: Callable[[int, float], Dataset | None]
    ) -> tuple[dict[str, Any], bool] | None:
        """If an earlier run has every row: its report, and whether that was of these very splits.

        `newer` gives the result that datasets has cached for a split since a time, which then takes its place.
        """
        call = self._call
        if not call.rows or not reuse.is_wanted(call):
            return None
        summaries = {}
        for number, (split, key) in enumerate(zip(call.splits, self._keys)):
            if split.rows:
                found = self._summary(split, key) if reuse.outlives_its_run(call, split) else None
                if found is None or found["write"] != self._signature["write"]:
                    return None
                summaries[number] = found
        self.open(resume=True)
        for number, summary in summaries.items():
            self.ledgers[number].adopt(partial(_is_among, frozenset(summary["parts"])))
        if any(self.ledgers[number].gaps() or self.ledgers[number].attempt.damaged for number in summaries):
            self._damaged = sum(ledger.attempt.damaged for ledger in self.ledgers)
            self.close()
            return None
        for number, summary in summaries.items():
            if (cached := newer(number, summary["time"])) is not None:
                if not _is_plainly_equal(cached, assemble(call, self.ledgers[number]), call.kind):
                    self.close()
                    return None
                self.ledgers[number].attempt.confirm()
        log.debug("an earlier run finished this call, so the function is not called")
        first = next(iter(summaries.values()))
        return first["report"], first["keys"] == self._keys

    @property
    def damaged(self) -> int:
        return self._damaged + sum(ledger.attempt.damaged for ledger in self.ledgers)

    def result(self, keeps_in_ram: Callable[[float], bool]) -> Dataset | DatasetDict:
        call = self._call
        wanted_in_ram = [
            ledger for ledger in self.ledgers if call.in_memory(ledger.split) and not self._is_output
        ]
        if keeps_in_ram(sum(part.size for ledger in wanted_in_ram for part in ledger.parts)):
            self._in_ram = wanted_in_ram
        self.is_on_disk = not self._in_ram
        results = [self._result(number) for number in range(len(self.ledgers))]
        if self._is_output:
            self._publish(results)
        return (
            DatasetDict({s.name: found for s, found in zip(call.splits, results)})
            if call.is_dict
            else results[0]
        )

    def finish(self, report: dict[str, Any] | None) -> None:
        """With a `report`, the same call will return at once."""
        for number, ledger in enumerate(self.ledgers):
            unused = ledger in self._in_ram or (number in self.ready and not self._is_output)
            # A function that returns nothing is there for what it does, so datasets never caches its call.
            is_for_effect = any(part.returned_none for part in ledger.parts)
            if is_for_effect:
                ledger.attempt.retire()
            if (unused or (is_for_effect and not self._is_output)) and ledger.attempt.is_private:
                ledger.attempt.delete()
            elif (
                report is None
                or is_for_effect
                or number in self.ready
                or any(part.skipped for part in ledger.parts)
            ):
                ledger.attempt.finish(None)
            else:
                parts = [part.name for part in ledger.parts]
                ledger.attempt.finish({**self._signature, "parts": parts, "report": report})

    @property
    def borrows(self) -> bool:
        return any(part.borrowed for ledger in self.ledgers for part in ledger.parts)

    def close(self) -> None:
        for ledger in self.ledgers:
            if not (ledger.parts or ledger.attempt.stored or self._is_output) and ledger.attempt.is_private:
                ledger.attempt.delete()
        self._opened.close()
        self.ledgers.clear()
        self.ready.clear()

    def _result(self, number: int) -> Dataset:
        if number in self.ready:
            return self.ready[number]
        compact(ledger := self.ledgers[number])
        result = assemble(self._call, ledger, in_ram=ledger in self._in_ram)
        if ledger.split.cache_file and not any(part.returned_none for part in ledger.parts):
            target = Path(ledger.split.cache_file).resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            is_filter = self._call.kind == "filter"
            stored = Dataset(internals.index_table(result), fingerprint="indices") if is_filter else result
            self._save(stored, target.parent).replace(target)
            return assemble(self._call, ledger, target)
        return result

    def _save(self, dataset: Dataset, folder: Path) -> Path:
        """Copy rows into one file, outside the kernel like all work that takes memory."""
        with closing(self._helper(files.Saver(dataset))) as workers:
            value = workers.call(request(files.Saver.save, folder)).value
        if isinstance(value, Failure):
            raise (
                disk_full_error() if value.cause is Cause.DISK_FULL else value.exception("saving the result")
            )
        return value

    def _publish(self, results: list[Dataset]) -> None:
        published = []
        for ledger, result in zip(self.ledgers, results):
            data_files = part_files(ledger)
            if internals.is_reordered(result) or not data_files:
                copied = self._save(result, ledger.attempt.scratch)
                data_files = [copied.replace(ledger.attempt.folder / "rows.arrow")]
            published.append((result, data_files))
        self.destination.publish(published)


def _is_plainly_equal(one: Dataset, other: Dataset, kind: str) -> bool:
    if kind == "filter":
        ours, theirs = map(internals.stored_places, (one, other))
        return ours is not None and theirs is not None and np.array_equal(ours, theirs)
    return one.data.nbytes < _MOST_COMPARED and bool(one.data.table.equals(other.data.table))


def _is_among(names: frozenset[str], part: Part) -> bool:
    return part.name in names
