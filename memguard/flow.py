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

from memguard.call import MapCall
from memguard.guards.memory.guard import paused
from memguard.options import Options
from memguard.patching import guarded_call
from memguard.records.effort import Effort
from memguard.records.fixes import Fix
from memguard.reporting.assess import Assessment
from memguard.reporting.console import outcome_text
from memguard.reporting.display import Display
from memguard.reporting.report import Report, Run
from memguard.running.job import Job
from memguard.sandbox import departures, strays
from memguard.stages import Stages
from memguard.store.remote import destination_for
from memguard.streaming import run as streaming
from memguard.streaming.request import Request
from memguard.usercode import long_lists

_last_run: Run | None = None
_runs: deque[Run] = deque(maxlen=100)
_last_report: Report | None = None


def last_run() -> Run | None:
    """The latest run's `report`, `extra_ram`, `seconds`, `resumed_rows` and `skipped`; None before any."""
    return _last_run


def runs() -> list[Run]:
    """This process's latest hundred runs, oldest first, each as `last_run()` gives it."""
    return list(_runs)


def last_report() -> Report | None:
    """The latest report, of a profile or a run; None before any."""
    return _last_report


def keep(found: Assessment | None) -> None:
    global _last_report
    _last_report = None if found is None else Report.of(found)


@contextmanager
def _guarded(title: str, display: Display) -> Iterator[None]:
    try:
        with display.showing(title), paused(), guarded_call(), long_lists.remembering(), strays.swept():
            yield
    finally:
        departures.settle()
        keep(display.assessment)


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
        stages.plan(stages.profile(Effort.THOROUGH))
        stages.prove()
        return Report.of(stages.found)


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
    with closing(stages.shelf()) as shelf:
        if stages.is_finished(shelf):
            result = shelf.result(lambda _: False)
            record.run = stages.as_run(shelf)
            return result
        context, workers = stages.begin(shelf)
        try:
            result = Job(context, shelf, stages.replan, workers).run()
            stages.withdraw_failure(context)
        finally:
            stages.conclude(context, shelf)
            record.run = stages.as_run(shelf)
        stages.prove()
        record.run = replace(record.run, report=Report.of(stages.found))
        stages.finish(context, shelf)
        return result


def _run_stream(stream: streaming.StreamRun, record: _Record) -> tuple[Dataset | DatasetDict, int]:
    try:
        return stream.run(), stream.rows_read
    finally:
        record.run = stream.as_run()
