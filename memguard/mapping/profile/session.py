"""What the steps of one profile share: the probe, the figures so far, and the time and room to spend."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from memguard.core import clock
from memguard.core.machine import Machine
from memguard.core.options import Options
from memguard.core.process.meter import Meter
from memguard.core.units import MB
from memguard.forecast.batch_size_search import Point
from memguard.forecast.sampling import Batch
from memguard.mapping.profile import effort as effort_levels
from memguard.mapping.profile.effort import Effort, short_profile_seconds
from memguard.mapping.profile.measurements import Profile, Series
from memguard.mapping.profile.probe_client import Prober

_MOST_SEARCH_RAM = 400 * MB  # far above the allocator's noise, yet quick to fill
_SLOW_ROW = 0.1  # seconds
_FEW_ROWS_EACH = 120  # for a worker; a dozen more would add a tenth
_LEAST_BUSY = 1 / 16  # of a CPU, for a worker that waits
_SHARE_OF_ROOM = 0.5  # of the free RAM or GPU memory, since a probe can overshoot its aim


class Bench:
    """Each step measures through `prober`, keeps within its share of `budget`, and adds to `found`."""

    def __init__(
        self,
        prober: Prober,
        found: Profile,
        options: Options,
        machine: Machine,
        meter: Meter,
        effort: Effort,
    ) -> None:
        self.prober, self.call, self.found = prober, prober.call, found
        self.options, self.machine, self.meter = options, machine, meter
        self.effort = effort
        self.budget = effort_levels.LONGEST_BUDGET
        self._began = clock.now()

    def note(self, **figures: Any) -> None:
        self.found = replace(self.found, **figures)

    def fit_budget(self, row_seconds: float) -> None:
        """A short job gets a short profile, unless the profile is all that was asked for."""
        if self.effort is not Effort.THOROUGH:
            self.budget = short_profile_seconds(row_seconds * self.call.rows / self.machine.cpus, self.effort)

    @property
    def spares_rows(self) -> bool:
        """Whether the rows are so few and slow that the usual dozen probes of one would hold the run up."""
        lone, call = self.found.lone, self.call
        if lone is None or call.batched or self.effort.makes_every_check or lone.seconds < _SLOW_ROW:
            return False
        workers = max(self.machine.cpus / max(1 - lone.waiting, _LEAST_BUSY), call.processes)
        return call.rows * call.times_longer < _FEW_ROWS_EACH * workers

    def time_left(self) -> float:
        """The first call's imports and loading are not charged."""
        return self.budget - (clock.now() - self._began - self.found.warm_up_seconds)

    def usable(self, batch: Batch) -> Batch:
        return batch.without(self.prober.bad_rows)

    def search_ram(self) -> float:
        return min(_MOST_SEARCH_RAM, _SHARE_OF_ROOM * self.meter.headroom)

    def gpu_room(self) -> float | None:
        """What a probe may hold on the device, weights included."""
        if not self.found.devices:
            return None
        device = self.found.devices[0]
        room = min(device.room, self.options.gpu_memory_limit or math.inf)
        return device.held + _SHARE_OF_ROOM * (room - device.held)


def series_of(batch: Batch, points: tuple[Point, ...]) -> Series:
    return Series(batch.rows, batch.mean, batch.longest, points)
