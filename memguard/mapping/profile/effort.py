"""How much a profile may cost."""

from __future__ import annotations

import enum

LONGEST_BUDGET = 6.5  # seconds; more would sharpen the forecast, but someone is waiting for it
_LONGEST_TO_RESUME = 2.0
_FOR_A_PROOF = 1.0
_SHORTEST_BUDGET = 0.5  # with less, timings are mostly noise
_SHARE_OF_JOB = 0.03  # what profiling may add to a run


class Effort(enum.Enum):
    THOROUGH = enum.auto()  # the profile is all that was asked for
    BEFORE_RUN = enum.auto()  # a short job gets a short profile
    PROOF = enum.auto()  # of a fixed call: every check, briefly
    PROOF_AFTER_RUN = enum.auto()  # the same, with only the checks that a short run's own profile makes
    BEFORE_RESUME = enum.auto()  # its forecast has been seen, and the rows are known to run

    @property
    def makes_every_check(self) -> bool:
        """Its report is read for its own sake, and not only to plan a run."""
        return self in (Effort.THOROUGH, Effort.PROOF)


def short_profile_seconds(job_seconds: float, effort: Effort = Effort.BEFORE_RUN) -> float:
    if effort is Effort.PROOF:
        return _FOR_A_PROOF
    if effort is Effort.PROOF_AFTER_RUN:
        return _SHORTEST_BUDGET
    longest = LONGEST_BUDGET if effort is Effort.BEFORE_RUN else _LONGEST_TO_RESUME
    return min(max(_SHARE_OF_JOB * job_seconds, _SHORTEST_BUDGET), longest)
