"""From a profile to a schedule, with forecasts for it and for the call as written."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memguard.core.machine import Machine
from memguard.core.process.reasons import Why
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.costs import Costs
from memguard.mapping.plan.forecast import PlainRun, measured
from memguard.mapping.plan.planner import Planner, plan_blind
from memguard.mapping.plan.schedule import Budget, Schedule
from memguard.mapping.profile.measurements import Profile
from memguard.report.parts import Forecast, unmeasured


@dataclass(frozen=True)
class Planned:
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
    costs: Costs | None  # None where no probe finished


def plan_first_rows(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
    """Before anything is measured."""
    planned = plan(call, profile, machine, budget)
    as_named = replace(
        planned.schedule, batch_size=max(call.batch_size, 1), learns_batch_size=not call.batched
    )
    return replace(planned, schedule=replace(as_named, workers=1, threads=1))


def plan(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
    if profile.traits.was_stopped_by(Why.NONDETERMINISTIC) and call.batched:
        profile = replace(profile, dependence=Dependence.OTHER)
    costs = None
    if profile.worst and not profile.is_fatal:
        planner = Planner(call, profile, machine, budget)
        forecaster, schedule = planner.forecaster, planner.schedule()
        in_memory = any(call.in_memory(split) for split in call.splits)
        written = forecaster.plain(PlainRun(call.batch_size, call.arguments["num_proc"] or None, in_memory))
        if call.stream is not None:  # which has no write buffer, and no processes
            written = forecaster.plain(
                PlainRun(call.batch_size if call.batched else 1, None, in_memory=False)
            )
        tuned, plain, costs = (
            forecaster.tuned(schedule),
            planner.for_plain_datasets(schedule),
            forecaster.costs,
        )
    elif profile.whole_run is not None:
        blind = plan_blind(call, profile, machine, budget)
        schedule = replace(blind, batch_size=max(call.batch_size, 1), learns_batch_size=False)
        if blind.policy.is_pure:
            schedule = replace(schedule, workers=1, threads=1)
        written = tuned = measured(profile.whole_run)
        plain = _as_named(call)
    else:
        schedule = plan_blind(call, profile, machine, budget)
        written = tuned = unmeasured(profile.unmeasured or "the function fails")
        plain = _as_named(call)
    if call.times_longer > 1:
        written, tuned = _of_unknown_length(written), _of_unknown_length(tuned)
    return Planned(
        call, profile, machine, budget, schedule, schedule, budget.ram, written, tuned, plain, costs
    )


def _as_named(call: MapCall) -> PlainRun:
    """With nothing forecast, there is no ground to advise another size or `num_proc`."""
    return PlainRun(call.batch_size, call.arguments["num_proc"] or None, in_memory=False)


def _of_unknown_length(forecast: Forecast) -> Forecast:
    why = dict.fromkeys(("seconds", "disk"), "the stream's length is not known")
    return replace(forecast, seconds=None, disk=None, unmeasured={**why, **forecast.unmeasured})
