"""The stages of `flow.py`, each joined to the packages that do its work."""

from __future__ import annotations

import tempfile
import time
import warnings
from collections.abc import Callable, Sized
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from datasets import Features

from memguard.call import MapCall
from memguard.calling.inspection import inspect, note_set_up
from memguard.calling.plain_cache import cached_since, cached_splits
from memguard.engines.choice import engine_named
from memguard.machine import read_machine
from memguard.options import Options
from memguard.planning.budget import budget_for, check_room
from memguard.planning.plan import Planned, plan_first_rows
from memguard.profiling.observer import with_records
from memguard.profiling.profiler import Profiler
from memguard.profiling.returns import describe_stored
from memguard.profiling.symptoms import padded_columns
from memguard.proving.judging import judge_briefly, judge_fully
from memguard.proving.prove import Prover
from memguard.records.effort import Effort
from memguard.records.fixes import Fix
from memguard.records.observations import Column, Observations, Stored
from memguard.records.policy import policy_for
from memguard.records.profile import Profile
from memguard.reporting import assess
from memguard.reporting.display import Display
from memguard.reporting.report import Report, Run
from memguard.running.context import Context
from memguard.running.opening import Finished, Opening
from memguard.running.shelf import Shelf
from memguard.running.state_return import carry_modes
from memguard.sandbox import native
from memguard.sandbox.pool import Pool
from memguard.sandbox.watchdog import Watchdog
from memguard.store import reuse
from memguard.store.destination import Destination
from memguard.store.part import table_of
from memguard.store.store import default_folder
from memguard.units import count_text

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
        self.watchdog = Watchdog(options.memory_limit)
        self._destination.fit_into(self.watchdog.headroom)
        self._machine = read_machine(self._destination.folder, self.watchdog.baseline)
        check_room(self._machine, options.memory_limit)
        display.stage("Reading the function")
        self.traits = inspect(call, options, self.engine.terms, self.watchdog)

    @property
    def found(self) -> assess.Assessment:
        assert self._display.assessment is not None
        return self._display.assessment

    def shelf(self, call: MapCall | None = None, destination: Destination | None = None) -> Shelf:
        """By default, that of its own call."""
        helper = partial(self.engine.helper, watchdog=self.watchdog)
        return Shelf(call or self._call, self.traits.key, destination or self._destination, helper)

    def is_finished(self, shelf: Shelf) -> bool:
        """Whether an earlier run has the whole result. If not, the shelf is left open for a new one."""
        policy, call = policy_for(self.traits, self.engine.terms), self._call
        helper = partial(self.engine.helper, watchdog=self.watchdog)
        newer = partial(cached_since, call, self.traits, helper)
        if policy.reuses and (stored := shelf.open_finished(newer)):
            self._display.report(assess.reused(*stored))
            return True
        kept = [
            n for n, split in enumerate(call.splits) if split.rows and reuse.outlives_its_run(call, split)
        ]
        cached, checked = cached_splits(
            call, kept if reuse.is_wanted(call) else [], self.traits, policy, helper
        )
        shelf.open(resume=policy.reuses, cached=cached)
        if cached:
            check = (
                "a few rows came out the same"
                if checked
                else "the function may not be called twice to check it"
            )
            self._reused = (
                f"datasets' own cache was used{'' if shelf.is_answered else ' for some splits'}, and {check}"
            )
        return False

    def begin(self, shelf: Shelf) -> tuple[Context, Pool | None]:
        """The plan for a run, and the worker of its first rows if that goes on."""
        if self._reused and shelf.is_answered:
            return self.context(
                self.plan(Profile(self.traits, unmeasured=self._reused, is_reused=True))
            ), None
        if self._reused:
            self._display.notice(f"Reused: {self._reused}.")
        policy = policy_for(self.traits, self.engine.terms)
        if (
            shelf.has_parts
            or shelf.is_answered
            or not policy.repeats
            or policy.in_kernel
            or not self.engine.terms.quick_workers
        ):
            effort = Effort.BEFORE_RESUME if shelf.has_parts else Effort.BEFORE_RUN
            return self.context(self.plan(self.profile(effort))), None
        with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as folder:
            first = replace(
                self.context(self._plan_first_rows(Profile(self.traits))), observations=Path(folder, "seen")
            )
            with closing(Opening(first, shelf, self._plan_first_rows, self._display)) as opening:
                try:
                    profile = opening.as_profile(self._profile_beside(opening))
                    if opening.is_finished:
                        profile = replace(profile, observed=_seen_in_small_job(first, shelf))
                    context = self.context(self.plan(profile))
                except BaseException:
                    opening.show_output()
                    raise
                return context, opening.hand_over(context)

    def _profile_beside(self, opening: Opening) -> Profile:
        opening.run_alone()
        with suppress(Finished):
            if not opening.is_finished:
                return self.profile(Effort.BEFORE_RUN, opening.go_on)
        return Profile(self.traits)

    def _plan_first_rows(self, profile: Profile) -> Planned:
        budget = budget_for(profile, self._machine, self._options, self.engine.terms, imagined=False)
        return plan_first_rows(self._call, profile, self._machine, budget)

    def context(self, planned: Planned) -> Context:
        return Context(
            planned, self.engine, self._options.skip_errors, self.watchdog, self._display, self._destination
        )

    def profile(self, effort: Effort, meanwhile: Callable[[], None] = lambda: None) -> Profile:
        profiler = Profiler(
            self._call,
            self._options,
            self.engine.terms,
            self._machine,
            self.watchdog,
            self._display,
            effort,
            meanwhile,
        )
        return profiler.profile(self.traits)

    def plan(self, profile: Profile) -> Planned:
        """And show it. For a run, this raises if there is no way to go on."""
        if self._runs:
            self.engine.refuse(profile.traits)
        budget = budget_for(profile, self._machine, self._options, self.engine.terms, imagined=not self._runs)
        planned = self.engine.plan(self._call, profile, self._machine, budget)
        self._planned = planned
        self._display.report(assess.assess(planned, str(default_folder() / "plain")))
        if self._runs:
            if planned.profile.is_fatal or planned.schedule.obstacle:
                self.prove()
            assess.refuse_if_hopeless(planned, self.found, self._options.skip_errors)
            for text in self.found.warnings:
                warnings.warn(f"memguard: {text}", stacklevel=5)
        return planned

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
        peak, prover = self.watchdog.peak, Prover(planned, self.found, self._earlier)
        self._display.assessment = prover.proven(self.watchdog, judge, seconds, apart_too=not is_brief)
        self.watchdog.peak = peak  # which is the run's

    def conclude(self, context: Context, shelf: Shelf) -> None:
        context.changes += skipped_change(shelf.skipped)
        schedule = replace(context.schedule, result_in_ram=not shelf.is_on_disk, borrows=shelf.borrows)
        planned = replace(context.planned, schedule=schedule)
        self._display.assessment = assess.concluded(
            self.found, planned, context.changes, context.audited_rows
        )
        if context.outlook is not None and context.outlook.ends_at is not None:
            self._display.assessment = assess.corrected(self.found, context.outlook.ends_at - self._began)

    def finish(self, context: Context, shelf: Shelf) -> None:
        if carry_modes(context):
            note_set_up(self._call, self._options, self.traits.key)
        is_exact = not (self.found.warnings or context.alters_rows)
        shelf.finish(assess.stored_form(self.found) if is_exact else None)

    def as_run(self, shelf: Shelf) -> Run:
        extra_ram, seconds = self.watchdog.peak - self.watchdog.baseline, time.monotonic() - self._began
        return Run(Report.of(self.found), extra_ram, seconds, shelf.resumed_rows, shelf.skipped)


def skipped_change(skipped: Sized) -> list[str]:
    text = f"{count_text(len(skipped), 'row')} failed, and {'was' if len(skipped) == 1 else 'were'} left out."
    return [text] if len(skipped) else []


def _seen_in_small_job(context: Context, shelf: Shelf) -> Observations:
    """For the rules that find a wrong result. Those about waste have nothing to say of such a job."""
    assert context.observations is not None
    written = (
        (ledger.split, part)
        for ledger in shelf.ledgers
        for part in ledger.parts
        if part.file and part.features and part.rows
    )
    columns: tuple[Column, ...] = ()
    if (first := next(written, None)) and "attention_mask" in (first[1].features or ()):
        columns = tuple(padded_columns(table_of(first[1]).slice(0, _PADDED_ROWS), first[0].dataset))
    stored = None
    if first is not None:
        split, part = first
        rows = list(range(part.start, part.stop))[:_PADDED_ROWS]
        stored = describe_stored(table_of(part).slice(0, _PADDED_ROWS), part.features, split.dataset, rows)
    if not any(part.rows or part.returned_none for ledger in shelf.ledgers for part in ledger.parts):
        stored = Stored(Features(), 0)
    return with_records(Observations(columns=columns, stored=stored), context.observations)
