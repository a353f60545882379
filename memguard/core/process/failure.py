"""Say why a request gave no result, in a form that crosses from a child to the kernel."""

from __future__ import annotations

import dis
import enum
import errno
import pickle
import signal
import traceback
from contextlib import suppress
from dataclasses import dataclass, replace
from traceback import walk_tb
from types import TracebackType
from typing import Any

import pyarrow as pa

from memguard.core.errors import (
    DoesNotFit,
    MemGuardError,
    NotTheSame,
    RowTimeout,
    WorkerDidNotFit,
    WorkerLost,
)
from memguard.core.libraries import is_instance, is_library, is_library_file
from memguard.core.machine import cuda
from memguard.core.process import seal
from memguard.core.process.cursor import INSIDE, START, STOP
from memguard.core.process.reasons import NotPure, Reason, Why
from memguard.core.tracebacks import Location, traceback_of
from memguard.core.units import size_text

_SPOILED = (
    "That has spoiled the GPU for the process that ran it, so no row can be skipped or tried again. If that was the "
    "kernel, restart it. The usual cause is an index out of range, such as a text longer than the model allows."
)
_MOST_LINKED_ERRORS = 5  # a chain of causes may be a circle


class Cause(enum.Enum):
    EXCEPTION = enum.auto()
    MEMORY = enum.auto()
    GPU_MEMORY = enum.auto()
    GPU_SPOILED = enum.auto()  # every later CUDA call in that process fails
    CRASH = enum.auto()
    STALL = enum.auto()
    TIMEOUT = enum.auto()  # a probe's own limit, which blames no row
    ROW_TIMEOUT = enum.auto()
    INTERRUPT = enum.auto()
    DISK_FULL = enum.auto()
    NOT_PURE = enum.auto()  # or it cannot be shown to be, since it does not work in a sealed process
    REFUSED = enum.auto()  # an error of ours, which no retry changes

    @property
    def is_raised(self) -> bool:
        """Tell whether the function raised this, as it might anywhere."""
        return self in (Cause.EXCEPTION, Cause.INTERRUPT)

    @property
    def is_shortage(self) -> bool:
        return self in (Cause.MEMORY, Cause.GPU_MEMORY)


class Note(str):
    """A note is what we add to the user's own exception."""

    text: str

    @classmethod
    def of(cls, text: str) -> Note:
        note = cls(f"memguard: {text}")
        note.text = text
        return note


@dataclass(frozen=True)
class Failure:
    cause: Cause
    detail: str  # reads on from "the function": "raised KeyError: 'x'"
    error: PackedError | LiveError | None = None
    start: int = 0  # the rows of the function's latest call
    stop: int = 0
    inside: bool = False  # whether that call was still going
    worker_lost: bool = False
    place: str = ""  # the last line of the user's own that the error passed through
    error_type: str = ""
    error_text: str = ""
    ending: str = ""  # how its process ended: a signal's name, or an exit code
    killed: bool = False  # from outside, which says less against a row than a crash of its own does
    own: bool = False  # the user's code raised it, whatever its text looks like
    reason: Reason | None = None  # for NOT_PURE

    @classmethod
    def because(cls, reason: Reason) -> Failure:
        return cls(Cause.NOT_PURE, str(reason), reason=reason)

    @classmethod
    def of_skipped(cls, summary: str) -> Failure:
        return cls(Cause.EXCEPTION, f"raised {summary}", error_text=summary)

    @property
    def summary(self) -> str:
        """Return the text that a list of skipped rows shows."""
        return f"{self.error_type}: {self.error_text}".rstrip(": ") if self.error_type else self.detail

    def exception(self, where: str, advice: str = "") -> BaseException:
        """Return what to raise in the kernel: the user's own exception where there is one."""
        error = self.error.unpack() if self.error else None
        if error is not None and self.cause in (Cause.REFUSED, Cause.INTERRUPT):
            return error
        if self.cause is Cause.GPU_SPOILED:
            advice = _SPOILED
        elif error is not None and (self.cause is Cause.EXCEPTION or self.own):
            note = Note.of(f"raised on {where}. {advice}".rstrip())
            vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), note]
            return error
        ours = self._our_error()(f"On {where}, the function {self.detail}. {advice}".rstrip())
        ours.__cause__ = None if type(error).__module__.startswith("memguard.") else error
        return ours

    def _our_error(self) -> type[MemGuardError]:
        if self.cause.is_shortage:
            return WorkerDidNotFit if self.worker_lost else DoesNotFit
        if self.cause is Cause.ROW_TIMEOUT:
            return RowTimeout
        return WorkerLost if self.worker_lost else MemGuardError


def text_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:  # the user's own __str__
        return ""


class PackedError:
    """A packed exception keeps its type and traceback, even where pickle alone would lose them."""

    def __init__(self, error: BaseException, depth: int = 0) -> None:
        self._lineage = [(id(kind), kind.__module__, kind.__qualname__) for kind in type(error).__mro__]
        self._text = text_of(error)
        self._whole = _try_pickle(error)
        self._args = _try_pickle(error.args)
        self._attributes = {name: _try_pickle(value) for name, value in vars(error).items()}
        self._traceback = _without_our_frames(error)
        self._caused = error.__cause__ is not None
        linked = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        self._linked = (
            PackedError(linked, depth + 1) if linked is not None and depth < _MOST_LINKED_ERRORS else None
        )

    def unpack(self) -> BaseException:
        error = _try_unpickle(self._whole)
        if not isinstance(error, BaseException) or text_of(error) != self._text:
            error = self._rebuild()
        if self._linked is not None:
            setattr(error, "__cause__" if self._caused else "__context__", self._linked.unpack())
        error.__traceback__ = traceback_of(self._traceback)
        return error

    def _rebuild(self) -> BaseException:
        # A fork shares class addresses with its parent; a spawned child shares only names.
        known = _subclasses(BaseException)
        by_name = {(kind.__module__, kind.__qualname__): kind for kind in known}
        by_address = {(id(kind), kind.__module__, kind.__qualname__): kind for kind in known}
        kinds = (by_address.get(entry) or by_name.get(entry[1:]) for entry in self._lineage)
        kind = next(kind for kind in kinds if kind is not None)
        error = kind.__new__(kind)
        error.args = _try_unpickle(self._args) or (self._text,)
        vars(error).update({name: _try_unpickle(value) for name, value in self._attributes.items()})
        return error


class LiveError:
    """This holds the exception itself, with its frames, while it stays in the process that raised it."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def unpack(self) -> BaseException:
        return self._error

    def __reduce__(self) -> tuple[Any, ...]:
        return (object.__new__, (PackedError,), vars(PackedError(self._error)))


def _without_our_frames(error: BaseException) -> list[Location]:
    """Start at the user's function, if the error came from there."""
    start = entry = error.__traceback__
    while entry is not None:
        if is_our_frame(entry) and entry.tb_next and not is_our_frame(entry.tb_next):
            start = entry.tb_next
        entry = entry.tb_next
    return [
        Location.of(frame.f_code, line or 0, frame.f_globals.get("__name__"))
        for frame, line in walk_tb(start)
    ]


def is_our_frame(entry: TracebackType) -> bool:
    return bool(entry.tb_frame.f_globals.get("__name__", "").startswith("memguard."))


def _subclasses(kind: type[BaseException]) -> list[type[BaseException]]:
    return [kind, *(found for child in kind.__subclasses__() for found in _subclasses(child))]


def _try_pickle(value: object) -> bytes | None:
    with suppress(Exception):
        return pickle.dumps(value)
    return None


def _try_unpickle(data: bytes | None) -> Any:
    with suppress(Exception):
        return pickle.loads(data or b"")
    return None


_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LONGEST_TEXT = 300  # characters of an error's first line


def from_exception(error: BaseException) -> Failure:
    if isinstance(error, NotPure):
        return Failure.because(error.reason)
    if isinstance(error, NotTheSame):
        return Failure.because(Reason(Why.NOT_THE_SAME, str(error)))
    if _is_refused_cuda(error):
        return Failure.because(Reason(Why.FORK_REFUSED))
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
    """Judge by the error's type. Its text only tells apart the errors of one library that share a type."""
    if isinstance(error, KeyboardInterrupt):
        return Cause.INTERRUPT
    if isinstance(error, MemGuardError):
        return Cause.ROW_TIMEOUT if isinstance(error, RowTimeout) else Cause.REFUSED
    if is_instance(error, "datasets.arrow_dataset", "DatasetTransformationNotAllowedError"):
        return Cause.REFUSED
    if _is_refused_cuda(error):
        return Cause.NOT_PURE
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


def _is_refused_cuda(error: BaseException) -> bool:
    """Tell whether a library could not start CUDA in a sealed child, which is no fault of the row's.

    Each has its own words for that. A false match only sends the function to the kernel.
    """
    if not seal.is_on or is_raised_by_the_user(error):
        return False
    text = f"{type(error).__name__} {text_of(error)}".lower()
    return "cuda" in text and "initiali" in text


def _errno(error: BaseException | None) -> int | None:
    return error.errno if isinstance(error, OSError) else None


def _is_offset_overflow(error: BaseException) -> bool:
    """Tell whether an Arrow array overflowed.

    One Arrow array holds at most 2 GB. A smaller write cures that, just as it cures a lack of RAM.
    """
    markers = ("smaller than 2GB", "offset overflow", "more than 2147483", "too large to fit in C integer")
    return isinstance(error, OverflowError | pa.ArrowException) and any(m in text_of(error) for m in markers)


def _is_own(error: BaseException) -> bool:
    """Tell whether the error is the user's own. A plain out-of-memory error is ours to explain."""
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
