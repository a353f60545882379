"""Build tracebacks that name real lines of code, and hold none of its variables."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType, TracebackType


@dataclass(frozen=True)
class Location:
    """A location holds plain values, so that it can cross from a child to the kernel."""

    file: str
    module: str
    qualname: str
    first_line: int
    line: int

    @staticmethod
    def of(code: CodeType, line: int, module: object) -> Location:
        name = getattr(code, "co_qualname", code.co_name)
        return Location(code.co_filename, str(module), name, code.co_firstlineno, line)


def _stand_in(location: Location) -> FrameType:
    """Make an empty frame at a location.

    A generator's frame keeps no caller alive. IPython reads its first line and its current one.
    """
    source = "def stand_in():" + "\n" * max(location.line - location.first_line, 0) + " return; yield"
    tree = ast.parse(source)
    for node in ast.walk(tree):  # with no columns, no display marks a part of the user's line
        vars(node).update(col_offset=-1, end_col_offset=-1)
    code = next(each for each in compile(tree, location.file, "exec").co_consts if isinstance(each, CodeType))
    code = code.replace(co_firstlineno=location.first_line, co_name=location.qualname.rpartition(".")[2])
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=location.qualname)
    generator = FunctionType(code, {"__name__": location.module})()
    frame = generator.gi_frame
    next(generator, None)
    return frame


def entry_at(following: TracebackType | None, location: Location) -> TracebackType:
    frame = _stand_in(location)
    return TracebackType(following, frame, frame.f_lasti, location.line)


def traceback_of(locations: Sequence[Location]) -> TracebackType | None:
    return functools.reduce(entry_at, reversed(locations), None)
