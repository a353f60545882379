"""Call the user's function on some rows through the installed `Dataset.map` or `filter`."""

from __future__ import annotations

import asyncio
import inspect
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, Features

from memguard.core.arrow import files, internals, lazy_rows
from memguard.core.errors import MemGuardError
from memguard.core.guard.guard import acknowledge
from memguard.core.process import transcript
from memguard.core.process.cursor import DONE, INSIDE, START, STOP
from memguard.core.process.failure import Cause, cause_of, summary_of
from memguard.core.process.inline import Inline
from memguard.core.process.meter import Meter
from memguard.mapping.call.invoke import Function, TaskLimits, beside_a_running_loop, on_lasting_loop
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.call.shapes import Shapes

_PASSED_ON = ("remove_columns", "disable_nullable", "try_original_type", "on_mixed_types")
_SKIPPABLE = (Cause.EXCEPTION, Cause.ROW_TIMEOUT)
_WHOLE_BATCHES = 2**30  # as writer_batch_size; in a batched map it only cuts batches up, which slows reading


@dataclass
class Output:
    """An output is what one run of rows became."""

    done: int = 0  # how many of the rows it covers: fewer than all after an error, or once time is up
    error: BaseException | None = None  # what the next row raised
    dataset: Dataset | None = None  # None for a filter, and for a function that returns None
    file: Path | None = None
    kept: list[int] = field(default_factory=list)  # the rows that passed a filter
    failed: dict[int, str] = field(default_factory=dict)
    # The rows of `dataset` that only hold a failed row's place.
    stand_ins: list[int] = field(default_factory=list)
    returned_none: bool = False


class _NoneSucceeded(Exception):
    """The first row failed, so there is no result to hold its place."""


class _TimeIsUp(Exception):
    """Ends a call of `Dataset.map` between two rows."""


class Caller:
    """Shows the function what plain datasets would, and records where it is for the parent."""

    def __init__(
        self,
        call: MapCall,
        split: Split,
        cursor: memoryview,
        skip_errors: bool = False,
        allowance: TaskLimits = TaskLimits(),
    ) -> None:
        is_held = call.kind == "map" and not call.batched and call.stream is None  # until a write
        self._write_points = allowance.write_points if is_held else None
        # As written, a row that ran short has been stopped from outside, and the next would be too.
        self._skippable = _SKIPPABLE if allowance.write_points else (*_SKIPPABLE, Cause.MEMORY)
        self._call, self._split, self._cursor = call, split, cursor
        self._skip_errors = skip_errors and not call.batched
        self._function = Function(call, split, cursor, allowance)
        self._shapes, self._heard = Shapes(call, split), allowance.heard
        # Of the call of Dataset.map that is under way:
        self._rows: Sequence[int] = ()
        self._features: Features | None = None
        self._output = Output()
        self._finished, self._batch_size = 0, 1
        self._stand_in: tuple[Any, Any] | None = None  # a good row's inputs and result
        self._draft: Path | None = None  # the folder in which datasets writes
        self._ending: BaseException | None = None  # what we raised through datasets, having saved its file

    @staticmethod
    def is_async(call: MapCall) -> bool:
        return inspect.iscoroutinefunction(call.function)

    def is_time_to_stop(self) -> bool:
        return self._function.is_time_to_stop()

    def run(
        self,
        rows: Sequence[int],
        batch_size: int,
        folder: Path,
        features: Features | None,
        view: Dataset | None = None,
    ) -> Output:
        """Does all the rows, or raises. `view` holds them, where the caller has already gathered them."""
        output = self.run_while_possible(rows, batch_size, folder, features, view)
        if output.error is not None:
            raise output.error
        return output

    def run_while_possible(
        self,
        rows: Sequence[int],
        batch_size: int,
        folder: Path,
        features: Features | None,
        view: Dataset | None = None,
    ) -> Output:
        """Does the rows up to the first error, or until time is up."""
        self._output = output = Output()
        self._features, self._batch_size, first = features, batch_size, self._split.first
        while remaining := rows[output.done :]:
            self._rows, self._finished, self._ending = remaining, 0, None
            self._stand_in = (None, False) if self._call.kind == "filter" else None
            self._cursor[START], self._cursor[STOP] = remaining[0], remaining[0] + 1
            if view is None:
                view = internals.select(self._split.dataset, _shifted(remaining, first))
            try:
                with on_lasting_loop() if self._function.is_async else nullcontext():
                    self._apply(view, batch_size, folder)
                break
            except _NoneSucceeded:
                output.done, output.stand_ins, view = output.done + len(output.stand_ins), [], None
                if self.is_time_to_stop():
                    break
        if output.done < len(rows):  # an async function may have run ahead
            output.failed = {row: why for row, why in output.failed.items() if row < rows[output.done]}
            output.kept = [row for row in output.kept if row < rows[output.done]]
        output.kept.sort()
        self._stand_in = self._ending = None
        return output

    def _apply(self, view: Dataset, batch_size: int, folder: Path) -> None:
        call, output, name = self._call, self._output, uuid.uuid4().hex
        self._draft = draft = folder / name
        arguments = {
            "function": self._async_wrapper() if self._function.is_async else self._keeping_progress,
            "with_indices": True,
            "input_columns": call.columns("input_columns"),
            "batched": call.batched,
            "batch_size": batch_size,
            "writer_batch_size": _WHOLE_BATCHES if call.batched and call.kind == "map" else batch_size,
            "load_from_cache_file": False,
            "new_fingerprint": name,
        }
        file, mapped, count = draft.with_suffix(".arrow"), None, len(view)
        try:
            if call.kind == "filter":
                view.filter(**arguments, keep_in_memory=True)
            else:
                arguments.update({key: call.arguments[key] for key in _PASSED_ON if key in call.arguments})
                draft.mkdir(parents=True)
                features = view.map(
                    **arguments, features=self._features, cache_file_name=str(draft / "rows.arrow")
                ).features
                if not self._shapes.returns_none:
                    mapped = internals.opened((draft / "rows.arrow").replace(file), features)
        except BaseException as error:
            acknowledge(error)
            if error is not self._ending:
                file.unlink(missing_ok=True)
                raise
            output.error = None if isinstance(error, _TimeIsUp) else error
            mapped = internals.opened(file) if file.exists() else None
            count = self._finished if not self._function.is_async else len(mapped or ())
        finally:
            with suppress(OSError):  # by whole paths, which the guard knows to be ours
                for left in draft.iterdir():
                    left.unlink()
                draft.rmdir()
        if mapped is not None and self._shapes.partial:
            mapped, file = _without(self._shapes.partial, mapped, file)
        output.done += count
        output.stand_ins = [at for at in output.stand_ins if at < count and mapped is not None]
        output.returned_none = self._shapes.returns_none and count > 0
        output.dataset, output.file = mapped, None if mapped is None else file

    def _save_progress(self) -> bool:
        """Moves the file away, since on an exception datasets writes out the rows so far and then deletes it."""
        assert self._draft is not None
        if self._function.is_async and self._call.batched:
            return False  # there is no telling which batches it holds
        if self._call.kind == "filter" or self._shapes.returns_none:
            return True
        try:
            (written,) = self._draft.iterdir()
            written.replace(self._draft.with_suffix(".arrow"))
        except (OSError, ValueError):  # nothing is written yet; or Windows, which moves no open file
            return not self._finished
        return True

    def _keeping_progress(self, *arguments: Any) -> Any:
        if self._finished and self._function.is_time_to_stop() and self._save_progress():
            self._ending = _TimeIsUp()
            raise self._ending
        try:
            return self.wrapped(*arguments)
        except (Exception, KeyboardInterrupt) as error:
            if not isinstance(error, _NoneSucceeded) and self._save_progress():
                self._ending = error
            raise

    def wrapped(self, *arguments: Any) -> Any:
        rows = self._enter(arguments[-1])
        try:
            result = self._call_function(arguments[:-1], rows)
        except Exception as error:
            self._note_failure(error, arguments, rows)
            if self._stand_in is None:
                raise _NoneSucceeded from None
            return self._hold_place(arguments[0])
        if self._write_points is not None:
            self._write_points.hold(result, is_first=self._finished % self._batch_size == 0)
        return self._leave(arguments[0], result, rows)

    def _call_function(self, inputs: Any, rows: Any) -> Any:
        if self._cursor[START] >= self._heard:
            return self._function(inputs, rows)
        with transcript.muted():
            return self._function(inputs, rows)

    def _async_wrapper(self) -> Callable[..., Any]:
        in_flight = min(len(self._rows), datasets.config.MAX_NUM_RUNNING_ASYNC_MAP_FUNCTIONS_IN_PARALLEL)
        settled = asyncio.Event()
        fatal: list[BaseException] = []

        async def wrapped(*arguments: Any) -> Any:
            if fatal:
                raise fatal[0]
            rows = self._enter(arguments[-1])
            try:
                result = await self._function(arguments[:-1], rows)
            except Exception as error:
                if not fatal and not self._is_skippable(error):
                    fatal.append(error)
                    self._enter(arguments[-1])
                    self._ending = error if self._save_progress() else None
                if fatal:
                    settled.set()
                    raise fatal[0] from fatal[0].__cause__
                self._note_failure(error, arguments, rows)
                if self._stand_in is None and len(self._output.stand_ins) < in_flight:
                    await settled.wait()
                settled.set()
                if self._stand_in is None:
                    fatal.append(_NoneSucceeded())
                    raise fatal[0] from None
                return self._hold_place(arguments[0])
            if fatal:
                raise fatal[0]
            settled.set()
            return self._leave(arguments[0], result, rows)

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

    def _leave(self, inputs: Any, result: Any, rows: Any) -> Any:
        batched = self._call.batched
        if self._call.kind == "filter":
            result = self._keep(result, rows) if batched else self._keep([result], [rows])[0]
        else:
            result = self._shapes.check(inputs, result, rows[0] if batched else rows, self._features)
            if self._skip_errors:
                self._stand_in = (inputs, result)
        self._count(len(rows) if batched else 1)
        return result

    def _count(self, rows: int) -> None:
        self._cursor[INSIDE] = 0
        self._cursor[DONE] += rows
        self._finished += rows

    def _keep(self, mask: Iterable[Any], rows: Sequence[int]) -> list[bool]:
        """Notes the rows that pass. datasets is told that none did, since its list goes unused."""
        answers = mask.to_pylist() if isinstance(mask, pa.Array | pa.ChunkedArray) else list(mask)
        if len(answers) < len(rows):
            raise MemGuardError(
                f"The filter gave {len(answers):,} answers for {self._split.describe(rows[0], rows[-1] + 1)}. "
                "Dataset.filter would silently drop the other rows. Return one True or False a row."
            )
        self._output.kept += [row for row, answer in zip(rows, answers) if answer]
        return [False] * len(rows)

    def _is_skippable(self, error: Exception) -> bool:
        return self._skip_errors and cause_of(error) in self._skippable

    def _note_failure(self, error: Exception, arguments: tuple[Any, ...], row: int) -> None:
        if not self._is_skippable(error):
            raise error
        self._output.failed[row] = summary_of(error)
        self._output.stand_ins.append(arguments[-1])

    def _hold_place(self, inputs: Any) -> Any:
        """Returns a good row's result, which stands in until the file is tidied, since a map cannot drop a row."""
        assert self._stand_in is not None
        good_inputs, result = self._stand_in
        if lazy_rows.is_lazy(inputs) and lazy_rows.is_lazy(good_inputs):
            lazy_rows.copy_changes(good_inputs, inputs)
        self._count(1)
        return result


def _without(names: set[str], mapped: Dataset, file: Path) -> tuple[Dataset, Path]:
    rest = mapped.remove_columns([name for name in mapped.column_names if name in names])
    written = files.write([rest.data.table], rest.features.arrow_schema, file.parent)
    file.unlink()
    return internals.opened(written, rest.features), written


def _shifted(rows: Sequence[int], first: int) -> Sequence[int]:
    if isinstance(rows, range):
        return range(rows.start - first, rows.stop - first)
    return [row - first for row in rows]


def in_the_kernel(
    server: Any,
    meter: Meter,
    on_tick: Callable[[str], None] = lambda _: None,
    *,
    frees_gpu: bool = False,
) -> Inline:
    """Returns workers that are the kernel itself, for a server that calls the function of its `call`."""
    if Caller.is_async(server.call):
        return Inline(server, meter, on_tick, around=beside_a_running_loop, frees_gpu=frees_gpu)
    return Inline(server, meter, on_tick, frees_gpu=frees_gpu)
