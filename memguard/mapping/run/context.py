"""Hold what the pieces of one run share."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from memguard.core.log import log
from memguard.core.machine import Machine
from memguard.core.process import transcript
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.reasons import Reason, Why
from memguard.core.process.serve import Setup
from memguard.core.process.transcript import Said
from memguard.core.process.workers import Workers
from memguard.core.store.destination import Destination
from memguard.core.units import count_text
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function import tokenizer_settings
from memguard.mapping.function.policy import Policy, Terms, Traits, policy_for
from memguard.mapping.plan.plan import Planned
from memguard.mapping.plan.schedule import Budget, Schedule
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.run.pace import Eta, Pace
from memguard.report.progress import Listener

LESS_PADDING = "some batches ran short of memory and were made smaller, so their rows have less padding."
_SLOWER_THAN_USUAL = 10  # a batch may take this many times as long as others before it is suspect
_SHORTEST_BATCH_ALLOWANCE = 1.0  # seconds


class Restart(Exception):
    """The function is not pure after all. The run is planned again for these traits, and goes on from `row`."""

    def __init__(self, traits: Traits, notice: str, row: int = 0, *, afresh: bool = False) -> None:
        super().__init__(notice)
        self.traits, self.row = traits, row
        self.afresh = afresh  # no chunk so far can be trusted


class Engine(Protocol):
    """An engine is where tasks run. Nothing outside an engine asks which one it is."""

    terms: Terms
    shares_memory: bool  # its workers draw on this machine's RAM, so fewer of them leave more for each
    most_task_bytes: float  # to a worker or back

    def plan(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned: ...

    def refuse(self, traits: Traits) -> None:
        """Raises, with the reason, if it cannot run such a function."""

    def workers(self, context: Context, on_tick: Callable[[str], None]) -> Workers: ...

    def helper(self, server: Any, setup: Setup, meter: Meter) -> Workers:
        """Returns a worker for work on this machine that is no part of the run itself."""

    def worker_room(self, context: Context) -> float:
        """Returns the RAM that one worker may grow by."""


@dataclass
class Context:
    """A context has one run's plan, and what has come to pass in it."""

    planned: Planned
    engine: Engine
    skip_errors: bool
    meter: Meter
    display: Listener
    destination: Destination = field(default_factory=Destination)
    guard: Callable[[], AbstractContextManager[None]] = nullcontext  # holds the kernel itself to the limit
    pace: Pace = field(init=False)
    changes: list[str] = field(default_factory=list)  # beyond those that the plan lists
    alters_rows: bool = False  # one of those alters what the user gets
    departs: bool = False  # the rows may not be exactly those of the call as written
    left_out: dict[int, dict[int, str]] = field(default_factory=dict)  # by split: rows to leave out
    folders: tuple[Path, ...] = ()  # in which its workers write
    keeps_workers: bool = False  # for a stream's next segment, in `idle_pool`. Its `folders` then last too
    idle_pool: Pool | None = None
    advice: str = ""  # on an error that a probe has already met
    blamed: tuple[int, int] | None = None  # the split and the row that a worker's error was narrowed down to
    only_checks: bool = False  # its rows are computed only to be compared, so none may run as written
    observations: Path | None = None  # the file in which a small job's worker records what the rules need
    is_serial: bool = True  # so far one process has seen each row once, in order, as plain map's would
    eta: Eta | None = None  # None for the first rows
    audited_rows: int = 0
    audit_seconds: float = 0.0
    _noticed: set[str] = field(default_factory=set)
    _warned: dict[Any, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.pace = Pace.of(self.schedule)

    @property
    def call(self) -> MapCall:
        return self.planned.call

    @property
    def schedule(self) -> Schedule:
        return self.planned.schedule

    @property
    def traits(self) -> Traits:
        return self.schedule.traits

    @property
    def policy(self) -> Policy:
        return self.schedule.policy

    @property
    def has_lanes(self) -> bool:
        """Returns whether each shard goes to one process of its own, in order, as with `num_proc` in plain datasets."""
        policy = self.policy
        is_named = policy.named_workers and self.call.is_sharded and self.engine.shares_memory
        return policy.in_plain_processes or (is_named and not policy.is_pure)

    def lane_of(self, split: int, row: int) -> int | None:
        """Returns which worker must take this row, if that matters."""
        return (self.call.splits[split].rank_of(row) or 0) if self.has_lanes else None

    def batch_seconds(self, rows: int) -> float:
        """Returns what a batch may take beyond `row_timeout`.

        Where its late row could not be found by halving, it gets the whole time of each of its rows.
        """
        usual = self.pace.seconds_per_row
        if usual is None or not self.policy.is_pure:
            return math.inf
        return max(_SLOWER_THAN_USUAL * usual * rows, _SHORTEST_BATCH_ALLOWANCE)

    def learn(self, traits: Traits) -> None:
        """Takes on new traits that the present workers can go on with."""
        log.debug("the run goes on with %s", policy := policy_for(traits, self.engine.terms))
        self.planned = replace(self.planned, schedule=replace(self.schedule, traits=traits, policy=policy))

    def wait_for_uploads(self) -> None:
        self.notice("The uploads have fallen behind, so the run waits for them.")
        self.destination.catch_up()

    def notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            log.debug("%s", text)
            self.display.notice(text)

    def hear(self, said: list[Said]) -> None:
        """Repeats in the kernel what some rows printed, warned, logged and left in a tokenizer."""
        if self.only_checks:
            return
        for each in said:
            if each.channel == tokenizer_settings.CHANNEL:
                tokenizer_settings.apply(each)
            else:
                transcript.replay([each], self.display.write, self._warned)
        if self.traits.has_processes and any(each.channel == "log" for each in said):
            self.change("what it logged went to the notebook's own handlers, not to each process's copies.")

    def note_rows_not_called(self, rows: int, wrote: str | None = None) -> None:
        """Tells the user that stored rows stood in for calls with effects.

        `wrote` is a file that it wrote for one of them, which this run's probes may have missed.
        """
        if why := self.policy.why_as_written or (wrote and Reason(Why.FILE, wrote)):
            self.change(
                f"The function {why}. It was not called again for {count_text(rows, 'stored row')}, so what it did "
                "for them was not done again. load_from_cache_file=False calls it on every row."
            )

    def change(self, text: str, *, warn: bool = False) -> None:
        if text not in self.changes:
            self.changes.append(text)
            self.alters_rows |= warn
            if warn:
                warnings.warn(f"memguard: {text}", stacklevel=2)
