"""Answer "what if" from a finished profile, with no further probe."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memguard.core.machine import Machine
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.forecast import Forecaster, PlainRun
from memguard.mapping.plan.planner import SIZES, shards_shape_the_rows
from memguard.mapping.plan.schedule import Budget, Schedule
from memguard.mapping.plan.snippet import make_plan
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.summary import wording
from memguard.report.report import Forecast

_TIMES_LARGER = 10  # than the call's own batch size; the probes say little about a larger one


@dataclass(frozen=True)
class Scenario:
    """A scenario is the answer for one batch size and count of processes."""

    forecast: Forecast
    overflows: bool
    sentence: str


def fit(forecast: Forecast, budget: Budget, overflows: bool, free_disk: int) -> str:
    """Returns the verdict on a forecast."""
    if forecast.extra_ram is None:
        return "unknown"
    needs = [(forecast.extra_ram, budget.ram)]
    if forecast.gpu is not None and budget.gpu is not None:
        needs.append((forecast.gpu, budget.gpu))
    fills_the_disk = forecast.disk is not None and forecast.disk.expected > free_disk
    if fills_the_disk or any(need.expected > free for need, free in needs):
        return "too_big"
    if overflows:
        return "fails"
    return "tight" if any(need.high > free for need, free in needs) else "fits"


class Explorer:
    """Forecasts plain datasets at other settings. The result goes to disk, as it does in the snippet."""

    def __init__(
        self, call: MapCall, profile: Profile, machine: Machine, budget: Budget, schedule: Schedule
    ) -> None:
        self.call, self.profile, self.machine = call.detached(), profile, machine
        self.budget, self.schedule = budget, schedule
        self._forecaster = Forecaster(self.call, profile, machine)
        most = min(_TIMES_LARGER * call.batch_size, max(split.rows for split in call.splits))
        self.batch_sizes = sorted(
            {*(size for size in SIZES if size <= most), schedule.batch_size, call.batch_size}
        )
        self.pads = self._forecaster.costs.pads or profile.dependence is Dependence.PADDING

    @property
    def present_limit(self) -> int:
        return self.budget.ram + self.machine.kernel_ram

    def telling_batch_sizes(self) -> list[int]:
        """Returns the plan's size, the call's own, and a few far apart."""
        return sorted({self.schedule.batch_size, self.call.batch_size, *{1, 32, 256} & set(self.batch_sizes)})

    def label(self, batch_size: int) -> str:
        is_all = batch_size == max(split.rows for split in self.call.splits)
        return f"{batch_size:,} (all rows)" if is_all else f"{batch_size:,}"

    def forecast(self, batch_size: int, processes: int = 1) -> Forecast:
        return self._forecaster.plain(self._run(batch_size, processes))

    def _run(self, batch_size: int, processes: int) -> PlainRun:
        if processes == self.call.processes:
            return PlainRun(batch_size, self.call.arguments["num_proc"] or None, in_memory=False)
        return PlainRun(batch_size, processes if processes > 1 else None, in_memory=False)

    def _difference(self, batch_size: int, processes: int) -> str:
        """Says how these settings' rows would differ from those of the call as written."""
        call, schedule = self.call, self.schedule
        is_resharded = processes != call.processes and shards_shape_the_rows(call, schedule)
        if is_resharded and (schedule.traits.mutable or not schedule.policy.is_pure):
            return " Each process has its own copy of any state, so this num_proc may change the result."
        if is_resharded and schedule.regroups_freely:
            return " This num_proc changes the ranks or the batches that are dropped, and so the result."
        if is_resharded or (batch_size != call.batch_size and not schedule.regroups_freely):
            changed = "padding" if self.profile.dependence is Dependence.PADDING else "output"
            return f" These batches change each row's {changed}."
        return ""

    def scenario(self, batch_size: int, processes: int) -> Scenario:
        forecast, overflows = (
            self.forecast(batch_size, processes),
            self._forecaster.costs.overflows(batch_size),
        )
        sentence = wording.needs(forecast, overflows) + self._difference(batch_size, processes)
        return Scenario(forecast, overflows, sentence)

    def free_ram(self, limit: int) -> int:
        return max(self.machine.free_ram(limit, imagined=True), 0)

    def verdict(self, scenario: Scenario, limit: int) -> str:
        budget = replace(self.budget, ram=self.free_ram(limit))
        return fit(scenario.forecast, budget, scenario.overflows, self.machine.disk.free)

    def code(self, batch_size: int, processes: int) -> str:
        # More than one thread in a forked process can hang.
        threads = 1 if processes > 1 else self.schedule.workers * self.schedule.threads
        schedule = replace(
            self.schedule, batch_size=batch_size, workers=processes, threads=threads, result_in_ram=False
        )
        return make_plan(self.call, self.profile, schedule, self._run(batch_size, processes)).code
