"""One run, from opening the store to the finished Dataset."""

from __future__ import annotations

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from datasets import Dataset, DatasetDict

from memguard.call import Split
from memguard.errors import MemGuardError, disk_full_error
from memguard.log import log
from memguard.machine.disk import read_disk
from memguard.records.failure import Cause, Failure
from memguard.records.forecast import SkippedRow
from memguard.running.assemble import assemble, part_files
from memguard.running.context import Context, Restart
from memguard.running.ledger import Ledger
from memguard.running.progress import Reporter
from memguard.running.scheduler import Scheduler
from memguard.running.state_return import carry_state
from memguard.sandbox.causes import cause_of
from memguard.sandbox.pool import Pool
from memguard.sandbox.serve import Setup
from memguard.sandbox.workers import Workers, request
from memguard.store import destination, reuse
from memguard.store.key import job_key
from memguard.store.part import Part
from memguard.store.store import Store, default_folder
from memguard.tables import files, internals
from memguard.units import count_text, size_text


class Job:
    """Opens the store, has each split scheduled, and joins the parts into the result."""

    def __init__(self, context: Context, output_folder: Path | None) -> None:
        self._context, self._call = context, context.call
        self._output = output_folder
        self._ledgers: list[Ledger] = []
        self._pool: Workers | None = None
        self._ready: dict[int, Dataset] = {}  # splits that datasets answers without the function
        self._reporter = Reporter(context, self._ledgers, self._ready)

    @property
    def resumed_rows(self) -> int:
        return sum(ledger.resumed_rows for ledger in self._ledgers)

    @property
    def skipped(self) -> tuple[SkippedRow, ...]:
        return tuple(
            SkippedRow(row, reason, ledger.split.name)
            for ledger in self._ledgers
            for row, reason in ledger.skipped().items()
        )

    def run(self) -> Dataset | DatasetDict:
        try:
            with ExitStack() as cleanup:
                self._open(cleanup)
                cleanup.callback(self._close_pool)
                self._check_disk()
                self._map_rows()
                self._close_pool()
                results = [self._result(number) for number in range(len(self._ledgers))]
                if self._output is not None:
                    self._publish(self._output, results)
                for ledger in self._ledgers:
                    ledger.attempt.finish()
        except OSError as error:
            if cause_of(error) is Cause.DISK_FULL:
                raise disk_full_error() from error
            raise
        self._tick("")
        if self._call.is_dict:
            return DatasetDict({split.name: result for split, result in zip(self._call.splits, results)})
        return results[0]

    def _store(self, split: Split) -> Store:
        return Store(
            default_folder() if self._output is None else destination.chunks_folder(self._output, split)
        )

    def _open(self, cleanup: ExitStack) -> None:
        call, context = self._call, self._context
        use_cache = reuse.is_wanted(call)
        if self._output is not None:
            destination.claim(self._output, call)
        for number, split in enumerate(call.splits):
            if not split.rows or (use_cache and split.cache_file and Path(split.cache_file).exists()):
                self._ready[number] = call.run_plain(split)
            store, key = self._store(split), job_key(call, split, context.traits.key)
            resume = use_cache and context.policy.reuses
            attempt = store.open(key, resume=resume, reuse_finished=reuse.outlives_its_run(call, split))
            cleanup.callback(attempt.close)
            if self._output is None and len(store.attempts(key)) > 1:
                store.remove_unused(key)
            self._ledgers.append(Ledger(split, attempt, partial(self._may_reuse, split)))
            if attempt.damaged:
                context.notice(
                    f"Redoing {count_text(attempt.damaged, 'stored chunk')}: missing or cut short."
                )
        if self.resumed_rows:
            context.notice(
                f"Resumed: {self.resumed_rows:,} of {call.rows:,} rows are reused from an earlier run."
            )

    def _may_reuse(self, split: Split, part: Part) -> bool:
        schedule = self._context.schedule
        if why := reuse.why_not(part, split, schedule, self._context.skip_errors):
            log.debug("rows %d to %d are not reused: %s", part.start, part.stop - 1, why)
            return False
        log.debug("rows %d to %d are reused", part.start, part.stop - 1)
        if reuse.pads_otherwise(part, schedule):
            self._context.change(f"reused rows were padded in batches of {part.window:,}.")
        return True

    def _check_disk(self) -> None:
        disk = read_disk(self._ledgers[0].attempt.folder) if self._ledgers else None
        remaining = self._call.rows - self.resumed_rows
        needed = self._context.schedule.bytes_per_row * remaining
        if disk is not None and needed > disk.free:
            raise MemGuardError(
                f"The result needs about {size_text(needed)} of disk; {size_text(disk.free)} is free under "
                f"{self._output or default_folder()}. Free some with %memguard clean, or name a larger disk with "
                "output= (--output) or MEMGUARD_CACHE_DIR."
            )

    def _map_rows(self) -> None:
        context = self._context
        while True:
            try:
                self._map_splits()
                return
            except Restart as restart:
                self._close_pool()
                context.engine.refuse(restart.traits)
                context.traits, context.changed, context.pace.workers = restart.traits, {}, 1
                context.notice(str(restart))
                for ledger in self._ledgers:
                    ledger.remove_stateful()

    def _map_splits(self) -> None:
        pool = self._workers()
        for number, ledger in enumerate(self._ledgers):
            self._reporter.current = number
            if number not in self._ready:
                if self._context.changed:
                    ledger.remove_from(0)
                Scheduler(self._context, number, ledger, pool, partial(self._carry, final=False)).run()
        if self._context.changed:
            self._carry(final=True)

    def _carry(self, *, final: bool) -> None:
        if isinstance(self._pool, Pool):
            carry_state(self._context, self._pool, self._ledgers[0].attempt.scratch, final=final)

    def _workers(self) -> Workers:
        if self._pool is None:
            self._pool = self._context.engine.workers(self._context, self._tick)
        return self._pool

    def _close_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _save(self, dataset: Dataset, folder: Path) -> Path:
        """Copy rows into one file, in a child like all work that takes memory."""
        with closing(
            Pool(files.Saver(dataset), Setup(1, guarded=False), self._context.watchdog, self._tick)
        ) as pool:
            value = pool.call(request(files.Saver.save, folder)).value
        if isinstance(value, Failure):
            raise (
                disk_full_error() if value.cause is Cause.DISK_FULL else value.exception("saving the result")
            )
        return Path(value)

    def _result(self, number: int) -> Dataset:
        if number in self._ready:
            return self._ready[number]
        ledger = self._ledgers[number]
        result = assemble(self._call, ledger)
        if ledger.split.cache_file and not any(part.returned_none for part in ledger.parts):
            target = Path(ledger.split.cache_file).resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            stored = (
                Dataset(internals.index_table(result), fingerprint="indices")
                if self._call.kind == "filter"
                else result
            )
            self._save(stored, target.parent).replace(target)
            return assemble(self._call, ledger, target)
        return result

    def _publish(self, folder: Path, results: list[Dataset]) -> None:
        published = []
        for ledger, result in zip(self._ledgers, results):
            data_files = part_files(ledger)
            if internals.is_reordered(result) or not data_files:
                copied = self._save(result, ledger.attempt.scratch)
                data_files = [copied.replace(ledger.attempt.folder / "rows.arrow")]
            published.append((result, data_files))
        destination.publish(folder, self._call, published)
        for split in self._call.splits:
            self._store(split).remove_unused()

    def _tick(self, printed: str) -> None:
        self._reporter.tick(self._pool, printed)
