"""Read the cause of a failure from an exception or an exit code."""

from __future__ import annotations

import errno
import signal
import traceback
from contextlib import suppress
from dataclasses import replace

from memguard.errors import MemGuardError
from memguard.libraries import is_library_file
from memguard.machine import cuda
from memguard.records.failure import (
    Cause,
    Failure,
    PackedError,
)
from memguard.records.traits import Reason, Why
from memguard.sandbox.side_effects import ReachesOutside
from memguard.units import size_text

_LONGEST_TEXT = 300  # characters of an error's first line


def from_exception(error: BaseException) -> Failure:
    if isinstance(error, ReachesOutside):
        return Failure.because(Cause.OUTSIDE, error.reason)
    found = replace(_named(error), error=PackedError(error), place=_place(error))
    return replace(found, reason=Reason(Why.CUDA)) if found.cause is Cause.NEEDS_KERNEL else found


def summary_of(error: BaseException) -> str:
    return _named(error).summary


def _named(error: BaseException) -> Failure:
    name = "MemoryError" if isinstance(error, MemoryError) else type(error).__name__
    text = (str(error).strip().splitlines() or [""])[0][:_LONGEST_TEXT]
    return Failure(cause_of(error), f"raised {name}: {text}".rstrip(": "), error_type=name, error_text=text)


def _place(error: BaseException) -> str:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library_file(f.filename)]
    return f"line {frames[-1].lineno} ({frames[-1].line or frames[-1].name})" if frames else ""


def from_exit(code: int, last_words: str, peak: int, limit: int) -> Failure:
    how = f"exit code {code}"
    if code < 0:
        with suppress(ValueError):
            how = signal.Signals(-code).name
    # Rust aborts where Python would raise MemoryError.
    starved = "memory allocation of" in last_words
    detail = (
        f"ended its process with {how}, at a peak of {size_text(peak)} under a limit of {size_text(limit)}"
    )
    cause = Cause.MEMORY if starved else Cause.CRASH
    return Failure(cause, detail, worker_lost=True, ending=how, killed=how == "SIGKILL" and not starved)


def cause_of(error: BaseException) -> Cause:
    text = str(error)
    if isinstance(error, MemGuardError):
        return Cause.REFUSED
    if cuda.is_out_of_memory(error):
        return Cause.GPU_MEMORY
    if cuda.is_fork_refusal(error):
        return Cause.NEEDS_KERNEL
    if isinstance(error, MemoryError) or "DefaultCPUAllocator" in text or is_offset_overflow(text):
        return Cause.MEMORY
    # After a failed write, datasets' own clean-up fails too, and hides the first error.
    for failed in (error, error.__context__, error.__context__ and error.__context__.__context__):
        if isinstance(failed, OSError) and failed.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return Cause.DISK_FULL
    return Cause.EXCEPTION


def is_offset_overflow(text: str) -> bool:
    """Arrow's 2 GB limit on one array, which a smaller write cures just as it cures a lack of RAM."""
    markers = ("smaller than 2GB", "offset overflow", "more than 2147483", "too large to fit in C integer")
    return any(marker in text for marker in markers)
