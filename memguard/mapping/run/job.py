"""Carry out one run, from taking up stored chunks to the last row of the last split."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import replace

from datasets import Dataset, DatasetDict

from memguard.core.errors import MemGuardError, disk_full_error
from memguard.core.log import log
from memguard.core.machine.disk import read_disk
from memguard.core.process.failure import Cause, cause_of
from memguard.core.process.pool import Pool
from memguard.core.process.workers import Workers
from memguard.core.units import size_text
from memguard.mapping.plan.plan import Planned
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.run import reuse
from memguard.mapping.run.context import Context, Restart
from memguard.mapping.run.pace import Eta, Pace
from memguard.mapping.run.progress import Reporter
from memguard.mapping.run.result_cache import Provenance
from memguard.mapping.run.resume import Resume
from memguard.mapping.run.saving import ResultWriter
from memguard.mapping.run.scheduler import Scheduler
from memguard.mapping.run.stored_work import StoredWork


class Job:
    """Has each split scheduled in turn. `replan` is asked again if the function turns out not to be pure."""

    def __init__(
        self, context: Context, stored_work: StoredWork, replan: Callable[[Profile], Planned]
    ) -> None:
        self._context, self._stored_work, self._replan = context, stored_work, replan
        self._writer = ResultWriter(stored_work)
        self._workers: Workers | None = None
        self._reporter = Reporter(context, stored_work.done_by_split, stored_work.ready)
        self._current = 0  # the number of the split in hand
        self._has_called_as_written = False
        if not context.keeps_workers:
            context.folders = stored_work.folders

    def run(self) -> Dataset | DatasetDict:
        context, stored_work = self._context, self._stored_work
        try:
            self._resume()
            self._check_disk()
            context.eta = Eta(context.planned, self._done)
            while self._current < len(stored_work.done_by_split):
                try:
                    self._map_split(self._current)
                except Restart as restart:
                    self._restart(restart)
                else:
                    self._next_split()
            if context.keeps_workers and context.policy.is_pure and isinstance(self._workers, Pool):
                context.idle_pool, self._workers = self._workers, None
            self._close_workers()
            self._cache_splits()
            result = self._writer.result(context.planned.budget.keeps_in_ram)
        except OSError as error:
            if cause_of(error) is Cause.DISK_FULL:
                raise disk_full_error() from error
            raise
        finally:
            self._close_workers()
        self._tick("")
        return result

    def _done(self, number: int) -> list[tuple[int, int]]:
        done_rows = self._stored_work.done_by_split[number]
        if number in self._stored_work.ready:
            return [(0, done_rows.split.shards[-1].stop)]
        return [(chunk.start, chunk.stop) for chunk in done_rows.chunks]

    def _resume(self) -> None:
        resume = Resume(self._context, self._stored_work)
        if resume.take_up_chunks():
            try:
                resume.check(self._started)
            except Restart as restart:  # a stored row has effects, so it must not be computed again
                self._close_workers()
                self._plan_again(restart)
                resume.check(self._started)
            self._close_workers()  # the run's own rows must not come after these
            resume.tell()

    def _check_disk(self) -> None:
        stored_work = self._stored_work
        disk = read_disk(stored_work.done_by_split[0].attempt.folder) if stored_work.done_by_split else None
        needed = self._context.schedule.estimates.bytes_per_row * (
            self._context.call.rows - stored_work.resumed_rows
        )
        if disk is not None and needed > disk.free:
            raise MemGuardError(
                f"The result needs about {size_text(needed)} of disk; {size_text(disk.free)} is free under "
                f"{stored_work.destination.folder}. Free some with %memguard clean, or name a larger disk with "
                "output= (--output) or MEMGUARD_CACHE_DIR."
            )

    def _map_split(self, number: int) -> None:
        context, done_rows = self._context, self._stored_work.done_by_split[number]
        self._reporter.current = number
        if number in self._stored_work.ready:
            return
        if not context.policy.resumes:
            done_rows.attempt.retire()
        if context.has_lanes:
            self._stored_work.take_cached_shards(number)
        try:
            with context.guard() if context.policy.in_kernel else nullcontext():
                Scheduler(context, number, done_rows, self._started()).run()
        except BaseException:
            if context.has_lanes:
                with suppress(Exception):  # the first error is the one to report
                    self._writer.cache_finished_shards(number, self._provenance(number))
            raise

    def _next_split(self) -> None:
        """Moves on. As written, each split is a call of its own: it is cached when it ends, and gets new processes."""
        context, stored_work = self._context, self._stored_work
        was_called = self._current not in stored_work.ready
        self._current += 1
        if context.policy.is_pure:
            return
        if context.policy.in_plain_processes:
            self._close_workers()
        self._cache_splits()
        if (number := self._current) < len(stored_work.done_by_split):
            self._has_called_as_written |= was_called
            if self._has_called_as_written:  # that may have changed the function's state, and so its hash
                stored_work.look_in_cache(number)
            if not context.policy.resumes or number in stored_work.ready:
                stored_work.done_by_split[number].remove_resumed_from(0)

    def _cache_splits(self) -> None:
        for number in range(self._current):
            self._writer.cache_split(number, self._provenance(number))

    def _provenance(self, number: int) -> Provenance:
        context, done_rows = self._context, self._stored_work.done_by_split[number]
        call, schedule, policy, split = context.call, context.schedule, context.policy, done_rows.split
        if call.batched:
            has_its_batches = (
                all(reuse.is_as_written(chunk, split) for chunk in done_rows.chunks) and not call.auto_batch
            )
        else:
            has_its_batches = policy.is_pure or schedule.keeps_batches(schedule.batch_size)
        has_its_shards = len(split.shards) == min(call.processes, len(split.dataset))
        # What it keeps, seen or not, follows its processes.
        has_its_processes = (
            policy.is_pure or context.has_lanes or (policy.in_kernel and len(split.shards) == 1)
        )
        return Provenance(
            is_as_written=has_its_batches and has_its_shards and has_its_processes and not context.departs,
            is_whole=not (done_rows.skipped() or context.alters_rows or schedule.pads_less(call.batched)),
            is_pure=policy.is_pure,
            resumes=policy.resumes,
        )

    def _restart(self, restart: Restart) -> None:
        """Throws away the chunk that was not pure and all later ones, so that the run can go on as written."""
        self._close_workers()
        if self._context.only_checks:
            raise restart
        self._plan_again(restart)
        done_rows = self._stored_work.done_by_split[self._current]
        if restart.afresh:
            self._current, self._context.audited_rows = 0, 0
            for each in self._stored_work.done_by_split:
                each.remove_all()
            return
        done_rows.remove_made_from(restart.row)
        if not self._context.policy.resumes:
            done_rows.remove_resumed_from(restart.row)

    def _plan_again(self, restart: Restart) -> None:
        context = self._context
        log.debug("planning again, for %s", restart.traits)
        context.engine.refuse(restart.traits)
        if str(restart):
            context.notice(str(restart))
        context.planned = self._replan(replace(context.planned.profile, traits=restart.traits))
        context.pace = Pace.of(context.schedule)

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
        context, workers = self._context, self._workers
        if workers is not None and workers.busy and context.policy.is_pure and not context.policy.in_kernel:
            rows = context.call.splits[self._current].rows
            self._writer.join_ahead(self._current, context.pace.bytes_per_row * rows)
