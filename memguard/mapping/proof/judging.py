"""Forecast a fixed call, and find what is still wrong with it."""

from __future__ import annotations

from dataclasses import replace

from memguard.core.options import Options
from memguard.core.process.meter import Meter
from memguard.mapping.call.inspection import inspect
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.engine_choice import engine_named
from memguard.mapping.plan.forecast import Forecaster, PlainRun
from memguard.mapping.plan.plan import Planned
from memguard.mapping.profile.effort import Effort
from memguard.mapping.profile.profiler import Profiler
from memguard.mapping.proof.checks import Verdict
from memguard.mapping.summary import assess
from memguard.mapping.summary.display import Display
from memguard.mapping.summary.what_if import fit


def judge_fully(
    options: Options,
    before: Planned,
    call: MapCall,
    meter: Meter,
    _is_edited: bool,
    effort: Effort = Effort.PROOF,
) -> Verdict:
    """A fixed call goes the way of any other, as far as its report."""
    engine, machine, budget = engine_named(options.engine), before.machine, before.budget
    traits = inspect(call, options, engine.terms, meter)
    profiler = Profiler(call, options, engine.terms, machine, meter, Display(), effort, lambda: None)
    profile = profiler.profile(traits)
    if (
        profile.kernel_threads == before.profile.kernel_threads
    ):  # a second, shorter timing would add only noise
        profile = replace(profile, thread_speedup=before.profile.thread_speedup)
    found = assess.assess(engine.plan(call, profile, machine, budget))
    return Verdict(found.verdict, found.as_written, found.advice, profile.dependence, found.headline)


def judge_briefly(options: Options, before: Planned, call: MapCall, meter: Meter, is_edited: bool) -> Verdict:
    """Where the fix only names the size that the run has just used, the run's own probes will do."""
    old = before.call
    changed = {name for name, value in call.arguments.items() if value is not old.arguments[name]}
    if (
        before.costs
        and not is_edited
        and changed == {old.batch_size_argument}
        and call.batch_size == before.schedule.batch_size
    ):
        run = PlainRun(
            call.batch_size, call.arguments["num_proc"] or None, any(map(call.in_memory, call.splits))
        )
        forecast = Forecaster(old, before.profile, before.machine).plain(run)
        if (
            fit(forecast, before.budget, before.costs.overflows(call.batch_size), before.machine.disk.free)
            == "fits"
        ):
            return Verdict("fits", forecast, dependence=before.profile.dependence)
    # A finding from the probe of threads and hashes would seem cured if that were left out.
    effort = Effort.PROOF_AFTER_RUN if before.profile.thread_speedup is None else Effort.PROOF
    return judge_fully(options, before, call, meter, is_edited, effort)
