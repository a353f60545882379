"""Hand one split's rows to the workers until every row is on disk, in one schema.

gaps --cut--> Task --submit--> worker --> Outcome --> chunks to the done rows, and some rows to the audit
  ^             ^                             |
  |             +------ Recovery <--- failure +
  +------------------ rows left when time was up

A row that shows the function not to be pure, or that fails in one process of `num_proc`, does not end the work at
once. The rows that plain `map` would still have done are finished first.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.log import log
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.transcript import Said
from memguard.core.process.workers import Reply, Workers, request
from memguard.core.store.chunk import Chunk
from memguard.mapping.function.policy import state_reason
from memguard.mapping.profile.measurements import Span
from memguard.mapping.run import skipped_rows
from memguard.mapping.run.audit import Auditor
from memguard.mapping.run.column_types import ColumnTypes
from memguard.mapping.run.context import Context, Restart
from memguard.mapping.run.cutter import Cutter
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.recovery import Recovery
from memguard.mapping.run.tasks import Outcome, Task
from memguard.mapping.run.worker import Worker

PATIENCE_SECONDS = 30.0  # how long a worker may do nothing at all
_MORE_PATIENCE = 4  # times as long on each retry
_SLOWER_THAN_USUAL = 10  # a batch may take this many times as long as others before it is suspect
_SHORTEST_BATCH_ALLOWANCE = 1.0  # seconds
# On a stop, how long the rows in hand are waited for. Those that cannot be repeated are worth longer.
_HALT_SECONDS, _HALT_SECONDS_ONCE = 1.0, 10.0
_HALT_SECONDS_FIRST_ROWS = 0.05  # the run takes over a task that needs longer
# When nearly all rows fail, the function is at fault. The bad rows may merely come first, so a share is tried.
_NEARLY_ALL, _TRIED_SHARE = 0.9, 0.2
_FEWEST_TRIED, _MOST_TRIED_ONCE = 200, 2000
_FEWEST_BATCHES = 3  # the first two may fail by chance
# A worker is replaced when it gains this share of its room in a task, and would soon pass that share.
_LEAK_SHARE, _FULL_SHARE, _NEXT_GAIN = 0.02, 0.8, 1.5


class Scheduler:
    """Knows nothing of processes: `workers` may be children, the kernel, Ray, or a test's script."""

    def __init__(self, context: Context, number: int, done_rows: DoneRows, workers: Workers) -> None:
        self._context, self._number, self._done_rows, self._workers = context, number, done_rows, workers
        self._split = done_rows.split
        self._recovery = Recovery(context, number)
        self._auditor = Auditor(context, number, done_rows)
        self._types = ColumnTypes(context, number, done_rows)
        self._cutter = Cutter(context, number, done_rows)
        self._queue: deque[Task] = deque()
        self._replies: deque[Reply[Outcome]] = deque()
        self._alone = False
        self._latest_worker: Any = None
        self._busy_lanes: list[int | None] = []
        self._kept: dict[object, int] = {}
        # By row. The earliest is raised once the work before it is done.
        self._endings: dict[int, BaseException] = {}
        self._last_words: list[Said] = []
        if (task := context.task_in_hand) is not None:
            context.task_in_hand = None
            self._cutter.leave_out(task.start, task.stop)
            self._busy_lanes.append(context.lane_of(task.split, task.start))

    def run(self) -> None:
        for _ in self.steps(self._workers.wait):
            pass

    def steps(self, replies: Callable[[], list[Reply[Outcome]]]) -> Generator[None, None, None]:
        """Yields after each look for `replies`. Closing it keeps the rows in hand."""
        try:
            self._hear()
            while not self._is_at_an_ending() and (self._submit() or self._convert_odd_chunks()):
                self._replies.extend(replies() if self._workers.busy else ())
                while self._replies:
                    self._take(self._replies.popleft())
                self._hear()
                yield
            if self._endings:
                raise self._endings[min(self._endings)]
        except Restart:
            raise
        except BaseException:
            with suppress(Exception):  # the first error is the one to report
                self._keep_rows_in_hand()
                if self._context.recovers:
                    self._context.hear(self._done_rows.take_said(past_gaps=True) + self._last_words)
            raise

    def _hear(self) -> None:
        """The first rows may yet be given up, so what they say waits for the run."""
        if self._context.recovers:
            self._context.hear(self._done_rows.take_said())

    def _is_at_an_ending(self) -> bool:
        """Later rows in a sealed worker are not waited for, since they will be thrown away."""
        if not self._endings or not self._context.policy.is_pure:
            return False
        return all(start >= min(self._endings) for start, _ in self._done_rows.gaps())

    def _end_at(self, row: int, ending: BaseException) -> None:
        if not self._context.recovers:
            raise ending
        self._endings.setdefault(row, ending)
        stop = self._split.shards[-1].stop if self._context.policy.is_pure else self._split.shard_of(row).stop
        self._cutter.leave_out(row, stop)
        self._queue = deque(task for task in self._queue if not row <= task.start < stop)

    def _convert_odd_chunks(self) -> bool:
        self._queue.extend(() if self._endings else self._types.conversions())
        return bool(self._queue)

    def _keep_rows_in_hand(self) -> None:
        if not self._context.policy.resumes and self._context.recovers:
            return
        seconds = _HALT_SECONDS if self._context.policy.is_pure else _HALT_SECONDS_ONCE
        seconds = seconds if self._context.recovers else _HALT_SECONDS_FIRST_ROWS
        for reply in (*self._replies, *self._workers.halt(seconds)):
            task, outcome = reply.ticket, reply.value
            if isinstance(outcome, Outcome) and not (
                outcome.state or outcome.effect or task.checks or task.recast
            ):
                self._store(task, outcome)
                self._note_time(task, outcome)
                self._context.is_serial &= outcome.failure is None and not outcome.repeated
            else:
                self._context.is_serial = False

    def _note_time(self, task: Task, outcome: Outcome) -> None:
        if outcome.rows and not self._context.recovers:
            self._context.timed.append(
                Span(self._number, task.start, task.start + outcome.rows, outcome.seconds)
            )

    def _submit(self) -> bool:
        """Fill the idle workers. Returns whether any work is under way."""
        workers, context, scratch = self._workers, self._context, self._done_rows.attempt.scratch
        if not context.has_lanes:  # a lane's process holds its shard's state
            workers.retire_idle(keep=context.pace.workers)
        if context.destination.is_behind:
            if workers.busy:
                return True
            context.wait_for_uploads()
        while workers.busy < context.pace.workers and not self._alone:
            has_rows = bool(self._queue) or self._cutter.can_cut(self._busy_lanes)
            if found := self._auditor.next_check(self._latest_worker, last=not has_rows and not workers.busy):
                workers.submit(found[0], request(Worker.run, found[0], scratch), unlike=found[1])
                self._latest_worker = None
                continue
            if not has_rows:
                break
            task = (
                self._queue.popleft()
                if self._queue
                else self._cutter.cut(typed=self._types.features is not None, busy_lanes=self._busy_lanes)
            )
            if task.alone and workers.busy:
                self._queue.appendleft(task)
                break
            if task.alone:
                workers.retire_idle()
            workers.patience = self._patience(task)
            if task.inquiry is not None:
                try:
                    self._queue.appendleft(self._recovery.inquire(task, self._try_rows))
                except Restart as restart:
                    self._end_at(task.start, restart)
                continue
            task, self._alone = self._completed(task), task.alone
            self._busy_lanes.append(context.lane_of(task.split, task.start))
            workers.submit(task, request(Worker.run, task, scratch))
        return workers.busy > 0

    def _completed(self, task: Task) -> Task:
        """With what is known now, which may be more than when it was cut."""
        context, schedule = self._context, self._context.schedule
        condemned = context.condemned[self._number]
        if schedule.regroups_freely and not schedule.keeps_batches(context.pace.batch_size):
            task = replace(task, batch_size=min(task.batch_size, context.pace.batch_size))
        weight = self._cutter.weights.between(task.start, task.stop)
        return replace(
            task,
            features=None if task.unpinned else self._types.for_task(task),
            skip={row: reason for row, reason in condemned.items() if task.start <= row < task.stop},
            seconds=math.inf if task.sort_by else context.pace.task_seconds(weight),
            batch_seconds=math.inf if task.patient else self._batch_seconds(task.batch_size),
            room=context.engine.worker_room(context),
            heard=self._done_rows.heard,
        )

    def _batch_seconds(self, rows: int) -> float:
        """Where the late row could not be found by halving, a batch gets the whole time of each of its rows."""
        usual = self._context.pace.seconds_per_row
        if usual is None or not self._context.policy.is_pure:
            return math.inf
        return max(_SLOWER_THAN_USUAL * usual * rows, _SHORTEST_BATCH_ALLOWANCE)

    def _patience(self, task: Task) -> float | None:
        if not self._context.policy.is_pure or self._context.call.row_timeout:
            return None  # it may be waiting for a service, or the user has said how long to wait
        patience = max(PATIENCE_SECONDS, _SLOWER_THAN_USUAL * self._context.pace.slowest_batch)
        patience *= _MORE_PATIENCE**task.strikes
        return max(patience, self._workers.patience or 0) if self._workers.busy else patience

    def _try_rows(self, rows: Sequence[int]) -> Failure | None:
        task = Task(self._number, rows[0], rows[-1] + 1, len(rows), only=frozenset(rows), alone=True)
        task = replace(task, batch_seconds=self._batch_seconds(len(rows)))
        return self._workers.call(request(Worker.try_rows, task, self._done_rows.attempt.scratch)).value

    def _take(self, reply: Reply[Outcome]) -> None:
        context, task, outcome = self._context, reply.ticket, reply.value
        self._latest_worker = reply.worker
        if task.checks is not None:
            self._auditor.judge(reply)
            return
        self._alone = False
        self._busy_lanes.remove(context.lane_of(task.split, task.start))
        if context.policy.is_pure and self._endings and task.start >= min(self._endings):
            return
        if context.policy.is_pure and isinstance(outcome, Outcome) and outcome.state:
            traits = context.traits.with_state(outcome.state)
            self._end_at(
                task.start, self._recovery.as_written_from(task, traits, state_reason(outcome.state))
            )
            return
        failure = outcome if isinstance(outcome, Failure) else outcome.failure
        if failure is not None or (isinstance(outcome, Outcome) and outcome.repeated) or task.sort_by:
            context.is_serial = False
        done = 0 if isinstance(outcome, Failure) else self._accept(reply, outcome)
        rest = replace(task, start=task.start + done)
        if failure is not None:
            said = [] if isinstance(outcome, Failure) else outcome.said
            self._last_words = [each for each in said if each.row >= rest.start]
            self._recover(rest, failure)
        elif rest.rows and rest.is_ordinary and not (context.call.batched and context.policy.is_pure):
            self._cutter.gaps.appendleft((rest.start, rest.stop))
        elif rest.rows:
            self._requeue(rest, [replace(rest, strikes=0)])
        if context.has_lanes and self._is_done_with(self._split.shard_of(task.start)):
            self._workers.retire(reply.worker)

    def _is_done_with(self, shard: range) -> bool:
        starts = [*(start for start, _ in self._cutter.gaps), *(task.start for task in self._queue)]
        return not any(start in shard for start in starts)

    def _recover(self, task: Task, failure: Failure) -> None:
        context = self._context
        if not context.recovers and failure.reason is None:
            raise MemGuardError(f"the function {failure.detail}")  # the run will meet that again
        if context.has_lanes and failure.cause is Cause.EXCEPTION:  # datasets lets its other processes finish
            self._end_at(task.start, self._recovery.error_as_written(task, failure))
            return
        try:
            self._requeue(task, self._recovery.recover(task, failure))
        except Restart as restart:
            self._end_at(task.start, restart)
        self._last_words = []

    def _requeue(self, failed: Task, tasks: list[Task]) -> None:
        for task in reversed(tasks):
            untouched = replace(task, start=failed.start, stop=failed.stop) == replace(failed, strikes=0)
            if (
                untouched
                and task.is_ordinary
                and task.rows > task.batch_size >= self._context.pace.batch_size
            ):
                # To be cut afresh, by what is now known.
                self._cutter.gaps.appendleft((task.start, task.stop))
            else:
                self._queue.appendleft(task)

    def _accept(self, reply: Reply[Outcome], outcome: Outcome) -> int:
        """Returns how many of the task's rows are done."""
        context = self._context
        task = replace(reply.ticket, stop=reply.ticket.start + outcome.rows)
        if outcome.state or outcome.effect:
            self._note_more(reply.ticket, outcome)
        if outcome.wrote_early:
            context.departs = True
            context.change(
                "results were written sooner than in plain map, since holding them would not have fitted."
            )
        chunks = self._store(task, outcome)
        self._types.learn(chunks)
        if chunks and task.recast is None:
            self._stop_if_nearly_all_fail(chunks)
            self._recovery.succeeded()
            self._note_time(task, outcome)
            if context.eta is not None:
                context.eta.note(task, reply.worker, reply.seconds, context.pace.workers)
            context.departs |= task.sort_by is not None
            if task.mends is None:
                self._auditor.note(task, chunks, reply)
            if not (task.shrunk or task.unpinned or task.mends):
                weight = self._cutter.weights.between(task.start, task.stop)
                batch_size = context.pace.batch_size
                context.pace.learn(
                    task, outcome, outcome.seconds or reply.seconds, weight, max(self._split.batch_size, 1)
                )
                if context.pace.gpu.most and context.pace.batch_size > batch_size:
                    log.debug("the batches grow to %d rows", context.pace.batch_size)
                    context.change("the batches then grew, as far as the GPU's measured peaks allowed.")
        if context.policy.is_pure:
            self._recycle_if_leaking(reply)
        return outcome.rows

    def _note_more(self, task: Task, outcome: Outcome) -> None:
        """A function that runs as written has shown that its rows cannot be skipped."""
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
        context, done_rows = self._context, self._done_rows
        if task.recast is not None:
            done_rows.merge([task.recast], replace(outcome.chunks[0], name=""))
            return []
        chunks = []
        for chunk in outcome.chunks:
            reused = 0
            if stored := task.mends:
                reused = sum(row not in stored.skipped for row in range(chunk.start, chunk.stop))
                chunk = skipped_rows.spliced(
                    context.call, self._split, stored, chunk, done_rows.attempt.scratch
                )
            chunks.append(done_rows.add(chunk, reusable=context.policy.resumes, resumed_rows=reused))
        done_rows.note_said(outcome.said, chunks)
        if context.planned.writes_to_ram:
            context.meter.files_in_ram += sum(chunk.size for chunk in chunks)
        return chunks

    def _recycle_if_leaking(self, reply: Reply[Outcome]) -> None:
        context, worker = self._context, reply.worker
        if worker is None:
            return
        # A first task also loads libraries and models, which is no leak.
        before = self._kept.get(worker, 0 if context.schedule.estimates.rows_per_worker else reply.kept)
        self._kept[worker] = reply.kept
        gained, room = reply.kept - before, context.engine.worker_room(context)
        if gained > _LEAK_SHARE * room and reply.peak + _NEXT_GAIN * gained > _FULL_SHARE * room:
            context.notice("The function holds on to memory, so its workers are replaced as they grow.")
            self._workers.retire(worker)
            del self._kept[worker]

    def _stop_if_nearly_all_fail(self, chunks: list[Chunk]) -> None:
        if self._context.call.stream is not None or not any(chunk.skipped for chunk in chunks):
            return
        done, total = self._done_rows.done, self._split.rows
        skipped = sum(len(chunk.skipped) for chunk in self._done_rows.chunks)
        fair_share = min(_TRIED_SHARE * total, total if self._context.policy.is_pure else _MOST_TRIED_ONCE)
        # A function that may not be called again loses a whole batch to one bad row.
        lost_whole = self._context.call.batched and not self._context.policy.is_pure
        fewest = max(_FEWEST_TRIED, _FEWEST_BATCHES * chunks[0].batch_size * lost_whole)
        if done >= min(total, max(fewest, fair_share)) and is_nearly_all(skipped, done):
            row, reason = next(iter(self._done_rows.skipped().items()))
            raise nearly_all_failed(skipped, done, self._split.describe(row, row + 1), reason)


def is_nearly_all(skipped: int, done: int) -> bool:
    return skipped > max(_NEARLY_ALL * done, 1)


def nearly_all_failed(skipped: int, done: int, first: str, reason: str) -> MemGuardError:
    return MemGuardError(
        f"{skipped:,} of {done:,} rows failed, so the fault is hardly in the rows. The first was {first}: {reason}."
    )
