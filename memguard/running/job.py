"""One run, from taking up stored parts to the last row of the last split."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from datasets import Dataset, DatasetDict

from memguard.errors import MemGuardError, disk_full_error
from memguard.log import log
from memguard.machine.disk import read_disk
from memguard.planning.plan import Planned
from memguard.records.failure import Cause
from memguard.records.profile import Dependence, Profile
from memguard.running.audit import Auditor
from memguard.running.context import Context, Restart
from memguard.running.ledger import Ledger
from memguard.running.outlook import Outlook
from memguard.running.pace import Pace
from memguard.running.progress import Reporter
from memguard.running.scheduler import Scheduler
from memguard.running.shelf import Shelf
from memguard.running.state_return import carry_state
from memguard.sandbox.causes import cause_of
from memguard.sandbox.pool import Pool
from memguard.sandbox.workers import Workers
from memguard.store import reuse
from memguard.store.part import Part
from memguard.units import count_text, size_text


class Job:
    """Has each split scheduled in turn. `replan` is asked again whenever the function surprises it."""

    def __init__(
        self,
        context: Context,
        shelf: Shelf,
        replan: Callable[[Profile], Planned],
        workers: Pool | None = None,
    ) -> None:
        """`workers` are those of the first rows, if they go on."""
        self._context, self._shelf, self._replan = context, shelf, replan
        self._workers: Workers | None = workers
        self._reporter = Reporter(context, shelf.ledgers, shelf.ready)
        if workers is not None:
            workers.on_tick = self._tick

    def run(self) -> Dataset | DatasetDict:
        try:
            self._resume()
            self._check_disk()
            self._context.outlook = Outlook(self._context.planned, self._done)
            while True:
                try:
                    self._map_splits()
                    break
                except Restart as restart:
                    self._restart(restart)
            self._close_workers()
            result = self._shelf.result(self._context.planned.budget.keeps_in_ram)
        except OSError as error:
            if cause_of(error) is Cause.DISK_FULL:
                raise disk_full_error() from error
            raise
        finally:
            self._close_workers()
        self._tick("")
        return result

    def _done(self, number: int) -> list[tuple[int, int]]:
        ledger = self._shelf.ledgers[number]
        return (
            [(0, ledger.split.shards[-1].stop)]
            if number in self._shelf.ready
            else [(part.start, part.stop) for part in ledger.parts]
        )

    def _resume(self) -> None:
        context, shelf = self._context, self._shelf
        for ledger, split in zip(shelf.ledgers, context.call.splits):
            ledger.split = split
            ledger.adopt(partial(self._may_reuse, ledger))
            stored = ledger.attempt.stored
            ledger.salvage = [
                p for p in stored if reuse.has_good_rows(p, context.call, split, context.schedule)
            ]
        if shelf.damaged:
            context.notice(f"Redoing {count_text(shelf.damaged, 'stored chunk')}: missing or cut short.")
        if not any(ledger.resumed_rows or ledger.salvage for ledger in shelf.ledgers):
            return
        check = "The function may not be called twice on a row, so none was computed again to check them."
        if context.policy.repeats:
            auditors = (Auditor(context, number, ledger) for number, ledger in enumerate(shelf.ledgers))
            agree = all(auditor.stored_rows_agree(self._started()) for auditor in auditors)
            self._close_workers()  # the run's own rows must not come after these
            if not agree:
                context.notice("Stored rows no longer come out the same, so the run starts afresh.")
                for ledger in shelf.ledgers:
                    ledger.remove_all()
                return
            check = f"{count_text(context.audited_rows, 'row')} came out the same when computed again."
            context.audited_rows, context.is_serial = 0, False
        rows = sum(ledger.reusable_rows() for ledger in shelf.ledgers)
        if context.policy.once:
            context.change(
                f"The function {context.policy.why_once}. It was not called again for {count_text(rows, 'stored row')}, "
                "so what it did for them was not done again. load_from_cache_file=False calls it on every row."
            )
        context.notice(
            f"Resumed: {rows:,} of {context.call.rows:,} rows are reused from an earlier run. {check}"
        )
        for ledger in shelf.ledgers:
            self._note_other_batches(ledger)

    def _may_reuse(self, ledger: Ledger, part: Part) -> bool:
        why = reuse.why_not(part, self._context.call, ledger.split, self._context.schedule)
        log.debug(
            "rows %d to %d are %s", part.start, part.stop - 1, f"not reused: {why}" if why else "reused"
        )
        return why is None

    def _note_other_batches(self, ledger: Ledger) -> None:
        context = self._context
        if context.call.batched and not context.call.auto_batch:
            other = {part.window for part in ledger.parts if not reuse.is_as_written(part, ledger.split)}
            padded = context.schedule.dependence is Dependence.PADDING
            for window in sorted(other - {context.schedule.window}):
                context.change(f"reused rows were {'padded' if padded else 'made'} in batches of {window:,}.")
                context.alters_rows |= padded

    def _check_disk(self) -> None:
        shelf = self._shelf
        disk = read_disk(shelf.ledgers[0].attempt.folder) if shelf.ledgers else None
        needed = self._context.schedule.bytes_per_row * (self._context.call.rows - shelf.resumed_rows)
        if disk is not None and needed > disk.free:
            raise MemGuardError(
                f"The result needs about {size_text(needed)} of disk; {size_text(disk.free)} is free under "
                f"{shelf.destination.folder}. Free some with %memguard clean, or name a larger disk with "
                "output= (--output) or MEMGUARD_CACHE_DIR."
            )

    def _map_splits(self) -> None:
        context = self._context
        for number, ledger in enumerate(self._shelf.ledgers):
            self._reporter.current = number
            is_passed = context.task_in_hand is not None and number < context.task_in_hand.split
            if number not in self._shelf.ready and not is_passed:
                if context.changed:
                    ledger.remove_from(0)
                if not context.policy.reuses:
                    ledger.attempt.retire()
                Scheduler(context, number, ledger, self._started(), partial(self._carry, final=False)).run()
        if context.changed:
            self._carry(final=True)

    def _restart(self, restart: Restart) -> None:
        context, before = self._context, self._context.call
        log.debug("planning again, for %s", restart.traits)
        self._close_workers()
        for ledger in self._shelf.ledgers:
            ledger.remove_all() if restart.afresh else ledger.remove_stateful()
        context.engine.refuse(restart.traits)
        context.notice(str(restart))
        context.changed = []
        if restart.traits != context.traits:
            context.planned = self._replan(replace(context.planned.profile, traits=restart.traits))
            context.pace = Pace.of(context.schedule)
        if restart.afresh:
            context.audited_rows = 0
        for ledger, split, earlier in zip(self._shelf.ledgers, context.call.splits, before.splits):
            ledger.split = split
            if split.shards != earlier.shards:
                ledger.remove_all()
            ledger.salvage = [] if context.traits.state else ledger.salvage

    def _carry(self, *, final: bool) -> None:
        if isinstance(self._workers, Pool):
            carry_state(self._context, self._workers, self._shelf.ledgers[0].attempt.scratch, final=final)

    def _started(self) -> Workers:
        if self._workers is None:
            self._workers = self._context.engine.workers(self._context, self._tick)
        return self._workers

    def _close_workers(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.close()

    def _tick(self, printed: str) -> None:
        self._reporter.tick(self._workers, printed)
