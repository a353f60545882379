"""Turn a profile into a schedule, with forecasts for it and for the call as written."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memguard.core.machine import Machine
from memguard.core.process.reasons import Why
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.costs import Costs
from memguard.mapping.plan.forecast import PlainRun, measured
from memguard.mapping.plan.planner import Planner, plan_blind
from memguard.mapping.plan.schedule import Budget, Regrouping, Schedule
from memguard.mapping.profile.measurements import Profile
from memguard.report.report import Forecast, unmeasured


@dataclass(frozen=True)
class Planned:
    """This is a call with its profile, schedule and forecasts: all that the run and the report start from."""

    call: MapCall
    profile: Profile
    machine: Machine
    budget: Budget
    schedule: Schedule
    local: Schedule  # for this machine, which is where a pasted fix would run
    room: int  # the RAM that `schedule` had to fit in
    written: Forecast
    tuned: Forecast
    plain: PlainRun
    costs: Costs | None = None  # None where no probe finished
    light_batch_size: int = 1  # the size that we would choose, were we free to
    better: tuple[int, Forecast] | None = None  # a batch size worth advising, where the caller's own was kept

    @property
    def writes_to_ram(self) -> bool:
        """Returns whether the result's files take the workers' own RAM, as they do on a tmpfs."""
        return self.machine.disk.is_ram and self.schedule.claim is None


def plan(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
    if profile.traits.was_stopped_by(Why.NONDETERMINISTIC) and call.batched:
        profile = replace(profile, dependence=Dependence.OTHER)
    if profile.worst and not profile.is_fatal:
        planned = _with_forecasts(call, profile, machine, budget)
    else:
        planned = _without_forecasts(call, profile, machine, budget)
    if call.times_longer == 1:
        return planned
    return replace(
        planned, written=_of_unknown_length(planned.written), tuned=_of_unknown_length(planned.tuned)
    )


def plan_first_rows(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
    """Plans for one worker that takes the call's own batches, before anything is measured."""
    planned = plan(call, profile, machine, budget)
    schedule = replace(_with_own_batch_size(planned.schedule), workers=1, threads=1)
    if not call.batched:
        schedule = replace(schedule, regrouping=Regrouping.LEARNED)
    return replace(planned, schedule=schedule)


def _with_forecasts(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
    planner = Planner(call, profile, machine, budget)
    forecaster, schedule = planner.forecaster, planner.schedule()
    return Planned(
        call,
        profile,
        machine,
        budget,
        schedule,
        local=schedule,
        room=budget.ram,
        written=forecaster.plain(PlainRun.of(call)),
        tuned=forecaster.tuned(schedule),
        plain=planner.for_plain_datasets(schedule),
        costs=forecaster.costs,
        light_batch_size=planner.efficient_batch_size(),
        better=planner.better(schedule),
    )


def _without_forecasts(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
    """Plans a job that is already done, or one of which no probe finished."""
    schedule = plan_blind(call, profile, machine, budget)
    if profile.whole_run is None:
        written = tuned = unmeasured(profile.unmeasured or "the function fails")
    else:
        written, tuned = measured(call, profile, budget)
        schedule = _with_own_batch_size(schedule)
        if schedule.policy.is_pure:
            schedule = replace(schedule, workers=1, threads=1)
    # With nothing forecast, there is no ground to advise another size or `num_proc`.
    plain = PlainRun(call.batch_size, call.arguments["num_proc"] or None, in_memory=False)
    return Planned(call, profile, machine, budget, schedule, schedule, budget.ram, written, tuned, plain)


def _with_own_batch_size(schedule: Schedule) -> Schedule:
    regrouping = Regrouping.ALLOWED if schedule.regroups_freely else Regrouping.FORBIDDEN
    return replace(schedule, batch_size=max(schedule.written_batch_size, 1), regrouping=regrouping)


def _of_unknown_length(forecast: Forecast) -> Forecast:
    why = dict.fromkeys(("seconds", "disk"), "the stream's length is not known")
    return replace(forecast, seconds=None, disk=None, unmeasured={**why, **forecast.unmeasured})
