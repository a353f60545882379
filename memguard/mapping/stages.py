"""The stages of `flow.py`, each joined to the packages that do its work."""

from __future__ import annotations

import tempfile
import time
import warnings
from collections.abc import Callable, Sized
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from datasets import Features

from memguard.core.guard.armed import armed
from memguard.core.machine import read_machine
from memguard.core.options import Options
from memguard.core.process import native
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.reasons import Why
from memguard.core.process.workers import request
from memguard.core.source.fixes import Fix
from memguard.core.store.chunk import table_of
from memguard.core.store.destination import Destination
from memguard.core.units import count_text
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.call.plain import in_the_kernel
from memguard.mapping.engine_choice import engine_named
from memguard.mapping.function.inspection import inspect, keep_key
from memguard.mapping.function.policy import policy_for, why_not_probed
from memguard.mapping.plan.plan import Planned, plan_first_rows
from memguard.mapping.plan.schedule import budget_for, check_room
from memguard.mapping.profile.measurements import Column, Observations, Profile, Stored
from memguard.mapping.profile.observer import with_records
from memguard.mapping.profile.profiler import Profiler
from memguard.mapping.profile.session import RESUME_BUDGET, Effort
from memguard.mapping.profile.symptoms import describe_stored, padded_columns
from memguard.mapping.proof.prove import Prover, judge_briefly, judge_fully
from memguard.mapping.run.context import Context
from memguard.mapping.run.opening import Finished, Opening
from memguard.mapping.run.stored_work import StoredWork
from memguard.mapping.run.tasks import Task
from memguard.mapping.run.worker import Worker
from memguard.mapping.summary import assess
from memguard.mapping.summary.card import report_of
from memguard.mapping.summary.display import Display
from memguard.report.report import Run

_PADDED_ROWS = 64  # enough to show padding
_PROOF_SHARE, _SHORTEST_PROOF, _LONGEST_PROOF = 0.05, 8.0, 90.0  # of the run, and seconds


class Stages:
    """Surveys the machine and reads the function, and then takes each stage of the flow on request."""

    _planned: Planned  # the latest

    def __init__(
        self,
        call: MapCall,
        options: Options,
        display: Display,
        earlier: list[Fix],
        destination: Destination | None,
    ) -> None:
        """`earlier` has the proven fixes of the cell's earlier calls. A profile has no `destination`."""
        self._earlier = earlier
        self._began = time.monotonic()
        self._call = call = replace(call, row_timeout=options.row_timeout)
        self._options, self._display, self._runs = options, display, destination is not None
        self._destination = destination or Destination()
        call.check_data()
        self.engine = engine_named(options.engine)
        self._reused = ""
        native.trim_heap()
        self.meter = Meter(options.memory_limit)
        self._destination.fit_into(self.meter.headroom)
        self._machine = read_machine(self._destination.folder, self.meter.baseline)
        check_room(self._machine, options.memory_limit)
        display.stage("Reading the function")
        self.traits = inspect(call, options, self.engine.terms, self.meter)

    @property
    def found(self) -> assess.Assessment:
        assert self._display.assessment is not None
        return self._display.assessment

    def stored_work(self, call: MapCall | None = None, destination: Destination | None = None) -> StoredWork:
        """By default, that of its own call."""
        helper, terms = partial(self.engine.helper, meter=self.meter), self.engine.terms
        may_check = why_not_probed(self.traits, terms) is None and not (
            self.traits.doubts or self.traits.uses_cuda
        )
        return StoredWork(
            call or self._call, self.traits, destination or self._destination, helper, may_check=may_check
        )

    def is_finished(self, stored_work: StoredWork) -> bool:
        """Whether an earlier run has the whole result. If not, the stored work is left open for a new one."""
        resumes = policy_for(self.traits, self.engine.terms).resumes
        stored = stored_work.open_finished_output() if resumes else None
        if stored is None:
            stored_work.open(resume=resumes)
            stored = stored_work.cached_report()
        if stored is not None:
            self._display.report(assess.reused(*stored))
        elif any(self._call.splits[number].rows for number in stored_work.ready):
            self._reused = (
                f"datasets' own cache was used{'' if stored_work.is_answered else ' for some splits'}"
            )
            self._reused += (
                ", and no row was computed again to check it" if stored_work.cache.unchecked else ""
            )
        return stored is not None

    def begin(self, stored_work: StoredWork) -> tuple[Context, Pool | None]:
        """The plan for a run, and the worker of its first rows if that goes on."""
        if self._reused and stored_work.is_answered:
            return self.context(
                self.plan(Profile(self.traits, unmeasured=self._reused, is_reused=True))
            ), None
        if self._reused:
            self._display.notice(f"Reused: {self._reused}.")
        self.engine.refuse(self.traits)
        policy = policy_for(self.traits, self.engine.terms)
        is_sealed = policy.is_pure and not policy.in_kernel and self.engine.terms.quick_workers
        if stored_work.has_chunks or stored_work.is_answered or not is_sealed:
            time_limit = RESUME_BUDGET if stored_work.has_chunks else None
            return self.ready_to_run(self.profile(Effort.BEFORE_RUN, time_limit=time_limit)), None
        first = self.context(self._plan_first_rows(Profile(self.traits)))
        first.observations = stored_work.folders[0] / "seen"
        with closing(Opening(first, stored_work)) as opening:
            try:
                profile = opening.as_profile(self._profile_beside(opening))
            except KeyboardInterrupt:
                opening.close()  # its rows are kept, so this is their only chance to be heard
                first.hear(
                    [
                        said
                        for done_rows in stored_work.done_by_split
                        for said in done_rows.take_said(past_gaps=True)
                    ]
                )
                raise
            if opening.is_finished:
                profile = replace(profile, observed=_seen_in_small_job(first, stored_work))
            context = self.ready_to_run(profile)
            return context, opening.hand_over(context)

    def ready_to_run(self, profile: Profile) -> Context:
        """A model's set-up belongs in the notebook, where plain `map` would leave it. A sealed probe has tried that row."""
        context = self.context(self.plan(profile))
        context.advice = assess.advice_on_failure(context.planned, self.found, self._options.skip_errors)
        traits, policy = context.traits, context.policy
        if traits.set_up and policy.is_pure and not (policy.in_kernel or traits.has_processes):
            number = next(number for number, split in enumerate(self._call.splits) if split.rows)
            with tempfile.TemporaryDirectory(prefix="memguard-") as folder, self.guard():
                worker = Worker(self._call, traits, policy, False, (Path(folder),))
                first_row = Task(number, 0, 1, 1, only=frozenset([0]))
                in_the_kernel(worker, self.meter).call(request(Worker.try_rows, first_row, Path(folder)))
            keep_key(self._call, self._options, traits.key)
        return context

    def guard(self) -> AbstractContextManager[None]:
        return armed(self._options.memory_limit, self._call.function)

    def _profile_beside(self, opening: Opening) -> Profile:
        opening.run_alone()
        self.traits = opening.traits
        with suppress(Finished):
            if not opening.is_finished:
                return self.profile(Effort.BEFORE_RUN, opening.go_on)
        return Profile(self.traits)

    def _plan_first_rows(self, profile: Profile) -> Planned:
        budget = budget_for(profile, self._machine, self._options, self.engine.terms, imagined=False)
        return plan_first_rows(self._call, profile, self._machine, budget)

    def context(self, planned: Planned) -> Context:
        return Context(
            planned,
            self.engine,
            self._options.skip_errors,
            self.meter,
            self._display,
            self._destination,
            self.guard,
        )

    def profile(
        self, effort: Effort, meanwhile: Callable[[], None] = lambda: None, time_limit: float | None = None
    ) -> Profile:
        profiler = Profiler(
            self._call,
            self._options,
            self.engine.terms,
            self._machine,
            self.meter,
            self._display,
            effort,
            meanwhile,
            self.guard,
            time_limit,
        )
        return profiler.profile(self.traits)

    def plan(self, profile: Profile) -> Planned:
        """And show it. For a run, this raises if there is no way to go on."""
        if self._runs:
            self.engine.refuse(profile.traits)
        budget = budget_for(profile, self._machine, self._options, self.engine.terms, imagined=not self._runs)
        planned = self.engine.plan(self._call, profile, self._machine, budget)
        self._planned = planned
        warned = () if self._display.assessment is None else self.found.warnings
        self._display.report(assess.assess(planned))
        if self._runs:
            if planned.profile.is_fatal or planned.schedule.obstacle:
                self.prove()
            assess.refuse_if_hopeless(planned, self.found, self._options.skip_errors)
            for text in set(self.found.warnings) - set(warned):
                warnings.warn(f"memguard: {text}", stacklevel=5)
        return planned

    def replan(self, profile: Profile) -> Planned:
        """Once a run finds that the function is not pure. What has been proven of a failure still stands."""
        if not profile.is_fatal:
            return self.plan(profile)
        self.engine.refuse(profile.traits)
        self._planned = self.engine.plan(self._call, profile, self._machine, self._planned.budget)
        return self._planned

    def withdraw_failure(self, context: Context) -> None:
        """The run has ended well, so what failed in a probe was the sandbox's doing."""
        if (failed := context.planned.profile.failure) is not None and not failed.tolerated:
            why = f"in a probe, the function {failed.failure.detail}"
            context.planned = self.plan(Profile(context.traits, unmeasured=why))

    def prove(self) -> None:
        """After a run it is brief, since someone is waiting for the result."""
        if not self.found.awaits_proof:
            return
        planned, seconds = self._planned, _LONGEST_PROOF
        if is_brief := self._runs and not (planned.profile.is_fatal or planned.schedule.obstacle):
            seconds = min(max(_PROOF_SHARE * (time.monotonic() - self._began), _SHORTEST_PROOF), seconds)
        if is_brief and self._call.is_a_librarys:
            self._display.assessment = assess.in_words_only(self.found)
            return
        self._display.proving()
        judge = partial(
            judge_briefly if is_brief else judge_fully, replace(self._options, engine="auto"), planned
        )
        peak, prover = self.meter.peak, Prover(planned, self.found, self._earlier)
        self._display.assessment = prover.proven(self.meter, judge, seconds, apart_too=not is_brief)
        self.meter.peak = peak  # which is the run's

    def conclude(self, context: Context, stored_work: StoredWork) -> None:
        context.changes += skipped_change(stored_work.skipped)
        if context.policy.resumes and self.traits.doubt(Why.SERVICE):
            keep_key(self._call, self._options, self.traits.key)
        schedule = replace(context.schedule, result_in_ram=not stored_work.is_on_disk)
        planned = replace(context.planned, schedule=schedule)
        self._display.assessment = assess.concluded(
            self.found, planned, context.changes, context.audited_rows
        )
        if context.eta is not None and context.eta.ends_at is not None:
            self._display.assessment = assess.corrected(self.found, context.eta.ends_at - self._began)

    def finish(self, context: Context, stored_work: StoredWork) -> None:
        is_exact = not (self.found.warnings or context.alters_rows)
        stored_work.finish(assess.stored_form(self.found) if is_exact else None)

    def as_run(self, stored_work: StoredWork) -> Run:
        extra_ram, seconds = self.meter.peak - self.meter.baseline, time.monotonic() - self._began
        return Run(report_of(self.found), extra_ram, seconds, stored_work.resumed_rows, stored_work.skipped)


def skipped_change(skipped: Sized) -> list[str]:
    text = f"{count_text(len(skipped), 'row')} failed, and {'was' if len(skipped) == 1 else 'were'} left out."
    return [text] if len(skipped) else []


def _seen_in_small_job(context: Context, stored_work: StoredWork) -> Observations:
    """For the rules that find a wrong result. Those about waste have nothing to say of such a job."""
    assert context.observations is not None
    written = (
        (done_rows.split, chunk)
        for done_rows in stored_work.done_by_split
        for chunk in done_rows.chunks
        if chunk.file and chunk.features and chunk.rows
    )
    columns: tuple[Column, ...] = ()
    if (first := next(written, None)) and "attention_mask" in (first[1].features or ()):
        columns = tuple(padded_columns(table_of(first[1]).slice(0, _PADDED_ROWS), first[0].dataset))
    stored = None
    if first is not None:
        split, chunk = first
        rows = list(range(chunk.start, chunk.stop))[:_PADDED_ROWS]
        stored = describe_stored(table_of(chunk).slice(0, _PADDED_ROWS), chunk.features, split.dataset, rows)
    if not any(
        chunk.rows or chunk.returned_none
        for done_rows in stored_work.done_by_split
        for chunk in done_rows.chunks
    ):
        stored = Stored(Features(), 0)
    return with_records(Observations(columns=columns, stored=stored), context.observations)
