"""call -> profile -> plan -> report -> run. The magics and the Python API both come through here."""

from __future__ import annotations

import time
import warnings
from dataclasses import replace

from datasets import Dataset, DatasetDict

from memguard.call import MapCall
from memguard.engines.choice import engine_named
from memguard.machine import read_machine
from memguard.options import Options
from memguard.patching import guarded_call
from memguard.planning.budget import budget_for, check_room
from memguard.planning.plan import Planned
from memguard.profiling.profiler import profile_call
from memguard.reporting.assess import Assessment, assess, refuse_if_hopeless
from memguard.reporting.console import outcome_text
from memguard.reporting.display import Display
from memguard.reporting.report import Report, Run
from memguard.running.context import Context, Engine
from memguard.running.job import Job
from memguard.running.pace import Pace
from memguard.sandbox import native
from memguard.sandbox.watchdog import Watchdog
from memguard.store.destination import check_output
from memguard.store.store import default_folder

_last_run: Run | None = None


def last_run() -> Run | None:
    """The latest run's `report`, `extra_ram`, `seconds`, `resumed_rows` and `skipped`; None before any."""
    return _last_run


def report_on(call: MapCall, options: Options, display: Display) -> Report:
    with display.showing(), guarded_call():
        _, _, found = _prepare(call, options, engine_named(options.engine), display, runs=False)
        return Report.of(found)


def run(call: MapCall, options: Options, display: Display) -> Dataset | DatasetDict:
    global _last_run
    began, _last_run = time.monotonic(), None
    with display.showing(), guarded_call():
        if options.output is not None:
            check_output(options.output, call)
        engine = engine_named(options.engine)
        watchdog, planned, found = _prepare(call, options, engine, display, runs=True)
        refuse_if_hopeless(planned, found, options.skip_errors)
        for text in found.warnings:
            warnings.warn(f"memguard: {text}", stacklevel=3)
        schedule = planned.schedule
        context = Context(
            call, schedule, engine, schedule.traits, Pace.of(schedule), options.skip_errors, watchdog, display
        )
        job = Job(context, options.output)
        try:
            result = job.run()
        finally:
            if job.skipped:
                context.change(f"{len(job.skipped):,} of the rows failed and were left out.")
            display.assessment = found = replace(found, changes=(*found.changes, *context.changes))
            extra_ram, seconds = watchdog.peak - watchdog.baseline, time.monotonic() - began
            _last_run = Run(Report.of(found), extra_ram, seconds, job.resumed_rows, job.skipped)
        display.outcome = outcome_text(_last_run, call.rows)
        return result


def _prepare(
    call: MapCall, options: Options, engine: Engine, display: Display, *, runs: bool
) -> tuple[Watchdog, Planned, Assessment]:
    call.check_columns()
    native.trim_heap()
    machine = read_machine(options.output or default_folder())
    check_room(machine, options.memory_limit)
    watchdog = Watchdog(options.memory_limit)
    profile = profile_call(call, options, machine, watchdog, display, engine.refuse, thorough=not runs)
    if runs:
        engine.refuse(profile.traits)
    planned = engine.plan(
        call, profile, machine, budget_for(profile, machine, options, engine.terms, imagined=not runs)
    )
    display.report(found := assess(planned, str(default_folder() / "plain")))
    return watchdog, planned, found
