"""Answer a worker's requests. They are the same in a child, in the kernel and on Ray."""

from __future__ import annotations

import functools
import math
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.core.arrow import files, internals
from memguard.core.guard.guard import acknowledge
from memguard.core.log import log
from memguard.core.machine import cuda, memory
from memguard.core.process import audit_hook, native, seal, transcript
from memguard.core.process.cursor import DONE, START
from memguard.core.process.failure import Cause, Failure, cause_of, from_exception, located, summary_of
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.transcript import Said
from memguard.core.store.chunk import Chunk
from memguard.mapping.call.fast import Unusual
from memguard.mapping.call.invoke import TaskLimits, WritePoints
from memguard.mapping.call.map_call import MapCall, Split, StreamTerms
from memguard.mapping.call.plain import Caller, Output
from memguard.mapping.function import callbacks, tokenizer_settings
from memguard.mapping.function.changes import ChangeWatch, SetUp, Undo
from memguard.mapping.function.digest import capture_function
from memguard.mapping.function.host import Host, as_sent_by_datasets
from memguard.mapping.function.notebook_objects import NotebookObjects
from memguard.mapping.function.policy import Policy, Traits
from memguard.mapping.function.reads import Reads
from memguard.mapping.function.variables import Look
from memguard.mapping.run.fast_path import FastPath
from memguard.mapping.run.pieces import Piece, as_chunks
from memguard.mapping.run.reuse import size_of
from memguard.mapping.run.tasks import Conversion, Outcome, Task

_ROW_FAULTS = (Cause.EXCEPTION, Cause.ROW_TIMEOUT)
_MOST_GIVEN_UP = 2  # each time repeats a task's rows
_WORTH_TRIMMING = 16 * 2**20


class Worker(Host):
    """Computes tasks, wherever its engine has put it."""

    def __init__(
        self, call: MapCall, traits: Traits, policy: Policy, skip_errors: bool, folders: Collection[Path]
    ) -> None:
        unreached = callbacks.unreached(traits.reached) if policy.is_pure else ()
        super().__init__(call, folders=folders, strict=not policy.named_workers, unreached=unreached)
        self._policy, self._skip_errors, self._on_gpu = policy, skip_errors, traits.on_gpu
        self._look = Look(read_gpu=traits.on_gpu, skip=traits.heavy)
        # With num_proc or an engine, plain datasets too would set a model up in each process.
        self._may_set_up = traits.has_processes and not policy.in_kernel
        self._stands_for_the_kernel = not (traits.has_processes or policy.in_kernel)
        self._is_a_copy = False
        self.on_tick: Callable[[], None] | None = None  # in the kernel, to be called between rows

    def __getstate__(self) -> dict[str, Any]:
        if self._policy.in_plain_processes:  # as datasets would send it, and no more
            return {**vars(self), "_is_a_copy": True}
        return super().__getstate__()

    def begin(self, cursor: memoryview) -> None:
        policy = self._policy
        if policy.in_plain_processes and not self._is_a_copy:
            self.call = as_sent_by_datasets(self.call)
        super().begin(cursor)
        self._began_with: int | None = None
        if policy.is_pure and not policy.in_kernel:
            native.release_arena_top()
            native.keep_heap()  # not in probes, which stand for plain datasets
            memory.reset_peak()
            self._began_with = memory.resident(os.getpid())
        self._watch: ChangeWatch | None = None
        self._set_up: SetUp | None = None
        if policy.is_pure or policy.resumes or policy.named_workers:
            self._watch = ChangeWatch(functools.partial(capture_function, self.call, self._look))
            self._set_up = SetUp(self.call, self._look, self._watch.latest) if self._may_set_up else None
        # Only a fork has the notebook's objects, and only without `num_proc` would a change reach them.
        is_a_fork = self._stands_for_the_kernel and self._from_kernel is None
        self._notebook = NotebookObjects() if policy.is_pure and is_a_fork else None
        self._undo = Undo(self.call) if policy.is_pure and policy.in_kernel else None
        self._given_up = self._repeats = 0

    def go_on_with(self, splits: tuple[Split, ...], stream: StreamTerms | None) -> None:
        """Takes the next segment of a stream."""
        self.call = replace(self.call, splits=splits, stream=stream)

    def run(self, task: Task, folder: Path) -> Outcome:
        """Computes a task's rows, writes them to `folder`, and then looks for state."""
        return self._compute(task, folder, looks_for_state=True)

    def recompute(self, task: Task, folder: Path) -> Outcome:
        """Computes rows only to compare them. State then matters only in the kernel, where it has to be undone."""
        return self._compute(task, folder, looks_for_state=self._undo is not None)

    def convert(self, task: Conversion, folder: Path) -> Outcome:
        """Writes a chunk again in the task's column types."""
        chunk, features = task.chunk, task.features
        assert chunk.file is not None and features is not None
        file = files.write(
            files.recast(files.read_batches(chunk.file), features), features.arrow_schema, folder
        )
        return Outcome([replace(chunk, file=file, size=file.stat().st_size, features=features)])

    def try_rows(self, task: Task, folder: Path) -> None:
        """Calls the function on one batch, only to see whether it fails."""
        allowance = TaskLimits(batch_seconds=task.batch_seconds)
        caller = Caller(self.call, self.call.splits[task.split], self.cursor, allowance=allowance)
        rows = task.rows_to_call(range(task.start, task.stop))
        with self._trial():
            output = caller.run(rows, len(rows), folder, self.call.arguments.get("features"))
        if output.file is not None:
            output.dataset = None
            output.file.unlink()

    def _compute(self, task: Task, folder: Path, *, looks_for_state: bool) -> Outcome:
        if self._on_gpu:
            cuda.restart_peaks()
        started = time.perf_counter()
        outcome = self._tuned(task, folder) if self._policy.is_pure else self._as_written(task, folder)
        if cuda.is_spoiled():  # the function may have swallowed that, so none of its rows can be trusted
            spoiled = outcome.failure or Failure(
                Cause.GPU_SPOILED, "met a CUDA error, and did not pass it on"
            )
            return Outcome([], replace(spoiled, cause=Cause.GPU_SPOILED))
        strain = max((use.strain for use in cuda.read_use()), default=None) if self._on_gpu else None
        began = time.perf_counter()
        state = self._state() if looks_for_state else ()
        if state and self._undo is not None:
            self._undo.restore()
        ended = time.perf_counter()
        return replace(
            outcome,
            state=state,
            check_seconds=ended - began,
            seconds=ended - started,
            peak=0 if self._began_with is None else max(memory.own_peak() - self._began_with, 0),
            gpu_strain=strain,
        )

    def _state(self) -> tuple[str, ...]:
        if self._watch is None:
            return ()
        changes = self._watch.changes()
        if changes and self._set_up is not None:
            self._watch.forgive(self._set_up.among(changes))
            changes, self._set_up = self._watch.changes(), None
        if self._notebook is not None and not changes:
            return self._notebook.changed()
        return tuple(dict.fromkeys(changes.values()))

    def _tuned(self, task: Task, folder: Path) -> Outcome:
        allowance, repeats = TaskLimits(time.monotonic() + task.seconds, task.batch_seconds), self._repeats
        self._fullness = 1.0
        with self._trial() as said, ExitStack() as also:
            if self._notebook is not None:  # and so the notebook's tokenizers too
                also.enter_context(tokenizer_settings.recording(said, task.start))
            try:
                chunks, failure = self._fast(task, allowance, folder), None
            except (Exception, KeyboardInterrupt) as error:
                chunks, failure = [], located(from_exception(error), self.cursor)
            if not chunks and failure is None:
                said.clear()
                chunks, failure = self._through_map(task, allowance, folder)
        is_heavy = sum(chunk.size for chunk in chunks) > _WORTH_TRIMMING
        if is_heavy and task.features is None and not self._policy.in_kernel:
            native.trim_heap()  # finding the types takes Arrow's memory, which the later batches would not reuse
        return Outcome(chunks, failure, said=said, repeated=self._repeats > repeats, fullness=self._fullness)

    @contextmanager
    def _trial(self) -> Iterator[list[Said]]:
        """Surrounds rows that may be called again. In the kernel, one that is stopped must leave no change behind."""
        try:
            with self.guard(), transcript.recording(lambda: self.cursor[START], self._other_threads) as said:
                yield said
        except BaseException:
            if self._undo is not None:
                self._undo.restore()
            raise

    def _as_written(self, task: Task, folder: Path) -> Outcome:
        resumes = self._policy.resumes
        until = time.monotonic() + task.seconds if resumes else math.inf
        points = WritePoints(task.room, until, lambda: bool(self._state()), self.on_tick)
        allowance = TaskLimits(batch_seconds=task.batch_seconds, write_points=points, heard=task.heard)
        effects: dict[Reason, None] = {}
        read = Reads(self.cursor, self._folders, self._other_threads)
        with ExitStack() as watches:
            if resumes:
                effects = watches.enter_context(
                    audit_hook.watching(self._folders, self._other_threads, stops=False)
                )
                watches.enter_context(read.watching())
            chunks, failure = self._through_map(task, allowance, folder)
        if self._policy.named_workers and seal.in_child:
            seal.flush_own_files()
        wrote = {each.subject: size_of(each.subject) for each in effects if each.why is Why.FILE}
        return Outcome(
            [
                replace(each, wrote=wrote, read=dict.fromkeys(read.names(each.stop, each.skipped), ""))
                for each in chunks
            ],
            failure,
            effect=next((each for each in effects if each.why not in (Why.FILE, Why.NETWORK)), None),
            wrote_early=points.ran_short,
        )

    def _through_map(
        self, task: Task, allowance: TaskLimits, folder: Path
    ) -> tuple[list[Chunk], Failure | None]:
        pieces: list[Piece] = []
        failure = None
        try:
            for piece in self._pieces(task, allowance, folder):
                pieces.append(piece)  # one by one, so that an error keeps those before it
        except (Exception, KeyboardInterrupt) as error:
            acknowledge(error)
            failure = located(from_exception(error), self.cursor)
        return list(as_chunks(pieces, folder)), failure

    def _fast(self, task: Task, allowance: TaskLimits, folder: Path) -> list[Chunk]:
        """Returns no chunk where the fast path gives up, and the rows have to be called again."""
        if not task.calls_every_row or self._given_up >= _MOST_GIVEN_UP:
            return []
        fast = FastPath(self.call, self.call.splits[task.split], task, self.cursor, folder, allowance)
        if not fast.applies:
            return []
        try:
            chunk = fast.run()
            self._repeats += fast.repeats_rows
            self._fullness = fast.fullness
            return [chunk]
        except Exception as error:
            skippable = self._skip_errors and not self.call.batched
            if not (isinstance(error, Unusual) or skippable):
                raise
            log.debug("gave up the fast path for rows %d to %d: %r", task.start, task.stop - 1, error)
        self._given_up, self._repeats = self._given_up + 1, self._repeats + 1
        self.cursor[DONE] = 0
        return []

    def _pieces(self, task: Task, allowance: TaskLimits, folder: Path) -> Iterator[Piece]:
        split = self.call.splits[task.split]
        caller = Caller(self.call, split, self.cursor, self._skip_errors, allowance)
        for span in self._spans(task, split):
            chunk, output = self._piece(caller, task, span, folder)
            if chunk.stop > chunk.start:
                yield chunk, output
            if output.error is not None:
                raise output.error
            if chunk.stop < span.stop or caller.is_time_to_stop():
                return

    def _spans(self, task: Task, split: Split) -> list[range]:
        """Returns the rows of each Dataset.map call. Its first write fixes the types of all that follow."""
        step = task.rows
        if (task.features is None and self.call.kind == "map") or (task.skip and self.call.batched):
            step = task.batch_size
        if self._skips_whole_calls(split):
            step = task.batch_size if self.call.batched else 1
        return [range(start, min(start + step, task.stop)) for start in range(task.start, task.stop, step)]

    def _skips_whole_calls(self, split: Split) -> bool:
        """Returns whether each call stands alone, so that a failure outside the function costs no other row."""
        decodes_first = (
            self.call.kind == "filter" or self.call.columns("input_columns") or split.dataset.format["type"]
        )
        may_fail_early = decodes_first and (
            split.dataset.format["type"] == "custom" or internals.has_media(split.dataset)
        )
        return self._skip_errors and not self._policy.is_pure and bool(self.call.batched or may_fail_early)

    def stored_rows(self, split: Split, rows: Sequence[int]) -> pa.Array:
        """Returns where these rows lie in the dataset's files."""
        return pa.array(split.places(rows[0], rows[-1] + 1)[np.subtract(rows, rows[0])], pa.uint64())

    def _piece(self, caller: Caller, task: Task, span: range, folder: Path) -> Piece:
        split = self.call.splits[task.split]
        rows = task.rows_to_call(span)
        try:
            output = caller.run_while_possible(rows, task.batch_size, folder, task.features)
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
        chunk = Chunk(
            span.start, stop, task.batch_size, returned_none=output.returned_none, widened=task.infers_types
        )
        chunk = replace(chunk, skipped=skipped)
        if output.kept:
            indices = self.stored_rows(split, output.kept)
            output.file = files.write([pa.table({"indices": indices})], files.INDEX_SCHEMA, folder)
            return replace(chunk, rows=len(indices), file=output.file), output
        if output.dataset is not None:
            count = len(output.dataset) - len(output.stand_ins)
            return replace(chunk, rows=count, file=output.file, features=output.dataset.features), output
        return chunk, output
