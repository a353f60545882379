"""What a rule sees, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.call import MapCall
from memguard.machine import Machine
from memguard.planning.costs import Costs
from memguard.planning.planner import Budget, Settings
from memguard.profiling.profile import Profile
from memguard.report import Forecast, Plan
from memguard.units import MB


@dataclass(frozen=True)
class Advice:
    message: str
    fix: str
    cost: float  # for ordering: the share of the free RAM, or of the time, that it wastes


@dataclass(frozen=True)
class Evidence:
    call: MapCall
    profile: Profile
    machine: Machine
    budget: Budget
    costs: Costs | None  # None where no probe finished
    written: Forecast
    tuned: Forecast
    settings: Settings
    plan: Plan

    def matters(self, size: float) -> bool:
        """Whether this much RAM is worth a finding."""
        return size > min(500 * MB, max(self.budget.ram / 4, 50 * MB))

    def ram_share(self, size: float) -> float:
        return size / max(self.budget.ram, 1)
