"""Why a request gave no result, in a form that crosses from a child to the kernel."""

from __future__ import annotations

import enum
import pickle
from contextlib import suppress
from dataclasses import dataclass
from traceback import walk_tb
from types import TracebackType
from typing import Any

from memguard.core.errors import DoesNotFit, MemGuardError, RowTimeout, WorkerDidNotFit, WorkerLost
from memguard.core.process.reasons import Reason
from memguard.core.tracebacks import Location, traceback_of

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
        """Whether the function raised it, as it might anywhere."""
        return self in (Cause.EXCEPTION, Cause.INTERRUPT)

    @property
    def is_shortage(self) -> bool:
        return self in (Cause.MEMORY, Cause.GPU_MEMORY)


class Note(str):
    """What we add to the user's own exception."""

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
        """What a list of skipped rows shows."""
        return f"{self.error_type}: {self.error_text}".rstrip(": ") if self.error_type else self.detail

    def exception(self, where: str, advice: str = "") -> BaseException:
        """What to raise in the kernel: the user's own exception where there is one."""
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
    """An exception that keeps its type and traceback, even where pickle alone would lose them."""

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
    """The exception itself, with its frames, for as long as it stays in the process that raised it."""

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
