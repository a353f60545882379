r"""The way a call goes. The magics and the Python API both come through here.

call -> key -> finished result?  ->  Dataset
          \-> probe -> Profile -> Policy, plan -> run -> audit -> parts -> Dataset
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from datasets import Dataset, DatasetDict

from memguard.call import MapCall
from memguard.calling.inspection import inspect
from memguard.engines.choice import engine_named
from memguard.machine import read_machine
from memguard.options import Options
from memguard.patching import guarded_call
from memguard.planning.budget import budget_for, check_room
from memguard.planning.plan import Planned
from memguard.profiling.profiler import Profiler
from memguard.records.effort import Effort
from memguard.records.policy import policy_for
from memguard.records.profile import Profile
from memguard.reporting import assess
from memguard.reporting.console import outcome_text
from memguard.reporting.display import Display
from memguard.reporting.report import Report, Run
from memguard.running.context import Context
from memguard.running.job import Job
from memguard.running.shelf import Shelf
from memguard.sandbox import native
from memguard.sandbox.watchdog import Watchdog
from memguard.store.destination import check_output
from memguard.store.store import default_folder
from memguard.units import count_text
from memguard.usercode import long_lists

_last_run: Run | None = None


def last_run() -> Run | None:
    """The latest run's `report`, `extra_ram`, `seconds`, `resumed_rows` and `skipped`; None before any."""
    return _last_run


def report_on(call: MapCall, options: Options, display: Display) -> Report:
    with _call_in_hand(display):
        steps = _Steps(call, options, display, runs=False)
        steps.plan(steps.profile(Effort.THOROUGH))
        return Report.of(steps.found)


def run(call: MapCall, options: Options, display: Display) -> Dataset | DatasetDict:
    global _last_run
    _last_run = None
    with _call_in_hand(display):
        steps = _Steps(call, options, display, runs=True)
        with closing(steps.shelf()) as shelf:
            if policy_for(steps.traits, steps.engine.terms).reuses and (stored := shelf.open_finished()):
                display.report(assess.reused(*stored))
                result = shelf.result(lambda _: False)
                _last_run = steps.as_run(shelf)
            else:
                effort = Effort.BEFORE_RESUME if shelf.has_parts() else Effort.BEFORE_RUN
                context = Context(
                    steps.plan(steps.profile(effort)),
                    steps.engine,
                    options.skip_errors,
                    steps.watchdog,
                    display,
                )
                try:
                    result = Job(context, shelf, steps.plan).run()
                finally:
                    steps.conclude(context, shelf)
                    _last_run = steps.as_run(shelf)
                is_exact = not (steps.found.warnings or context.alters_rows)
                shelf.finish(assess.stored_form(steps.found) if is_exact else None)
        display.outcome = outcome_text(_last_run, call.rows)
        return result


@contextmanager
def _call_in_hand(display: Display) -> Iterator[None]:
    with display.showing(), guarded_call(), long_lists.remembering():
        yield


class _Steps:
    """Surveys the machine and reads the function, and then takes each step of the flow on request."""

    def __init__(self, call: MapCall, options: Options, display: Display, *, runs: bool) -> None:
        self._began = time.monotonic()
        self._call = call = replace(call, row_timeout=options.row_timeout)
        self._options, self._display, self._runs = options, display, runs
        if runs and options.output is not None:
            check_output(options.output, call)
        call.check_data()
        self.engine = engine_named(options.engine)
        native.trim_heap()
        self._machine = read_machine(options.output or default_folder())
        check_room(self._machine, options.memory_limit)
        self.watchdog = Watchdog(options.memory_limit)
        display.stage("Reading the function")
        self.traits = inspect(call, options, self.engine.terms, self.watchdog)

    @property
    def found(self) -> assess.Assessment:
        assert self._display.assessment is not None
        return self._display.assessment

    def shelf(self) -> Shelf:
        return Shelf(
            self._call,
            self.traits.key,
            self._options.output,
            partial(self.engine.helper, watchdog=self.watchdog),
        )

    def profile(self, effort: Effort) -> Profile:
        profiler = Profiler(
            self._call,
            self._options,
            self.engine.terms,
            self._machine,
            self.watchdog,
            self._display,
            effort,
        )
        return profiler.profile(self.traits)

    def plan(self, profile: Profile) -> Planned:
        """And show it. For a run, this raises if there is no way to go on."""
        if self._runs:
            self.engine.refuse(profile.traits)
        budget = budget_for(profile, self._machine, self._options, self.engine.terms, imagined=not self._runs)
        planned = self.engine.plan(self._call, profile, self._machine, budget)
        self._display.report(assess.assess(planned, str(default_folder() / "plain")))
        if self._runs:
            assess.refuse_if_hopeless(planned, self.found, self._options.skip_errors)
            for text in self.found.warnings:
                warnings.warn(f"memguard: {text}", stacklevel=4)
        return planned

    def conclude(self, context: Context, shelf: Shelf) -> None:
        if skipped := shelf.skipped:
            context.change(
                f"{count_text(len(skipped), 'row')} failed, and {'was' if len(skipped) == 1 else 'were'} left out."
            )
        schedule = replace(context.schedule, result_in_ram=not shelf.is_on_disk)
        planned = replace(context.planned, schedule=schedule)
        self._display.assessment = assess.concluded(
            self.found, planned, context.changes, context.audited_rows
        )

    def as_run(self, shelf: Shelf) -> Run:
        extra_ram, seconds = self.watchdog.peak - self.watchdog.baseline, time.monotonic() - self._began
        return Run(Report.of(self.found), extra_ram, seconds, shelf.resumed_rows, shelf.skipped)
