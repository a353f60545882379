"""Take up the chunks that an earlier run of the same call left, once they are seen to be still right."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from memguard.core.log import log
from memguard.core.process.workers import Workers
from memguard.core.store.chunk import Chunk
from memguard.core.units import count_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.run import reuse
from memguard.mapping.run.audit import Auditor
from memguard.mapping.run.context import Context
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.stored_work import StoredWork


class Resume:
    """Takes up stored chunks, checks them, and tells the user."""

    def __init__(self, context: Context, stored_work: StoredWork) -> None:
        self._context, self._stored_work = context, stored_work
        self._done_by_split = stored_work.done_by_split
        self._check = "The function runs as written, so none was computed again to check them."

    def take_up_chunks(self) -> bool:
        """Returns whether there are any."""
        context = self._context
        if self._stored_work.damaged:
            context.notice(
                f"Redoing {count_text(self._stored_work.damaged, 'stored chunk')}: missing or cut short."
            )
        stored = [chunk for done_rows in self._done_by_split for chunk in done_rows.attempt.stored]
        if not stored:
            return False
        if not context.policy.resumes:
            return self._start_afresh("")
        if why := reuse.what_changed(stored):
            return self._start_afresh(why)
        for done_rows in self._done_by_split:
            done_rows.adopt(partial(self._may_reuse, done_rows))
            done_rows.retried = [
                p for p in done_rows.attempt.stored if reuse.has_good_rows(p, context.call, done_rows.split)
            ]
        return any(done_rows.resumed_rows or done_rows.retried for done_rows in self._done_by_split)

    def _start_afresh(self, why: str) -> bool:
        if why:
            self._context.notice(why)
        for done_rows in self._done_by_split:
            done_rows.remove_all()
        return False

    def _may_reuse(self, done_rows: DoneRows, chunk: Chunk) -> bool:
        why = reuse.why_not(chunk, self._context.call, done_rows.split, self._context.schedule)
        log.debug(
            "rows %d to %d are %s", chunk.start, chunk.stop - 1, f"not reused: {why}" if why else "reused"
        )
        return why is None

    def check(self, workers: Callable[[], Workers]) -> None:
        """Computes a few stored rows of a pure function again, since files and settings may have changed."""
        context = self._context
        if not context.policy.resumes:
            self._start_afresh("")
        elif context.policy.is_pure:
            auditors = (
                Auditor(context, number, done_rows) for number, done_rows in enumerate(self._done_by_split)
            )
            if not all(auditor.stored_rows_agree(workers()) for auditor in auditors):
                self._start_afresh("Stored rows no longer come out the same, so the run starts afresh.")
            self._check = f"{count_text(context.audited_rows, 'row')} came out the same when computed again."
            context.audited_rows, context.is_serial = 0, False

    def tell(self) -> None:
        context, rows = self._context, sum(done_rows.reusable_rows() for done_rows in self._done_by_split)
        if not rows:
            return
        chunks = (
            chunk for done_rows in self._done_by_split for chunk in (*done_rows.chunks, *done_rows.retried)
        )
        context.note_rows_not_called(rows, next((file for chunk in chunks for file in chunk.wrote), None))
        context.notice(
            f"Resumed: {rows:,} of {context.call.rows:,} rows are reused from an earlier run. {self._check}"
        )
        if context.call.batched and not context.call.auto_batch:
            other = {
                p.batch_size
                for each in self._done_by_split
                for p in each.chunks
                if not reuse.is_as_written(p, each.split)
            }
            padded = context.schedule.dependence is Dependence.PADDING
            for batch_size in sorted(other - {context.schedule.batch_size}):
                context.change(
                    f"reused rows were {'padded' if padded else 'made'} in batches of {batch_size:,}."
                )
                context.alters_rows |= padded
