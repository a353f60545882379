"""Choose which rows to compute again, after another history or in another batch, and act on a difference.

State that no inspection can see still shows in the output, and so does a rare dependence on the batch. While several
workers run, or rows are regrouped, about 1% of the time goes to such checks.
"""

from __future__ import annotations

import collections
import itertools
import random
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.core.arrow.edge_case_rows import unusual_rows
from memguard.core.log import log
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.workers import Reply, Workers
from memguard.core.store.chunk import Chunk, kept_places, table_of
from memguard.mapping.call.compare import Dependence
from memguard.mapping.run import reuse
from memguard.mapping.run.context import LESS_PADDING, Context, Restart
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.recheck import StoredRows, compare_outcome, recheck
from memguard.mapping.run.tasks import Check, Outcome, Task

_SHARE = 0.005  # of the work: once up front, since an early difference wastes least, and once as it goes
_FIRST_SECONDS, _MOST_FIRST_SECONDS = 0.03, 30.0  # what is granted up front, at least and at most
_MOST_GRANTS = 5  # more splits than this share the least, since they share the function
_CHECK_SECONDS = 0.003  # of rows in one check, at least: about what sending it costs
_UNUSUAL_ROWS = 3  # of one chunk
_MOST_WAITING = 8  # checks; those of older chunks give way
_RECHECKED_CHUNKS = 3  # of a stored run: its first, its last and one between

Waiting = tuple[Check, Any]  # with the worker that made its chunk


class Auditor:
    """Chooses the checks for one split, within a budget of seconds, and judges them."""

    def __init__(self, context: Context, number: int, done_rows: DoneRows) -> None:
        self._context, self._number = context, number
        self._done_rows, self._split = done_rows, done_rows.split
        work = (context.pace.seconds_per_row or 0) * (self._split.rows - done_rows.done)
        first = _FIRST_SECONDS * min(_MOST_GRANTS / len(context.call.splits), 1)
        if context.call.stream is not None and context.audit_seconds > _MOST_GRANTS * _FIRST_SECONDS:
            first = 0  # its segments are one job
        self._credit = self._first_credit = min(first + _SHARE * work, _MOST_FIRST_SECONDS)
        self._waiting: collections.deque[Waiting] = collections.deque(maxlen=_MOST_WAITING)
        self._for_the_end: list[Waiting] = []
        self._makers: set[Any] = set()
        self._regrouped: set[str] = set()  # the names of chunks that were not made in the call's own batches
        self._random = random.Random(0)

    def note(self, task: Task, chunks: list[Chunk], reply: Reply[Outcome]) -> None:
        """Queues checks for new chunks: some rows at random, and those with unusual outputs."""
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
        count = max(int(task.rows * seconds / max(reply.seconds, seconds)), 1)
        if task.sort_by and context.pace.gpu.most and (sizes := context.planned.profile.sizes):
            # A check is not sorted, so each of its rows may be padded to the longest of all.
            count = min(count, max(int(task.batch_size * sizes.mean / max(sizes.longest, 1)), 1))
        spans = [(self._random.randrange(chunk.start, chunk.stop), count)]
        if self._credit > 0:
            spans += [(row, 1) for row in self._unusual(chunk)]
        self._waiting.extendleft((check, reply.worker) for check in reversed(self._checks(chunk, spans)))

    def _keep_for_the_end(self, chunk: Chunk, rows: list[int], reply: Reply[Outcome]) -> None:
        """Queues checks for when all rows are done.

        History shows most in a later worker's first row, which had none, and in the last rows of all.
        """
        row_seconds, allowed = reply.seconds / reply.ticket.rows, self._first_credit / 2
        for check in self._checks(chunk, [(row, 1) for row in rows]):
            allowed -= check.rows * row_seconds
            if allowed > 0:
                self._for_the_end.append((check, reply.worker))

    def next_check(self, idle_worker: Any, *, last: bool) -> Waiting | None:
        """Returns a check of another worker's chunk, if one is due. With `last`, any will do."""
        if not self._context.policy.is_pure:
            return None
        for check, maker in self._waiting:
            is_due = last or self._context.pace.workers == 1 or maker is not idle_worker
            if check.is_urgent or (is_due and self._credit > 0):
                self._waiting.remove((check, maker))
                return check, maker
        return self._for_the_end.pop() if last and self._for_the_end else None

    def judge(self, check: Check, reply: Reply[Outcome]) -> None:
        """Raises `Restart` if the rows came out differently, and would in the very batch that made them."""
        context = self._context
        self._credit -= reply.seconds
        context.audit_seconds += reply.seconds
        is_kept = check.chunk in self._done_rows.chunks
        stored = self._stored(check) if is_kept else StoredRows(check.start, check.stop, None, False)
        found = compare_outcome(context.call, check, stored, context.traits.rounding, reply.value)
        _raise_if_interrupted(found)
        if not is_kept or not self._differs(check, found):
            return
        if whole := self._whole_batch(check):
            self._waiting.appendleft((whole, None))
            return
        where = self._split.describe(check.start, check.stop)
        how = "in another batch" if check.chunk.name in self._regrouped else "later in the run"
        text = f"{where} came out differently when computed again {how}"
        context.change(f"{text}, so every row was done again, in order and in the batches as written.")
        notice = f"{text[0].upper()}{text[1:]}. Starting again, in order and as written."
        raise Restart(context.traits.with_reason(Reason(Why.NONDETERMINISTIC)), notice, afresh=True)

    def stored_rows_agree(self, workers: Workers) -> bool:
        """Returns whether a few rows of an earlier run still come out the same. Files may have changed since."""
        chunks = [*self._done_rows.resumed_chunks(), *self._done_rows.retried]
        chunks.sort(key=lambda chunk: chunk.start)
        chosen = np.linspace(0, len(chunks) - 1, min(len(chunks), _RECHECKED_CHUNKS)).astype(int)
        for chunk in (chunks[at] for at in np.unique(chosen)):
            good = (row for row in range(chunk.start, chunk.stop) if row not in chunk.skipped)
            rows = [*itertools.islice(good, 1), *self._unusual(chunk)]
            if any(
                self._differs_now(check, workers) for check in self._checks(chunk, [(row, 1) for row in rows])
            ):
                return False
        return True

    def _differs_now(self, check: Check, workers: Workers) -> bool:
        context, folder = self._context, self._done_rows.attempt.scratch
        found = recheck(context.call, check, self._stored(check), context.traits.rounding, workers, folder)
        if isinstance(found, Failure) and found.reason is not None:
            raise Restart(context.traits.with_reason(found.reason), "")
        _raise_if_interrupted(found)
        if not self._differs(check, found):
            return False
        whole = self._whole_batch(check)
        return whole is None or self._differs_now(whole, workers)

    def _differs(self, check: Check, found: Dependence | Failure) -> bool:
        if isinstance(found, Failure):  # a shortage or a kill says nothing of the row
            return found.cause in (Cause.EXCEPTION, Cause.REFUSED, Cause.NOT_PURE)
        context, chunk = self._context, check.chunk
        differs = found is Dependence.OTHER
        if found is Dependence.PADDING:
            if chunk.name in self._regrouped and chunk.batch_size < context.schedule.batch_size:
                context.change(LESS_PADDING, warn=True)  # which the probes' few rows did not show
            else:
                differs = context.schedule.dependence is not Dependence.PADDING
        log.debug(
            "checked rows %d to %d: %s", check.start, check.stop - 1, "differ" if differs else "the same"
        )
        context.audited_rows += 0 if differs else check.rows
        return differs

    def _stored(self, check: Check) -> StoredRows:
        return StoredRows.of(check.chunk, lines_up=self._lines_up(check.chunk))

    def _lines_up(self, chunk: Chunk) -> bool:
        """Returns whether it is known which of its rows came from which."""
        call, estimates = self._context.call, self._context.schedule.estimates
        return call.kind == "filter" or (
            chunk.has_a_row_for_each and (not call.batched or estimates.keeps_rows)
        )

    def _unusual(self, chunk: Chunk) -> list[int]:
        """Returns the rows with rare outputs, since rare state shows there."""
        if chunk.file is None or not self._lines_up(chunk):
            return []
        rows = np.delete(np.arange(chunk.start, chunk.stop), [row - chunk.start for row in chunk.skipped])
        if self._context.call.kind == "filter":
            places = self._split.places(chunk.start, chunk.stop)[rows - chunk.start]
            kept = np.isin(places, kept_places(chunk))
            rare = rows[kept] if kept.mean() < 0.5 else rows[~kept]
            return [int(rare[self._random.randrange(len(rare))])] if len(rare) else []
        table = table_of(chunk)
        new = [name for name in table.column_names if name not in self._split.features]
        return [int(rows[at]) for at in unusual_rows(table.select(new or table.column_names), _UNUSUAL_ROWS)]

    def _checks(self, chunk: Chunk, spans: Iterable[tuple[int, int]]) -> list[Check]:
        """Returns a check for each first row and count, or for the batch that it has to be. None comes twice."""
        if chunk.returned_none:
            return []
        context, found = self._context, {}
        may_stand_alone = context.schedule.dependence in (Dependence.NONE, Dependence.PADDING)
        for row, count in spans:
            start = row if self._lines_up(chunk) else chunk.start
            if context.call.batched and not may_stand_alone:
                start, count = start - (start - chunk.start) % chunk.batch_size, chunk.batch_size
            check = self._check(chunk, start, min(count, chunk.batch_size))
            if len(check.skip) < check.rows:
                found[check.start, check.stop] = check
        return list(found.values())

    def _check(self, chunk: Chunk, start: int, count: int) -> Check:
        stop = min(start + count, chunk.stop)
        skip = {row: reason for row, reason in chunk.skipped.items() if start <= row < stop}
        return Check(self._number, start, stop, chunk.batch_size, chunk.features, skip, chunk=chunk)

    def _whole_batch(self, check: Check) -> Check | None:
        """Returns a check of the batch that made these rows, if that is more than they are.

        A kept batch may matter to its rows, so only the whole of it can show that their history does.
        """
        chunk = check.chunk
        if not self._context.call.batched or chunk.name in self._regrouped:
            return None
        start = check.start - (check.start - chunk.start) % chunk.batch_size
        whole = self._check(chunk, start, chunk.batch_size)
        return None if whole.rows == check.rows else replace(whole, is_urgent=True)


def _raise_if_interrupted(found: Dependence | Failure) -> None:
    if isinstance(found, Failure) and found.cause is Cause.INTERRUPT:
        raise found.exception("")
