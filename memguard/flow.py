"""call -> profile -> assess -> run. The magics and the Python API both come through here."""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from datasets import Dataset, DatasetDict

from memguard.call import MapCall
from memguard.engines.ray import cluster
from memguard.errors import DoesNotFit, MemGuardError
from memguard.machine import Machine, read_machine
from memguard.options import Options
from memguard.patching import guarded_call
from memguard.profiling.profiler import profile_call
from memguard.records.events import Display
from memguard.records.profile import Profile
from memguard.records.schedule import Budget, Node
from memguard.reporting.assess import Assessment, assess
from memguard.reporting.console import outcome_text
from memguard.reporting.report import Report, Run
from memguard.running.context import Context
from memguard.running.job import Job
from memguard.running.pace import Pace
from memguard.sandbox import native
from memguard.sandbox.watchdog import Watchdog
from memguard.store.destination import check_output
from memguard.store.store import default_folder
from memguard.units import MB, size_text

_SMALLEST_HEADROOM = 30 * MB

_last_run: Run | None = None


def last_run() -> Run | None:
    """The latest run's `report`, `extra_ram`, `seconds`, `resumed_rows` and `skipped`; None before any."""
    return _last_run


def report_on(call: MapCall, options: Options, display: Display) -> Report:
    with _showing(display) as shown:
        nodes = cluster.connect() if options.engine == "ray" else ()
        machine, watchdog = _survey(call, options)
        found = profile_call(call, options, machine, watchdog, display, thorough=True)
        free = options.memory_limit - machine.kernel_ram if options.memory_limit else machine.spare_ram
        shown.report = _assess(call, found, machine, free, options, nodes).report
        display.report(shown.report)
        return shown.report


def run(call: MapCall, options: Options, display: Display) -> Dataset | DatasetDict:
    global _last_run
    began, _last_run = time.monotonic(), None
    with _showing(display) as shown:
        if options.output is not None:
            check_output(options.output, call)
        nodes = cluster.connect() if options.engine == "ray" else ()
        machine, watchdog = _survey(call, options)
        found = profile_call(call, options, machine, watchdog, display, thorough=False)
        if nodes:
            cluster.check_traits(found.traits)
        assessment = _assess(call, found, machine, watchdog.limit - watchdog.baseline, options, nodes)
        shown.report, schedule = assessment.report, assessment.schedule
        display.report(shown.report)
        _refuse_if_hopeless(call, found, assessment, options)
        for text in assessment.warnings:
            warnings.warn(f"memguard: {text}", stacklevel=3)
        pace, workers_only = Pace.of(schedule), options.engine == "workers"
        context = Context(
            call, schedule, schedule.traits, pace, options.skip_errors, watchdog, display, workers_only
        )
        job = Job(context, options.output)
        try:
            result = job.run()
        finally:
            skipped = job.skipped
            if skipped:
                context.change(f"{len(skipped):,} of the rows failed and were left out.")
            shown.report = replace(shown.report, changes=(*shown.report.changes, *context.changes))
            extra_ram = watchdog.peak - watchdog.baseline
            _last_run = Run(shown.report, extra_ram, time.monotonic() - began, job.resumed_rows, skipped)
        shown.outcome = outcome_text(_last_run, call.rows)
        return result


@dataclass
class _Shown:
    report: Report | None = None
    outcome: str | None = None


@contextmanager
def _showing(display: Display) -> Iterator[_Shown]:
    shown = _Shown()
    try:
        with guarded_call():
            yield shown
    except BaseException as error:
        if isinstance(error, MemGuardError):
            error.report = error.report or shown.report
        if shown.report is not None:
            stop = (
                "Interrupted. Run the same call again to go on."
                if isinstance(error, KeyboardInterrupt)
                else "Stopped."
            )
            shown.outcome = " ".join([stop, *getattr(error, "__notes__", ())[-1:]]).replace(
                ". memguard:", ":"
            )
        raise
    finally:
        display.finish(shown.report, shown.outcome)


def _survey(call: MapCall, options: Options) -> tuple[Machine, Watchdog]:
    call.check_columns()
    native.trim_heap()
    machine = read_machine(options.output or default_folder())
    used = size_text(machine.kernel_ram)
    if options.memory_limit is not None and options.memory_limit < machine.kernel_ram + _SMALLEST_HEADROOM:
        raise MemGuardError(
            f"The memory limit is {size_text(options.memory_limit)}, but this process already uses {used}. "
            "The limit covers the kernel and its workers together: raise it, or delete large variables."
        )
    if machine.spare_ram < _SMALLEST_HEADROOM:
        raise DoesNotFit(
            f"No RAM is free; this process uses {used}. Delete large variables, or end other programs."
        )
    return machine, Watchdog(options.memory_limit)


def _assess(
    call: MapCall, found: Profile, machine: Machine, free_ram: int, options: Options, nodes: tuple[Node, ...]
) -> Assessment:
    device = machine.gpu(found.gpu_uuid)
    gpu_limits = [options.gpu_memory_limit, device and device.free + found.gpu_held]
    gpu_limit = min((limit for limit in gpu_limits if limit), default=None)
    budget = Budget(free_ram, gpu_limit, not options.output and not options.skip_errors, nodes)
    return assess(call, found, machine, budget, str(default_folder() / "plain"))


def _refuse_if_hopeless(call: MapCall, found: Profile, assessment: Assessment, options: Options) -> None:
    if (failed := found.failure) is not None and not failed.tolerated:
        findings = assessment.report.findings
        advice = f"{findings[0].message} Fix: {findings[0].fix}" if findings else ""
        if options.skip_errors and not advice:
            advice = "Every row that was tried failed, so the fault is hardly in the rows."
        raise failed.failure.exception(call.splits[failed.split].describe(failed.start, failed.stop), advice)
    if assessment.schedule.obstacle:
        raise DoesNotFit(assessment.report._outlook)
