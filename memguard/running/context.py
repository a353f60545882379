"""What the pieces of one run share."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from memguard.call import MapCall
from memguard.machine import Machine
from memguard.planning.plan import Planned
from memguard.records.events import Listener
from memguard.records.policy import Policy, Terms, policy_for
from memguard.records.profile import Profile
from memguard.records.schedule import Budget, Schedule
from memguard.records.traits import Traits
from memguard.running.pace import Pace
from memguard.sandbox.watchdog import Watchdog
from memguard.sandbox.workers import Workers


class Restart(Exception):
    """The run goes on from its reusable parts, with new workers."""

    def __init__(self, traits: Traits, notice: str) -> None:
        super().__init__(notice)
        self.traits = traits


class Engine(Protocol):
    """Where tasks run. Nothing outside an engine asks which one it is."""

    terms: Terms
    shares_memory: bool  # its workers draw on this machine's RAM, so fewer of them leave more for each
    most_task_bytes: float  # to a worker or back

    def plan(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned: ...

    def refuse(self, traits: Traits) -> None:
        """Raise, with the reason, if it cannot run such a function."""

    def workers(self, context: Context, on_tick: Callable[[str], None]) -> Workers: ...

    def worker_room(self, context: Context) -> float:
        """The RAM that one worker may grow by."""


@dataclass
class Context:
    call: MapCall
    schedule: Schedule
    engine: Engine
    traits: Traits
    pace: Pace
    skip_errors: bool
    watchdog: Watchdog
    display: Listener
    changes: list[str] = field(default_factory=list)  # beyond those that the plan lists
    changed: dict[str, str] = field(default_factory=dict)  # the variables that the function has changed
    condemned: dict[int, dict[int, str]] = field(default_factory=dict)  # by split: rows to leave out
    restarts: dict[tuple[int, int], int] = field(default_factory=dict)  # by split and row
    _noticed: set[str] = field(default_factory=set)

    @property
    def policy(self) -> Policy:
        return policy_for(self.traits, self.engine.terms)

    def notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self.display.notice(text)

    def change(self, text: str, *, warn: bool = False) -> None:
        if text not in self.changes:
            self.changes.append(text)
            if warn:
                warnings.warn(f"memguard: {text}", stacklevel=2)
