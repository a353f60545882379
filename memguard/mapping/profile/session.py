"""Hold what the steps of one profile share: the probe, the figures so far, and the time and room to spend."""

from __future__ import annotations

import enum
import math
from dataclasses import replace
from typing import Any

from memguard.core import clock
from memguard.core.machine import Machine
from memguard.core.options import Options
from memguard.core.process.meter import Meter
from memguard.core.units import MB
from memguard.forecast.sampling import Batch
from memguard.mapping.profile.measurements import Measurement, Profile, Series
from memguard.mapping.profile.probe_client import Prober

# Seconds of probes.
LONGEST_BUDGET = 6.5  # more would sharpen the forecast, but someone is waiting for it
RESUME_BUDGET = 2.0  # the forecast has been seen, and the rows are known to run
_SHORTEST_BUDGET = 0.5  # with less, timings are mostly noise
_SHARE_OF_JOB = 0.03  # what profiling may add to a run

_MOST_SEARCH_RAM = 400 * MB  # far above the allocator's noise, yet quick to fill
_SHARE_OF_ROOM = 0.5  # of the free RAM or GPU memory, since a probe can overshoot its aim
_SLOW_ROW = 0.1  # seconds
_FEW_ROWS_EACH = 120  # for a worker; a dozen more would add a tenth
_LEAST_BUSY = 1 / 16  # of a CPU, for a worker that waits


class Effort(enum.Enum):
    """This says what a profile is for, which decides what it may cost."""

    BEFORE_RUN = enum.auto()  # only to plan a run, so a short job gets a short profile
    PROFILE = enum.auto()  # its report is read for its own sake, so it makes every check


def short_profile_seconds(job_seconds: float) -> float:
    """Returns the budget of a profile before a run."""
    return min(max(_SHARE_OF_JOB * job_seconds, _SHORTEST_BUDGET), LONGEST_BUDGET)


class Session:
    """Each step measures through `prober`, keeps within its share of `budget`, and adds to `found`."""

    def __init__(
        self,
        prober: Prober,
        found: Profile,
        options: Options,
        machine: Machine,
        meter: Meter,
        effort: Effort,
        time_limit: float | None,
    ) -> None:
        """`time_limit` is given for a call that has been profiled before: a resumed one, or a fixed one."""
        self.prober, self.call, self.found = prober, prober.call, found
        self.options, self.machine, self.meter = options, machine, meter
        self.effort, self.is_repeat = effort, time_limit is not None
        self.budget = self._longest = min(time_limit or math.inf, LONGEST_BUDGET)
        self._began = clock.for_budgets()

    def note(self, **figures: Any) -> None:
        self.found = replace(self.found, **figures)

    def fit_budget(self, row_seconds: float) -> None:
        """Cuts the budget to suit the job, unless the profile is all that was asked for."""
        if self.effort is Effort.BEFORE_RUN:
            job_seconds = row_seconds * self.call.rows / self.machine.cpus
            self.budget = min(short_profile_seconds(job_seconds), self._longest)

    @property
    def spares_rows(self) -> bool:
        """Returns whether the rows are so few and slow that the usual dozen probes of one would hold the run up.

        The function is then called only three times, and once more on a row that is clearly longer.
        """
        lone, call = self.found.lone, self.call
        if lone is None or call.batched or self.effort is Effort.PROFILE or lone.seconds < _SLOW_ROW:
            return False
        workers = max(self.machine.cpus / max(1 - lone.waiting, _LEAST_BUSY), call.processes)
        return call.rows * call.times_longer < _FEW_ROWS_EACH * workers

    def time_left(self) -> float:
        """Returns what is left of the budget. The first call's imports and loading are not charged."""
        return self.budget - (clock.for_budgets() - self._began - self.found.warm_up_seconds)

    def usable(self, batch: Batch) -> Batch:
        return batch.without(self.prober.bad_rows)

    def search_ram(self) -> float:
        """Returns the RAM at which a batch size search stops."""
        return min(_MOST_SEARCH_RAM, _SHARE_OF_ROOM * self.meter.headroom)

    def gpu_room(self) -> float | None:
        """Returns what a probe may hold on the device, weights included."""
        if not self.found.devices:
            return None
        device = self.found.devices[0]
        room = min(device.room, self.options.gpu_memory_limit or math.inf)
        return device.held + _SHARE_OF_ROOM * (room - device.held)


def series_of(batch: Batch, points: tuple[Measurement, ...]) -> Series:
    return Series(batch.rows, batch.mean, batch.longest, points)
