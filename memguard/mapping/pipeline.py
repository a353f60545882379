r"""Take a call through all its steps. The magics and the Python API both come through here.

call -> read the function -> in the cache? -> Dataset
          \-> may be pure: first rows in a sealed worker -> they were all: a small job, done
                \-> sealed probes -> Profile -> plan -> pure: sealed workers, audit -> chunks -> the cache
                                       |           \-> other: as written, guarded  -> chunks -> the cache
                                       \-> rules -> findings -> proof -> rewrite

A stream is planned from its first rows, and each of its segments is then one `Job`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager

from datasets import Dataset, DatasetDict

from memguard.core.guard.guard import paused
from memguard.core.options import Options
from memguard.core.patching import guarded_call
from memguard.core.process import cleanup
from memguard.core.source.fixes import Fix
from memguard.core.store.remote import destination_for
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function import long_lists
from memguard.mapping.planning import Planning
from memguard.mapping.profile.session import RESUME_BUDGET, Effort
from memguard.mapping.reporting import ReportDraft, reporting, stored_form
from memguard.mapping.run.context import Context
from memguard.mapping.run.first_rows import FirstRows
from memguard.mapping.run.job import Job
from memguard.mapping.run.saving import ResultWriter
from memguard.mapping.run.stored_work import StoredWork
from memguard.mapping.stream.request import StreamRequest
from memguard.mapping.stream.run import StreamRun, profile_stream
from memguard.mapping.summary.display import Display
from memguard.report.report import Report


def report_on(call: MapCall | StreamRequest, options: Options, display: Display) -> Report:
    """Forecasts a call without running it."""
    with _guarded(call, display, runs=False) as draft:
        if isinstance(call, StreamRequest):
            profile_stream(call, options, draft)
        else:
            planning = Planning(call, options, draft)
            planning.plan(planning.profile(Effort.PROFILE))
            planning.prove()
    return draft.report


def run(
    call: MapCall | StreamRequest, options: Options, display: Display, earlier: list[Fix]
) -> tuple[Dataset | DatasetDict, Report]:
    """Runs a call. `earlier` has the proven fixes of the cell's earlier calls, and gains those of this one."""
    names = list(call.splits) if isinstance(call, StreamRequest) else [split.name for split in call.splits]
    with (
        _guarded(call, display, runs=True) as draft,
        closing(destination_for(options.output, names)) as destination,
    ):
        if isinstance(call, StreamRequest):
            stream = StreamRun(call, options, draft, destination)
            result, rows = stream.run(), stream.rows_read
        else:
            result = _run_dataset(Planning(call, options, draft, destination, earlier), draft)
            rows = sum(len(split.dataset) for split in call.splits)
        draft.note_result(rows, result)
    return result, draft.report


def _run_dataset(planning: Planning, draft: ReportDraft) -> Dataset | DatasetDict:
    with closing(planning.stored_work()) as stored_work:
        if earlier_run := stored_work.find_earlier_run(resumes=planning.policy.resumes):
            planning.show_earlier_run(earlier_run)
            result = ResultWriter(stored_work).result(keeps_in_ram=lambda _: False)
            planning.note_cost(stored_work)
            return result
        context = _plan_run(planning, stored_work)
        try:
            result = Job(context, stored_work, planning.replan).run()
            planning.withdraw_failure(context)
        finally:
            planning.conclude(context, stored_work)
        planning.prove()
        # A result with less padding than the call asked for must not answer that call again without a word.
        is_exact = not (draft.assessment.warnings or context.alters_rows)
        stored_work.finish(stored_form(draft.assessment) if is_exact else None)
        return result


def _plan_run(planning: Planning, stored_work: StoredWork) -> Context:
    if cache_note := stored_work.cache_note():
        if stored_work.is_answered:
            return planning.context(planning.plan_reused(cache_note))
        planning.draft.display.notice(f"Reused: {cache_note}.")
    planning.engine.refuse(planning.traits)
    if stored_work.has_chunks:
        return planning.ready_to_run(planning.profile(Effort.BEFORE_RUN, RESUME_BUDGET))
    if planning.has_quick_sealed_workers and not stored_work.is_answered:
        context = planning.context(planning.plan_first_rows())
        first_rows = FirstRows(context, stored_work)
        if small_job := first_rows.run():
            context.planned = planning.plan(small_job)
            return context
        planning.traits = first_rows.traits
        if first_rows.are_few_and_slow:
            return planning.ready_to_run(planning.unprobed())
    return planning.ready_to_run(planning.profile(Effort.BEFORE_RUN))


@contextmanager
def _guarded(call: MapCall | StreamRequest, display: Display, *, runs: bool) -> Iterator[ReportDraft]:
    try:
        with (
            reporting(call.title, call.desc, display, runs=runs) as draft,
            paused(),
            guarded_call(),
            long_lists.remembering(),
            cleanup.closing_stray_pools(),
        ):
            yield draft
    finally:
        cleanup.reap()
