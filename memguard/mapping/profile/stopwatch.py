"""Tell the function's time in a probe from datasets' and from our own."""

from __future__ import annotations

from typing import Any

from memguard.core import clock
from memguard.core.arrow import lazy_rows
from memguard.core.machine import memory
from memguard.mapping.call.plain import Caller


class TimedCaller(Caller):
    """Its seconds count from `began`, the start of the last sample."""

    def __init__(self, last_begins: int, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._last_begins = last_begins
        self._entered_at = self._left_at = 0.0
        self.began = clock.now()
        self.columns: set[str] = set()
        self.in_function = 0
        self.function_seconds = 0.0
        self.own_seconds = 0.0  # around each call, which a plain map would not spend

    def wrapped(self, *arguments: Any) -> Any:
        called, position = clock.now(), arguments[-1][0] if self._call.batched else arguments[-1]
        if self._last_begins and self._last_begins == position:
            self.began, self.function_seconds, self.own_seconds = called, 0.0, 0.0
        result = super().wrapped(*arguments)
        self.columns |= lazy_rows.read_columns(arguments[0])
        if self._call.batched or not self.in_function:
            self.in_function = memory.own_peak()
        if not self._call.batched:  # around a batch, it is too little to matter
            self.own_seconds += self._entered_at - called + clock.now() - self._left_at
        return result

    def _call_function(self, inputs: Any, rows: Any) -> Any:
        self._entered_at = clock.now()
        try:
            return super()._call_function(inputs, rows)
        finally:
            self._left_at = clock.now()
            self.function_seconds += self._left_at - self._entered_at
