"""Decide when and where to stop one cell, script or call, and see to it that the stop arrives.

Past the soft level, a stop waits for the next line of the user's own at which nothing is half done. Past the hard level it
is raised wherever the code is, unless an import, a save or an optimizer's step can still be lent the room to finish.
From then on it is owed, as is a refused request or an ended child: it is raised again after each handler that swallows
it, until an `except MemoryError` takes it or the block ends.
"""

from __future__ import annotations

import _thread
import os
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.guard import frames, refusals, threads, unfinished
from memguard.core.guard.final_error import final_error, is_explained, refusal_behind
from memguard.core.guard.frames import Place, Tracer
from memguard.core.guard.handlers import (
    MEANT_ROLES,
    Role,
    has_meant_handler,
    is_batch_size_search,
    role_of,
)
from memguard.core.guard.levels import Levels
from memguard.core.guard.reach import Reach
from memguard.core.guard.shortage import Explain, RetryStop, Shortage, Stop, child_text
from memguard.core.guard.unfinished import Unfinished
from memguard.core.monitor.page import CHECK
from memguard.core.process.failure import is_raised_by_the_user

# Spent on looking for a safe line after each signal, so that a long write is not slowed.
_SEARCH_SECONDS = 0.01
_POOL_SECONDS = 2.0  # after a child was ended, by when a pool that is not stuck has closed
# For so long, an open file holds back the news of an ended child, which the code may be waiting for.
_FILE_SECONDS = 3.0
_SIGNALS_OF_GROWTH = 3
# An error raised in these would leave the cap or a patch as it should not be.
_WRAPPERS = (
    "contextlib",
    "memguard.core.guard.",
    "memguard.core.monitor.",
    "memguard.cells.",
    "memguard.guarding",
    "memguard.core.patching",
)


class Block:
    def __init__(self, levels: Levels, reach: Reach, namespace: Mapping[str, Any], subject: str) -> None:
        self.levels, self.reach, self._namespace, self._subject = levels, reach, namespace, subject
        self._is_cell = subject != "call"  # a script counts as one
        self._files, self._tracer = unfinished.open_files(), Tracer(self._on_event)
        self._waiting: Shortage | None = None  # for a safe line, and dropped if memory has come back by then
        self._owed: Shortage | None = None
        self._carriers: list[BaseException] = []  # the errors that have been raised for what is owed
        self._of_threads: list[BaseException] = []  # every thread's refusal, while one of them is owed
        self._awaited = Unfinished()  # the work that a waiting stop last found
        self._arrived_in = 0  # the frame that one has just reached
        self._searched = self._signalled_at = self._child_ended_at = 0.0
        self._signals = 0
        self._is_from_a_thread = self._is_acknowledged = False
        self.explain: Explain | None = None
        self._busy_pools = threads.busy_queues()

    @property
    def has_news(self) -> bool:
        page = self.levels.data_cap.page
        return bool(self._owed or self._waiting or page.ended_pid or page.is_over)

    @property
    def is_stopped(self) -> bool:
        return bool(self._carriers)

    def cancel_queued_tasks(self) -> None:
        if self._owed is not None and threads.cancel_queued_tasks(self._busy_pools):
            self._owed.has_cancelled_tasks = True

    def running(self, frame: FrameType | None) -> list[FrameType]:
        """Return the stack, or nothing while IPython runs its own code, which an error could break."""
        stack, is_in_ipython = frames.stack_of(frame)
        return stack if any(map(frames.is_users, stack)) or not (is_in_ipython or self._is_cell) else []

    def watch_handlers(self, frame: FrameType | None) -> None:
        if self._is_from_a_thread and (stack := self.running(frame)):
            self._tracer.follow(stack)

    def on_signal(self, stack: list[FrameType]) -> BaseException | None:
        """Return the error to raise, once the cap is back."""
        self._signals, self._searched = self._signals + 1, 0.0
        self._signalled_at = time.thread_time()
        if self._is_from_a_thread and self._is_settled():
            self._forget()
        self._hear_of_child(stack)
        is_over = self.levels.is_over()
        if not is_over and self._owed is None:
            self._forget()
            return None
        work = self._awaited = unfinished.unfinished_in(stack, self._files)
        is_forced = self.levels.is_past_hard(work)
        if self._owed is None:
            self._waiting = self._shortage(stack)
        self._tracer.follow(stack)
        if stack[-1].f_globals.get("__name__", "").startswith(_WRAPPERS):
            return None
        if not is_over and self._is_on_its_way():
            return None
        if self._is_handling(sys.exc_info()[1]):
            # Its clean-up may be a wait for threads, which would be unguarded if we left them behind.
            is_due = is_forced and stack[-1].f_globals.get("__name__") != "threading"
            if is_forced and not is_due:
                self.cancel_queued_tasks()
        elif self._owed is not None:
            is_due = is_forced or not self._must_wait(work)
        else:
            # The tracer raises it where it can, since an error at the end of a loop may miss the handlers around that.
            is_due = is_forced or (
                frames.is_users(stack[-1]) and role_of(stack[-1]) is Role.UNKNOWN and not work
            )
        return self._stop(stack, work) if is_due else None

    def on_refusal(self, error: BaseException, frame: FrameType) -> None:
        if isinstance(error, Stop) or is_explained(error) or any(error is each for each in self._carriers):
            return
        if self.levels.is_beyond_the_machine(refusals.size_asked(error)):
            return  # it fails without us too, so its handler does what it always did
        if threading.current_thread() is threading.main_thread():
            self.owe(error, frame)
        elif not any(map(has_meant_handler, stack := frames.stack_of(frame)[0])):
            if self._owed is None:
                self._note_owed(error, stack, is_from_a_thread=True)
            if self._is_from_a_thread:
                self._of_threads.append(error)
                # A pool may hand the error to a handler of the main thread's before the monitor's signal comes.
                _thread.interrupt_main(CHECK)  # type: ignore[arg-type]

    def owe(self, error: BaseException, frame: FrameType) -> None:
        stack = frames.stack_of(frame)[0]
        self._note_owed(error, stack)
        self._tracer.follow(stack)
        self._arrive_in(frame)

    def _arrive_in(self, frame: FrameType) -> None:
        self._arrived_in = id(frame)
        if (
            role_of(frame) is Role.SUPPRESSING
        ):  # its handler is on this very line, so no new line will tell of it
            self._recover()

    def acknowledge(self, error: BaseException) -> None:
        if not self._is_carried_by(error):
            return
        if threading.current_thread() is threading.main_thread():
            self._recover()
            self.levels.allow_winding_up()
        else:
            self._is_acknowledged = True  # only the main thread can end its own trace

    def _recover(self) -> None:
        self._forget()
        self.levels.note_recovery()

    def _note_owed(
        self, error: BaseException, stack: list[FrameType], *, is_from_a_thread: bool = False
    ) -> None:
        if self._owed is None:
            found = self._refused(error, [Place.of(each) for each in stack])
            found.unfinished = unfinished.unfinished_in(stack, self._files)
            # In one step, since the main thread may take a signal while another is in here.
            self._owed, self._carriers, self._is_from_a_thread = found, [error], is_from_a_thread
        elif not is_from_a_thread:
            self._carriers.append(error)
        self.levels.note_stop()

    def _hear_of_child(self, stack: list[FrameType]) -> None:
        page = self.levels.data_cap.page
        if pid := page.ended_pid:
            if self._owed is None:
                child = child_text(pid, os.fsdecode(page.ended_command).split(), page.ended_size)
                self._owed = replace(self._shortage(stack), child=child, used=page.ended_total)
                self._child_ended_at = time.monotonic()
            page.is_stop_owed, page.ended_pid = 1, 0
        elif self._child_ended_at and time.monotonic() > self._child_ended_at + _POOL_SECONDS:
            threads.unlock_closing_pool(stack)

    def _shortage(self, stack: list[FrameType]) -> Shortage:
        levels = self.levels
        return Shortage(
            self._subject,
            levels.data_cap.used(),
            levels.baseline,
            levels.limit,
            [Place.of(frame) for frame in stack],
            was_growing=self._signals >= _SIGNALS_OF_GROWTH,
            others=levels.others_text(),
        )

    def _refused(self, error: BaseException, places: list[Place]) -> Shortage:
        found = replace(self._shortage([]), places=places, asked=refusals.size_asked(error))
        found.is_refusal = not isinstance(error, Stop)
        if found.asked < self.levels.limit - self.levels.hard or found.used + found.asked < self.levels.hard:
            # What a native loop or a comprehension had built is gone before its error is heard of.
            found.used = max(found.used, self.levels.data_cap.page.recent_peak)
        return found

    def _is_handling(self, error: BaseException | None) -> bool:
        return any(isinstance(each, Stop) or refusals.is_refusal(each) for each in frames.linked(error))

    def _is_carried_by(self, error: BaseException | None) -> bool:
        return any(each is carrier for each in frames.linked(error) for carrier in self._carriers)

    def _is_on_its_way(self) -> bool:
        """Tell whether a thread's refusal may still reach a handler that is meant for it."""
        return (
            self._is_from_a_thread and len(self._carriers) == 1 and threads.is_on_its_way(self._carriers[0])
        )

    def _is_settled(self) -> bool:
        """An error is settled if it was only made and never raised, or if a thread's error has been dealt with."""
        if self._is_acknowledged:
            return True
        if not self._carriers or any(isinstance(error, Stop | MemGuardError) for error in self._carriers):
            return False
        if self._is_from_a_thread:  # a pool's map raises only one of its tasks' errors
            return all(map(_met_its_handler, self._carriers)) or any(map(_met_its_handler, self._of_threads))
        return not any(error.__traceback__ for error in self._carriers)

    def _is_safe(self, stack: list[FrameType], work: Unfinished) -> bool:
        return not work and all(role_of(each) is not Role.CLEAN_UP for each in filter(frames.is_users, stack))

    def _must_wait(self, work: Unfinished) -> bool:
        if work.package or work.is_stepping or work.is_saving:
            return True
        return bool(work) and not self._carriers and time.monotonic() < self._child_ended_at + _FILE_SECONDS

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self.levels.is_in_force:
            return
        if event == "exception" and self._is_carried_by(argument[1]):
            self._arrive_in(frame)
        elif event == "line":
            has_arrived = self._arrived_in == id(frame)
            if has_arrived:
                self._arrived_in = 0
            if has_arrived or self._is_carried_by(sys.exc_info()[1]):
                self._on_handler_line(frame)
            elif frames.is_users(frame) and role_of(frame) in (Role.ORDINARY, Role.SWALLOWING):
                self._on_users_line(frame)

    def _on_handler_line(self, frame: FrameType) -> None:
        role, error = role_of(frame), self._carriers[-1]
        if self._is_settled():
            self._forget()
        elif role in MEANT_ROLES or (is_batch_size_search(frame) and isinstance(error, RuntimeError)):
            self._recover()
        elif role is Role.SWALLOWING and frames.is_users(frame):
            # Such a handler may delete the file that it takes for broken, so not even its first line runs.
            assert self._owed is not None
            self._owed.was_swallowed = True
            frames.leave_handler(frame)
            raise self._stop(self.running(frame), Unfinished())

    def _on_users_line(self, frame: FrameType) -> None:
        if self._is_on_its_way():
            if time.thread_time() > self._signalled_at + _SEARCH_SECONDS:
                self._tracer.stop()  # until the next signal, since a pool may keep it for hours
            return
        began, stack = time.thread_time(), self.running(frame)
        if not stack or self._is_handling(sys.exc_info()[1]):
            return
        if self._is_settled():
            return self._forget()
        if self._carriers or not self._awaited.has_open_file():
            self._awaited = unfinished.unfinished_in(stack, self._files)
        work = self._awaited
        if self._carriers and not self._must_wait(work):
            raise self._stop(stack, work)
        if self._is_safe(stack, work):
            if self._owed is None and not self.levels.is_over():
                return self._forget()
            found = self._owed or self._waiting
            assert found is not None
            statement = next(filter(frames.is_users, stack))
            if all(place.code is not statement.f_code for place in found.places):
                found.went_on_to = statement.f_lineno
            raise self._stop(stack, work)
        self._searched += time.thread_time() - began
        if self._searched > _SEARCH_SECONDS and not self._carriers:
            self._tracer.stop()

    def _stop(self, stack: list[FrameType], work: Unfinished) -> BaseException:
        found = self._owed = self._owed or self._waiting
        assert found is not None
        found.unfinished |= work
        self.levels.note_stop()
        if any(map(is_batch_size_search, stack)) and not found.child:
            error: BaseException = RetryStop(f"The kernel is out of memory. {found.cause()}")
        else:
            error = Stop(found.cause())
        self._carriers.append(error)
        return error

    def _forget(self) -> None:
        for error in self._carriers:
            unfinished.mend_optimizer(frame for frame, _ in traceback.walk_tb(error.__traceback__))
        self._tracer.stop()
        self._waiting, self._owed, self._carriers, self._arrived_in = None, None, [], 0
        self._is_from_a_thread = self._is_acknowledged = False
        self._of_threads = []
        self.levels.data_cap.page.is_stop_owed = 0

    def close(self) -> None:
        self._forget()

    def outcome(self, error: BaseException | None) -> BaseException | None:
        """Return the error to end with: `error` itself, unless memory was the cause or a stop has yet to arrive."""
        if self._is_settled() and not self._is_carried_by(error):
            self._forget()
        self._hear_of_child([])
        found, errors = self._behind(error), [*self._carriers, *filter(None, [error])]
        self._forget()
        if found is None:
            return error
        if isinstance(errors[0] if errors else None, MemGuardError):
            return errors[0]  # a call that was sized and not made says all that there is to say
        return final_error(found, errors, self.explain, self._namespace, self.levels.data_cap.used)

    def _behind(self, error: BaseException | None) -> Shortage | None:
        found = self._owed
        if error is None:
            if found is None and self.levels.is_past_limit():
                # After a native call that ends a statement, the signal finds only IPython's frames, and nothing waits.
                found = replace(
                    self._waiting or self._shortage([]), used=self.levels.data_cap.used(), was_growing=False
                )
            return found and replace(found, went_on_to=0)
        if isinstance(error, SystemExit) and self._carriers:
            return found
        if not isinstance(error, Exception) or isinstance(error, MemGuardError) or is_explained(error):
            return None
        is_own = is_raised_by_the_user(error) and not any(error is each for each in self._carriers)
        if is_own and (found is None or (self._is_cell and self._is_carried_by(error))):
            return None
        if found is None and (refusal := refusal_behind(error)):
            return self._refused(refusal, frames.places_in(error.__traceback__))
        if found is not None and not found.places:
            found.places = frames.places_in(error.__traceback__)
        return found


def _met_its_handler(error: BaseException) -> bool:
    return error.__traceback__ is not None and has_meant_handler(error.__traceback__.tb_frame)
