"""Put a profile, its forecasts, the plan and the findings together as an Assessment."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from memguard.core.errors import DoesNotFit
from memguard.core.process.failure import Cause
from memguard.core.process.reasons import Why
from memguard.core.source.edits import comment
from memguard.core.source.fixes import Advice, Rewrite
from memguard.core.units import count_text, duration_text
from memguard.mapping.plan.forecast import Forecaster, PlainRun
from memguard.mapping.plan.line_forecast import costliest_lines
from memguard.mapping.plan.plan import Planned
from memguard.mapping.plan.snippet import make_plan
from memguard.mapping.rules import WRONG_RESULT, Evidence, diagnose
from memguard.mapping.summary import fix_text, wording
from memguard.mapping.summary.what_if import Explorer, fit
from memguard.report.report import Finding, Forecast, Line, Plan, Range

_CORRECTED_DOUBT = 1.3


@dataclass(frozen=True)
class Assessment:
    """An assessment is all that the renderers show. `Report` is its public face."""

    verdict: str
    as_written: Forecast
    tuned: Forecast
    plan: Plan
    findings: tuple[Finding, ...]
    changes: tuple[str, ...]
    warnings: tuple[str, ...]  # the changes that alter what the user gets
    headline: str
    plan_text: str  # the plan, or why there is none, in a sentence
    notes: tuple[str, ...]
    free_ram: int
    has_plan: bool
    gpu_limit: int | None
    free_disk: int
    explorer: Explorer | None = field(compare=False)  # None where nothing was measured
    lines: tuple[Line, ...] = ()
    rewrite: Rewrite | None = None
    advice: dict[str, Advice] = field(default_factory=dict, compare=False)  # by rule, until it is proven
    why_afresh: str = ""  # why the same call would not go on from a stop
    tip: str = ""  # the note that comes first: a much better batch size
    cautions: tuple[str, ...] = ()  # the notes that must not be folded away
    has_wrong_result: bool = False  # by a finding: the call's own result is not what its author meant
    is_corrected: bool = False  # the tuned time is by the run's first chunks
    is_done: bool = False  # it was made after the fact, so one line may say all

    @property
    def awaits_proof(self) -> bool:
        return any(advice.fixes for advice in self.advice.values())

    @property
    def is_brief(self) -> bool:
        return self.is_done and not self.findings and not self.warnings


def assess(planned: Planned) -> Assessment:
    call, profile, machine, budget = planned.call, planned.profile, planned.machine, planned.budget
    schedule, written, tuned, costs = planned.schedule, planned.written, planned.tuned, planned.costs
    overflows = costs is not None and costs.overflows(call.batch_size)
    forks_cuda = call.plain_forks and (profile.traits.uses_cuda or profile.traits.fork_refused)
    verdict = "fails" if forks_cuda else _verdict(planned, overflows)
    if profile.is_fatal:
        plan_text = "No plan: no batch size cures this."
    elif schedule.obstacle:
        plan_text = wording.obstacle(planned)
    else:
        plan_text = wording.plan_text(call, schedule, tuned)
    runs = not profile.is_fatal and not schedule.obstacle
    plan = make_plan(call, profile, schedule, planned.plain)
    padding = wording.padding_change(call, schedule)
    explores = costs is not None and not profile.failure and call.stream is None
    lines = costliest_lines(call, profile, costs, written)
    advice = diagnose(
        Evidence(
            call,
            profile,
            machine,
            budget,
            costs,
            written,
            tuned,
            planned.local,
            planned.light_batch_size,
            lines,
        )
    )
    reached = list(profile.traits.captured)
    return Assessment(
        verdict=verdict,
        as_written=written,
        tuned=tuned,
        plan=plan,
        findings=tuple(
            Finding(rule, each.message, fix_text.untested(call, each, reached))
            for rule, each in advice.items()
        ),
        advice=advice,
        lines=lines,
        changes=tuple(wording.changes(call, profile, schedule)) if runs else (),
        warnings=(padding,) if padding else (),
        headline=wording.headline(call, profile, verdict, written, budget, overflows, machine.disk.free),
        plan_text=plan_text,
        notes=_notes(planned),
        tip=wording.tip(planned),
        free_ram=budget.ram,
        has_plan=not profile.is_fatal,
        gpu_limit=budget.gpu,
        free_disk=machine.disk.free,
        explorer=Explorer(call, profile, machine, budget, schedule) if explores else None,
        why_afresh=wording.why_afresh(call, schedule),
        cautions=_cautions(planned),
        has_wrong_result=any(each.cost == WRONG_RESULT for each in advice.values()),
        is_done=profile.whole_run is not None or profile.is_reused,
    )


def _as_written(planned: Planned) -> tuple[str, ...]:
    call, profile, machine, policy = planned.call, planned.profile, planned.machine, planned.schedule.policy
    if profile.is_reused:
        return ()
    gain = ""
    stays = profile.traits.on_gpu or profile.traits.was_stopped_by(Why.IN_STEP)
    if policy.in_kernel and machine.cpus > 1 and not stays and call.processes == 1:
        shared = planned.written if profile.whole_run is not None else None
        if planned.costs is not None:
            run = PlainRun(call.batch_size, machine.cpus, any(map(call.in_memory, call.splits)))
            shared = Forecaster(call, profile, machine).plain(run)
        gain = wording.gain_of_num_proc(machine.cpus, planned.written, shared)
    return wording.as_written(call, planned.schedule, gain)


def _notes(planned: Planned) -> tuple[str, ...]:
    call, profile = planned.call, planned.profile
    return (
        *filter(None, [wording.tip(planned)]),
        *_as_written(planned),
        *wording.notes(planned),
        *wording.devices(call, profile, planned.costs),
    )


def _cautions(planned: Planned) -> tuple[str, ...]:
    """Returns the notes that must not be folded away. A small job has none, so that it takes one line."""
    return () if planned.profile.whole_run is not None else _as_written(planned)


def concluded(found: Assessment, planned: Planned, changes: Sequence[str], audited_rows: int) -> Assessment:
    """Adds what the run itself learned and did."""
    call, profile, schedule = planned.call, planned.profile, planned.schedule
    notes = _notes(planned)
    if audited_rows:
        notes += (f"{count_text(audited_rows, 'row')} of the result came out the same when computed again.",)
    return replace(
        found,
        changes=(*wording.changes(call, profile, schedule), *changes),
        why_afresh=wording.why_afresh(call, schedule),
        cautions=_cautions(planned),
        notes=notes,
    )


def corrected(found: Assessment, planned: Planned, seconds: float) -> Assessment:
    """Takes the run's time as its first chunks foretold it. Only a large correction is worth a note."""
    if (before := found.tuned.seconds) is None:
        return found
    span = Range(seconds / _CORRECTED_DOUBT, seconds, seconds * _CORRECTED_DOUBT)
    notes = found.notes
    if not span.low < before.expected < span.high:
        times = f"from {duration_text(before.expected)} to {duration_text(seconds)}"
        notes += (f"The first chunks corrected the forecast of this run {times}.",)
    return replace(_with_time(found, planned, span), notes=notes, is_corrected=True)


def timed(found: Assessment, planned: Planned, seconds: float) -> Assessment:
    """Gives a small job the time of its whole run, where the plan had only that of its rows."""
    if found.tuned.seconds is None:
        return found
    return _with_time(found, planned, Range(seconds, seconds, seconds))


def _with_time(found: Assessment, planned: Planned, span: Range) -> Assessment:
    tuned = replace(found.tuned, seconds=span)
    return replace(found, tuned=tuned, plan_text=wording.plan_text(planned.call, planned.schedule, tuned))


def in_words_only(found: Assessment) -> Assessment:
    """Replaces each fix by its words, for a call whose code the user cannot edit."""
    findings = tuple(replace(each, fix=comment(found.advice[each.rule].words)) for each in found.findings)
    return replace(found, findings=findings, advice={})


def advice_on_failure(planned: Planned, found: Assessment, skip_errors: bool) -> str:
    """Returns what to add to the function's own error, if anything."""
    if not planned.profile.is_fatal:
        return ""
    if found.findings or not skip_errors:
        return found.findings[0].message if found.findings else ""
    advice = "Every row that was tried failed, so the fault is hardly in the rows."
    return (
        f"{advice} If the stream only begins with bad ones, use its skip()."
        if planned.call.stream
        else advice
    )


def refuse_if_hopeless(planned: Planned, found: Assessment, skip_errors: bool) -> None:
    """Raises if the run cannot succeed.

    An exception is left for the run to meet, since plain `map` would first do the rows before it.
    """
    failed = planned.profile.failure
    if failed is not None and not failed.tolerated and not planned.profile.traits.doubts:
        is_hopeless = skip_errors and planned.schedule.policy.is_pure
        if not failed.failure.cause.is_raised or is_hopeless:
            where = planned.call.splits[failed.split].describe(failed.start, failed.stop)
            raise failed.failure.exception(where, advice_on_failure(planned, found, skip_errors))
    if planned.schedule.obstacle:
        raise DoesNotFit(found.plan_text)


def _verdict(planned: Planned, overflows: bool) -> str:
    if planned.profile.failure is not None:
        failure = planned.profile.failure.failure
        ran_short = failure.cause is Cause.GPU_MEMORY or (
            failure.cause is Cause.MEMORY and failure.worker_lost
        )
        return "too_big" if ran_short else "fails"
    return fit(planned.written, planned.budget, overflows, planned.machine.disk.free)
