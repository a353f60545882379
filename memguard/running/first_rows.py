"""Run rows in one child, a step at a time, and give them up at the first trouble."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import replace
from functools import partial

from memguard.log import log
from memguard.planning.plan import Planned
from memguard.records.events import Listener
from memguard.records.profile import Profile
from memguard.running.context import Context, Restart
from memguard.running.pace import Pace
from memguard.running.scheduler import Scheduler
from memguard.running.shelf import Shelf
from memguard.running.state_return import carry_state
from memguard.running.tasks import Outcome
from memguard.sandbox.pool import Pool
from memguard.sandbox.workers import Reply
from memguard.units import MB

_TASK_SECONDS = 0.4  # short, since nothing yet says how much a row's result holds
_MOST_GROWTH, _GROWTH_SHARE = 300 * MB, 1 / 4  # past either, of the headroom, the job is no small one


class Held(Listener):
    """Holds back what the function prints, since rows that are given up will print it again."""

    def __init__(self) -> None:
        super().__init__()
        self.text = ""

    def write(self, text: str) -> None:
        self.text += text


class FirstRows:
    def __init__(self, context: Context, shelf: Shelf, replan: Callable[[Profile], Planned]) -> None:
        self.context, self._shelf, self._replan = context, shelf, replan
        self.held = context.display = Held()
        context.recovers = False
        self.pool: Pool | None = None
        self.is_finished = False
        self.given_up_text = ""
        self.start()

    def start(self) -> None:
        self._steps: Generator[None, None, None] | None = self._run()
        self.peak = 0

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def progress(self) -> tuple[int, int]:
        """The rows done and the rows in all, of the splits that need the function."""
        own = [ledger for number, ledger in enumerate(self._shelf.ledgers) if number not in self._shelf.ready]
        return sum(ledger.done for ledger in own), sum(ledger.split.rows for ledger in own)

    def give_up(self) -> bool:
        """Returns whether that freed a worker."""
        had_worker = self.pool is not None
        if not self.is_finished and (had_worker or self._steps is not None):
            self.close()
            self.given_up_text, self.held.text, self.context.timed = self.held.text, "", []
            for ledger in self._shelf.ledgers:
                ledger.remove_all()
        return had_worker

    def close(self) -> None:
        pool, self.pool = self.pool, None
        self.context.watchdog.spare_work = lambda: False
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
            self.give_up()
        except BaseException:
            self._steps = None  # or its next step would look like the end of the rows
            raise
        else:
            if self.peak > min(_MOST_GROWTH, _GROWTH_SHARE * self.context.watchdog.headroom):
                log.debug("gave up the first rows, which take too much memory for a small job")
                self.give_up()

    def _run(self) -> Generator[None, None, None]:
        context = self.context
        try:
            yield from self._splits()
        except Restart as restart:
            if (
                restart.traits != replace(context.traits, state=restart.traits.state)
                or self.pool is None
                or self.pool.is_beside_other_work
            ):
                raise
            self.pool.close()
            context.planned = self._replan(Profile(restart.traits))
            for ledger, split in zip(self._shelf.ledgers, context.call.splits):
                ledger.remove_all()
                ledger.split = split
            yield from self._splits()

    def _replies(self, pool: Pool) -> list[Reply[Outcome]]:
        replies = pool.ready()
        self.peak = max(self.peak, pool.growth(), *(reply.peak for reply in replies))
        return replies

    def _splits(self) -> Generator[None, None, None]:
        context, ledgers = self.context, self._shelf.ledgers
        context.pace, context.timed, self.held.text = (
            replace(Pace.of(context.schedule), longest_task=_TASK_SECONDS),
            [],
            "",
        )
        pool = context.engine.workers(context, self.held.output)
        assert isinstance(pool, Pool)
        self.pool = pool
        for number, ledger in enumerate(ledgers):
            if number not in self._shelf.ready:
                yield from Scheduler(context, number, ledger, pool, lambda: None).steps(
                    partial(self._replies, pool)
                )
        if context.changed:
            carry_state(context, pool, ledgers[0].attempt.scratch, final=True)
