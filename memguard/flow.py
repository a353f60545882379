r"""The way a call goes. The magics and the Python API both come through here.

call -> key -> finished result?  ->  Dataset
          \-> first rows in a worker -> small job: rules on its real rows, done
                \-> probe -> Profile -> Policy, plan -> run -> audit -> parts -> Dataset
                                  \-> rules -> findings -> proof -> rewrite
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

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
from memguard.stages import Stages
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
def _guarded(call: MapCall, display: Display) -> Iterator[None]:
    try:
        with display.showing(call.title), paused(), guarded_call(), long_lists.remembering():
            yield
    finally:
        keep(display.assessment)


@contextmanager
def _recorded(display: Display) -> Iterator[None]:
    try:
        yield
    finally:
        if _last_run is not None:
            _runs.append(_last_run)
            display.skipped = _last_run.skipped


def report_on(call: MapCall, options: Options, display: Display) -> Report:
    with _guarded(call, display):
        stages = Stages(call, options, display, [], runs=False)
        stages.plan(stages.profile(Effort.THOROUGH))
        stages.prove()
        return Report.of(stages.found)


def run(call: MapCall, options: Options, display: Display, earlier: list[Fix]) -> Dataset | DatasetDict:
    """`earlier` has the proven fixes of the cell's earlier calls, and gains those of this one."""
    global _last_run
    _last_run = None
    display.runs = True
    with _guarded(call, display), _recorded(display):
        stages = Stages(call, options, display, earlier, runs=True)
        with closing(stages.shelf()) as shelf:
            if stages.is_finished(shelf):
                result = shelf.result(lambda _: False)
                _last_run = stages.as_run(shelf)
            else:
                context, workers = stages.begin(shelf)
                try:
                    result = Job(context, shelf, stages.plan, workers).run()
                finally:
                    stages.conclude(context, shelf)
                    _last_run = stages.as_run(shelf)
                stages.prove()
                _last_run = replace(_last_run, report=Report.of(stages.found))
                stages.finish(context, shelf)
        rows_out = sum(map(len, result.values())) if isinstance(result, DatasetDict) else len(result)
        display.outcome = outcome_text(
            _last_run, sum(len(s.dataset) for s in call.splits), rows_out, stages.found
        )
        return result
