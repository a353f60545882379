"""Decide what to do when a task fails: retry it, shrink it, find the row to blame, or stop."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from memguard.core.errors import RESUMES, DoesNotFit, disk_full_error
from memguard.core.log import log
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.workers import Reply, Workers, request
from memguard.core.units import count_text, size_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.host import failing_rows
from memguard.mapping.function.policy import Traits, policy_for
from memguard.mapping.profile.measurements import why_the_size_is_kept
from memguard.mapping.run.context import LESS_PADDING, Context, Restart
from memguard.mapping.run.tasks import Bisection, Conversion, Outcome, Task
from memguard.mapping.run.worker import Worker

_OR_SKIP = 'To leave such rows out, use on_error="skip" (--on-error skip).'
_TRIES = {Cause.CRASH: 3, Cause.STALL: 2}  # a worker can be killed for no fault of its row
_WORTH_HALVING = 16  # rows; below this, fewer workers cost less speed than smaller batches
# Each shortage adds 1 to the pressure, and each good task takes a little off. One odd row changes nothing.
_RELIEF, _ENOUGH_PRESSURE, _LASTING_PRESSURE = 0.2, 1.5, 3
_DROPPED_WORKERS = 4  # one in so many
_MOST_CONVERSION_TRIES = 3
_SMALLER = 4  # times, for a size to try where none has been seen to fit
# A worker that computes is never taken for stalled. One that is idle gets this long, or ten of the slowest batches.
_PATIENCE_SECONDS, _PATIENCE_BATCHES = 30.0, 10
_MORE_PATIENCE = 4  # times as long on each retry
# A worker is replaced when it gains this share of its room in a task, and would soon pass that share.
_LEAK_SHARE, _FULL_SHARE, _NEXT_GAIN = 0.02, 0.8, 1.5


class Recovery:
    """Turns a failed task into the tasks that replace it, or raises.

    The rows before and after the suspect one go back as they were. The suspect is tried again after a crash, made
    smaller after a shortage, and halved until one row is left to blame. An error or a hang may be the worker's own
    fault, so the run then goes on as written. There, nothing is tried again.
    """

    def __init__(self, context: Context, number: int) -> None:
        self._context = context
        self._number, self._split = number, context.call.splits[number]
        self._left_out = context.left_out.setdefault(number, {})
        self._pressure = 0.0  # recent memory failures
        self._kept: dict[object, int] = {}  # by worker: its growth after its latest task

    def succeeded(self) -> None:
        self._pressure = max(self._pressure - _RELIEF, 0)

    def patience(self, task: Task, workers: Workers) -> float | None:
        """Returns how long a worker may do nothing at all before it counts as stalled."""
        context = self._context
        if not context.policy.is_pure or context.call.row_timeout:
            return None  # it may be waiting for a service, or the user has said how long to wait
        seconds = max(_PATIENCE_SECONDS, _PATIENCE_BATCHES * context.pace.slowest_batch)
        seconds *= _MORE_PATIENCE**task.failures
        return max(seconds, workers.patience or 0) if workers.busy else seconds

    def is_leaking(self, reply: Reply[Outcome]) -> bool:
        """Returns whether the worker should be replaced before its next task."""
        context, worker = self._context, reply.worker
        if worker is None:
            return False
        # A first task also loads libraries and models, which is no leak.
        before = self._kept.pop(worker, 0 if context.schedule.estimates.rows_per_worker else reply.kept)
        gained, room = reply.kept - before, context.engine.worker_room(context)
        if gained > _LEAK_SHARE * room and reply.peak + _NEXT_GAIN * gained > _FULL_SHARE * room:
            return True
        self._kept[worker] = reply.kept
        return False

    def recover(self, task: Task, failure: Failure) -> list[Task]:
        """Returns tasks that cover the failed one's rows."""
        log.debug("on rows %d to %d, the function %s", task.start, task.stop - 1, failure.detail)
        self._stop_if_final(task, failure)
        if isinstance(task, Conversion):
            if failure.worker_lost and task.failures < _MOST_CONVERSION_TRIES:
                return [replace(task, failures=task.failures + 1, alone=True)]
            self._raise(failure, task.start, task.stop)
        if not self._context.policy.is_pure:
            raise self.error_as_written(task, failure)
        if (
            failure.cause is Cause.GPU_MEMORY
            and self._context.pace.gpu.most
            and min(task.batch_size, task.rows) > 1
        ):
            return self._halve_on_gpu(task, failure)
        if task.sort_by is not None:  # the rows to blame are found in their own order
            return [replace(task, sort_by=None)]
        on_one_row = failure.inside and not self._context.call.batched
        if on_one_row and failure.cause is Cause.EXCEPTION and not self._context.skip_errors:
            self._give_up(task, failure, failure.start)
        if failure.cause is Cause.GPU_MEMORY or (
            failure.cause is Cause.MEMORY and not task.shrunk and not task.alone
        ):
            self._ease(task, failure)
        elif failure.worker_lost and not failure.cause.is_shortage and not task.failures:
            how = f"ended its process with {failure.ending}" if failure.ending else failure.detail
            self._context.notice(f"Replaced a worker that {how}.")

        row = min(max(failure.start, task.start), task.stop - 1)
        start = row if on_one_row else task.batch_start(row)
        stop = row + 1 if on_one_row else min(start + task.batch_size, task.stop)
        suspect = replace(task, start=start, stop=stop)
        others = [
            replace(task, start=a, stop=b, failures=0) for a, b in ((task.start, start), (stop, task.stop))
        ]
        # Between two calls of the function, the cursor may be one batch behind the trouble.
        certain = suspect.rows == task.rows or (failure.inside and not failure.cause.is_shortage)
        retries = self._retry(suspect, failure) if certain else [suspect]
        return sorted((t for t in (*others, *retries) if t.rows), key=lambda t: t.start)

    def _halve_on_gpu(self, task: Task, failure: Failure) -> list[Task]:
        context = self._context
        batch_size = context.pace.gpu.after_shortage(min(task.batch_size, task.rows))
        context.pace.batch_size = min(context.pace.batch_size, batch_size)
        context.notice("The GPU ran short of memory, so the batches were halved. They will grow again.")
        self._note_smaller_batches()
        start = task.start if task.sort_by else task.batch_start(failure.start)
        middle = min(start + task.batch_size, task.stop)  # the others are cut afresh, as the batches grow
        before, after = replace(task, stop=start, failures=0), replace(task, start=middle, failures=0)
        pieces = (before, replace(task, batch_size=batch_size, start=start, stop=middle), after)
        return [piece for piece in pieces if piece.rows]

    def _stop_if_final(self, task: Task, failure: Failure) -> None:
        """Raises if no retry could help. An effect that the seal held back restarts the run as written."""
        if failure.cause is Cause.INTERRUPT:  # a real one never reaches a sealed worker
            self._confirm_as_written(task, failure)
        if failure.cause in (Cause.REFUSED, Cause.INTERRUPT, Cause.GPU_SPOILED):
            self._raise(failure, task.start, task.stop)
        if failure.cause is Cause.DISK_FULL:
            raise disk_full_error() from (failure.error.unpack() if failure.error else None)
        if failure.reason is not None:
            traits = self._context.traits.with_reason(failure.reason)
            if not self._context.policy.is_pure:  # it could not even be sent to its worker
                self._context.engine.refuse(traits)
                self._raise(failure, task.start, task.stop)
            raise self.as_written_from(task, traits, failure.reason)

    def as_written_from(self, task: Task, traits: Traits, reason: Reason) -> Restart:
        """Returns a restart at plain map's batch or write, since the function may change what that holds."""
        notice = f"The function {reason}, so from here it runs as written."
        is_tuned_again = policy_for(traits, self._context.engine.terms).is_pure  # in the kernel, on its GPU
        return Restart(traits, "" if is_tuned_again else notice, self._split.batch_at(task.start).start)

    def _give_up(self, task: Task, failure: Failure, row: int) -> NoReturn:
        self._context.blamed = (self._number, row)
        self._confirm_as_written(task, failure)
        self._raise(failure, row, row + 1)

    def _confirm_as_written(self, task: Task, failure: Failure) -> None:
        """Has the chunk run as written. The error may be the seal's doing, and if not, it gets its real frames."""
        policy = self._context.policy
        if failure.cause.is_raised and policy.is_pure and not (policy.in_kernel or policy.named_workers):
            raise Restart(self._context.traits.with_reason(Reason(Why.RAISED)), "", task.start)

    def _ease(self, task: Task, failure: Failure) -> None:
        """Makes later tasks lighter, once trouble has shown itself to be more than one odd row."""
        context, pace = self._context, self._context.pace
        if (done := failure.start - task.start) > task.batch_size:
            pace.most_rows = done / 2
        urgent = failure.cause is Cause.GPU_MEMORY or context.meter.squeezed
        self._pressure += 2 if urgent else 1
        if self._pressure < _ENOUGH_PRESSURE or task.batch_size > pace.batch_size:
            return
        self._pressure = 1
        why = "Another program took memory" if context.meter.squeezed else "Memory ran short"
        free = context.schedule.regroups_freely
        if (
            pace.workers > 1
            and context.engine.shares_memory
            and not (free and pace.batch_size > _WORTH_HALVING)
        ):
            pace.workers -= max(pace.workers // _DROPPED_WORKERS, 1)
            context.notice(f"{why}: going on with {count_text(pace.workers, 'worker')}.")
        elif free and pace.batch_size > 1:
            pace.batch_size, pace.learns_batch_size = pace.batch_size // 2, False
            context.notice(f"{why}: going on with {context.call.batch_size_argument}={pace.batch_size}.")
            self._note_smaller_batches()

    def _retry(self, task: Task, failure: Failure) -> list[Task]:
        if failure.cause.is_shortage:
            return self._retry_lighter(task, failure)
        if failure.cause is Cause.EXCEPTION:
            ours = task.features is not None and self._context.call.arguments.get("features") is None
            if ours and not failure.inside:  # perhaps only the earlier rows' types were too narrow
                return [replace(task, infers_types=True)]
            may_split = self._context.skip_errors or not failure.inside
            if task.rows > 1 and may_split and self._context.schedule.regroups_freely:
                if self._context.call.batched:
                    self._context.change("a batch that failed was split, so its rows were in smaller ones.")
                return [replace(task, batch_size=(task.rows + 1) // 2)]
        elif task.failures + 1 < _TRIES.get(failure.cause, 1) * (2 if failure.killed else 1):
            return [replace(task, failures=task.failures + 1)]
        if failure.cause is Cause.STALL and not self._context.policy.named_workers:
            # A fork inherits locks and thread pools, but not the threads that would release them.
            hangs = Reason(Why.HANGS)
            raise self.as_written_from(task, self._context.traits.with_reason(hangs), hangs)
        return self._blame(task, failure)

    def _retry_lighter(self, task: Task, failure: Failure) -> list[Task]:
        context = self._context
        free, refused = context.schedule.regroups_freely, not failure.worker_lost
        if not task.alone and not refused and not (free and task.rows > 1):
            return [replace(task, alone=True)]
        if task.rows > 1 and (free or context.schedule.dependence is Dependence.PADDING):
            batch_size = (task.rows + 1) // 2
            context.notice("A batch needed more memory than forecast, and was retried in smaller ones.")
            self._note_smaller_batches()
            if not free and not task.shrunk:
                self._pressure += 1
                if self._pressure > _LASTING_PRESSURE:
                    context.pace.batch_size = min(context.pace.batch_size, batch_size)
            return [replace(task, batch_size=batch_size, shrunk=True)]
        if context.meter.squeezed and not refused:
            left = size_text(max(context.meter.headroom, 0))
            raise DoesNotFit(f"Other programs have left only {left} of RAM for this run. {RESUMES}")
        return self._blame(task, failure)

    def _note_smaller_batches(self) -> None:
        if not self._context.schedule.regroups_freely:
            self._context.change(LESS_PADDING, warn=True)
        elif self._context.call.batched:
            self._context.change(
                "some batches ran short of memory and were made smaller; floats may move by rounding."
            )

    def _blame(self, task: Task, failure: Failure) -> list[Task]:
        if task.rows > 1:
            where = (task.split, task.start, task.stop, task.batch_size)
            return [Bisection(*where, alone=True, failures=task.failures, failed=task, failure=failure)]
        self._leave_out(task, task.start, failure)
        return [task]

    def _leave_out(self, task: Task, row: int, failure: Failure) -> None:
        if not self._context.skip_errors:
            self._give_up(task, failure, row)
        self._left_out[row] = failure.summary

    def bisect(self, bisection: Bisection, workers: Workers, folder: Path) -> Task:
        """Halves a failing batch until single rows are left, and returns the task to run without those."""
        task, original = bisection.failed, bisection.failure
        rows = [row for row in range(task.start, task.stop) if row not in self._left_out]
        known, passing = len(self._left_out), [0]

        def attempt(group: list[int]) -> Failure | None:
            start, stop = group[0], group[-1] + 1
            skip = dict.fromkeys(set(range(start, stop)) - set(group), "")
            seconds = self._context.batch_seconds(len(group))
            half = Task(self._number, start, stop, len(group), skip=skip, batch_seconds=seconds, alone=True)
            return workers.call(request(Worker.try_rows, half, folder)).value

        def guilty(group: list[int]) -> Failure | None:
            failure = attempt(group)
            if failure is not None and failure.cause is Cause.CRASH and len(group) == 1:
                failure = attempt(group)
            if failure is None:
                passing.append(len(group))
                return None
            self._stop_if_final(task, failure)
            return failure if _alike(failure, original) else None

        for row, failure in failing_rows(rows, guilty):
            self._leave_out(task, row, failure)
        largest_passing = max(passing)
        if len(self._left_out) > known:
            return replace(task, alone=False, failures=0)
        if original.cause is Cause.ROW_TIMEOUT and not task.patient:
            return replace(task, alone=False, patient=True)
        if original.cause.is_shortage and largest_passing:
            why = why_the_size_is_kept(self._context.schedule.dependence)
            advice = f"batch_size={largest_passing} fits here. {why}"
            raise original.exception(self._split.describe(task.start, task.stop), advice)
        self._confirm_as_written(task, original)
        raise original.exception(
            self._split.describe(task.start, task.stop), "No row of these fails on its own."
        )

    def error_as_written(self, task: Task, failure: Failure) -> BaseException:
        """Returns the error that ends the run, since a retry would repeat the effects of the rows in hand."""
        context = self._context
        start, stop = (failure.start, failure.stop) if failure.inside else (task.start, task.stop)
        if (
            context.blamed is not None
            and context.blamed[0] == self._number
            and start <= context.blamed[1] < stop
        ):
            start, stop = context.blamed[1], context.blamed[1] + 1
        if failure.cause is Cause.EXCEPTION or (
            failure.cause is Cause.ROW_TIMEOUT and not failure.worker_lost
        ):
            return self._error(failure, start, stop)
        advice = [f"It was not tried again, because it {context.policy.why_as_written}."]
        held = min(task.batch_size, stop - start)
        if failure.cause.is_shortage and held > 1:
            advice.append(f"Try {context.call.batch_size_argument}={max(held // _SMALLER, 1)}.")
        if context.policy.resumes:
            advice.append(RESUMES)
        return failure.exception(self._split.describe(start, stop), " ".join(advice))

    def _error(self, failure: Failure, start: int, stop: int) -> BaseException:
        advice = _OR_SKIP if stop - start == 1 and not self._context.skip_errors else ""
        return failure.exception(self._split.describe(start, stop), self._context.advice or advice)

    def _raise(self, failure: Failure, start: int, stop: int) -> NoReturn:
        raise self._error(failure, start, stop)


def _alike(one: Failure, other: Failure) -> bool:
    """Returns whether they are one failure. A different error in a smaller batch is the regrouping's, and blames no row."""
    if one.cause is Cause.EXCEPTION and other.cause is Cause.EXCEPTION:
        return one.error_type == other.error_type
    return one.cause is other.cause
