"""How much a profile may cost."""

from __future__ import annotations

import enum


class Effort(enum.Enum):
    THOROUGH = enum.auto()  # the profile is all that was asked for
    BEFORE_RUN = enum.auto()  # a short job gets a short profile
    BEFORE_RESUME = enum.auto()  # its forecast has been seen, and the rows are known to run
