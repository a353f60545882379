"""Check a set of fixes in two ways: by its output on the probe rows, and by the forecast of the fixed call."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from memguard.core.process import native
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import Request, request
from memguard.core.source.fixes import Advice, Fix
from memguard.mapping.call.capture import capture_call
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.host import Host
from memguard.mapping.plan.snippet import arguments_of
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.proof.applying import applied
from memguard.mapping.proof.rehearsal import Rehearsal, Trial
from memguard.report.report import Forecast

_SPREAD_ROWS = 6  # of each split, evenly spaced
_MOST_TELLING = 14
_THE_FIXS_FAULT = (Cause.EXCEPTION, Cause.CRASH, Cause.REFUSED)


@dataclass(frozen=True)
class Verdict:
    """A verdict is what a short profile says of a fixed call."""

    verdict: str
    written: Forecast
    advice: dict[str, Advice] = field(default_factory=dict)
    dependence: Dependence = Dependence.NONE
    headline: str = ""


Judge = Callable[[MapCall, Meter, bool], Verdict]  # the last: whether any code was edited


class Untested(Exception):
    """The fixes could not be run, which says nothing against them."""


class _Forecaster(Host):
    """This fork stands in for the kernel, with probes of its own."""

    def __init__(self, call: MapCall, trial: Trial, judge: Judge, room: int) -> None:
        super().__init__(call, folders=(trial.folder,))
        self.trial, self._judge, self._room = trial, judge, room

    def verdict(self) -> Verdict:
        with self.guard():
            call = _fixed_call(self.call, self.trial)
        meter = Meter(None)
        meter.allow(meter.baseline, self._room)
        found = self._judge(call, meter, True)
        # Any other fix speaks of the edited text, which only this process has.
        advice = {
            rule: replace(each, fixes=tuple(fix for fix in each.fixes if not fix.edits))
            for rule, each in found.advice.items()
        }
        return replace(found, advice=advice)


def _fixed_call(call: MapCall, trial: Trial) -> MapCall:
    fixed = applied(call, trial.fixes, list(trial.traits.captured))
    return capture_call(call.kind, fixed.data(call.data()), (fixed.wrapped_function(),), fixed.arguments)


class Checker:
    """Runs a set of fixes in sealed children, until its time is up."""

    def __init__(
        self,
        call: MapCall,
        profile: Profile,
        meter: Meter,
        judge: Judge,
        folder: Path,
        *,
        fresh: bool,
        seconds: float,
        most_rows: int | None,
    ) -> None:
        self._most_rows = most_rows
        self._call, self._profile, self._meter, self._judge = call, profile, meter, judge
        self._folder, self._fresh, self._deadline = folder, fresh, time.monotonic() + seconds
        self.rows_checked = 0
        self.had_reference = True

    def _trial(self, fixes: Sequence[Fix]) -> Trial:
        call, telling, rows = self._call, self._telling_rows(), {}
        arguments = arguments_of(fixes)
        for number, split in enumerate(call.splits):
            if not split.rows:
                continue
            chosen = [row for at, row in telling if at == number]
            chosen += np.linspace(0, split.rows - 1, _SPREAD_ROWS).astype(int).tolist()
            if arguments.get("batched") and not call.batched:  # only a whole batch shows what it cuts
                chosen += range(min(call.arguments["batch_size"] or split.rows, split.rows))
            rows[number] = list(dict.fromkeys(chosen))
        if all(fix.only_sets_arguments and set(fix.arguments) == {"writer_batch_size"} for fix in fixes):
            # No row's value can depend on that, so the most telling few will do.
            rows = {number: chosen[: self._most_rows] for number, chosen in rows.items()}
        return Trial(tuple(fixes), rows, self._profile.traits, self._folder)

    def _telling_rows(self) -> list[tuple[int, int]]:
        """Returns the split and number of each row that a fix is likeliest to get wrong, the likeliest first."""
        profile = self._profile
        rows = [] if self._call.batched else [(seen.split, seen.row) for seen in profile.observed.calls[-2:]]
        if profile.failure:
            rows.append((profile.failure.split, profile.failure.start))
        if profile.sizes:
            rows.append((profile.sizes.longest_split, profile.sizes.longest_row))
        half = _MOST_TELLING // 2
        return [*rows, *profile.telling_rows[:half], *profile.telling_rows[-half:]]

    def _ask(self, server: Any, asked: Request[Any], threads: int = 1) -> Any:
        if (seconds := self._deadline - time.monotonic()) <= 0:
            raise Untested("there was no time")
        setup = Setup(
            threads, sealed=True, folders=(self._folder,), parallel_tokenizers=threads > 1, fresh=self._fresh
        )
        with closing(Pool(server, setup, self._meter, lambda _: None)) as pool:
            if not (pool.forks or all(fix.only_sets_arguments for fix in server.trial.fixes)):
                raise Untested("edited code can be run only in a fork")
            value = pool.call(asked, timeout=seconds).value
        if isinstance(value, Failure) and not (value.cause in _THE_FIXS_FAULT or value.cause.is_shortage):
            raise Untested(
                "there was no time" if value.cause is Cause.TIMEOUT else f"the function {value.detail}"
            )
        return value

    def problem(self, fixes: Sequence[Fix]) -> str:
        """Returns how the output departs from what the fixes state, or "" if it does not."""
        trial = self._trial(fixes)
        server, difference = Rehearsal(self._call, trial), trial.difference
        failure = self._ask(server, request(Rehearsal.reference, bool(difference.alone)))
        if failure is not None and failure.cause.is_shortage and not difference.alone:
            failure = self._ask(server, request(Rehearsal.reference, True))
        if failure is not None and not (difference.mends and self._profile.failure):
            raise Untested(f"as written, the function {failure.detail} on the rows to compare")
        found = self._ask(server, request(Rehearsal.problem, failure is None))
        if not found:
            self.rows_checked, self.had_reference = sum(map(len, trial.rows.values())), failure is None
        return f"the function {found.detail}" if isinstance(found, Failure) else found

    def verdict(self, fixes: Sequence[Fix]) -> Verdict:
        trial = self._trial(fixes)
        if any(fix.instead for fix in fixes):
            return Verdict("fits", Forecast())  # no map is left to forecast
        if all(fix.only_sets_arguments for fix in fixes):
            if time.monotonic() > self._deadline:
                raise Untested("there was no time")
            return self._judge(_fixed_call(self._call, trial), self._meter, False)
        server = _Forecaster(self._call, trial, self._judge, self._meter.headroom)
        found = self._ask(server, request(_Forecaster.verdict), native.current_threads())
        if isinstance(found, Failure):
            return Verdict("fails", Forecast(), headline=f"The function {found.detail}.")
        return found
