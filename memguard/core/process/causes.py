"""Read the cause of a failure from an exception or an exit code."""

from __future__ import annotations

import dis
import errno
import signal
import traceback
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from memguard.core.errors import MemGuardError, NotTheSame, RowTimeout
from memguard.core.libraries import is_instance, is_library, is_library_file
from memguard.core.machine import cuda
from memguard.core.process.audit_hook import NotPure
from memguard.core.process.cursor import INSIDE, START, STOP
from memguard.core.process.failure import (
    Cause,
    Failure,
    LiveError,
    PackedError,
    text_of,
)
from memguard.core.process.reasons import Reason, Why
from memguard.core.units import size_text

_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_TEXT = 300  # characters of an error's first line


def from_exception(error: BaseException) -> Failure:
    if isinstance(error, NotPure):
        return Failure.because(error.reason)
    if isinstance(error, NotTheSame):
        return Failure.because(Reason(Why.NOT_THE_SAME, str(error)))
    found = replace(_named(error), place=_place(error), own=_is_own(error))
    # The frames of a call that ran short hold the memory that the next one needs.
    return replace(found, error=PackedError(error) if found.cause.is_shortage else LiveError(error))


def located(failure: Failure, position: memoryview) -> Failure:
    return replace(failure, start=position[START], stop=position[STOP], inside=bool(position[INSIDE]))


def summary_of(error: BaseException) -> str:
    return _named(error).summary


def _named(error: BaseException) -> Failure:
    name = (
        "MemoryError"
        if isinstance(error, MemoryError) and is_library(type(error).__module__)
        else type(error).__name__
    )
    text = (text_of(error).strip().splitlines() or [""])[0][:_LONGEST_TEXT]
    if isinstance(error, RowTimeout):
        return Failure(Cause.ROW_TIMEOUT, text)
    is_ours = type(error).__module__.startswith("memguard.")
    detail = f"was stopped by memguard. {text}" if is_ours else f"raised {name}: {text}"
    return Failure(cause_of(error), detail.rstrip(":. "), error_type=name, error_text=text)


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
    """By the error's type. Its text only tells apart the errors of one library that share a type."""
    if isinstance(error, KeyboardInterrupt):
        return Cause.INTERRUPT
    if isinstance(error, MemGuardError):
        return Cause.ROW_TIMEOUT if isinstance(error, RowTimeout) else Cause.REFUSED
    if is_instance(error, "datasets.arrow_dataset", "DatasetTransformationNotAllowedError"):
        return Cause.REFUSED
    if cuda.is_spoiled():
        return Cause.GPU_SPOILED
    if cuda.is_out_of_memory(error):
        return Cause.GPU_MEMORY
    if not is_library(type(error).__module__):
        return Cause.EXCEPTION
    refused = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in text_of(error)
    if isinstance(error, MemoryError) or refused or _is_offset_overflow(error):
        return Cause.MEMORY
    # After a failed write, datasets' own clean-up fails too, and hides the first error.
    hidden = (
        () if _is_own(error) else (error.__context__, error.__context__ and error.__context__.__context__)
    )
    return (
        Cause.DISK_FULL
        if any(_errno(failed) in _NO_SPACE for failed in (error, *hidden))
        else Cause.EXCEPTION
    )


def _errno(error: BaseException | None) -> int | None:
    return error.errno if isinstance(error, OSError) else None


def _is_offset_overflow(error: BaseException) -> bool:
    """Arrow's 2 GB limit on one array, which a smaller write cures just as it cures a lack of RAM."""
    markers = ("smaller than 2GB", "offset overflow", "more than 2147483", "too large to fit in C integer")
    return isinstance(error, OverflowError | pa.ArrowException) and any(m in text_of(error) for m in markers)


def _is_own(error: BaseException) -> bool:
    """A plain out-of-memory error is ours to explain."""
    is_plain = type(error) is MemoryError or is_instance(error, "torch.cuda", "OutOfMemoryError")
    return not is_plain and is_raised_by_the_user(error)


def is_raised_by_the_user(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    if entry is None:
        return False
    code = entry.tb_frame.f_code
    instruction = code.co_code[entry.tb_lasti :][:1]  # a Cython frame may have none
    return not is_library_file(code.co_filename) and instruction == bytes([dis.opmap["RAISE_VARARGS"]])
