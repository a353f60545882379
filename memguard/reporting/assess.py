"""Put a profile, its forecasts, the plan and the findings together as a Report."""

from __future__ import annotations

from dataclasses import dataclass, replace

from memguard.call import MapCall
from memguard.machine import Machine
from memguard.planning.forecast import PlainRun, unmeasured
from memguard.planning.placement import plan_cluster
from memguard.planning.planner import Planner, plan_blind
from memguard.planning.snippet import make_plan
from memguard.records.failure import Cause
from memguard.records.forecast import Forecast
from memguard.records.profile import USES_CUDA, Profile
from memguard.records.schedule import Budget, Schedule
from memguard.reporting import wording
from memguard.reporting.report import Report
from memguard.reporting.what_if import Explorer, fit
from memguard.rules import Evidence, diagnose


@dataclass(frozen=True)
class Assessment:
    report: Report
    schedule: Schedule
    warnings: tuple[str, ...]  # the changes that alter what the user gets


def assess(call: MapCall, profile: Profile, machine: Machine, budget: Budget, scratch: str) -> Assessment:
    fatal = profile.failure is not None and not profile.failure.tolerated
    costs, overflows = None, False
    if profile.worst and not fatal:
        planner = Planner(call, profile, machine, budget)
        forecaster, schedule = planner.forecaster, planner.schedule()
        in_memory = any(call.in_memory(split) for split in call.splits)
        written = forecaster.plain(PlainRun(call.window, call.arguments["num_proc"] or None, in_memory))
        tuned = forecaster.tuned(schedule)
        plain, costs = planner.for_plain_datasets(schedule), forecaster.costs
        overflows = costs.overflows(call.window)
    else:
        schedule = plan_blind(call, profile, machine)
        written = tuned = unmeasured(profile.unmeasured or "the function fails")
        plain = PlainRun(schedule.window, None, in_memory=False)
    local, room = schedule, budget
    if budget.nodes and not fatal:
        schedule, tuned = plan_cluster(call, profile, machine, budget)
        room = replace(budget, ram=schedule.claim.most_room if schedule.claim else 0)
    forks_cuda = profile.traits.in_kernel == USES_CUDA and call.processes > 1
    verdict = "fails" if forks_cuda else _verdict(profile, written, budget, overflows)
    if fatal:
        outlook = "No plan: no batch size cures this."
    elif schedule.obstacle:
        outlook = wording.obstacle(call, schedule, tuned, room)
    else:
        outlook = wording.outlook(call, schedule, tuned)
    runs = not fatal and not schedule.obstacle
    plan = make_plan(call, profile, schedule, plain, scratch)
    report = Report(
        verdict=verdict,
        as_written=written,
        tuned=tuned,
        plan=plan,
        findings=diagnose(Evidence(call, profile, machine, budget, costs, written, tuned, local, plan)),
        changes=tuple(wording.changes(call, profile, schedule)) if runs else (),
        _headline=wording.headline(call, profile, verdict, written, budget, overflows),
        _outlook=outlook,
        _notes=tuple(wording.notes(call, profile, schedule)),
        _free_ram=budget.ram,
        _has_plan=not fatal,
        _gpu_limit=budget.gpu,
        _free_disk=machine.disk.free,
        _explorer=Explorer(call, profile, machine, budget, schedule, scratch)
        if costs and not profile.failure
        else None,
    )
    alarming = (wording.padding_change(call, schedule), wording.dropped_state(profile, schedule))
    return Assessment(report, schedule, tuple(text for text in alarming if text))


def _verdict(profile: Profile, written: Forecast, budget: Budget, overflows: bool) -> str:
    if profile.failure is not None:
        failure = profile.failure.failure
        ran_short = failure.cause is Cause.GPU_MEMORY or (
            failure.cause is Cause.MEMORY and failure.worker_lost
        )
        return "too_big" if ran_short else "fails"
    return fit(written, budget, overflows)
