"""What to do when a task fails: retry it, shrink it, find the row to blame, or stop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

from memguard.core.errors import RESUMES, DoesNotFit, disk_full_error
from memguard.core.log import log
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.reasons import Reason, Why
from memguard.core.units import count_text, size_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.host import failing_rows
from memguard.mapping.function.policy import Traits, policy_for
from memguard.mapping.profile.measurements import why_the_size_is_kept
from memguard.mapping.run.context import LESS_PADDING, Context, Restart
from memguard.mapping.run.tasks import Task

_OR_SKIP = 'To leave such rows out, use on_error="skip" (--on-error skip).'
_TRIES = {Cause.CRASH: 3, Cause.STALL: 2}  # a worker can be killed for no fault of its row
_WORTH_HALVING = 16  # rows; below this, fewer workers cost less speed than smaller batches
# Each shortage adds 1 to the pressure, and each good task takes a little off. One odd row changes nothing.
_RELIEF, _ENOUGH_PRESSURE, _LASTING_PRESSURE = 0.2, 1.5, 3
_DROPPED_WORKERS = 4  # one in so many
_MOST_CONVERSION_TRIES = 3
_SMALLER = 4  # times, for a size to try where none has been seen to fit


class Recovery:
    """Turns a failed task into the tasks that replace it, or raises.

    The rows before and after the suspect one go back as they were. The suspect is tried again after a crash, made
    smaller after a shortage, and halved until one row is left to blame. An error or a hang may be the worker's own
    fault, so the run then goes on as written. There, nothing is tried again.
    """

    def __init__(self, context: Context, number: int) -> None:
        self._context = context
        self._number, self._split = number, context.call.splits[number]
        self._condemned = context.condemned.setdefault(number, {})
        self._pressure = 0.0  # recent memory failures

    def succeeded(self) -> None:
        self._pressure = max(self._pressure - _RELIEF, 0)

    def recover(self, task: Task, failure: Failure) -> list[Task]:
        """Tasks that cover the failed one's rows."""
        log.debug("on rows %d to %d, the function %s", task.start, task.stop - 1, failure.detail)
        self._stop_if_final(task, failure)
        if task.recast is not None:
            if failure.worker_lost and task.strikes < _MOST_CONVERSION_TRIES:
                return [replace(task, strikes=task.strikes + 1, alone=True)]
            self._raise(failure, task.start, task.stop)
        if not self._context.policy.is_pure:
            raise self.error_as_written(task, failure)
        context = self._context
        if (
            failure.cause is Cause.GPU_MEMORY
            and context.pace.gpu.most
            and min(task.batch_size, task.rows) > 1
        ):
            batch_size = context.pace.gpu.after_shortage(min(task.batch_size, task.rows))
            context.pace.batch_size = min(context.pace.batch_size, batch_size)
            context.notice("The GPU ran short of memory, so the batches were halved. They will grow again.")
            self._note_smaller_batches()
            start = task.start if task.sort_by else task.batch_start(failure.start)
            middle = min(start + task.batch_size, task.stop)  # the others are cut afresh, as the batches grow
            before, after = replace(task, stop=start, strikes=0), replace(task, start=middle, strikes=0)
            pieces = (before, replace(task, batch_size=batch_size, start=start, stop=middle), after)
            return [piece for piece in pieces if piece.rows]
        if task.sort_by is not None:  # the rows to blame are found in their own order
            return [replace(task, sort_by=None)]
        on_one_row = failure.inside and not self._context.call.batched
        if on_one_row and failure.cause is Cause.EXCEPTION and not self._context.skip_errors:
            self._give_up(task, failure, failure.start)
        if failure.cause is Cause.GPU_MEMORY or (
            failure.cause is Cause.MEMORY and not task.shrunk and not task.alone
        ):
            self._ease(task, failure)
        elif failure.worker_lost and not failure.cause.is_shortage and not task.strikes:
            how = f"ended its process with {failure.ending}" if failure.ending else failure.detail
            self._context.notice(f"Replaced a worker that {how}.")

        row = min(max(failure.start, task.start), task.stop - 1)
        start = row if on_one_row else task.batch_start(row)
        stop = row + 1 if on_one_row else min(start + task.batch_size, task.stop)
        suspect = replace(task, start=start, stop=stop)
        others = [
            replace(task, start=a, stop=b, strikes=0) for a, b in ((task.start, start), (stop, task.stop))
        ]
        # Between two calls of the function, the cursor may be one batch behind the trouble.
        certain = suspect.rows == task.rows or (failure.inside and not failure.cause.is_shortage)
        retries = self._retry(suspect, failure) if certain else [suspect]
        return sorted((t for t in (*others, *retries) if t.rows), key=lambda t: t.start)

    def _stop_if_final(self, task: Task, failure: Failure) -> None:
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
        """From the start of plain map's batch or write, since the function may go on to change what that holds."""
        notice = f"The function {reason}, so from here it runs as written."
        is_tuned_again = policy_for(traits, self._context.engine.terms).is_pure  # in the kernel, on its GPU
        return Restart(traits, "" if is_tuned_again else notice, self._split.batch_at(task.start).start)

    def _give_up(self, task: Task, failure: Failure, row: int) -> NoReturn:
        self._context.blamed = (self._number, row)
        self._confirm_as_written(task, failure)
        self._raise(failure, row, row + 1)

    def _confirm_as_written(self, task: Task, failure: Failure) -> None:
        """If the error is the function's own it comes again there, with its real frames."""
        policy = self._context.policy
        if failure.cause.is_raised and policy.is_pure and not (policy.in_kernel or policy.named_workers):
            raise Restart(self._context.traits.with_reason(Reason(Why.RAISED)), "", task.start)

    def _ease(self, task: Task, failure: Failure) -> None:
        """Make later tasks lighter, once trouble has shown itself to be more than one odd row."""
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
                return [replace(task, unpinned=True)]
            may_part = self._context.skip_errors or not failure.inside
            if task.rows > 1 and may_part and self._context.schedule.regroups_freely:
                if self._context.call.batched:
                    self._context.change("a batch that failed was split, so its rows were in smaller ones.")
                return [replace(task, batch_size=(task.rows + 1) // 2)]
        elif task.strikes + 1 < _TRIES.get(failure.cause, 1) * (2 if failure.killed else 1):
            return [replace(task, strikes=task.strikes + 1)]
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
            return [replace(task, inquiry=failure, alone=True)]
        self._condemn(task, task.start, failure)
        return [task]

    def _condemn(self, task: Task, row: int, failure: Failure) -> None:
        if not self._context.skip_errors:
            self._give_up(task, failure, row)
        self._condemned[row] = failure.summary

    def inquire(self, task: Task, attempt: Callable[[Sequence[int]], Failure | None]) -> Task:
        """Halve a failing batch, throwing the results away, until single rows are left."""
        original = task.inquiry
        assert original is not None
        rows = [row for row in range(task.start, task.stop) if row not in self._condemned]
        known, passing = len(self._condemned), [0]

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
            self._condemn(task, row, failure)
        largest_passing = max(passing)
        if len(self._condemned) > known:
            return replace(task, inquiry=None, alone=False, strikes=0)
        if original.cause is Cause.ROW_TIMEOUT and not task.patient:
            return replace(task, inquiry=None, alone=False, patient=True)
        if original.cause.is_shortage and largest_passing:
            why = why_the_size_is_kept(self._context.schedule.dependence)
            advice = f"batch_size={largest_passing} fits here. {why}"
            raise original.exception(self._split.describe(task.start, task.stop), advice)
        self._confirm_as_written(task, original)
        raise original.exception(
            self._split.describe(task.start, task.stop), "No row of these fails on its own."
        )

    def error_as_written(self, task: Task, failure: Failure) -> BaseException:
        """A retry would repeat the effects of the rows in hand, so the run ends."""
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
    """A different error in a smaller batch comes from the regrouping, and blames no row."""
    if one.cause is Cause.EXCEPTION and other.cause is Cause.EXCEPTION:
        return one.error_type == other.error_type
    return one.cause is other.cause
