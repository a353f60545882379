"""Hand one split's rows to the workers, chunk by chunk, until every row is on disk in one schema."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace

from datasets import Features

from memguard.errors import MemGuardError
from memguard.records.failure import Failure
from memguard.running import schema
from memguard.running.context import Context, Restart
from memguard.running.ledger import Ledger
from memguard.running.pace import Weights
from memguard.running.recovery import Recovery
from memguard.running.tasks import Outcome, Task
from memguard.running.worker import Worker
from memguard.sandbox.workers import Reply, Workers, request
from memguard.store.part import Part

PATIENCE_SECONDS = 30.0  # how long a worker may do nothing at all
_MOST_UNTYPED_WINDOWS = 16  # each costs a Dataset.map call of its own
_NEARLY_ALL = 0.9


class Scheduler:
    def __init__(
        self, context: Context, number: int, ledger: Ledger, pool: Workers, on_state: Callable[[], None]
    ) -> None:
        self._context, self._number, self._ledger, self._pool = context, number, ledger, pool
        self._on_state = on_state
        self._split = ledger.split
        self._recovery = Recovery(context, number)
        self._gaps = deque(ledger.gaps())
        self._weights = Weights(self._split.rows, context.schedule.density.get(number, ()))
        data = self._split.dataset.data
        self._stored_row_bytes = data.nbytes / max(len(data), 1)
        self._queue: deque[Task] = deque()
        self._alone = False
        self._kept: dict[object, int] = {}
        self._converted: set[tuple[int, str]] = set()
        self._skipped = len(ledger.skipped())
        self._declared: Features | None = context.call.arguments.get("features")
        self.features = self._declared
        self._learn_features(ledger.parts)

    def run(self) -> None:
        while self._submit() or self._convert_odd_parts():
            for reply in self._pool.wait() if self._pool.busy else ():
                self._alone = False
                if isinstance(reply.value, Failure):
                    self._requeue(reply.ticket, self._recovery.recover(reply.ticket, reply.value))
                else:
                    self._accept(reply)

    def _submit(self) -> bool:
        """Fill the idle workers. Returns whether any work is under way."""
        pool, context = self._pool, self._context
        pool.retire_idle(keep=context.pace.workers)
        while pool.busy < context.pace.workers and not self._alone and (self._queue or self._gaps):
            task = self._queue.popleft() if self._queue else self._cut()
            if task.alone and pool.busy:
                self._queue.appendleft(task)
                break
            if task.alone and not context.policy.in_order:
                pool.retire_idle()
            pool.patience = self._patience(task)
            if task.inquiry is not None:
                self._queue.appendleft(self._recovery.inquire(task, self._try_rows))
                continue
            condemned = context.condemned[self._number]
            task = replace(
                task,
                features=None if task.unpinned else self.features,
                skip={row: reason for row, reason in condemned.items() if task.start <= row < task.stop},
            )
            if context.schedule.regroups_freely and not context.schedule.keeps_batches(context.pace.window):
                task = replace(task, window=min(task.window, context.pace.window))
            self._alone = task.alone
            pool.submit(task, request(Worker.run, task, self._ledger.attempt.scratch))
        return pool.busy > 0

    def _patience(self, task: Task) -> float | None:
        if self._context.policy.once:
            return None  # it may be waiting for a service, and could not be retried anyway
        patience = max(PATIENCE_SECONDS, 10 * self._context.pace.slowest_window) * 4**task.strikes
        return max(patience, self._pool.patience or 0) if self._pool.busy else patience

    def _try_rows(self, rows: Sequence[int]) -> Failure | None:
        between = dict.fromkeys(set(range(rows[0], rows[-1])).difference(rows), "")
        task = Task(self._number, rows[0], rows[-1] + 1, len(rows), skip=between, alone=True)
        return self._pool.call(request(Worker.try_rows, task, self._ledger.attempt.scratch)).value

    def _cut(self) -> Task:
        schedule, pace = self._context.schedule, self._context.pace
        window = self._split.window if schedule.keeps_batches(pace.window) else pace.window
        remaining = sum(self._weights.between(start, stop) for start, stop in self._gaps)
        start, end = self._gaps.popleft()
        sendable = self._context.engine.most_task_bytes / max(self._stored_row_bytes, pace.bytes_per_row, 1)
        rows = int(min(pace.task_rows(window, remaining), sendable))
        stop = min(start + max(self._weights.rows_for(start, rows) // window, 1) * window, end)
        if self.features is None and self._context.call.kind == "map" and not self._returns_none():
            settled_by_one = (
                self._context.call.batched and window >= self._split.window and not self._ledger.parts
            )
            stop = min(stop, start + (1 if settled_by_one else _MOST_UNTYPED_WINDOWS) * window)
            if not self._context.call.batched:
                stop = min(stop, (start // self._split.window + 1) * self._split.window)
        if stop < end:
            self._gaps.appendleft((stop, end))
        sort_by = None if self._context.policy.in_order else pace.sort_by
        return Task(self._number, start, stop, window, sort_by=sort_by, borrowed=schedule.borrowed)

    def _returns_none(self) -> bool:
        return bool(self._ledger.parts) and self._ledger.parts[0].returned_none

    def _requeue(self, failed: Task, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            untouched = replace(task, start=failed.start, stop=failed.stop) == replace(failed, strikes=0)
            ordinary = untouched and not (task.shrunk or task.alone or task.unpinned or task.recast)
            if ordinary and task.rows > task.window and failed.window >= self._context.pace.window:
                self._gaps.appendleft((task.start, task.stop))  # to be cut afresh, by what is now known
            else:
                self._queue.appendleft(task)

    def _accept(self, reply: Reply[Outcome]) -> None:
        context, task = self._context, reply.ticket
        outcome = reply.value
        assert isinstance(outcome, Outcome)
        first_change = bool(outcome.changed) and not context.changed
        if first_change:
            self._begin_state(task, outcome)
        if task.recast is not None:
            self._ledger.remove(task.recast)
        parts = [self._ledger.add(part, stateful=bool(outcome.changed)) for part in outcome.parts]
        self._learn_features(parts)
        if context.schedule.disk_is_ram:
            context.watchdog.files_in_ram += sum(part.size for part in parts)
        if task.recast is None:
            self._stop_if_nearly_all_fail(parts)
            self._recovery.succeeded()
            if not task.shrunk and not task.unpinned:
                weight = self._weights.between(task.start, task.stop)
                context.pace.learn(task, outcome, reply.seconds, weight, max(self._split.window, 1))
        if first_change:
            self._on_state()
        elif context.policy.shares:
            context.pace.workers = context.call.processes
        if not context.policy.in_order:
            self._recycle_if_leaking(reply)

    def _begin_state(self, task: Task, outcome: Outcome) -> None:
        context = self._context
        names = tuple(dict.fromkeys(outcome.changed.values()))
        context.engine.refuse(replace(context.traits, state=names))
        if not context.policy.in_order and not context.policy.in_kernel:
            notice = f"The function changed {', '.join(names)}, so from here it runs in order, in one worker."
            raise Restart(replace(context.traits, state=names), notice)
        if task.sort_by is not None:
            raise MemGuardError(
                f"The function changed {', '.join(names)} on {self._split.describe(task.start, task.stop)}, "
                "which had been sorted by length. Its state needs the rows in order: name a batch_size."
            )
        if context.pace.workers > 1:
            raise MemGuardError(
                f"The function changed {', '.join(names)} on {self._split.describe(task.start, task.stop)}, "
                "while several workers ran it. Its state needs one worker: leave out num_proc."
            )
        context.traits = replace(context.traits, state=names)
        context.changed = outcome.changed
        self._ledger.remove_from(task.stop)
        self._queue.clear()
        self._gaps = deque([(task.stop, self._split.rows)] if task.stop < self._split.rows else [])

    def _recycle_if_leaking(self, reply: Reply[Outcome]) -> None:
        context, worker = self._context, reply.worker
        if worker is None:
            return
        # A first chunk also loads libraries and models, which is no leak.
        before = self._kept.get(worker, 0 if context.schedule.rows_per_worker else reply.kept)
        self._kept[worker] = reply.kept
        gained, share = reply.kept - before, context.engine.worker_room(context)
        if gained > 0.02 * share and reply.peak + 1.5 * gained > 0.8 * share:
            context.notice("The function holds on to memory, so its workers are replaced as they grow.")
            self._pool.retire(worker)
            del self._kept[worker]

    def _stop_if_nearly_all_fail(self, parts: list[Part]) -> None:
        self._skipped += sum(len(part.skipped) for part in parts)
        done, total = self._ledger.done, self._split.rows
        # The bad rows may merely come first, so a fair share is tried.
        enough = min(total, max(200, min(total // 5, 2000 if self._context.policy.once else total)))
        if done >= enough and self._skipped > _NEARLY_ALL * done and self._skipped > 1:
            row, reason = next(iter(self._ledger.skipped().items()))
            self._ledger.attempt.retire()
            raise MemGuardError(
                f"{self._skipped:,} of {done:,} rows failed, so the fault is hardly in the rows. "
                f"The first was {self._split.describe(row, row + 1)}: {reason}."
            )

    def _learn_features(self, new: list[Part]) -> None:
        call, parts = self._context.call, self._ledger.parts
        if self._declared is not None or call.kind == "filter":
            return
        if self.features is None:
            self.features, new = schema.head_features(call, self._split, parts), parts
        if self.features is not None and (wider := [part for part in new if part.widened and part.rows]):
            before = self.features
            self.features = schema.promote(call, self._split, [replace(parts[0], features=before), *wider])
            for name in (name for name in before if before[name] != self.features[name]):
                self._context.change(
                    f"column {name!r} became {self.features[name]}: later rows did not fit the type of the "
                    "first ones, on which Dataset.map would have failed."
                )

    def _convert_odd_parts(self) -> bool:
        """Queue the parts that were written before the final types were known."""
        target = self.features
        if target is None or self._declared is not None:
            return False
        typical = replace(self._ledger.parts[0], features=target)
        for part in list(self._ledger.parts):
            if not part.rows or part.features is None or schema.same(part.features, target):
                continue
            if part.features.keys() != target.keys():
                schema.promote(self._context.call, self._split, [typical, part])
            lossy = schema.lossy_columns(part.features, target)
            task = Task(self._number, part.start, part.stop, part.window, recast=part)
            # A value squeezed into a column's old type ("007" as 7) cannot be cast back.
            squeezed = [
                name for name in lossy if part.features[name] == self._split.dataset.features.get(name)
            ]
            in_order = self._context.policy.in_order
            if (part.start, repr(target)) in self._converted or (squeezed and in_order):
                raise schema.conflict_error(
                    self._split, (squeezed or lossy or list(target))[0], typical, part
                )
            self._converted.add((part.start, repr(target)))
            if part.borrowed or (lossy and not in_order):
                self._ledger.remove(part)
                self._skipped -= len(part.skipped)
                self._context.condemned[self._number].update(part.skipped)
                task = replace(task, recast=None)
            self._queue.append(task)
        return bool(self._queue)
