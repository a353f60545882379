"""Say why a cell was stopped, and free what its frames held."""

from __future__ import annotations

import gc
import linecache
import math
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import FrameType
from typing import Any

from memguard.errors import MemGuardError
from memguard.libraries import is_library_file
from memguard.machine import cuda
from memguard.records.failure import text_of
from memguard.sandbox.causes import is_raised_by_the_user
from memguard.sandbox.native import trim_heap
from memguard.units import size_text
from memguard.usercode.footprints import largest_variables

# How libraries word a refusal that is no MemoryError.
_REFUSALS = (
    "DefaultCPUAllocator",
    "Cannot allocate memory",
    "bad_alloc",
    "Insufficient memory",
    "can't start new thread",
)
_ASKED = re.compile(r"(?:allocate|of size|mmap) ([\d.]+) ?([KMGTPE]iB)?")
_NEXT_STEPS = {
    r"torch\.load|np\.load|load_file": 'Map the file, with mmap=True or mmap_mode="r", or use memguard.load.',
    r"read_(csv|json|parquet)|\.read(lines)?\(|json\.load": "memguard.load reads a file to disk, a piece at a time.",
    r"\.(train|evaluate|predict)\(": "A Trainer gathers all logits for compute_metrics: set batch_eval_metrics=True, "
    "or give preprocess_logits_for_metrics.",
    r"": "For rows of data, memguard.load keeps them on disk, and memguard.map works through them a batch at a time.",
}
_LIFT = (
    "If it only reserves that memory and never fills it, give a higher --memory-limit or use %memguard off."
)
_MOST_LINKED = 10


class Stop(MemoryError):
    """Raised between two bytecodes, once the kernel has grown to its limit."""


def is_shortage(error: BaseException) -> bool:
    if isinstance(error, MemGuardError) or cuda.is_out_of_memory(error) or is_raised_by_the_user(error):
        return False
    is_refusal = isinstance(error, RuntimeError | OSError) and any(
        mark in text_of(error) for mark in _REFUSALS
    )
    return isinstance(error, MemoryError) or is_refusal


def _linked(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MOST_LINKED):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def shortage_behind(error: BaseException) -> BaseException | None:
    """Libraries wrap one in errors of their own. The user's own `raise` is left alone."""
    for each in _linked(error):
        if is_shortage(each):
            return each
        entries = list(traceback.walk_tb(each.__traceback__))
        if (
            isinstance(each, MemGuardError)
            or not entries
            or not is_library_file(entries[-1][0].f_code.co_filename)
        ):
            break
    return None


def free_frames(error: BaseException) -> None:
    for each in _linked(error):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            with suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018  reading them empties the copy that an earlier reading made
    gc.collect()
    cuda.release()
    trim_heap()


def largest_text(namespace: Mapping[str, Any], frames: list[FrameType]) -> str:
    local = {
        f"{name} in {frame.f_code.co_name}": value
        for frame in frames
        if frame.f_locals is not frame.f_globals
        for name, value in frame.f_locals.items()
    }
    found = largest_variables({**namespace, **local})
    return ", ".join(f"{name} ({kind}, {size_text(size)})" for name, kind, size in found)


class Shortage:
    """Made while the frames are still whole."""

    def __init__(self, error: BaseException, cause: BaseException, namespace: Mapping[str, Any]) -> None:
        own = [
            (frame, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not is_library_file(frame.f_code.co_filename)
        ]
        self._largest = largest_text(namespace, [frame for frame, _ in own])
        self._code = "".join(linecache.getline(frame.f_code.co_filename, line) for frame, line in own)
        self._was_stopped = isinstance(cause, Stop)
        asked = _ASKED.search(text_of(cause))
        self._asked = asked and float(asked[1]) * 1024 ** " KMGTPE".index((asked[2] or " ")[0])

    def text(self, *, grown: int, limit: int, free_then: int, free_now: int, by_others: bool) -> str:
        """`grown` is what the cell had taken by then."""
        is_growth = (
            self._was_stopped or (self._asked or math.inf) < free_then
        )  # the cap was held near the limit
        if self._asked and not is_growth:
            what = (
                f"This line asked for {size_text(self._asked)} at once, when {size_text(free_then)} was free"
            )
        elif is_growth:
            what = f"The cell had taken {size_text(grown)} and was still growing, with {size_text(free_then)} left"
        else:
            what = f"After {size_text(grown)}, the cell asked for more than the {size_text(free_then)} left"
        lines = [
            f"{what} under a limit of {size_text(limit)}. memguard stopped it, and {size_text(free_now)} is free now.",
            "Other programs have taken much of this machine's memory." * by_others,
            f"Largest variables: {self._largest}." * bool(self._largest),
            next(step for pattern, step in _NEXT_STEPS.items() if re.search(pattern, self._code)),
            _LIFT * (not is_growth),
        ]
        return "\n".join(filter(None, lines))
