"""How much a profile may cost."""

from __future__ import annotations

import enum

LONGEST_BUDGET = 6.5  # seconds; more would sharpen the forecast, but someone is waiting for it
_LONGEST_TO_RESUME = 2.0
_SHORTEST_BUDGET = 0.5  # with less, timings are mostly noise
_SHARE_OF_JOB = 0.03  # what profiling may add to a run


class Effort(enum.Enum):
    THOROUGH = enum.auto()  # the profile is all that was asked for
    BEFORE_RUN = enum.auto()  # a short job gets a short profile
    BEFORE_RESUME = enum.auto()  # its forecast has been seen, and the rows are known to run


def short_profile_seconds(job_seconds: float, effort: Effort = Effort.BEFORE_RUN) -> float:
    longest = LONGEST_BUDGET if effort is Effort.BEFORE_RUN else _LONGEST_TO_RESUME
    return min(max(_SHARE_OF_JOB * job_seconds, _SHORTEST_BUDGET), longest)
