"""Prove a report's fixes, and write its findings and its rewrite from what held.

A set of fixes is checked twice. The call as written and the fixed one map the same few rows in plain datasets, and
may differ only as the fixes state. Then the fixed call gets a short profile of its own.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from memguard.core.log import log
from memguard.core.options import Options
from memguard.core.process.meter import Meter
from memguard.core.process.reasons import Reason, Why
from memguard.core.source.cell_text import Draft, diff_of, with_comments
from memguard.core.source.edits import CannotEdit
from memguard.core.source.fixes import Advice, Fix, Rewrite
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.inspection import inspect
from memguard.mapping.function.policy import why_not_probed
from memguard.mapping.plan.forecast import Forecaster, PlainRun
from memguard.mapping.plan.plan import Planned
from memguard.mapping.plan.snippet import arguments_of, at_site, excerpt_with
from memguard.mapping.profile.profiler import Profiler
from memguard.mapping.profile.session import Effort
from memguard.mapping.proof.checks import Checker, Judge, Untested, Verdict
from memguard.mapping.proof.search import Search
from memguard.mapping.run.local_engine import LocalEngine
from memguard.mapping.summary import assess
from memguard.mapping.summary import fix_text as wording
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.display import Display
from memguard.mapping.summary.what_if import fit
from memguard.report.report import Finding, Forecast

_BRIEF_ROWS = 4
_PROFILE_SECONDS = 1.0  # of probes for a fixed call; half of that where they make only the checks of a run


class Prover:
    """Turns an assessment's advice into proven, failed or untested fixes."""

    def __init__(self, planned: Planned, found: Assessment, earlier: list[Fix]) -> None:
        """`earlier` has the fixes of the cell's earlier calls, and gains those of this one."""
        self._planned, self._call, self._found, self._earlier = planned, planned.call, found, earlier
        self._reached = list(planned.profile.traits.captured)
        self._findings = {finding.rule: finding for finding in found.findings}
        self._rewrite: Rewrite | None = None

    def proven(self, meter: Meter, judge: Judge, seconds: float, *, apart_too: bool) -> Assessment:
        traits, terms, advice = self._planned.profile.traits, self._planned.budget.terms, self._found.advice
        try:
            why = Reason(Why.CUDA) if traits.uses_cuda else why_not_probed(traits, terms)
            if why:
                raise Untested(f"the function {why}")
            with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as folder:
                profile = self._planned.profile
                checker = Checker(
                    self._call,
                    profile,
                    meter,
                    judge,
                    Path(folder),
                    fresh=terms.only_kernel,
                    seconds=seconds,
                    most_rows=None if apart_too else _BRIEF_ROWS,
                )
                together = self._prove(checker, self._candidates(advice, apart=False), {})
                for rule, fixes in self._candidates(advice, apart=True).items():
                    if not apart_too:
                        raise Untested("a run tries only the cell to paste; profile tries this too")
                    self._prove(checker, {rule: fixes}, together)
        except Untested as untested:
            self._label_the_rest(str(untested))
        except Exception:  # a proof is never worth the report
            log.debug("the proof failed", exc_info=True)
        return replace(self._found, findings=tuple(self._findings.values()), rewrite=self._rewrite, advice={})

    def _candidates(self, advice: Mapping[str, Advice], *, apart: bool) -> dict[str, list[Fix]]:
        found = {
            rule: [
                fix
                for fix in each.fixes
                if fix.apart == apart and not fix.unprovable and self._can_write(fix)
            ]
            for rule, each in advice.items()
        }
        return {rule: fixes for rule, fixes in found.items() if fixes}

    def _can_write(self, fix: Fix) -> bool:
        with suppress(CannotEdit):
            return bool(excerpt_with(self._call, [fix], self._reached))
        return False

    def _prove(
        self, checker: Checker, choices: dict[str, list[Fix]], beside: Mapping[str, Fix]
    ) -> dict[str, Fix]:
        """Returns the fixes that hold together with those `beside` them, and writes their findings."""
        if not choices:
            return {}
        own = list(choices)
        search = Search(checker, {**{rule: [fix] for rule, fix in beside.items()}, **choices})
        chosen: dict[str, Fix] = {}
        try:
            chosen, after = search.run()
        finally:
            for rule in own:
                if rule in search.failed and rule not in chosen:
                    self._set(rule, wording.failed(self._found.advice[rule], search.failed[rule]))
        if after is None:
            return {}
        chosen = _without_the_needless(chosen)
        proof = self._proof(checker, list(chosen.values()), after)
        code = excerpt_with(self._call, list(chosen.values()), self._reached)
        if reaches_others := self._reaches_other_calls(list(chosen.values())):
            proof += " Other calls may come through the same line, and it may be wrong for them."
        for rule in own:
            if rule in chosen:
                self._set(rule, wording.proven(chosen[rule], proof, code), proven=True)
        if not reaches_others and not any(fix.apart for fix in chosen.values()):
            self._rewrite = self._rewritten(chosen, proof)
        return chosen

    def _reaches_other_calls(self, fixes: Sequence[Fix]) -> bool:
        """Returns whether the fixes would change other calls too.

        A proof covers one call, while an edit to a line in a loop or a helper covers them all.
        """
        site = self._call.site
        if site is None or not site.is_shared:
            return False
        edits_the_call = any(fix.arguments or fix.function for fix in fixes)
        return (edits_the_call and not site.has_one_function) or any(fix.names_columns for fix in fixes)

    def _set(self, rule: str, fix: str, *, proven: bool = False) -> None:
        self._findings[rule] = Finding(rule, self._findings[rule].message, fix, proven)
        self._found = replace(
            self._found, advice={**self._found.advice, rule: replace(self._found.advice[rule], fixes=())}
        )

    def _label_the_rest(self, why: str) -> None:
        for rule, advice in self._found.advice.items():
            if advice.fixes:
                self._set(rule, wording.untested(self._call, advice, self._reached, why))

    def _proof(self, checker: Checker, fixes: Sequence[Fix], after: Verdict) -> str:
        stated = map(wording.changes_output, fixes)
        before = self._found.as_written if self._planned.costs else Forecast()
        return wording.proof(checker.rows_checked, checker.had_reference, any(stated), before, after.written)

    def _rewritten(self, chosen: Mapping[str, Fix], proof: str) -> Rewrite | None:
        with suppress(CannotEdit):
            own = at_site(self._call, list(chosen.values()))
            draft = Draft(self._call.site, [*self._earlier, *own], self._reached)
            if draft.is_pasteable:
                old, new = draft.cell()
                if self._earlier:
                    proof += " It has the fixes of the cell's earlier calls too."
                self._earlier += own
                notes = wording.stated_differences([*self._earlier])
                return Rewrite(with_comments(new, notes), diff_of(old, new), proof, tuple(chosen))
        return None


def _without_the_needless(chosen: Mapping[str, Fix]) -> dict[str, Fix]:
    """Drops needless fixes.

    A rule whose fix another one replaces or outdoes gets that one, so that its words agree with the code.
    """
    fixes, used = list(chosen.values()), arguments_of(list(chosen.values()))

    def serving(fix: Fix) -> Fix:
        if not fix.only_sets_arguments:
            return fix
        alike = (
            each
            for each in fixes
            if each.only_sets_arguments and each.arguments.keys() == fix.arguments.keys()
        )
        smallest = (each for each in alike if each.arguments.items() <= used.items())
        return next(chain((each for each in fixes if each.instead), smallest), fix)

    return {rule: serving(fix) for rule, fix in chosen.items()}


def judge_fully(
    options: Options,
    before: Planned,
    call: MapCall,
    meter: Meter,
    _is_edited: bool,
    effort: Effort = Effort.PROFILE,
) -> Verdict:
    """Profiles a fixed call as any other, and says what is still wrong with it."""
    engine, machine, budget = LocalEngine(), before.machine, before.budget
    traits = inspect(call, options, engine.terms, meter)
    seconds = _PROFILE_SECONDS if effort is Effort.PROFILE else _PROFILE_SECONDS / 2
    profiler = Profiler(call, options, engine.terms, machine, meter, Display(), effort, time_limit=seconds)
    profile = profiler.profile(traits)
    # A second, shorter timing of the same threads would add only noise.
    if profile.kernel_threads == before.profile.kernel_threads:
        profile = replace(profile, thread_speedup=before.profile.thread_speedup)
    found = assess.assess(engine.plan(call, profile, machine, budget))
    return Verdict(found.verdict, found.as_written, found.advice, profile.dependence, found.headline)


def judge_briefly(options: Options, before: Planned, call: MapCall, meter: Meter, is_edited: bool) -> Verdict:
    """Forecasts a fixed call.

    Where the fix only names the size that the run has just used, the run's own probes will do.
    """
    old = before.call
    changed = {name for name, value in call.arguments.items() if value is not old.arguments[name]}
    is_the_runs_size = changed == {old.batch_size_argument} and call.batch_size == before.schedule.batch_size
    if before.costs and is_the_runs_size and not is_edited:
        forecast = Forecaster(old, before.profile, before.machine).plain(PlainRun.of(call))
        overflows = before.costs.overflows(call.batch_size)
        if fit(forecast, before.budget, overflows, before.machine.disk.free) == "fits":
            return Verdict("fits", forecast, dependence=before.profile.dependence)
    # A finding from the probe of threads and hashes would seem cured if that were left out.
    effort = Effort.BEFORE_RUN if before.profile.thread_speedup is None else Effort.PROFILE
    return judge_fully(options, before, call, meter, is_edited, effort)
