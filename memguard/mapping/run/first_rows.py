"""Run rows in one child, a step at a time, and give them up at the first trouble."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import replace
from functools import partial

from memguard.core.log import log
from memguard.core.process.pool import Pool
from memguard.core.process.workers import Reply
from memguard.core.units import MB
from memguard.mapping.run.context import Context, Restart
from memguard.mapping.run.pace import Pace
from memguard.mapping.run.scheduler import Scheduler
from memguard.mapping.run.stored_work import StoredWork
from memguard.mapping.run.tasks import Outcome
from memguard.report.progress import Listener

_TASK_SECONDS = 0.4  # short, since nothing yet says how much a row's result holds
_MOST_GROWTH, _GROWTH_SHARE = 300 * MB, 1 / 4  # past either, of the headroom, the job is no small one


class FirstRows:
    def __init__(self, context: Context, stored_work: StoredWork) -> None:
        self.context, self._stored_work = context, stored_work
        self._write, context.display = context.display.write, Listener()
        context.recovers, context.folders = False, stored_work.folders
        self.pool: Pool | None = None
        self.is_finished = False
        self.traits = context.traits  # with what stopped them, if the function is not pure
        self.start()

    def start(self) -> None:
        self._steps: Generator[None, None, None] | None = self._run()
        self.peak = 0

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def progress(self) -> tuple[int, int]:
        """The rows done and the rows in all, of the splits that need the function."""
        own = [
            done_rows
            for number, done_rows in enumerate(self._stored_work.done_by_split)
            if number not in self._stored_work.ready
        ]
        return sum(done_rows.done for done_rows in own), sum(done_rows.split.rows for done_rows in own)

    def give_up(self) -> bool:
        """Returns whether that freed a worker."""
        had_worker = self.pool is not None
        if not self.is_finished and (had_worker or self._steps is not None):
            self.close()
            self.context.timed = []
            for done_rows in self._stored_work.done_by_split:
                done_rows.remove_all()
        return had_worker

    def close(self) -> None:
        pool, self.pool = self.pool, None
        self.context.meter.spare_work = lambda: False
        if pool is not None:
            pool.close(in_haste=self.is_finished and not self.context.traits.on_gpu)
        self.stop()

    def stop(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()
            if self.pool is not None and not self.context.is_serial:
                self.give_up()

    def step(self) -> None:
        if self._steps is None:
            return
        try:
            next(self._steps)
        except StopIteration:
            self.is_finished, self._steps = True, None
            self.close()
        except Exception as error:
            log.debug("gave up the first rows: %r", error)
            # Only a probe can tell a model's set-up from state.
            if isinstance(error, Restart) and not (error.traits.state and error.traits.weights):
                self.traits = error.traits
            self.give_up()
        except BaseException:
            self._steps = None  # or its next step would look like the end of the rows
            raise
        else:
            if self.peak > min(_MOST_GROWTH, _GROWTH_SHARE * self.context.meter.headroom):
                log.debug("gave up the first rows, which take too much memory for a small job")
                self.give_up()

    def _replies(self, pool: Pool) -> list[Reply[Outcome]]:
        replies = pool.ready()
        self.peak = max(self.peak, pool.growth(), *(reply.peak for reply in replies))
        return replies

    def _run(self) -> Generator[None, None, None]:
        context = self.context
        context.pace, context.timed = replace(Pace.of(context.schedule), longest_task=_TASK_SECONDS), []
        pool = context.engine.workers(context, self._on_native_output)
        assert isinstance(pool, Pool)
        self.pool = pool
        for number, done_rows in enumerate(self._stored_work.done_by_split):
            if number not in self._stored_work.ready:
                yield from Scheduler(context, number, done_rows, pool).steps(partial(self._replies, pool))

    def _on_native_output(self, text: str) -> None:
        if text:
            self._write(text)
