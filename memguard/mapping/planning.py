"""Measure one call and plan it, and keep its report up to date. A stream is planned so from its first rows."""

from __future__ import annotations

import tempfile
import time
import warnings
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from memguard.core.guard.armed import armed
from memguard.core.machine import read_machine
from memguard.core.options import Options
from memguard.core.process import native
from memguard.core.process.meter import Meter
from memguard.core.process.reasons import Why
from memguard.core.process.workers import request
from memguard.core.source.fixes import Fix
from memguard.core.store.destination import Destination
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.call.plain import in_the_kernel
from memguard.mapping.function.inspection import inspect, keep_key
from memguard.mapping.function.policy import Policy, policy_for, why_not_probed
from memguard.mapping.plan.plan import Planned, plan_first_rows
from memguard.mapping.plan.schedule import Budget, budget_for, check_room
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.profile.profiler import Profiler
from memguard.mapping.profile.session import Effort
from memguard.mapping.proof.prove import Prover, judge_briefly, judge_fully
from memguard.mapping.ray.engine import RayEngine
from memguard.mapping.reporting import REUSED, Cost, ReportDraft, reused
from memguard.mapping.run import skipped_rows
from memguard.mapping.run.context import Context, Engine
from memguard.mapping.run.local_engine import LocalEngine
from memguard.mapping.run.stored_work import EarlierRun, StoredWork
from memguard.mapping.run.tasks import Task
from memguard.mapping.run.worker import Worker
from memguard.mapping.summary import assess

_PROOF_SHARE, _SHORTEST_PROOF, _LONGEST_PROOF = 0.05, 8.0, 90.0  # of the run, and seconds


class Planning:
    """Holds what is known of one call: its machine, its function's traits, and its latest plan."""

    _planned: Planned

    def __init__(
        self,
        call: MapCall,
        options: Options,
        draft: ReportDraft,
        destination: Destination | None = None,
        earlier: list[Fix] | None = None,
    ) -> None:
        """Surveys the machine and reads the function. A call that is only profiled has no `destination`."""
        self._began = time.monotonic()
        self._call = call = replace(call, row_timeout=options.row_timeout)
        self._options, self.draft = options, draft
        self._runs, self._destination = destination is not None, destination or Destination()
        self._earlier = [] if earlier is None else earlier
        call.check_data()
        self.engine = _engine_named(options.engine)
        native.trim_heap()
        self.meter = Meter(options.memory_limit)
        self._destination.fit_into(self.meter.headroom)
        self._machine = read_machine(self._destination.folder, self.meter.baseline)
        check_room(self._machine, options.memory_limit)
        draft.display.stage("Reading the function")
        self.traits = inspect(call, options, self.engine.terms, self.meter)

    @property
    def policy(self) -> Policy:
        """Returns the policy by what is known before any probe."""
        return policy_for(self.traits, self.engine.terms)

    @property
    def has_quick_sealed_workers(self) -> bool:
        return self.policy.is_pure and not self.policy.in_kernel and self.engine.terms.quick_workers

    def guard(self) -> AbstractContextManager[None]:
        """Holds the kernel itself to the limit."""
        return armed(self._options.memory_limit, self._call.function)

    def stored_work(self, call: MapCall | None = None, destination: Destination | None = None) -> StoredWork:
        """Returns the stored work of this call, or of one segment of its stream."""
        traits, helper = self.traits, partial(self.engine.helper, meter=self.meter)
        may_check = not (why_not_probed(traits, self.engine.terms) or traits.doubts or traits.uses_cuda)
        return StoredWork(
            call or self._call, traits, destination or self._destination, helper, may_check=may_check
        )

    def profile(self, effort: Effort, time_limit: float | None = None) -> Profile:
        profiler = Profiler(
            self._call,
            self._options,
            self.engine.terms,
            self._machine,
            self.meter,
            self.draft.display,
            effort,
            self.guard,
            time_limit,
        )
        return profiler.profile(self.traits)

    def unprobed(self) -> Profile:
        """Returns the profile of a call whose few slow rows go straight to the processes that it names."""
        return Profile(
            self.traits, unmeasured="the rows are too few and slow to spare any", has_few_rows=True
        )

    def plan(self, profile: Profile) -> Planned:
        """Makes a plan and shows it. For a run, this raises if there is no way to go on."""
        draft = self.draft
        if self._runs:
            self.engine.refuse(profile.traits)
        self._planned = planned = self.engine.plan(self._call, profile, self._machine, self._budget(profile))
        warned = draft.assessment.warnings if draft.is_assessed else ()
        draft.show(assess.assess(planned))
        if self._runs:
            if _cannot_run(planned):
                self.prove()
            assess.refuse_if_hopeless(planned, draft.assessment, self._options.skip_errors)
            for text in set(draft.assessment.warnings) - set(warned):
                warnings.warn(f"memguard: {text}", stacklevel=2)
        return planned

    def plan_first_rows(self) -> Planned:
        """Returns a plan that rests on no measurement, and so is not shown."""
        profile = Profile(self.traits)
        return plan_first_rows(self._call, profile, self._machine, self._budget(profile))

    def plan_reused(self, why: str) -> Planned:
        """Plans a call that has no row left to compute."""
        return self.plan(Profile(self.traits, unmeasured=why, is_reused=True))

    def replan(self, profile: Profile) -> Planned:
        """Plans again, for a function that is not pure after all. What has been proven of a failure still stands."""
        if not profile.is_fatal:
            return self.plan(profile)
        self.engine.refuse(profile.traits)
        self._planned = self.engine.plan(self._call, profile, self._machine, self._planned.budget)
        return self._planned

    def _budget(self, profile: Profile) -> Budget:
        return budget_for(profile, self._machine, self._options, self.engine.terms, imagined=not self._runs)

    def show_earlier_run(self, earlier_run: EarlierRun) -> None:
        """Shows its report. One that cannot be read costs only the forecasts and findings."""
        if found := reused(earlier_run.report, earlier_run.has_same_splits):
            self.draft.show(found)
        else:
            self.plan_reused(REUSED)

    def context(self, planned: Planned) -> Context:
        return Context(
            planned,
            self.engine,
            self._options.skip_errors,
            self.meter,
            self.draft.display,
            self._destination,
            self.guard,
        )

    def ready_to_run(self, profile: Profile) -> Context:
        context = self.context(self.plan(profile))
        context.advice = assess.advice_on_failure(
            context.planned, self.draft.assessment, self._options.skip_errors
        )
        traits, policy = context.traits, context.policy
        if traits.set_up and policy.is_pure and not (policy.in_kernel or traits.has_processes):
            self._set_up_in_the_kernel(context)
        return context

    def _set_up_in_the_kernel(self, context: Context) -> None:
        """Makes one throwaway call, on a row that a sealed probe has tried.

        The notebook's model then ends as plain `map` would leave it, and the workers are forked from there.
        """
        number = next(number for number, split in enumerate(self._call.splits) if split.rows)
        with tempfile.TemporaryDirectory(prefix="memguard-") as folder, self.guard():
            worker = Worker(self._call, context.traits, context.policy, False, (Path(folder),))
            in_the_kernel(worker, self.meter).call(
                request(Worker.try_rows, Task(number, 0, 1, 1), Path(folder))
            )
        keep_key(self._call, self._options, context.traits.key)

    def withdraw_failure(self, context: Context) -> None:
        """Takes a probe's failure out of the report. The run has ended well, so that was the seal's doing."""
        if (failed := context.planned.profile.failure) is not None and not failed.tolerated:
            why = f"in a probe, the function {failed.failure.detail}"
            context.planned = self.plan(Profile(context.traits, unmeasured=why))

    def conclude(self, context: Context, stored_work: StoredWork) -> None:
        """Adds to the report what the run learned and did, whether it ended well or not."""
        draft = self.draft
        context.changes += skipped_rows.as_changes(stored_work.skipped)
        if context.policy.resumes and self.traits.doubt(Why.SERVICE):
            keep_key(self._call, self._options, self.traits.key)
        schedule = replace(context.schedule, result_in_ram=not stored_work.is_on_disk)
        planned = replace(context.planned, schedule=schedule)
        draft.assessment = assess.concluded(draft.assessment, planned, context.changes, context.audited_rows)
        if context.eta is not None and context.eta.ends_at is not None:
            draft.assessment = assess.corrected(draft.assessment, planned, context.eta.ends_at - self._began)
        # A small job's worker may end before the meter has looked.
        if (small_job := planned.profile.whole_run) is not None:
            self.meter.peak = max(self.meter.peak, self.meter.baseline + round(small_job.peak))
        cost = self.note_cost(stored_work)
        if small_job is not None:
            draft.assessment = assess.timed(draft.assessment, planned, cost.seconds)

    def note_cost(self, stored_work: StoredWork) -> Cost:
        extra_ram, seconds = self.meter.peak - self.meter.baseline, time.monotonic() - self._began
        self.draft.cost = Cost(extra_ram, seconds, stored_work.resumed_rows, stored_work.skipped)
        return self.draft.cost

    def prove(self) -> None:
        """Tries the report's fixes. After a run that is brief, since someone is waiting for the result."""
        draft, planned = self.draft, self._planned
        if not draft.assessment.awaits_proof:
            return
        is_brief = self._runs and not _cannot_run(planned)
        if is_brief and self._call.is_a_librarys:
            draft.assessment = assess.in_words_only(draft.assessment)
            return
        seconds = _LONGEST_PROOF
        if is_brief:
            seconds = min(max(_PROOF_SHARE * (time.monotonic() - self._began), _SHORTEST_PROOF), seconds)
        draft.display.proving(draft.assessment)
        judge = partial(
            judge_briefly if is_brief else judge_fully, replace(self._options, engine="auto"), planned
        )
        peak, prover = self.meter.peak, Prover(planned, draft.assessment, self._earlier)
        draft.assessment = prover.proven(self.meter, judge, seconds, apart_too=not is_brief)
        self.meter.peak = peak  # which is the run's


def _cannot_run(planned: Planned) -> bool:
    return planned.profile.is_fatal or planned.schedule.obstacle is not None


def _engine_named(name: str) -> Engine:
    if name == "ray":
        return RayEngine()
    return LocalEngine(only_workers=name == "workers", only_kernel=name == "kernel")
