"""Try the drafts of a fix, the best first, and choose the one to offer. Nothing that they do reaches the kernel."""

from __future__ import annotations

import ast
import enum
import inspect
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from types import CodeType
from typing import Any

from memguard.cells.explain.drafts import Draft
from memguard.core.machine import cuda
from memguard.core.process import native, seal
from memguard.core.process.child import start_method
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.core.units import MB, size_text
from memguard.forecast.hollow.fit import CheckFit, Fit

SECONDS = 10.0  # for all the drafts together
_LEAST_SECONDS = 0.5
_LEAST_ROOM = 64 * MB  # a fork copies about this much of the kernel as it runs
_SLIGHT = 10 * MB  # a reading says no more than that a trial took less
# A trace misses what malloc and a CPU's kernels keep, so in RAM a fit with less to spare is run for real too.
_CLEAR_FIT = 4
_NO_ROOM = "the memory that it frees first is still in use, which leaves no room to try it"


class Result(enum.Enum):
    HOLDS = enum.auto()
    FAILS = enum.auto()
    UNKNOWN = enum.auto()


@dataclass(frozen=True)
class Trial:
    result: Result
    text: str = ""  # what was checked, or why nothing could be

    @property
    def sentence(self) -> str:
        return self.text if self.result is Result.HOLDS else f"Untested: {self.text}."


@dataclass(frozen=True)
class Prover:
    namespace: dict[str, Any]
    memory_limit: int | None
    check_fit: CheckFit | None  # for the cell of a model
    is_on_gpu: bool

    def choose(self, drafts: Sequence[Draft]) -> tuple[Draft, Trial] | None:
        """Returns the first draft that holds, or that could not be tried and needs no proof."""
        deadline = time.monotonic() + SECONDS
        for draft in drafts:
            try:
                trial = self._try(draft, deadline)
            except KeyboardInterrupt:
                trial, deadline = Trial(Result.UNKNOWN, "its trial was interrupted"), 0
            if trial.result is Result.HOLDS or (trial.result is Result.UNKNOWN and not draft.needs_proof):
                return draft, trial
        return None

    def _try(self, draft: Draft, deadline: float) -> Trial:
        if not seal.is_possible() or start_method() != "fork":
            return Trial(Result.UNKNOWN, "this system cannot hold back a trial's effects")
        needed = _LEAST_ROOM if self.is_on_gpu else max(_LEAST_ROOM, draft.frees)
        if Meter(self.memory_limit).headroom < needed:
            return Trial(Result.UNKNOWN, _NO_ROOM if draft.frees else "there is no room to try it")
        trial = Trial(Result.UNKNOWN, "a cell that uses the GPU cannot run in a second process")
        if self.check_fit is not None and _has_time(deadline):
            seconds = deadline - time.monotonic()
            fit = self.check_fit(
                draft.code,
                self.namespace,
                memory_limit=self.memory_limit,
                seconds=seconds,
                finds_batch=False,
                keeps_to_limit=True,
            )
            trial = self._traced(fit, draft)
            is_clear = self.is_on_gpu or _CLEAR_FIT * (fit.peak or 0) < fit.room
            if trial.result is Result.FAILS or (trial.result is Result.HOLDS and is_clear):
                return trial
        if not _has_time(deadline):
            other = Trial(Result.UNKNOWN, f"trying it takes more than {SECONDS:.0f} s")
        elif self.is_on_gpu:
            other = trial
        else:
            other = _run(draft, self.namespace, Meter(self.memory_limit), deadline)
        return trial if other.result is Result.UNKNOWN and trial.result is Result.HOLDS else other

    def _traced(self, fit: Fit, draft: Draft) -> Trial:
        """In RAM a tight fit is left for a real run to settle."""
        if fit.peak is None or fit.reason or (fit.device == "GPU") != self.is_on_gpu:
            return Trial(Result.UNKNOWN, "the preflight could not trace all of it")
        if fit.fits:
            peak = size_text(fit.peak)
            return Trial(
                Result.HOLDS, f"Traced by the preflight: it needs about {peak} of {size_text(fit.room)}."
            )
        if draft.frees:
            return Trial(Result.UNKNOWN, "the preflight counts the memory that it frees first as taken")
        if fit.peak > fit.room or self.is_on_gpu:
            return Trial(Result.FAILS)
        return Trial(Result.UNKNOWN, "the preflight finds it tight")


def _has_time(deadline: float) -> bool:
    return deadline - time.monotonic() > _LEAST_SECONDS


@dataclass(frozen=True)
class _Cell:
    """This runs the cell in the child, one statement for each request, so that the parent knows how far it got."""

    statements: Sequence[CodeType]
    namespace: dict[str, Any]

    def begin(self, cursor: memoryview) -> None:
        """Drops what the cell displays, such as a progress bar, which the seal would take for an effect."""
        if session := sys.modules.get("jupyter_client.session"):
            session.Session.send = lambda *_, **__: None

    def run(self, number: int) -> None:
        exec(self.statements[number], self.namespace)


def _run(draft: Draft, namespace: dict[str, Any], meter: Meter, deadline: float) -> Trial:
    body = ast.parse(draft.code).body
    flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    statements = [compile(ast.Module([each], []), "<fix>", "exec", flags, dont_inherit=True) for each in body]
    if any(each.co_flags & inspect.CO_COROUTINE for each in statements):
        return Trial(Result.UNKNOWN, "a cell that awaits cannot run in a second process")
    setup = Setup(native.current_threads(), sealed=True)
    with closing(Pool(_Cell(statements, namespace), setup, meter, lambda _: None)) as pool:
        for number, statement in enumerate(body):
            reply = pool.call(request(_Cell.run, number), timeout=max(deadline - time.monotonic(), 0.01))
            if isinstance(reply.value, Failure):
                is_past_the_error = number >= len(body) - draft.statements_after
                return _judged(reply.value, draft, statement.lineno if is_past_the_error else 0)
    taken = size_text(max(meter.peak - meter.baseline, _SLIGHT))
    return Trial(Result.HOLDS, f"Run to its end in a sealed copy of the kernel, within about {taken}.")


def _judged(failure: Failure, draft: Draft, later_line: int) -> Trial:
    """`later_line` is where it ended, if that came after the statement that had run out of memory."""
    if failure.cause.is_shortage:
        return Trial(Result.UNKNOWN, _NO_ROOM) if draft.frees else Trial(Result.FAILS)
    if failure.cause is Cause.EXCEPTION and not cuda.started():
        return Trial(Result.FAILS)
    why = "does not work in a second process"
    if failure.cause is Cause.TIMEOUT:
        why = f"ran within the limit until its {SECONDS:.0f} s were up"
    elif failure.cause is Cause.NOT_PURE:
        why = f"{failure.detail}, which a trial may not do"
    if later_line:
        return Trial(
            Result.HOLDS, f"Run in a sealed copy of the kernel as far as line {later_line}, which {why}."
        )
    return Trial(Result.UNKNOWN, f"it {why}")
