"""Take up the parts that an earlier run of the same call left, once they are seen to be still right."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from memguard.core.log import log
from memguard.core.process.workers import Workers
from memguard.core.store.part import Part
from memguard.core.units import count_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.run import reuse
from memguard.mapping.run.audit import Auditor
from memguard.mapping.run.context import Context
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.stored_work import StoredWork

FILES_CHANGED = (
    "Files that the function wrote for stored rows have gone or shrunk, so those rows are done again."
)


class Resume:
    def __init__(self, context: Context, shelf: StoredWork) -> None:
        self._context, self._shelf, self._ledgers = context, shelf, shelf.ledgers
        self._check = "The function runs as written, so none was computed again to check them."

    def take_up_parts(self) -> bool:
        """Returns whether there are any."""
        context = self._context
        if self._shelf.damaged:
            context.notice(
                f"Redoing {count_text(self._shelf.damaged, 'stored chunk')}: missing or cut short."
            )
        stored = [part for ledger in self._ledgers for part in ledger.attempt.stored]
        if not stored:
            return False
        if not context.policy.resumes:
            return self._start_afresh("")
        if not all(map(reuse.has_its_files, stored)):
            return self._start_afresh(FILES_CHANGED)
        for ledger in self._ledgers:
            ledger.adopt(partial(self._may_reuse, ledger))
            ledger.salvage = [
                p for p in ledger.attempt.stored if reuse.has_good_rows(p, context.call, ledger.split)
            ]
        return any(ledger.resumed_rows or ledger.salvage for ledger in self._ledgers)

    def _start_afresh(self, why: str) -> bool:
        if why:
            self._context.notice(why)
        for ledger in self._ledgers:
            ledger.remove_all()
        return False

    def _may_reuse(self, ledger: DoneRows, part: Part) -> bool:
        why = reuse.why_not(part, self._context.call, ledger.split, self._context.schedule)
        log.debug(
            "rows %d to %d are %s", part.start, part.stop - 1, f"not reused: {why}" if why else "reused"
        )
        return why is None

    def check(self, workers: Callable[[], Workers]) -> None:
        """Files and settings may have changed since."""
        context = self._context
        if not context.policy.resumes:
            self._start_afresh("")
        elif context.policy.is_pure:
            auditors = (Auditor(context, number, ledger) for number, ledger in enumerate(self._ledgers))
            if not all(auditor.stored_rows_agree(workers()) for auditor in auditors):
                self._start_afresh("Stored rows no longer come out the same, so the run starts afresh.")
            self._check = f"{count_text(context.audited_rows, 'row')} came out the same when computed again."
            context.audited_rows, context.is_serial = 0, False

    def tell(self) -> None:
        context, rows = self._context, sum(ledger.reusable_rows() for ledger in self._ledgers)
        if not rows:
            return
        parts = (part for ledger in self._ledgers for part in (*ledger.parts, *ledger.salvage))
        context.note_rows_not_called(rows, next((file for part in parts for file in part.wrote), None))
        context.notice(
            f"Resumed: {rows:,} of {context.call.rows:,} rows are reused from an earlier run. {self._check}"
        )
        if context.call.batched and not context.call.auto_batch:
            other = {
                p.window
                for each in self._ledgers
                for p in each.parts
                if not reuse.is_as_written(p, each.split)
            }
            padded = context.schedule.dependence is Dependence.PADDING
            for window in sorted(other - {context.schedule.window}):
                context.change(f"reused rows were {'padded' if padded else 'made'} in batches of {window:,}.")
                context.alters_rows |= padded
