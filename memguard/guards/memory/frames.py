"""The frames that a stop passes through: which they are, a copy of their places, and freeing what they hold."""

from __future__ import annotations

import ast
import functools
import gc
import traceback
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from memguard.libraries import is_library_file
from memguard.machine import cuda
from memguard.sandbox.native import trim_heap

_IPYTHONS = ("run_cell", "run_cell_async", "showtraceback")
_MOST_LINKED = 10


def is_users(frame: FrameType) -> bool:
    return _is_users_file(frame.f_code.co_filename)


def _is_users_file(path: str) -> bool:
    """Cython names its sources by relative paths, which look like the user's."""
    return not is_library_file(path) and not path.endswith((".pyx", ".pxi", ".pxd"))


def stack_of(frame: FrameType | None) -> tuple[list[FrameType], bool]:
    """From the outermost in, back to where IPython began a cell; and whether IPython was met."""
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
    """A frame's line, without the frame's variables."""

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
    def is_users(self) -> bool:
        return _is_users_file(self.code.co_filename)


def places_in(entry: TracebackType | None) -> list[Place]:
    return [Place.of(frame, line) for frame, line in traceback.walk_tb(entry)]


def _stand_in(place: Place) -> FrameType:
    """A generator's frame, since that keeps no caller alive. IPython reads its first line and its current one."""
    real = place.code
    source = "def stand_in():" + "\n" * max(place.line - real.co_firstlineno, 0) + " return; yield"
    tree = ast.parse(source)
    for node in ast.walk(tree):  # with no columns, no display marks a part of the user's line
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code = next(
        each for each in compile(tree, real.co_filename, "exec").co_consts if isinstance(each, CodeType)
    )
    names = {name: getattr(real, name) for name in ("co_name", "co_qualname") if hasattr(real, name)}
    generator = FunctionType(code.replace(co_firstlineno=real.co_firstlineno, **names), place.names)()
    frame = generator.gi_frame
    next(generator, None)
    return frame


def _entry(following: TracebackType | None, place: Place) -> TracebackType:
    frame = _stand_in(place)
    return TracebackType(following, frame, frame.f_lasti, place.line)


def traceback_of(places: list[Place]) -> TracebackType | None:
    return functools.reduce(_entry, reversed(places), None)


def entries_of(entry: TracebackType | None) -> list[TracebackType]:
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def free(errors: Iterable[BaseException]) -> None:
    """IPython keeps the last error, and its frames would keep all that the failed functions had made.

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
                kept = _entry(kept, Place.of(frame, entry.tb_lineno))
        error.__traceback__ = kept
    gc.collect()
    cuda.release()
    trim_heap()
