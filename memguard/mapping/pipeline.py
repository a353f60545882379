r"""The way a call goes. The magics and the Python API both come through here.

call -> read the function -> in the cache?  ->  Dataset
          \-> may be pure: first rows in a sealed worker -> small job: rules on its real rows, done
                \-> sealed probe -> Profile -> Policy, plan -> pure: sealed workers, audit  -> parts -> the cache
                                         |               \-> other: as written, guarded   -> parts -> the cache
                                         \-> rules -> findings -> proof -> rewrite

A stream is profiled on its first rows, and each of its segments then takes the way from `run` on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from datasets import Dataset, DatasetDict

from memguard.core.guard.guard import paused
from memguard.core.options import Options
from memguard.core.patching import guarded_call
from memguard.core.process import cleanup
from memguard.core.source.fixes import Fix
from memguard.core.store.remote import destination_for
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function import long_lists
from memguard.mapping.profile.session import Effort
from memguard.mapping.run.job import Job
from memguard.mapping.stages import Stages
from memguard.mapping.stream import run as streaming
from memguard.mapping.stream.request import Request
from memguard.mapping.summary.card import report_of
from memguard.mapping.summary.console import outcome_text
from memguard.mapping.summary.display import Display
from memguard.report.report import Report, Run, keep

_last_run: Run | None = None
_runs: deque[Run] = deque(maxlen=100)


def last_run() -> Run | None:
    """The latest run's `report`, `extra_ram`, `seconds`, `resumed_rows` and `skipped`; None before any."""
    return _last_run


def runs() -> list[Run]:
    """This process's latest hundred runs, oldest first, each as `last_run()` gives it."""
    return list(_runs)


@contextmanager
def _guarded(title: str, display: Display) -> Iterator[None]:
    try:
        with (
            display.showing(title),
            paused(),
            guarded_call(),
            long_lists.remembering(),
            cleanup.closing_stray_pools(),
        ):
            yield
    finally:
        cleanup.reap()
        keep(None if display.assessment is None else report_of(display.assessment))


@dataclass
class _Record:
    """Each call has its own, since calls on several threads may overlap."""

    run: Run | None = None


@contextmanager
def _recorded(display: Display) -> Iterator[_Record]:
    global _last_run
    record = _Record()
    try:
        yield record
    finally:
        if record.run is not None:
            _runs.append(_last_run := record.run)
            display.skipped = record.run.skipped


def report_on(call: MapCall | Request, options: Options, display: Display) -> Report:
    with _guarded(call.title, display):
        if isinstance(call, Request):
            return streaming.profile(call, options, display)
        stages = Stages(call, options, display, [], None)
        stages.plan(stages.profile(Effort.PROFILE))
        stages.prove()
        return report_of(stages.found)


def run(
    call: MapCall | Request, options: Options, display: Display, earlier: list[Fix]
) -> Dataset | DatasetDict:
    """`earlier` has the proven fixes of the cell's earlier calls, and gains those of this one."""
    global _last_run
    _last_run, display.runs = None, True
    names = list(call.splits) if isinstance(call, Request) else [split.name for split in call.splits]
    with (
        _guarded(call.title, display),
        _recorded(display) as record,
        closing(destination_for(options.output, names)) as place,
    ):
        if isinstance(call, Request):
            result, rows = _run_stream(streaming.StreamRun(call, options, display, place), record)
        else:
            result = _run_stages(Stages(call, options, display, earlier, place), record)
            rows = sum(len(split.dataset) for split in call.splits)
        rows_out = sum(map(len, result.values())) if isinstance(result, DatasetDict) else len(result)
        assert record.run is not None and display.assessment is not None
        display.outcome = outcome_text(record.run, rows, rows_out, display.assessment)
        return result


def _run_stages(stages: Stages, record: _Record) -> Dataset | DatasetDict:
    with closing(stages.stored_work()) as stored_work:
        if stages.is_finished(stored_work):
            result = stored_work.result(lambda _: False)
            record.run = stages.as_run(stored_work)
            return result
        context, workers = stages.begin(stored_work)
        try:
            result = Job(context, stored_work, stages.replan, workers).run()
            stages.withdraw_failure(context)
        finally:
            stages.conclude(context, stored_work)
            record.run = stages.as_run(stored_work)
        stages.prove()
        record.run = replace(record.run, report=report_of(stages.found))
        stages.finish(context, stored_work)
        return result


def _run_stream(stream: streaming.StreamRun, record: _Record) -> tuple[Dataset | DatasetDict, int]:
    try:
        return stream.run(), stream.rows_read
    finally:
        record.run = stream.as_run()
