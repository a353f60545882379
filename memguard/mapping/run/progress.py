"""Tell the display how a run stands."""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence

from memguard.core.machine import cuda
from memguard.core.process.workers import LongCall, Workers
from memguard.core.units import duration_text
from memguard.mapping.run.context import Context
from memguard.mapping.run.done_rows import DoneRows
from memguard.report.progress import Progress, SplitProgress

# A call is named once it has taken this many times the usual, within these bounds in seconds.
_TIMES_THE_USUAL, _SOONEST_NAMED, _LATEST_NAMED = 50, 5, 60
_MOST_NAMED = 10


class Reporter:
    """Sends the display a run's progress, and names a row that takes far longer than the others."""

    def __init__(self, context: Context, done_by_split: Sequence[DoneRows], ready: Collection[int]) -> None:
        self._context, self._done_by_split, self._ready = context, done_by_split, ready
        self._began = self._ticked_at = time.monotonic()
        self._seconds = [0.0] * len(context.call.splits)
        self._named: set[str] = set()
        self.current = 0  # the split in hand

    def _name_if_slow(self, call: LongCall) -> None:
        context = self._context
        usual = (context.pace.seconds_per_row or math.inf) * (call.stop - call.start)
        if call.seconds > (bound := min(max(_TIMES_THE_USUAL * usual, _SOONEST_NAMED), _LATEST_NAMED)):
            where = context.call.splits[self.current].describe(call.start, call.stop)
            if where not in self._named and len(self._named) < _MOST_NAMED:
                self._named.add(where)
                context.notice(
                    f"The function has spent over {duration_text(bound)} on {where}. Interrupt is safe at any time, "
                    "and row_timeout (--row-timeout) fails such rows."
                )

    def tick(self, workers: Workers | None, printed: str) -> None:
        context, now = self._context, time.monotonic()
        if printed:  # by native code, whose output cannot be held back
            context.display.write(printed)
        for text in context.destination.news():
            context.notice(text)
        if self._seconds:
            self._seconds[self.current] += now - self._ticked_at
        self._ticked_at = now
        splits = [
            SplitProgress(
                done_rows.split.name, done_rows.split.rows, done_rows.done, done_rows.resumed_rows, seconds
            )
            for done_rows, seconds in zip(self._done_by_split, self._seconds)
        ]
        for number in self._ready:
            splits[number].done = splits[number].resumed = splits[number].total
        if workers is not None and splits:
            current = splits[self.current]
            current.done = min(current.done + workers.rows_in_flight(), current.total)
            if call := workers.longest_call():
                self._name_if_slow(call)
        meter, on_gpu = context.meter, cuda.read_use()
        context.display.progress(
            Progress(
                splits,
                now - self._began,
                baseline=meter.baseline,
                used=meter.used,
                peak=meter.peak,
                limit=meter.limit,
                written=sum(chunk.size for done_rows in self._done_by_split for chunk in done_rows.chunks),
                gpu_used=max(use.reserved for use in on_gpu) if on_gpu else None,
                workers=workers.size if workers is not None else 0,
                remote=not context.engine.shares_memory,
            )
        )
