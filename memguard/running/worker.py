"""The requests that a worker answers. They are the same in a child and in the kernel."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from memguard.call import MapCall, Split
from memguard.calling.fast import Unusual
from memguard.calling.host import Host, capture_function
from memguard.calling.plain import Caller, Output
from memguard.log import log
from memguard.records.failure import Cause
from memguard.records.policy import Policy
from memguard.records.traits import Traits
from memguard.running.fast_path import FastPath
from memguard.running.tasks import Outcome, Task
from memguard.sandbox import native
from memguard.sandbox.causes import cause_of, summary_of
from memguard.sandbox.cursor import DONE
from memguard.store.part import Part
from memguard.tables import files, internals
from memguard.usercode.state import StateTracker

_WELL_SIZED_BATCH = 2**20
_WORTH_ITS_OWN_FILE = 4 * 2**20
_MOST_GIVEN_UP = 2


class Worker(Host):
    def __init__(self, call: MapCall, traits: Traits, policy: Policy, skip_errors: bool) -> None:
        super().__init__(call, guarded=not policy.once)
        self._traits, self._policy = traits, policy
        self._skip_errors = skip_errors

    def begin(self, cursor: memoryview) -> None:
        super().begin(cursor)
        if not self._policy.in_kernel:  # and not in probes, which stand for plain datasets
            native.keep_heap()
        captured = capture_function(self.call, read_gpu=self._traits.uses_cuda)
        self._digests = {
            label: d for label, d in captured.digests.items() if label not in self._traits.ignored
        }
        self._changed: dict[str, str] = {}
        self._given_up = 0
        if self._policy.in_order and not self._policy.in_kernel:
            self._tracker = StateTracker(captured.variables)

    def run(self, task: Task, folder: Path) -> Outcome:
        if task.recast is not None:
            return Outcome([_recast(task.recast, task, folder)], self._changed, 0.0)
        split = self.call.splits[task.split]
        caller = Caller(self.call, split, self.cursor, self._skip_errors)
        with self.guard(folder):
            part = self._shortcut(task, split, folder)
            spans = self._spans(task, split) if part is None else []
            pieces = [self._piece(caller, task, span, folder) for span in spans]
        parts = list(_tidy(pieces, folder)) if part is None else [part]
        began = time.perf_counter()
        if not self._changed:
            self._note_changes()
        return Outcome(parts, self._changed, time.perf_counter() - began)

    def _shortcut(self, task: Task, split: Split, folder: Path) -> Part | None:
        """Giving one up calls the function again, so a function that must run once a row takes none."""
        if not self._policy.repeats or task.skip or self._given_up >= _MOST_GIVEN_UP:
            return None
        shortcuts = FastPath(self.call, split, task, self.cursor, folder)
        if not shortcuts.apply:
            return None
        try:
            return shortcuts.run()
        except Exception as error:
            skippable = self._skip_errors and not self.call.batched
            if not (isinstance(error, Unusual) or skippable):
                raise
        self._given_up += 1
        log.debug("gave up the fast path for rows %d to %d", task.start, task.stop - 1)
        self.cursor[DONE] = 0
        return None

    def try_rows(self, task: Task, folder: Path) -> None:
        """Call the function on one batch, only to see whether it fails."""
        caller = Caller(self.call, self.call.splits[task.split], self.cursor)
        rows = [row for row in range(task.start, task.stop) if row not in task.skip]
        with self.guard(folder):
            output = caller.run(rows, len(rows), folder, self.call.arguments.get("features"))
        if output.file is not None:
            output.dataset = None
            output.file.unlink()

    def pack_state(self, file: Path) -> dict[str, str]:
        """Returns the digests that the changed variables should have once `file` is applied."""
        digests = self._note_changes()
        file.write_bytes(self._tracker.pack(self._changed))
        return {label: digests[label] for label in self._changed}

    def rehearse_state(self, file: Path) -> dict[str, str]:
        """In a fresh fork: what applying `file` would make of the kernel's variables."""
        self._tracker.apply(file.read_bytes())
        return capture_function(self.call).digests

    def _note_changes(self) -> dict[str, str]:
        captured = capture_function(self.call, read_gpu=self._traits.uses_cuda)
        for label in captured.changed_since(self._digests):
            self._changed[label] = captured.variables[label].name
        return captured.digests

    def _spans(self, task: Task, split: Split) -> list[range]:
        """The rows of each Dataset.map call. Its first write fixes the types of all that follow."""
        step = task.rows
        if (task.features is None and self.call.kind == "map") or task.skip:
            step = task.window
        if self._skips_whole_calls(split):
            step = task.window if self.call.batched else 1
        return [range(start, min(start + step, task.stop)) for start in range(task.start, task.stop, step)]

    def _skips_whole_calls(self, split: Split) -> bool:
        """With no retries, a failure outside the function must cost no other row its result."""
        decodes_first = (
            self.call.kind == "filter" or self.call.columns("input_columns") or split.dataset.format["type"]
        )
        may_fail_early = decodes_first and (
            split.dataset.format["type"] == "custom" or internals.has_media(split.dataset)
        )
        return self._skip_errors and not self._policy.repeats and bool(self.call.batched or may_fail_early)

    def stored_rows(self, split: Split, rows: Sequence[int]) -> pa.Array:
        """Where these rows lie in the dataset's files."""
        places = internals.stored_places(split.dataset, rows[0], rows[-1] + 1)
        return pa.array(rows if places is None else places[np.subtract(rows, rows[0])], pa.uint64())

    def _piece(self, caller: Caller, task: Task, span: range, folder: Path) -> tuple[Part, Output]:
        split = self.call.splits[task.split]
        skipped = {row: reason for row, reason in task.skip.items() if row in span}
        rows = [row for row in span if row not in skipped] if skipped else span
        try:
            output = caller.run(rows, task.window, folder, task.features)
        except Exception as error:
            if not self._skips_whole_calls(split) or cause_of(error) is not Cause.EXCEPTION:
                raise
            output = Output(failed=dict.fromkeys(rows, summary_of(error)))
        part = Part(
            span.start, span.stop, task.window, returned_none=output.returned_none, widened=task.unpinned
        )
        part = replace(part, skipped={**skipped, **output.failed})
        if output.kept:
            indices = self.stored_rows(split, output.kept)
            output.file = files.write([pa.table({"indices": indices})], files.INDEX_SCHEMA, folder)
            return replace(part, rows=len(indices), file=output.file), output
        if output.dataset is not None:
            count = len(output.dataset) - len(output.stand_ins)
            return replace(part, rows=count, file=output.file, features=output.dataset.features), output
        return part, output


def _tidy(pieces: list[tuple[Part, Output]], folder: Path) -> Iterator[Part]:
    """Join neighbours of one type into one file, without the rows that only held a place."""

    def kind(piece: tuple[Part, Output]) -> object:
        part, output = piece
        stands_alone = part.file is not None and part.file.stat().st_size >= _WORTH_ITS_OWN_FILE
        schema = part.features and part.features.arrow_schema
        return (part.features, schema, part.returned_none, part.rows > 0, stands_alone and id(output))

    for _, group in itertools.groupby(pieces, kind):
        members = list(group)
        first, last = members[0][0], members[-1][0]
        part = replace(
            first,
            stop=last.stop,
            rows=sum(part.rows for part, _ in members),
            skipped={row: reason for part, _ in members for row, reason in part.skipped.items()},
        )
        file = _one_file([output for _, output in members], folder) if part.rows else None
        for _, output in members:
            output.dataset = None  # Windows cannot delete or move a mapped file
            if output.file is not None and output.file != file:
                output.file.unlink()
        yield replace(part, file=file, size=file.stat().st_size if file else 0)


def _one_file(outputs: list[Output], folder: Path) -> Path | None:
    first = outputs[0]
    if len(outputs) == 1 and first.file is not None and not first.stand_ins:
        batches = 1 if first.dataset is None else len(first.dataset.data.to_batches())
        if batches == 1 or first.file.stat().st_size >= batches * _WELL_SIZED_BATCH:
            return first.file
    tables = (
        table for o in outputs if o.file is not None for table in files.read_batches(o.file, o.stand_ins)
    )
    return files.write(
        tables, files.INDEX_SCHEMA if first.dataset is None else first.dataset.data.schema, folder
    )


def _recast(part: Part, task: Task, folder: Path) -> Part:
    assert part.file is not None and task.features is not None
    tables = files.recast(files.read_batches(part.file), task.features)
    file = files.write(tables, task.features.arrow_schema, folder)
    return replace(part, file=file, size=file.stat().st_size, features=task.features)
