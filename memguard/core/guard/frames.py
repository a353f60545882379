"""Find, trace and free the frames that a stop passes through."""

from __future__ import annotations

import ctypes
import dis
import functools
import gc
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, TracebackType
from typing import Any

from memguard.core.libraries import is_library_file
from memguard.core.machine import cuda
from memguard.core.process.native import trim_heap
from memguard.core.tracebacks import Location, entry_at

_IPYTHONS = ("run_cell", "run_cell_async", "showtraceback")
_MOST_LINKED = 10


def is_users(frame: FrameType) -> bool:
    return _is_users_file(frame.f_code.co_filename)


def _is_users_file(path: str) -> bool:
    """Tell whether a file is the user's. Cython names its sources by relative paths, which look like the user's."""
    is_cythons = path.endswith((".pyx", ".pxi", ".pxd")) or path.startswith("zmq/")
    return not (is_cythons or is_library_file(path))


def stack_of(frame: FrameType | None) -> tuple[list[FrameType], bool]:
    """Return the frames from where IPython began a cell inwards, and whether IPython was met."""
    frames: list[FrameType] = []
    while frame is not None:
        if frame.f_code.co_name in _IPYTHONS and not is_users(frame):
            return frames[::-1], True
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1], False


def linked(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MOST_LINKED):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


@dataclass(frozen=True)
class Place:
    """A place is a frame's line, without the frame's variables."""

    code: CodeType
    line: int
    names: dict[str, Any]
    frame_id: int

    @staticmethod
    def of(frame: FrameType, line: int | None = None) -> Place:
        return Place(
            frame.f_code, line or frame.f_lineno or frame.f_code.co_firstlineno, frame.f_globals, id(frame)
        )

    @property
    def location(self) -> Location:
        return Location.of(self.code, self.line, self.names.get("__name__"))

    @property
    def is_users(self) -> bool:
        return _is_users_file(self.code.co_filename)


def places_in(entry: TracebackType | None) -> list[Place]:
    return [Place.of(frame, line) for frame, line in traceback.walk_tb(entry)]


def entries_of(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def leave_handler(frame: FrameType) -> None:
    """End the frame's handling of an error, if an error that is raised at its next instruction would not.

    From Python 3.11, a handler such as `pass` is only its own last step, and `sys.exc_info()` would stay set for good.
    """
    if sys.version_info >= (3, 11) and frame.f_code.co_code[frame.f_lasti] == dis.opmap["POP_EXCEPT"]:
        ctypes.pythonapi.PyErr_SetHandledException(None)


def free(errors: Iterable[BaseException]) -> None:
    """Free the variables in the errors' frames.

    IPython keeps the last error, and its frames would keep all that the failed functions had made.

    Each is cleared, and gets a stand-in in the traceback, since IPython cannot show a cleared frame's arguments.
    """
    for error in {id(each): each for first in errors for each in linked(first)}.values():
        kept = None
        for entry in reversed(entries_of(error.__traceback__)):
            frame = entry.tb_frame
            try:
                frame.clear()
            except RuntimeError:  # it is still running
                kept = TracebackType(kept, frame, entry.tb_lasti, entry.tb_lineno)
            else:
                frame.f_locals  # noqa: B018  reading them empties the copy that an earlier reading made
                kept = entry_at(kept, Place.of(frame, entry.tb_lineno).location)
        error.__traceback__ = kept
    gc.collect()
    cuda.release()
    trim_heap()


class Tracer:
    """A tracer finds a line at which a stop can be raised.

    Tracing slows every line, so it is on only while a stop is on its way.

    `listener(frame, event, argument)` may raise. New frames are followed if they are the user's own.
    """

    def __init__(self, listener: Callable[[FrameType, str, Any], None]) -> None:
        self._listener = listener
        self._usual: Any = None
        self._is_on = False
        self._renewal: weakref.ref[Any] | None = None

    def follow(self, frames: Iterable[FrameType]) -> None:
        if not self._is_on:
            self._is_on, self._usual = True, sys.gettrace()
        for frame in frames:
            frame.f_trace = functools.partial(self._on_event)
        sys.settrace(self._on_call)

    def stop(self) -> None:
        if self._is_on:
            self._is_on, self._renewal = False, None
            sys.settrace(self._usual)

    def _on_call(self, frame: FrameType, _event: str, _argument: Any) -> Any:
        return functools.partial(self._on_event) if is_users(frame) else None

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if not self._is_on:
            return
        try:
            self._listener(frame, event, argument)
        except BaseException:
            # Python ends tracing after an error here, and then drops this frame's function. That is our cue.
            self._renewal = weakref.ref(frame.f_trace, self._renew)
            raise

    def _renew(self, _gone: object) -> None:
        if self._is_on:
            self.follow(stack_of(sys._getframe(1))[0])
