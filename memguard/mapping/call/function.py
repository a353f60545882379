"""One call of the user's function, with the arguments that datasets would add, and within its time."""

from __future__ import annotations

import functools
import inspect
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from memguard.core.arrow.stream_values import Storable
from memguard.core.process.cursor import ALLOWED, HALT
from memguard.mapping.call import timeouts
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.call.stream_rows import StreamCall
from memguard.mapping.call.write_points import WritePoints

_DEFAULTS: dict[str, Callable[..., Any]] = {"map": lambda row: row, "filter": lambda row: True}


@dataclass(frozen=True)
class Allowance:
    """How long a task may go on."""

    until: float = math.inf  # on the monotonic clock; it then ends at the next row or batch
    batch_seconds: float = math.inf  # what a batch may take beyond `row_timeout`, for its other rows
    write_points: WritePoints | None = None  # in place of `until`, for a function that runs as written
    heard: int = 0  # rows before this one have printed already, in a worker whose rows were thrown away


class Function:
    def __init__(self, call: MapCall, split: Split, cursor: memoryview, allowance: Allowance) -> None:
        self._split, self._cursor, self._allowance = split, cursor, allowance
        self._function = (
            call.function or _DEFAULTS["filter" if call.stream and call.stream.is_filter else call.kind]
        )
        self._keywords = call.arguments["fn_kwargs"] or {}
        self._batched, self._timeout = call.batched, call.row_timeout
        self._with_indices, self._with_rank = call.arguments["with_indices"], call.arguments["with_rank"]
        self._split_name = (split.name,) if call.arguments.get("with_split") else ()
        self._is_bare = not (self._with_indices or self._with_rank or self._split_name or self._timeout)
        self._stream = call.stream
        self._storable = Storable(
            for_a_map=True, features_are_named=bool(call.stream and call.stream.features)
        )
        self._turns = timeouts.Turns()
        self.is_async = inspect.iscoroutinefunction(call.function)

    @property
    def direct(self) -> Callable[..., Any] | None:
        """The function as a call of its inputs alone, if nothing else has to be done around it."""
        if not self._is_bare or self._stream is not None:
            return None
        return functools.partial(self._function, **self._keywords) if self._keywords else self._function

    def is_time_to_stop(self) -> bool:
        if self._cursor[HALT]:
            return True
        points = self._allowance.write_points
        return time.monotonic() > self._allowance.until if points is None else points.is_due()

    def __call__(self, inputs: Sequence[Any], rows: Any) -> Any:
        """`rows` is one row's number, or those of a batch."""
        if self._stream is not None:
            return self._on_stream(
                StreamCall(
                    self._stream, self._split.features, inputs[0], self._storable, batched=self._batched
                ),
                rows,
            )
        if self._is_bare:
            return self._function(*inputs, **self._keywords)
        return self._with_extras(inputs, rows)

    def _on_stream(self, call: StreamCall, rows: Any) -> Any:
        answer = self._with_extras(call.arguments, rows)

        async def once_answered() -> Any:
            return call.result(await answer)

        return once_answered() if self.is_async else call.result(answer)

    def _with_extras(self, inputs: Sequence[Any], rows: Any) -> Any:
        added: list[Any] = []
        if self._with_indices:
            offset = self._split.offset
            added.append([row + offset for row in rows] if self._batched else rows + offset)
        added += [self._split.rank_of(rows[0] if self._batched else rows)] if self._with_rank else []
        work = functools.partial(self._function, *inputs, *added, *self._split_name, **self._keywords)
        if self._timeout is None:
            return work()
        others = (len(rows) - 1) * self._timeout if self._batched else 0
        seconds = self._timeout + min(others, self._allowance.batch_seconds)
        if self.is_async:
            return self._turns.within(seconds, work())
        self._cursor[ALLOWED] = math.ceil(1000 * seconds)
        return timeouts.within(seconds, work)
