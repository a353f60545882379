"""What a rule sees, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from memguard.call import MapCall
from memguard.machine import Machine
from memguard.planning.costs import Costs
from memguard.planning.snippet import call_code
from memguard.records.failure import Failure
from memguard.records.forecast import Forecast, Plan
from memguard.records.observations import Clips, Seen
from memguard.records.profile import Profile
from memguard.records.schedule import Budget, Schedule
from memguard.units import MB
from memguard.usercode.quote import edit_call

WRONG_RESULT = 1000.0  # outranks any waste
FAILURE = 2000.0  # outranks a wrong result
# Waste below these is not worth the reader's attention. The reference page quotes them.
_SLOW_ENOUGH_SECONDS = 5.0
_ALWAYS_MATTERS, _NEVER_MATTERS = 500 * MB, 50 * MB
_SHARE_THAT_MATTERS = 1 / 4  # of the free RAM, between those two


@dataclass(frozen=True)
class Advice:
    """A rule's answer, which becomes a `Finding`."""

    message: str
    fix: str  # Python, with its explanation in comments
    cost: float  # for ordering: the share of the free RAM, or of the time, that it wastes


@dataclass(frozen=True)
class Evidence:
    """All that is known of a call before it runs, with the judgements that several rules share."""

    call: MapCall
    profile: Profile
    machine: Machine
    budget: Budget
    costs: Costs | None  # None where no probe finished
    written: Forecast
    tuned: Forecast
    schedule: Schedule
    plan: Plan

    def matters(self, size: float) -> bool:
        """Whether this much RAM is worth a finding."""
        return size > min(_ALWAYS_MATTERS, max(_SHARE_THAT_MATTERS * self.budget.ram, _NEVER_MATTERS))

    def is_slow(self, seconds: float) -> bool:
        return seconds > _SLOW_ENOUGH_SECONDS

    def ram_share(self, size: float) -> float:
        return size / max(self.budget.ram, 1)

    @property
    def ram(self) -> float:
        return self.written.extra_ram.expected if self.written.extra_ram else 0

    @property
    def seconds(self) -> float:
        return self.written.seconds.expected if self.written.seconds else 0

    @property
    def failure(self) -> Failure | None:
        return self.profile.failure.failure if self.profile.failure else None

    def seen(self, kind: str) -> list[Seen]:
        return self.profile.observed.of_kind(kind)

    def clips(self) -> list[tuple[Seen, Clips]]:
        return [(seen, seen.clips) for seen in self.seen("audio") if seen.clips is not None]

    def where(self, seen: Seen) -> str:
        """Names the call, and the row where it was for one row."""
        text = f"{seen.owner} on {seen.place}"
        if self.call.batched:
            return text
        return f"{text}, for {self.call.splits[seen.split].describe(seen.row, seen.row + 1)},"

    def rewritten(self, data: str = "", function: str = "", **changed: Any) -> str:
        return call_code(self.call, data, function, **changed)


def replace_call(seen: Seen, why: str, first: str = "{}", **keywords: object) -> str:
    """A fix that is the user's own call, changed."""
    imports = "import numpy as np\n" if "np." in first else ""
    return f"{imports}# {why} On {seen.place}, use:\n{edit_call(seen.code, first, **keywords)}"


WITHOUT_PADDING = '[np.trim_zeros(np.asarray(clip), "b") for clip in {}]'
