"""Keep a call's report as it takes shape, publish it however the call ends, and store it with the result."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from datasets import Dataset, DatasetDict

from memguard.core.errors import MemGuardError
from memguard.core.log import log
from memguard.core.process.failure import Note
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.card import report_of
from memguard.mapping.summary.console import outcome_text
from memguard.mapping.summary.display import Display
from memguard.report.report import (
    FIGURES,
    FORMAT_VERSION,
    Finding,
    Forecast,
    Line,
    Plan,
    Range,
    Report,
    Run,
    SkippedRow,
    keep,
    unmeasured,
)

REUSED = "the result of an earlier run was reused"
_REUSED_NOTE = (
    "Reused: an earlier run finished this call, so the function was not called. This is that run's report."
)

_last_run: Run | None = None
_runs: deque[Run] = deque(maxlen=100)


def last_run() -> Run | None:
    """Returns the latest run's `name`, `report`, `extra_ram`, `seconds`, `resumed_rows` and `skipped`; None before any."""
    return _last_run


def runs() -> list[Run]:
    """Returns this process's latest hundred runs, oldest first, each as `last_run()` gives it."""
    return list(_runs)


@dataclass(frozen=True)
class Cost:
    """This says what a run took, and which of its rows it did not compute."""

    extra_ram: int
    seconds: float
    resumed_rows: int
    skipped: tuple[SkippedRow, ...]


class ReportDraft:
    """A draft is the report of one call so far. Each call has its own, since calls on several threads may overlap."""

    assessment: Assessment  # from the first `show` on

    def __init__(self, display: Display, name: str) -> None:
        self.display, self._name = display, name
        self.is_assessed = False
        self.cost: Cost | None = None  # from the end of a run on, whether that went well or not
        self.outcome: str | None = None

    @property
    def report(self) -> Report:
        return report_of(self.assessment)

    def show(self, assessment: Assessment) -> None:
        """Shows a forecast and its plan. Later changes to `assessment` are shown when the call ends."""
        self.assessment, self.is_assessed = assessment, True
        self.display.report(assessment)

    def as_run(self) -> Run:
        cost = self.cost
        assert cost is not None
        return Run(self.report, cost.extra_ram, cost.seconds, cost.resumed_rows, cost.skipped, self._name)

    def note_result(self, rows_in: int, result: Dataset | DatasetDict) -> None:
        rows_out = sum(map(len, result.values())) if isinstance(result, DatasetDict) else len(result)
        self.outcome = outcome_text(self.as_run(), rows_in, rows_out, self.assessment)

    def note_error(self, error: BaseException) -> None:
        if self.is_assessed:
            self.assessment = replace(self.assessment, advice={})  # its fixes stay untested
            self.outcome = _stop_text(error, self.assessment)
            if isinstance(error, MemGuardError):
                error.report = error.report or self.report


@contextmanager
def reporting(title: str, desc: str, display: Display, *, runs: bool) -> Iterator[ReportDraft]:
    """Gives a draft to fill in. In the end it goes to the display, to `last_report()` and to `last_run()`."""
    global _last_run
    if runs:
        _last_run = None
    draft, ending = ReportDraft(display, desc or title), "done"
    display.begin(title, desc, runs=runs)
    try:
        yield draft
    except BaseException as error:
        ending = "interrupted" if isinstance(error, KeyboardInterrupt) else "failed"
        draft.note_error(error)
        raise
    finally:
        keep(draft.report if draft.is_assessed else None)
        run = None if draft.cost is None else draft.as_run()
        if run is not None:
            _runs.append(_last_run := run)
        display.end(draft.assessment if draft.is_assessed else None, ending, draft.outcome, run)


def _stop_text(error: BaseException, found: Assessment) -> str:
    if isinstance(error, KeyboardInterrupt):
        if found.why_afresh:
            return f"Interrupted. A rerun starts afresh, since {found.why_afresh}."
        return "Interrupted. Run the same call again to go on."
    ours = [note for note in getattr(error, "__notes__", ()) if isinstance(note, Note)]
    return f"Stopped: {type(error).__name__} {ours[-1].text}" if ours else "Stopped, with the error below."


def stored_form(found: Assessment) -> dict[str, Any]:
    """Returns `Report.to_dict()`, with four optional keys that only the panel shows."""
    public = report_of(
        replace(found, notes=(), rewrite=None)
    ).to_dict()  # those were about that run and its cell
    return {
        **public,
        "plan_text": found.plan_text,
        "has_wrong_result": found.has_wrong_result,
        "gpu_limit": found.gpu_limit,
        "free_disk": found.free_disk,
    }


def reused(stored: Any, same_splits: bool) -> Assessment | None:
    """Returns the report of the run whose result is reused, or None if it cannot be read."""
    try:
        found = _read(stored)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        log.debug("the stored report cannot be read: %r", error)
        return None
    if same_splits:
        return found
    blank = unmeasured(REUSED)  # its forecasts were for other splits
    return replace(
        found, verdict="unknown", headline=f"No forecast: {REUSED}.", as_written=blank, tuned=blank
    )


def _read(stored: Any) -> Assessment:
    if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise ValueError(f"its format_version is {stored['format_version']!r}")
    plan = stored["plan"]
    # Release 0.2.0 stored the summary as "headline", and the plan's arguments as "_arguments".
    arguments = dict(plan.get("map_arguments", plan.get("_arguments")))
    return Assessment(
        verdict=_text(stored["verdict"]),
        as_written=_forecast(stored["as_written"]),
        tuned=_forecast(stored["tuned"]),
        plan=Plan(
            plan["batch_size"],
            int(plan["num_proc"]),
            plan["writer_batch_size"],
            int(plan["threads"]),
            _text(plan["code"]),
            arguments,
        ),
        findings=tuple(map(_finding, stored["findings"])),
        lines=tuple(map(_line, stored["lines"])),
        changes=tuple(_text(change) for change in stored["changes"]),
        warnings=(),
        headline=_text(stored.get("summary", stored.get("headline"))),
        plan_text=_text(stored.get("plan_text", "")),
        notes=(_REUSED_NOTE,),
        free_ram=int(stored["free_ram"]),
        has_plan=True,
        gpu_limit=int(stored.get("gpu_limit") or 0) or None,
        free_disk=int(stored.get("free_disk", 0)),
        explorer=None,
        has_wrong_result=bool(stored.get("has_wrong_result")),
        is_done=True,
    )


def _forecast(fields: Any) -> Forecast:
    ranges: dict[str, Any] = {
        name: None if fields[name] is None else _range(fields[name]) for name in FIGURES
    }
    return Forecast(
        **ranges,
        breakdown={name: int(size) for name, size in fields["breakdown"].items()},
        unmeasured={name: _text(why) for name, why in fields["unmeasured"].items()},
    )


def _range(fields: Any) -> Range:
    return Range(*(_number(fields[name]) for name in ("low", "expected", "high")))


def _finding(fields: Any) -> Finding:
    rule, message, fix = (_text(fields[name]) for name in ("rule", "message", "fix"))
    return Finding(rule, message, fix, bool(fields["proven"]))


def _line(fields: Any) -> Line:
    file, code = _text(fields["file"]), _text(fields["code"])
    return Line(file, int(fields["line"]), code, int(fields["ram"]), float(fields["seconds"]))


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is no text")
    return value


def _number(value: object) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"{value!r} is no number")
    return value
