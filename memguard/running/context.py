"""What the pieces of one run share."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field

from memguard.call import MapCall
from memguard.records.events import Display
from memguard.records.profile import Traits
from memguard.records.schedule import Schedule
from memguard.running.pace import Pace
from memguard.sandbox.watchdog import Watchdog


class Restart(Exception):
    """The run goes on from its reusable parts, with new workers."""

    def __init__(self, traits: Traits, notice: str) -> None:
        super().__init__(notice)
        self.traits = traits


@dataclass
class Context:
    call: MapCall
    schedule: Schedule
    traits: Traits
    pace: Pace
    skip_errors: bool
    watchdog: Watchdog
    display: Display
    workers_only: bool = False
    changes: list[str] = field(default_factory=list)  # beyond those that the plan lists
    changed: dict[str, str] = field(default_factory=dict)  # the variables that the function has changed
    condemned: dict[int, dict[int, str]] = field(default_factory=dict)  # by split: rows to leave out
    restarts: dict[tuple[int, int], int] = field(default_factory=dict)  # by split and row
    _noticed: set[str] = field(default_factory=set)

    def notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            self.display.notice(text)

    def change(self, text: str, *, warn: bool = False) -> None:
        if text not in self.changes:
            self.changes.append(text)
            if warn:
                warnings.warn(f"memguard: {text}", stacklevel=2)
