"""Call the user's function on some rows through the installed `Dataset.map` or `filter`."""

from __future__ import annotations

import asyncio
import inspect
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, Features

from memguard.call import MapCall, Split
from memguard.errors import MemGuardError
from memguard.records.failure import Cause
from memguard.sandbox.causes import cause_of, summary_of
from memguard.sandbox.cursor import DONE, INSIDE, START, STOP
from memguard.tables import lazy_rows
from memguard.tables.internals import select

_PASSED_ON = ("remove_columns", "disable_nullable", "try_original_type", "on_mixed_types")
_UNSEEN = object()
_loops: dict[int, asyncio.AbstractEventLoop] = {}


@dataclass
class Output:
    dataset: Dataset | None = None  # None for a filter, and for a function that returns None
    file: Path | None = None
    kept: list[int] = field(default_factory=list)  # the rows that passed a filter
    failed: dict[int, str] = field(default_factory=dict)
    stand_ins: list[int] = field(
        default_factory=list
    )  # rows of `dataset` that only hold a failed row's place
    returned_none: bool = False


class _NoneSucceeded(Exception):
    pass


def _shifted(rows: Sequence[int], first: int) -> Sequence[int]:
    return (
        range(rows.start - first, rows.stop - first)
        if isinstance(rows, range)
        else [row - first for row in rows]
    )


class Caller:
    """Shows the function what a serial map would, and records where it is for the parent."""

    def __init__(self, call: MapCall, split: Split, cursor: memoryview, skip_errors: bool = False) -> None:
        self._call, self._split, self._cursor = call, split, cursor
        self._skip_errors = skip_errors and not call.batched
        self._function: Callable[..., Any] = call.function or _DEFAULTS[call.kind]
        self._keywords = call.arguments["fn_kwargs"] or {}
        self._with_indices = call.arguments["with_indices"]
        self._trailing: tuple[str | None, ...] = (None,) * bool(call.arguments["with_rank"])
        self._trailing += (split.name,) * bool(call.arguments.get("with_split"))
        self._removed = frozenset(call.columns("remove_columns") or ())
        self._old_columns = frozenset(split.dataset.column_names) - self._removed
        self._shape: object = _UNSEEN
        self._shape_row = 0
        self._rows: Sequence[int] = ()
        self._output = Output()
        self._stand_in: Any = _UNSEEN

    def run(
        self,
        rows: Sequence[int],
        window: int,
        folder: Path,
        features: Features | None,
        view: Dataset | None = None,
    ) -> Output:
        """`view` holds `rows`, where the caller has already gathered them."""
        self._output = output = Output()
        first = self._split.first
        self._stand_in = False if self._call.kind == "filter" else _UNSEEN
        while rows:
            self._rows = rows
            self._cursor[START], self._cursor[STOP] = rows[0], rows[0] + 1
            try:
                self._apply(
                    select(self._split.dataset, _shifted(rows, first)) if view is None else view,
                    window,
                    folder,
                    features,
                )
                break
            except _NoneSucceeded:
                rows, view = rows[len(output.stand_ins) :], None
                output.stand_ins = []
        self._stand_in = _UNSEEN
        return output

    def _apply(self, view: Dataset, window: int, folder: Path, features: Features | None) -> None:
        call, name = self._call, uuid.uuid4().hex
        arguments = {
            "function": self._async_wrapper() if self.is_async(call) else self.wrapped,
            "with_indices": True,
            "input_columns": call.columns("input_columns"),
            "batched": call.batched,
            "batch_size": window,
            "writer_batch_size": window,
            "load_from_cache_file": False,
            "new_fingerprint": name,
        }
        if call.kind == "filter":
            view.filter(**arguments, keep_in_memory=True)
            self._output.kept.sort()
            return
        arguments.update({key: call.arguments[key] for key in _PASSED_ON if key in call.arguments})
        if call.batched:
            arguments["writer_batch_size"] = 2**30  # it only cuts batches up, which slows reading
        file = folder / f"{name}.arrow"
        mapped = view.map(**arguments, features=features, cache_file_name=str(file))
        if self._shape is None:
            self._output.returned_none = True
        else:
            self._output.dataset, self._output.file = mapped, file

    @staticmethod
    def is_async(call: MapCall) -> bool:
        return inspect.iscoroutinefunction(call.function)

    def wrapped(self, *arguments: Any) -> Any:
        rows = self._enter(arguments[-1])
        try:
            result = self._start(arguments, rows)
        except Exception as error:
            self._note_failure(error, arguments, rows)
            if self._stand_in is _UNSEEN:
                raise _NoneSucceeded from None
            return self._stand_in
        return self._leave(result, rows)

    def _async_wrapper(self) -> Callable[..., Any]:
        in_flight = min(len(self._rows), datasets.config.MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL)
        settled = asyncio.Event()
        fatal: list[BaseException] = []

        async def wrapped(*arguments: Any) -> Any:
            if fatal:
                raise fatal[0]
            rows = self._enter(arguments[-1])
            try:
                work = asyncio.run_coroutine_threadsafe(
                    _caught(self._start(arguments, rows)), _lasting_loop()
                )
                result, error = await asyncio.wrap_future(work)
                if error is not None:
                    raise error
            except Exception as error:
                if not fatal and not self._is_skippable(error):
                    fatal.append(error)
                    self._enter(arguments[-1])
                if fatal:
                    settled.set()
                    raise fatal[0] from fatal[0].__cause__
                self._note_failure(error, arguments, rows)
                if self._stand_in is _UNSEEN and len(self._output.stand_ins) < in_flight:
                    await settled.wait()
                settled.set()
                if self._stand_in is _UNSEEN:
                    fatal.append(_NoneSucceeded())
                    raise fatal[0] from None
                return self._stand_in
            if fatal:
                raise fatal[0]
            settled.set()
            return self._leave(result, rows)

        return wrapped

    def _enter(self, positions: Any) -> Any:
        cursor, rows = self._cursor, self._rows
        cursor[INSIDE] = 1
        if self._call.batched:
            chosen = rows[positions[0] : positions[-1] + 1]
            cursor[START], cursor[STOP] = chosen[0], chosen[-1] + 1
            return chosen
        cursor[START] = row = rows[positions]
        cursor[STOP] = row + 1
        return row

    def _start(self, arguments: tuple[Any, ...], rows: Any) -> Any:
        indices = (list(rows) if self._call.batched else rows,) if self._with_indices else ()
        return self._function(*arguments[:-1], *indices, *self._trailing, **self._keywords)

    def _leave(self, result: Any, rows: Any) -> Any:
        batched = self._call.batched
        if self._call.kind == "filter":
            result = self._keep(result, rows) if batched else self._keep([result], [rows])[0]
        else:
            self._check_shape(result, rows[0] if batched else rows)
            if self._skip_errors:
                self._stand_in = result
        self._cursor[INSIDE] = 0
        self._cursor[DONE] += len(rows) if batched else 1
        return result

    def _keep(self, mask: Iterable[Any], rows: Sequence[int]) -> list[bool]:
        """Note the rows that pass. datasets is told that none did, since its list goes unused."""
        answers = mask.to_pylist() if isinstance(mask, pa.Array | pa.ChunkedArray) else list(mask)
        if len(answers) < len(rows):
            raise MemGuardError(
                f"The filter gave {len(answers):,} answers for {self._split.describe(rows[0], rows[-1] + 1)}. "
                "Dataset.filter would silently drop the other rows. Return one True or False a row."
            )
        self._output.kept += [row for row, answer in zip(rows, answers) if answer]
        return [False] * len(rows)

    def _check_shape(self, result: Any, row: int) -> None:
        shape: object = None if result is None else "something"
        if not self._call.batched and isinstance(result, Mapping):
            names = frozenset(result) - self._old_columns
            shape = names - self._removed if lazy_rows.is_lazy(result) else names
        if self._shape is _UNSEEN:
            self._shape, self._shape_row = shape, row
        elif shape != self._shape:
            first, second = (self._split.describe(at, at + 1) for at in (self._shape_row, row))
            if shape is None or self._shape is None:
                raise mixed_none_error(*((second, first) if shape is None else (first, second)))
            if isinstance(shape, frozenset) and isinstance(self._shape, frozenset):
                raise mixed_columns_error(shape ^ self._shape, first, second)

    def _is_skippable(self, error: Exception) -> bool:
        return self._skip_errors and cause_of(error) in (Cause.EXCEPTION, Cause.MEMORY)

    def _note_failure(self, error: Exception, arguments: tuple[Any, ...], row: int) -> None:
        """A map cannot drop a row, so another row's result stands in until the file is tidied."""
        if not self._is_skippable(error):
            raise error
        self._output.failed[row] = summary_of(error)
        self._output.stand_ins.append(arguments[-1])
        if lazy_rows.is_lazy(arguments[0]):
            lazy_rows.forget_changes(arguments[0])
        self._cursor[INSIDE] = 0
        self._cursor[DONE] += 1


def mixed_none_error(without: str, with_values: str) -> MemGuardError:
    return MemGuardError(
        f"The function returned None for {without} but values for {with_values}. Dataset.map would silently "
        "lose rows or results. Return a dict for every row, and drop rows with filter."
    )


def mixed_columns_error(names: Iterable[str], first: str, second: str) -> MemGuardError:
    return MemGuardError(
        f"The function returned {', '.join(map(repr, sorted(names)))} for only one of {first} and {second}. "
        "Dataset.map would fail or silently lose those values. Return the same columns for every row, with "
        "None where there is no value."
    )


_DEFAULTS: dict[str, Callable[..., Any]] = {"map": lambda row: row, "filter": lambda row: True}


async def _caught(work: Any) -> tuple[Any, BaseException | None]:
    """Crossing threads as an exception would change some errors' types."""
    try:
        return await work, None
    except asyncio.CancelledError:
        raise
    except BaseException as error:
        return None, error


def _lasting_loop() -> asyncio.AbstractEventLoop:
    """datasets makes a loop for each chunk, but a semaphore or a session stays tied to its first."""
    if os.getpid() not in _loops:
        _loops[os.getpid()] = loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="memguard-async", daemon=True).start()
    return _loops[os.getpid()]
