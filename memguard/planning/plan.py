"""From a profile to a schedule, with forecasts for it and for the call as written."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memguard.call import MapCall
from memguard.machine import Machine
from memguard.planning.costs import Costs
from memguard.planning.forecast import PlainRun, measured, unmeasured
from memguard.planning.planner import Planner, plan_blind
from memguard.records.forecast import Forecast
from memguard.records.profile import Dependence, Profile
from memguard.records.schedule import Budget, Schedule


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
    return replace(planned, schedule=plan_as_written(planned.call, profile, machine, budget))


def plan_as_written(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Schedule:
    blind = plan_blind(call, profile, machine, budget)
    return replace(blind, window=max(call.window, 1), workers=1, threads=1, learns_window=not call.batched)


def plan(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Planned:
    # State that passes from row to row gives the serial result. Only a function that asks for its rank has shards.
    if profile.traits.state and not call.arguments["with_rank"]:
        call = call.unsharded()
    if profile.traits.unsteady and call.batched:
        profile = replace(profile, dependence=Dependence.OTHER)
    costs = None
    if profile.worst and not profile.is_fatal:
        planner = Planner(call, profile, machine, budget)
        forecaster, schedule = planner.forecaster, planner.schedule()
        in_memory = any(call.in_memory(split) for split in call.splits)
        written = forecaster.plain(PlainRun(call.window, call.arguments["num_proc"] or None, in_memory))
        if call.stream is not None:  # which has no write buffer, and no processes
            written = forecaster.plain(PlainRun(call.window if call.batched else 1, None, in_memory=False))
        tuned, plain, costs = (
            forecaster.tuned(schedule),
            planner.for_plain_datasets(schedule),
            forecaster.costs,
        )
    elif profile.whole_run is not None:
        schedule = replace(plan_as_written(call, profile, machine, budget), learns_window=False)
        written = tuned = measured(profile.whole_run)
        plain = PlainRun(schedule.window, None, in_memory=False)
    else:
        schedule = plan_blind(call, profile, machine, budget)
        written = tuned = unmeasured(profile.unmeasured or "the function fails")
        plain = PlainRun(schedule.window, None, in_memory=False)
    if call.times_longer > 1:
        written, tuned = _of_unknown_length(written), _of_unknown_length(tuned)
    return Planned(
        call, profile, machine, budget, schedule, schedule, budget.ram, written, tuned, plain, costs
    )


def _of_unknown_length(forecast: Forecast) -> Forecast:
    why = dict.fromkeys(("seconds", "disk"), "the stream's length is not known")
    return replace(forecast, seconds=None, disk=None, unmeasured={**why, **forecast.unmeasured})
