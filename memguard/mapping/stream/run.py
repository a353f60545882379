"""Forecast a call over a stream, or a dict of them, from each one's first rows, and then run it."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from datasets import Dataset, DatasetDict, Features

from memguard.core.errors import MemGuardError, disk_full_error
from memguard.core.options import Options
from memguard.core.process.failure import Cause, cause_of
from memguard.core.process.reasons import Reason, Why
from memguard.core.store.destination import Destination
from memguard.core.store.layout import Result
from memguard.core.store.store import Store, default_folder
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.planning import Planning
from memguard.mapping.profile.session import Effort
from memguard.mapping.reporting import Cost, ReportDraft
from memguard.mapping.run import reuse, skipped_rows
from memguard.mapping.run.saving import standing_alone
from memguard.mapping.stream.journal import Journal
from memguard.mapping.stream.progress import StreamProgress
from memguard.mapping.stream.reader import Reader, Segment
from memguard.mapping.stream.request import StreamRequest
from memguard.mapping.stream.segments import SEGMENT_SECONDS, SMALLEST_BYTES, Segments
from memguard.mapping.stream.sharing import InStep, in_step
from memguard.mapping.stream.source import Identity, SharedVariables
from memguard.mapping.stream.split_run import SplitRun
from memguard.mapping.summary import assess
from memguard.report.report import SkippedRow

HEAD_ROWS = 1000  # or one batch, if that is more


@contextmanager
def _scratch_folder() -> Iterator[Path]:
    try:
        with Store(default_folder()).draft() as folder:
            yield folder
    except OSError as error:
        if cause_of(error) is Cause.DISK_FULL and not isinstance(error, MemGuardError):
            raise disk_full_error() from error
        raise


def _head(request: StreamRequest, name: str | None, reader: Reader) -> tuple[MapCall, Segment, str]:
    """Returns the call on the first rows, those rows, which are then put back, and the first row's digest."""
    first_row = reader.next_digest()
    head = reader.take(HEAD_ROWS, request.unit, SMALLEST_BYTES, SEGMENT_SECONDS)
    is_whole, rows = reader.has_ended, len(head.dataset)
    reader.put_back(head)
    call = request.call_on(name, head.first(request.rows_mapped(rows)))
    assert call.stream is not None
    return replace(call, stream=replace(call.stream, is_whole=is_whole)), head, first_row


def profile_stream(request: StreamRequest, options: Options, draft: ReportDraft) -> None:
    """Forecasts the first split that has rows."""
    draft.display.stage("Reading the stream's first rows")
    with _scratch_folder() as folder:
        for name, stream in request.splits.items():
            if (head := _head(request, name, Reader(stream, folder, lambda: None))[0]).rows:
                break
        planning = Planning(head, options, draft)
        planning.plan(planning.profile(Effort.PROFILE))


class StreamRun:
    """Runs each stream of a call in turn."""

    def __init__(
        self, request: StreamRequest, options: Options, draft: ReportDraft, destination: Destination
    ) -> None:
        self._request, self._options = request, options
        self._draft, self._destination = draft, destination
        self._progress = StreamProgress(draft.display, request.splits)
        self._began = time.monotonic()
        self._journals: list[Journal] = []
        self._skipped: list[SkippedRow] = []
        self._reports: list[tuple[int, assess.Assessment]] = []  # with each split's rows
        self._baseline: int | None = None
        self._peak = 0

    @property
    def rows_read(self) -> int:
        return sum(journal.rows_read for journal in self._journals)

    def run(self) -> Dataset | DatasetDict:
        with ExitStack() as opened:
            opened.callback(self._note_cost)
            results = [self._split(name, opened) for name in self._request.splits]
            self._destination.publish(results)
            for journal in self._journals:
                journal.attempt.finish(None)
        datasets = {name: dataset for name, (dataset, _) in zip(self._request.splits, results)}
        return datasets[None] if None in datasets else DatasetDict(datasets)

    def _in_step(self, name: str | None) -> InStep | None:
        """Says whether the function becomes a step of the stream. It cannot if an option needs the rows apart."""
        request, options = self._request, self._options
        if options.skip_errors or options.row_timeout or options.engine in ("workers", "ray"):
            return None
        return in_step(request.splits[name], request.function, request.given.get("fn_kwargs"))

    def _split(self, name: str | None, opened: ExitStack) -> Result:
        step = self._in_step(name)
        request = self._request.in_step(name) if step else self._request
        stream = request.splits[name]
        if not self._reports:
            self._draft.display.stage("Reading the stream's first rows")
        with _scratch_folder() as folder:
            identity = Identity(stream, may_jump=step is None or step.may_jump)
            reader = Reader(stream, folder, self._progress.while_reading)
            shared = SharedVariables(request.function, request.given.get("fn_kwargs"))
            head, first_rows, first_row = _head(request, name, reader)
            changed = shared.after_reading()
            planning = Planning(head, self._options, self._draft, self._destination)
            if step:  # only the writing is left, and a probe of that would say nothing of the function
                planning.traits = planning.traits.with_reason(Reason(Why.IN_STEP))
            segments = Segments(request, name, head, planning, self._progress)
            segments.note_changed(changed)
            if step:
                segments.context.notice(
                    f"{step.why}, so the function runs in the kernel as a step of the stream, with no forecast "
                    'of its own. If rows may be read ahead of it, engine="workers" is faster.'
                )
            first_rows.delete()
            context, key = segments.context, request.key(name, planning.traits.key, first_row)
            resume = context.policy.resumes and reuse.is_wanted(head)
            attempt = self._destination.open(name, key, resume=resume, reuse_finished=True)
            self._journals.append(journal := Journal(opened.enter_context(closing(attempt)), stream))
            run = SplitRun(request, name, reader, identity, shared, segments, journal, self._progress)
            self._progress.begin(name, planning.meter)
            try:
                with closing(segments):
                    run.run()
            finally:
                self._conclude(planning, segments, run.skipped)
            self._progress.end()
            without_rows = request.given.get("features") or stream.features or Features()
            result = journal.result(next((p.features for p in journal.chunks if p.features), without_rows))
            if not self._destination.is_output:
                return result
            return standing_alone(*result, attempt, partial(planning.engine.helper, meter=planning.meter))

    def _conclude(self, planning: Planning, segments: Segments, skipped: list[SkippedRow]) -> None:
        """Makes the report that of the longest split, with the changes of all."""
        context, meter = segments.context, planning.meter
        self._skipped += skipped
        self._baseline, self._peak = self._baseline or meter.baseline, max(self._peak, meter.peak)
        found = assess.concluded(
            self._draft.assessment, segments.planned, context.changes, context.audited_rows
        )
        self._reports.append((self._journals[-1].rows_read, found))
        changes = dict.fromkeys(change for _, report in self._reports for change in report.changes)
        longest = max(self._reports, key=lambda report: report[0])[1]
        self._draft.assessment = replace(longest, changes=(*changes, *skipped_rows.as_changes(self._skipped)))

    def _note_cost(self) -> None:
        if self._baseline is not None:
            seconds = time.monotonic() - self._began
            resumed = sum(journal.resumed_rows for journal in self._journals)
            self._draft.cost = Cost(self._peak - self._baseline, seconds, resumed, tuple(self._skipped))
