"""Hand one split's rows to the workers until every row is on disk, in one schema.

gaps --Cutter--> Task --submit--> worker --> Outcome --> chunks to DoneRows, and some rows to the Auditor
  ^                ^                            |
  |                +----- Recovery <--- failure +
  +--------------------- rows left when time was up

A row that shows the function not to be pure, or that fails in one process of `num_proc`, does not end the work at
once. The rows that plain `map` would still have done are finished first.
"""

from __future__ import annotations

from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.log import log
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.transcript import Said
from memguard.core.process.workers import Reply, Workers, request
from memguard.core.store.chunk import Chunk
from memguard.mapping.function import reads
from memguard.mapping.function.policy import state_reason
from memguard.mapping.run import skipped_rows
from memguard.mapping.run.audit import Auditor
from memguard.mapping.run.column_types import ColumnTypes
from memguard.mapping.run.context import Context, Restart
from memguard.mapping.run.cutter import Cutter
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.recovery import Recovery
from memguard.mapping.run.tasks import Bisection, Check, Conversion, Outcome, RetrySkipped, Task
from memguard.mapping.run.worker import Worker

# On a stop, how long the rows in hand are waited for. Those that cannot be repeated are worth longer.
_HALT_SECONDS, _HALT_SECONDS_AS_WRITTEN = 1.0, 10.0


class Scheduler:
    """Knows nothing of processes: `workers` may be children, the kernel, Ray, or a test's script."""

    def __init__(self, context: Context, number: int, done_rows: DoneRows, workers: Workers) -> None:
        self._context, self._done_rows, self._workers = context, done_rows, workers
        self._split, self._folder = done_rows.split, done_rows.attempt.scratch
        self._recovery = Recovery(context, number)
        self._auditor = Auditor(context, number, done_rows)
        self._types = ColumnTypes(context, number, done_rows)
        self._cutter = Cutter(context, number, done_rows)
        self._queue: deque[Task] = deque()  # these come before any new rows
        self._replies: deque[Reply[Outcome]] = deque()
        self._is_running_alone = False
        self._latest_worker: Any = None
        self._busy_lanes: list[int | None] = []
        self._endings: dict[
            int, BaseException
        ] = {}  # by row; the earliest is raised once all before it is done
        self._last_words: list[Said] = []  # of the row that failed

    def run(self) -> None:
        try:
            self.pass_on_output()
            while not self._is_at_an_ending() and (self._fill_workers() or self._queue_conversions()):
                if self._workers.busy:
                    self._replies.extend(self.wait_for_replies())
                while self._replies:
                    self._take(self._replies.popleft())
                self.pass_on_output()
            if self._endings:
                raise self._endings[min(self._endings)]
        except Restart:
            raise
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                self._keep_rows_in_hand()
                self.pass_on_output(is_last=True)
            raise

    def wait_for_replies(self) -> list[Reply[Outcome]]:
        return self._workers.wait()

    def pass_on_output(self, *, is_last: bool = False) -> None:
        """Shows what the finished rows printed, in their order."""
        said = self._done_rows.take_said(past_gaps=is_last)
        self._context.hear(said + self._last_words if is_last else said)

    def _is_at_an_ending(self) -> bool:
        """Returns whether only later rows are left. A sealed worker's are thrown away, so they are not waited for."""
        if not self._endings or not self._context.policy.is_pure:
            return False
        return all(start >= min(self._endings) for start, _ in self._done_rows.gaps())

    def _end_at(self, row: int, ending: BaseException) -> None:
        self._endings.setdefault(row, ending)
        stop = self._split.shards[-1].stop if self._context.policy.is_pure else self._split.shard_of(row).stop
        self._cutter.leave_out(row, stop)
        self._queue = deque(task for task in self._queue if not row <= task.start < stop)

    def _queue_conversions(self) -> bool:
        if not self._endings:
            self._queue.extend(self._types.conversions())
        return bool(self._queue)

    def _keep_rows_in_hand(self) -> None:
        policy = self._context.policy
        if not policy.resumes:
            return
        halted = self._workers.halt(_HALT_SECONDS if policy.is_pure else _HALT_SECONDS_AS_WRITTEN)
        for reply in (*self._replies, *halted):
            task, outcome = reply.ticket, reply.value
            if isinstance(outcome, Failure) or isinstance(task, Check | Conversion):
                continue
            if not (outcome.state or outcome.effect):
                self._store(task, outcome)

    def _fill_workers(self) -> bool:
        """Gives each idle worker a task, and returns whether any work is under way."""
        workers, context = self._workers, self._context
        if not context.has_lanes:  # a lane's process holds its shard's state
            workers.retire_idle(keep=context.pace.workers)
        if context.destination.is_behind:
            if workers.busy:
                return True
            context.wait_for_uploads()
        while workers.busy < context.pace.workers and not self._is_running_alone:
            has_rows = bool(self._queue) or self._cutter.can_cut(self._busy_lanes)
            if self._submit_check(is_last=not has_rows and not workers.busy):
                continue
            if not has_rows:
                break
            task = self._next_task()
            if task.alone and workers.busy:
                self._queue.appendleft(task)
                break
            if task.alone:
                workers.retire_idle()
            workers.patience = self._recovery.patience(task, workers)
            if isinstance(task, Bisection):
                self._bisect(task)
            else:
                self._submit(task)
        return workers.busy > 0

    def _next_task(self) -> Task:
        if self._queue:
            return self._queue.popleft()
        return self._cutter.cut(typed=self._types.features is not None, busy_lanes=self._busy_lanes)

    def _submit_check(self, *, is_last: bool) -> bool:
        if (found := self._auditor.next_check(self._latest_worker, last=is_last)) is None:
            return False
        check, maker = found
        self._workers.submit(check, request(Worker.recompute, check, self._folder), unlike=maker)
        self._latest_worker = None
        return True

    def _submit(self, task: Task) -> None:
        task = self._cutter.brought_up_to_date(task, self._types.for_task(task))
        self._is_running_alone = task.alone
        self._busy_lanes.append(self._context.lane_of(task.split, task.start))
        if isinstance(task, Conversion):
            self._workers.submit(task, request(Worker.convert, task, self._folder))
        else:
            self._workers.submit(task, request(Worker.run, task, self._folder))

    def _bisect(self, bisection: Bisection) -> None:
        try:
            self._queue.appendleft(self._recovery.bisect(bisection, self._workers, self._folder))
        except Restart as restart:
            self._end_at(bisection.start, restart)

    def _take(self, reply: Reply[Outcome]) -> None:
        context, task, outcome = self._context, reply.ticket, reply.value
        self._latest_worker = reply.worker
        if isinstance(task, Check):
            self._auditor.judge(task, reply)
            return
        self._is_running_alone = False
        self._busy_lanes.remove(context.lane_of(task.split, task.start))
        if context.policy.is_pure and self._endings and task.start >= min(self._endings):
            return
        if context.policy.is_pure and isinstance(outcome, Outcome) and outcome.state:
            traits, reason = context.traits.with_state(outcome.state), state_reason(outcome.state)
            self._end_at(task.start, self._recovery.as_written_from(task, traits, reason))
            return
        if isinstance(outcome, Failure):
            outcome = Outcome([], outcome)
        elif isinstance(task, Conversion):
            self._done_rows.merge([task.chunk], replace(outcome.chunks[0], name=""))
        else:
            if outcome.failure or outcome.repeated or task.sort_by:
                context.is_serial = False
            self._accept(reply, outcome)
        self._go_on_with(replace(task, start=task.start + outcome.rows), outcome)
        if context.has_lanes and self._is_done_with(self._split.shard_of(task.start)):
            self._workers.retire(reply.worker)

    def _go_on_with(self, rest: Task, outcome: Outcome) -> None:
        """Puts back the rows of a task that were not done."""
        context = self._context
        if outcome.failure is not None:
            context.is_serial = False
            self._last_words = [each for each in outcome.said if each.row >= rest.start]
            self._recover(rest, outcome.failure)
        elif rest.rows and rest.is_ordinary and not (context.call.batched and context.policy.is_pure):
            self._cutter.gaps.appendleft((rest.start, rest.stop))
        elif rest.rows:
            self._requeue(rest, [replace(rest, failures=0)])

    def _is_done_with(self, shard: range) -> bool:
        starts = [*(start for start, _ in self._cutter.gaps), *(task.start for task in self._queue)]
        return not any(start in shard for start in starts)

    def _recover(self, task: Task, failure: Failure) -> None:
        if (
            self._context.has_lanes and failure.cause is Cause.EXCEPTION
        ):  # datasets lets its other processes finish
            self._end_at(task.start, self._recovery.error_as_written(task, failure))
            return
        try:
            self._requeue(task, self._recovery.recover(task, failure))
        except Restart as restart:
            self._end_at(task.start, restart)
        self._last_words = []

    def _requeue(self, failed: Task, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            is_untouched = replace(task, start=failed.start, stop=failed.stop) == replace(failed, failures=0)
            has_whole_batches = task.rows > task.batch_size >= self._context.pace.batch_size
            if is_untouched and task.is_ordinary and has_whole_batches:
                self._cutter.gaps.appendleft(
                    (task.start, task.stop)
                )  # to be cut afresh, by what is now known
            else:
                self._queue.appendleft(task)

    def _accept(self, reply: Reply[Outcome], outcome: Outcome) -> None:
        context = self._context
        task = replace(reply.ticket, stop=reply.ticket.start + outcome.rows)
        if outcome.state or outcome.effect:
            self._note_effects(reply.ticket, outcome)
        if outcome.wrote_early:
            context.departs = True
            context.change(
                "results were written sooner than in plain map, since holding them would not have fitted."
            )
        chunks = self._store(task, outcome)
        self._types.learn(chunks)
        if chunks:
            skipped_rows.stop_if_nearly_all_fail(context, self._done_rows, chunks)
            self._recovery.succeeded()
            context.departs |= task.sort_by is not None
            if context.eta is not None:
                context.eta.note(task, reply.worker, reply.seconds, context.pace.workers)
        if chunks and not isinstance(task, RetrySkipped):
            self._auditor.note(task, chunks, reply)
            if not (task.shrunk or task.infers_types):
                self._learn_pace(task, outcome, outcome.seconds or reply.seconds)
        if context.policy.is_pure and self._recovery.is_leaking(reply):
            context.notice("The function holds on to memory, so its workers are replaced as they grow.")
            self._workers.retire(reply.worker)

    def _learn_pace(self, task: Task, outcome: Outcome, seconds: float) -> None:
        pace = self._context.pace
        before, weight = pace.batch_size, self._cutter.weights.between(task.start, task.stop)
        pace.learn(task, outcome, seconds, weight, max(self._split.batch_size, 1))
        if pace.gpu.most and pace.batch_size > before:
            log.debug("the batches grow to %d rows", pace.batch_size)
            self._context.change("the batches then grew, as far as the GPU's measured peaks allowed.")

    def _note_effects(self, task: Task, outcome: Outcome) -> None:
        """Stops resuming for a function that runs as written, if it has shown that its rows cannot be skipped."""
        context, done_rows = self._context, self._done_rows
        traits = context.traits.with_state(outcome.state)
        traits = traits.with_reason(outcome.effect) if outcome.effect else traits
        if traits == context.traits:
            return
        if context.policy.named_workers and outcome.state:
            raise MemGuardError(
                f"The function {state_reason(outcome.state)}, as {self._split.describe(task.start, task.stop)} showed. "
                "Each worker would have its own copy of that. Leave out engine, and for a stream num_proc."
            )
        context.learn(traits)
        if not context.policy.resumes:
            done_rows.attempt.retire()
        if outcome.state and not context.has_lanes:
            done_rows.remove_resumed_from(task.start)
            self._queue.clear()
            self._cutter.gaps = deque((max(a, task.stop), b) for a, b in done_rows.gaps() if b > task.stop)

    def _store(self, task: Task, outcome: Outcome) -> list[Chunk]:
        context, chunks = self._context, []
        for chunk in outcome.chunks:
            if context.policy.resumes and not context.policy.is_pure:
                chunk = replace(chunk, read=reads.stamps(chunk.read, context.traits.doubts))
            reused = 0
            if isinstance(task, RetrySkipped):
                reused = sum(row not in task.stored.skipped for row in range(chunk.start, chunk.stop))
                chunk = skipped_rows.spliced(context.call, self._split, task.stored, chunk, self._folder)
            chunks.append(self._done_rows.add(chunk, reusable=context.policy.resumes, resumed_rows=reused))
        self._done_rows.note_said(outcome.said, chunks)
        if context.planned.writes_to_ram:
            context.meter.files_in_ram += sum(chunk.size for chunk in chunks)
        return chunks
