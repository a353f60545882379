"""Compute a few rows again, after another history or in another batch, and compare.

State that no inspection can see still shows in the output, and so does a rare dependence on the batch.
"""

from __future__ import annotations

import collections
import itertools
import random
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.core.arrow import files
from memguard.core.arrow.edge_case_rows import unusual_rows
from memguard.core.log import log
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.workers import Reply, Workers, request
from memguard.core.store.chunk import Chunk, kept_places, table_of
from memguard.mapping.call.compare import Dependence, compare_tables
from memguard.mapping.run import reuse
from memguard.mapping.run.context import LESS_PADDING, Context, Restart
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.tasks import Outcome, Task
from memguard.mapping.run.worker import Worker

_SHARE = 0.005  # of the work: once up front, since an early difference wastes least, and once as it goes
_FIRST_SECONDS, _MOST_FIRST_SECONDS = 0.03, 30.0  # what is granted up front, at least and at most
_MOST_GRANTS = 5  # more splits than this share the least, since they share the function
_CHECK_SECONDS = 0.003  # of rows in one check, at least: about what sending it costs
_UNUSUAL_ROWS = 3  # of one chunk
_MOST_WAITING = 8  # checks; those of older chunks give way
_RECHECKED_CHUNKS = 3  # of a stored run: its first, its last and one between


class Auditor:
    """Chooses the checks for one split, within a budget of seconds, and judges them."""

    def __init__(self, context: Context, number: int, done_rows: DoneRows) -> None:
        self._context, self._number, self._done_rows, self._split = (
            context,
            number,
            done_rows,
            done_rows.split,
        )
        work = (context.pace.seconds_per_row or 0) * (self._split.rows - done_rows.done)
        first = _FIRST_SECONDS * min(_MOST_GRANTS / len(context.call.splits), 1)
        if context.call.stream is not None and context.audit_seconds > _MOST_GRANTS * _FIRST_SECONDS:
            first = 0  # its segments are one job
        self._credit = self._first_credit = min(first + _SHARE * work, _MOST_FIRST_SECONDS)
        self._waiting: collections.deque[tuple[Task, Any]] = collections.deque(maxlen=_MOST_WAITING)
        self._closing: list[tuple[Task, Any]] = []
        self._makers: set[Any] = set()
        self._regrouped: set[str] = set()
        self._random = random.Random(0)

    def note(self, task: Task, chunks: list[Chunk], reply: Reply[Outcome]) -> None:
        context = self._context
        if len(self._makers) == 1 and reply.worker not in self._makers:
            self._keep_for_the_end(chunks[0], [chunks[0].start], reply)
        self._makers.add(reply.worker)
        self._credit += _SHARE * reply.seconds
        regrouped = [
            chunk.name
            for chunk in chunks
            if context.call.batched and (task.sort_by or not reuse.is_as_written(chunk, self._split))
        ]
        self._regrouped.update(regrouped)
        context.is_serial &= context.pace.workers == len(self._makers) == 1
        if not context.policy.is_pure or (context.is_serial and not regrouped):
            return
        if chunks[-1].stop == self._split.rows and self._lines_up(chunks[-1]):
            self._keep_for_the_end(chunks[-1], [*self._unusual(chunks[-1]), chunks[-1].stop - 1], reply)
        chunk = self._random.choice(chunks)
        seconds = max(_SHARE * reply.seconds, _CHECK_SECONDS)
        rows = max(int(task.rows * seconds / max(reply.seconds, seconds)), 1)
        starts = [(self._random.randrange(chunk.start, chunk.stop), rows)]
        if self._credit > 0 and self._lines_up(chunk):
            starts += [(row, 1) for row in self._unusual(chunk)]
        checks = {(check.start, check.stop): check for at in starts if (check := self._check(chunk, *at))}
        self._waiting.extendleft((check, reply.worker) for check in reversed(checks.values()))

    def _keep_for_the_end(self, chunk: Chunk, rows: list[int], reply: Reply[Outcome]) -> None:
        """History shows most in a later worker's first row, which had none, and in the last rows of all."""
        row_seconds, allowed = reply.seconds / reply.ticket.rows, self._first_credit / 2
        checks = {(c.start, c.stop): c for row in rows if (c := self._check(chunk, row, 1))}
        for check in checks.values():
            if (allowed := allowed - check.rows * row_seconds) > 0:
                self._closing.append((check, reply.worker))

    def next_check(self, idle_worker: Any, *, last: bool) -> tuple[Task, Any] | None:
        """With its chunk's maker. One of another worker's comes first; `last` takes any."""
        if not self._context.policy.is_pure:
            return None
        for entry in self._waiting:
            urgent = entry[0].strikes > 0
            due = last or self._context.pace.workers == 1 or entry[1] is not idle_worker
            if urgent or (due and self._credit > 0):
                self._waiting.remove(entry)
                return entry
        return self._closing.pop() if last and self._closing else None

    def judge(self, reply: Reply[Outcome]) -> None:
        task, context = reply.ticket, self._context
        self._credit -= reply.seconds
        context.audit_seconds += reply.seconds
        if not self._differs(reply):
            return
        if whole := self._as_made(task):
            self._waiting.appendleft((whole, None))
            return
        where = self._split.describe(task.start, task.stop)
        how = "in another batch" if task.checks.name in self._regrouped else "later in the run"
        found = f"{where} came out differently when computed again {how}"
        context.change(f"{found}, so every row was done again, in order and in the batches as written.")
        notice = f"{found[0].upper()}{found[1:]}. Starting again, in order and as written."
        raise Restart(context.traits.with_reason(Reason(Why.NONDETERMINISTIC)), notice, afresh=True)

    def stored_rows_agree(self, workers: Workers) -> bool:
        """Whether a few rows of an earlier run still come out the same. Files and settings may have changed."""
        chunks = sorted(
            [*self._done_rows.resumed_chunks(), *self._done_rows.retried], key=lambda chunk: chunk.start
        )
        for at in np.unique(np.linspace(0, len(chunks) - 1, min(len(chunks), _RECHECKED_CHUNKS)).astype(int)):
            good = (row for row in range(chunks[at].start, chunks[at].stop) if row not in chunks[at].skipped)
            rows = [
                *itertools.islice(good, 1),
                *(self._unusual(chunks[at]) if self._lines_up(chunks[at]) else ()),
            ]
            checks = {(c.start, c.stop): c for row in rows if (c := self._check(chunks[at], row, 1))}
            for check in checks.values():
                if self._differs_now(check, workers) and (
                    not (whole := self._as_made(check)) or self._differs_now(whole, workers)
                ):
                    return False
        return True

    def _differs_now(self, check: Task, workers: Workers) -> bool:
        reply = workers.call(request(Worker.run, check, self._done_rows.attempt.scratch))
        if isinstance(reply.value, Failure) and (reason := reply.value.reason):
            raise Restart(self._context.traits.with_reason(reason), "")
        return self._differs(replace(reply, ticket=check))

    def _lines_up(self, chunk: Chunk) -> bool:
        """Whether it is known which of its rows came from which."""
        call = self._context.call
        counts = chunk.has_a_row_for_each and (
            not call.batched or self._context.schedule.estimates.keeps_rows
        )
        return call.kind == "filter" or counts

    def _unusual(self, chunk: Chunk) -> list[int]:
        """Rare state shows in rare outputs."""
        if chunk.file is None:
            return []
        rows = np.delete(np.arange(chunk.start, chunk.stop), [row - chunk.start for row in chunk.skipped])
        if self._context.call.kind == "filter":
            kept = np.isin(
                self._split.places(chunk.start, chunk.stop)[rows - chunk.start], kept_places(chunk)
            )
            rare = rows[kept] if kept.mean() < 0.5 else rows[~kept]
            return [int(rare[self._random.randrange(len(rare))])] if len(rare) else []
        table = table_of(chunk)
        new = [name for name in table.column_names if name not in self._split.features]
        return [int(rows[at]) for at in unusual_rows(table.select(new or table.column_names), _UNUSUAL_ROWS)]

    def _check(self, chunk: Chunk, row: int, rows: int) -> Task | None:
        """A task for about `rows` rows from `row`, or for the batch that it has to be."""
        context = self._context
        if chunk.returned_none or len(chunk.skipped) == chunk.stop - chunk.start:
            return None
        start = row if self._lines_up(chunk) else chunk.start
        if context.call.batched and context.schedule.dependence not in (Dependence.NONE, Dependence.PADDING):
            start, rows = start - (start - chunk.start) % chunk.batch_size, chunk.batch_size
        batch_size = chunk.batch_size
        if (
            chunk.name in self._regrouped and not context.recovers
        ):  # first rows, each made in a batch of its own
            start, rows, batch_size = max(min(start, chunk.stop - 2), chunk.start), 2, 2
        stop = min(start + min(rows, batch_size), chunk.stop)
        skip = {row: reason for row, reason in chunk.skipped.items() if start <= row < stop}
        check = Task(self._number, start, stop, batch_size, chunk.features, skip, checks=chunk)
        return check if len(skip) < check.rows else None

    def _as_made(self, check: Task) -> Task | None:
        """A kept batch may matter to its rows. Only the whole of it can show that their history does."""
        chunk = check.checks
        assert chunk is not None
        if not self._context.call.batched or chunk.name in self._regrouped:
            return None
        start = check.start - (check.start - chunk.start) % chunk.batch_size
        stop = min(start + chunk.batch_size, chunk.stop)
        skip = {row: reason for row, reason in chunk.skipped.items() if start <= row < stop}
        is_whole = (start, stop) == (check.start, check.stop)
        return None if is_whole else replace(check, start=start, stop=stop, skip=skip, strikes=1)

    def _differs(self, reply: Reply[Outcome]) -> bool:
        task, outcome = reply.ticket, reply.value
        chunk: Chunk = task.checks
        failure = outcome if isinstance(outcome, Failure) else outcome.failure
        again = [] if isinstance(outcome, Failure) else outcome.chunks
        try:
            if failure is not None and failure.cause is Cause.INTERRUPT:
                raise failure.exception("")
            if chunk not in self._done_rows.chunks and chunk not in self._done_rows.retried:
                return False
            if failure is not None:  # a shortage or a kill says nothing of the row
                return failure.cause in (Cause.EXCEPTION, Cause.REFUSED, Cause.NOT_PURE)
            if not isinstance(outcome, Failure) and outcome.state:
                return True
            differs = not self._is_same(task, chunk, again)
        finally:
            for made in again:
                if made.file is not None:
                    with suppress(PermissionError):  # Windows, while it is still mapped
                        made.file.unlink()
        log.debug("checked rows %d to %d: %s", task.start, task.stop - 1, "differ" if differs else "the same")
        self._context.audited_rows += 0 if differs else task.rows
        return differs

    def _is_same(self, task: Task, chunk: Chunk, again: list[Chunk]) -> bool:
        if any(made.skipped.keys() - task.skip.keys() for made in again):
            return False
        if self._context.call.kind == "filter":
            called = np.setdiff1d(np.arange(task.start, task.stop), list(task.skip)) - task.start
            places = self._split.places(task.start, task.stop)[called]
            now = np.isin(places, [index for made in again for index in kept_places(made)])
            repeated = len(np.unique(self._split.places(chunk.start, chunk.stop))) < chunk.stop - chunk.start
            return repeated or bool((np.isin(places, kept_places(chunk)) == now).all())
        stored = [] if chunk.file is None else [table_of(chunk)]
        tables = [table for made in again if made.file is not None for table in files.read_batches(made.file)]
        if not stored or not tables:
            return not tables and not self._lines_up(chunk)
        count, first = (
            sum(map(len, tables)),
            task.start - chunk.start - sum(row < task.start for row in chunk.skipped),
        )
        if self._lines_up(chunk) and count != task.rows - len(task.skip):
            return False
        now_table = pa.concat_tables(tables).select(stored[0].column_names)
        found, _ = compare_tables(
            [stored[0].slice(first, count)], [now_table], self._context.traits.rounding, stored
        )
        schedule = self._context.schedule
        if (
            found is Dependence.PADDING
            and chunk.name in self._regrouped
            and chunk.batch_size < schedule.batch_size
        ):
            self._context.change(LESS_PADDING, warn=True)  # which the probes' few rows did not show
            return True
        return found is Dependence.NONE or found is schedule.dependence is Dependence.PADDING
