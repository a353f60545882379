"""The requests that a worker answers. They are the same in a child and in the kernel."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import TextIO, cast

import numpy as np
import pyarrow as pa

from memguard.call import MapCall, Split
from memguard.calling.aliases import Aliases
from memguard.calling.fast import Unusual
from memguard.calling.function import Allowance
from memguard.calling.host import Host, capture_function
from memguard.calling.plain import Caller, Output
from memguard.errors import MemGuardError
from memguard.log import log
from memguard.machine import cuda
from memguard.records.failure import Cause, Failure
from memguard.records.policy import Policy
from memguard.records.traits import Reason, Traits, Why
from memguard.running.assemble import with_borrowed
from memguard.running.echo import EchoFilter
from memguard.running.fast_path import FastPath
from memguard.running.pieces import Piece, tidy
from memguard.running.tasks import Outcome, Task
from memguard.sandbox import descriptors, native
from memguard.sandbox.causes import cause_of, from_exception, located, summary_of
from memguard.sandbox.cursor import DONE
from memguard.store.part import Part
from memguard.tables import files, internals
from memguard.usercode.captured import Look
from memguard.usercode.changes import Change, ChangeWatch, Transition
from memguard.usercode.state import StateTracker

_ROW_FAULTS = (Cause.EXCEPTION, Cause.ROW_TIMEOUT)
_MOST_GIVEN_UP = 2  # each time repeats a task's rows


class Worker(Host):
    def __init__(self, call: MapCall, traits: Traits, policy: Policy, skip_errors: bool) -> None:
        # Stopping a row in the kernel would leave the notebook's objects half changed.
        super().__init__(
            call, watched=not policy.once, stops=not policy.in_kernel, strict=not policy.trusts, traits=traits
        )
        self._policy, self._skip_errors = policy, skip_errors
        unread = traits.ignored + (() if policy.in_kernel else tuple(traits.heavy))
        self._state = traits.state
        self._tokenizers_may_use_threads = "TOKENIZERS_PARALLELISM" not in os.environ
        self._look = Look(read_gpu=traits.on_gpu, skip=unread)
        self._to_set_up = (
            traits.set_up if policy.repeats and not traits.uses_cuda else ()
        )  # the kernel's is done
        self._on_gpu = traits.on_gpu

    def begin(self, cursor: memoryview) -> None:
        super().begin(cursor)
        policy = self._policy
        if not policy.in_kernel:  # and not in probes, which stand for plain datasets
            native.keep_heap()
        look = functools.partial(capture_function, self.call, self._look)
        self._watch = ChangeWatch(look, may_remake=not (policy.once or policy.in_kernel), state=self._state)
        self._changes: list[Change] = []
        self._given_up = self._repeats = 0
        self._aliases = Aliases() if policy.in_order else None  # it takes state to keep an object
        if policy.in_order and not policy.in_kernel:
            self._tracker = StateTracker(self._watch.first.variables)

    def run(self, task: Task, folder: Path) -> Outcome:
        if task.recast is not None:
            return Outcome(
                [_recast(task.recast, task, self.call.splits[task.split], folder)], changes=self._changes
            )
        if self._to_set_up:
            self._set_up(task, folder)
        if self._on_gpu:
            cuda.restart_peaks()
        started = time.perf_counter()
        allowance = Allowance(time.monotonic() + task.seconds, task.batch_seconds)
        pieces: list[Piece] = []
        repeats = self._repeats
        failure = None
        with self.guard(folder) as reached, self._without_echo(task) as echo:
            try:
                whole = self._fast(task, allowance, folder, reached)
                if whole is None:
                    echo.rewind()
                    for piece in self._pieces(task, allowance, folder):
                        pieces.append(piece)  # one by one, so that an error keeps those before it
            except (Exception, KeyboardInterrupt) as error:
                whole, failure = None, located(from_exception(error), self.cursor)
            if cuda.is_spoiled():  # the function may have swallowed that, so none of its rows can be trusted
                spoiled = failure or Failure(Cause.GPU_SPOILED, "met a CUDA error, and did not pass it on")
                return Outcome([], replace(spoiled, cause=Cause.GPU_SPOILED))
            strain = max((use.strain for use in cuda.read_use()), default=None) if self._on_gpu else None
            parts = list(tidy(pieces, folder)) if whole is None else [whole]
            if task.checks is not None:
                return Outcome(parts, failure)
            began = time.perf_counter()
            self._changes = self._changes or self._watch.changes()
        if self._policy.once and not self._policy.in_kernel:
            descriptors.flush_own_files()
        unseen = [Reason(Why.UNSEEN, name) for name in (*self._watch.newly_unseen(), *descriptors.moved())]
        ended, repeated = time.perf_counter(), self._repeats > repeats
        return Outcome(
            parts,
            failure,
            self._changes,
            [*reached, *unseen],
            ended - began,
            ended - started,
            repeated,
            strain,
            self._aliases.changed_column() if self._aliases else None,
        )

    def _set_up(self, task: Task, folder: Path) -> None:
        """One row, whose result is thrown away, so that the watch for state can start after it."""
        with suppress(Exception), redirect_stdout(cast(TextIO, EchoFilter(is_muted=True))):
            self.try_rows(replace(task, only=frozenset([task.start])), folder)
        with self.guard(folder):
            self._watch.changes()
        self._watch.forgive(self._to_set_up)
        self._to_set_up, self.cursor[DONE] = (), 0

    @contextmanager
    def _without_echo(self, task: Task) -> Iterator[EchoFilter]:
        echo = EchoFilter(is_muted=task.checks is not None)
        with nullcontext() if self._policy.in_kernel else redirect_stdout(cast(TextIO, echo)):
            yield echo

    def _fast(self, task: Task, allowance: Allowance, folder: Path, reached: list[Reason]) -> Part | None:
        """Giving it up calls the rows again, so it is only for a function that may be repeated."""
        # In the kernel, a first try's unforeseen changes could not be undone. Only sorting is worth that.
        safe = self._policy.repeats and (not self._policy.in_kernel or task.sort_by is not None)
        if not safe or task.skip or task.only is not None or self._given_up >= _MOST_GIVEN_UP:
            return None
        fast = FastPath(self.call, self.call.splits[task.split], task, self.cursor, folder, allowance)
        if not fast.applies:
            return None
        try:
            part = fast.run()
            self._repeats += fast.repeats_rows
            return part
        except Exception as error:
            skippable = self._skip_errors and not self.call.batched
            if not (isinstance(error, Unusual) or skippable):
                raise
            log.debug("gave up the fast path for rows %d to %d: %r", task.start, task.stop - 1, error)
            if self._policy.in_kernel and (reached or self._watch.changes()):
                raise MemGuardError(
                    "The function changed a variable or a file on rows that had been sorted by length. "
                    "It needs them in order: name a batch_size."
                ) from error
        self._given_up, self._repeats = self._given_up + 1, self._repeats + 1
        self.cursor[DONE] = 0
        return None

    def _pieces(self, task: Task, allowance: Allowance, folder: Path) -> Iterator[Piece]:
        split = self.call.splits[task.split]
        caller = Caller(self.call, split, self.cursor, self._skip_errors, allowance, self._aliases)
        for span in self._spans(task, split):
            part, output = self._piece(caller, task, span, folder)
            if part.stop > part.start:
                yield part, output
            if output.error is not None:
                raise output.error
            if part.stop < span.stop or caller.is_time_to_stop():
                return

    def use_threads(self, threads: int) -> None:
        native.set_threads(threads)
        if threads > 1 and self._tokenizers_may_use_threads:
            del os.environ["TOKENIZERS_PARALLELISM"]

    def try_rows(self, task: Task, folder: Path) -> None:
        """Call the function on one batch, only to see whether it fails."""
        allowance = Allowance(batch_seconds=task.batch_seconds)
        caller = Caller(self.call, self.call.splits[task.split], self.cursor, allowance=allowance)
        rows = sorted(task.only or ())
        with self.guard(folder):
            output = caller.run(rows, len(rows), folder, self.call.arguments.get("features"))
        if output.file is not None:
            output.dataset = None
            output.file.unlink()

    def pack_state(self, file: Path) -> Transition:
        """Returns the digests that the changed variables had, and should have once `file` is applied."""
        labels = [change.label for change in self._watch.changes()]
        self._tracker.pack(labels, file)
        first, latest = self._watch.first, self._watch.latest
        own = [
            label for label in labels if label in first.digests and not first.variables[label].is_generator
        ]
        return Transition(
            {label: first.digests[label] for label in own},
            {label: latest.digests.get(label, "gone") for label in labels},
        )

    def rehearse_state(self, file: Path) -> Transition:
        """In a fresh fork: what applying `file` would make of the kernel's variables."""
        self._tracker.apply(file)
        return Transition(self._watch.first.digests, capture_function(self.call, self._look).digests)

    def _spans(self, task: Task, split: Split) -> list[range]:
        """The rows of each Dataset.map call. Its first write fixes the types of all that follow."""
        step = task.rows
        if (task.features is None and self.call.kind == "map") or (task.skip and self.call.batched):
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
        return pa.array(split.places(rows[0], rows[-1] + 1)[np.subtract(rows, rows[0])], pa.uint64())

    def _piece(self, caller: Caller, task: Task, span: range, folder: Path) -> Piece:
        split = self.call.splits[task.split]
        rows: Sequence[int] = span
        if task.skip or task.only is not None:
            rows = [row for row in span if row not in task.skip and (task.only is None or row in task.only)]
        try:
            output = caller.run_while_possible(rows, task.window, folder, task.features)
        except Exception as error:
            output = Output(error=error)
        if (
            output.error is not None
            and self._skips_whole_calls(split)
            and cause_of(output.error) in _ROW_FAULTS
        ):
            output = Output(len(rows), failed=dict.fromkeys(rows, summary_of(output.error)))
        stop = span.stop if output.done == len(rows) else rows[output.done]
        skipped = {
            row: reason for row, reason in task.skip.items() if span.start <= row < stop
        } | output.failed
        part = Part(span.start, stop, task.window, returned_none=output.returned_none, widened=task.unpinned)
        part = replace(part, skipped=skipped)
        if output.kept:
            indices = self.stored_rows(split, output.kept)
            output.file = files.write([pa.table({"indices": indices})], files.INDEX_SCHEMA, folder)
            return replace(part, rows=len(indices), file=output.file), output
        if output.dataset is not None:
            count = len(output.dataset) - len(output.stand_ins)
            return replace(part, rows=count, file=output.file, features=output.dataset.features), output
        return part, output


def _recast(part: Part, task: Task, split: Split, folder: Path) -> Part:
    assert part.file is not None and task.features is not None
    whole = with_borrowed([part], split).table.to_batches() if part.borrowed else None
    stored = (
        files.read_batches(part.file)
        if whole is None
        else (pa.Table.from_batches([batch]) for batch in whole)
    )
    tables = files.recast(stored, task.features)
    file = files.write(tables, task.features.arrow_schema, folder)
    return replace(part, file=file, size=file.stat().st_size, features=task.features, borrowed=())
