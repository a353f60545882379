"""The place in the user's code where a guarded call is being made."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from memguard.libraries import is_library_file
from memguard.records.fixes import Spot
from memguard.usercode.source import Source, is_cell, parsed, resolve, running_call, source_of, user_frames


@dataclass(frozen=True)
class Site:
    spot: Spot
    text: str  # of its whole file, which may change or be forgotten
    home: tuple[str, int] | None  # the cell that is running, and its line
    through: str = ""  # the function of memguard's that it calls, if it is no method of the data

    @property
    def source(self) -> Source:
        return parsed(self.spot.file, self.text)

    @property
    def node(self) -> ast.Call:
        return self.source.call(self.spot)

    @property
    def is_whole_statement(self) -> bool:
        """Whether nothing more is done to its result there."""
        return isinstance(next(self.source.above(self.node)), ast.stmt)

    def frame(self) -> FrameType:
        """Only while the call lasts. A fork that is made meanwhile has it too."""
        return next(frame for frame in user_frames() if frame.f_code.co_filename == self.spot.file)


def site_in(frame: FrameType, fits: Callable[[ast.Call], bool], through: str = "") -> Site | None:
    if (node := running_call(frame, fits)) is None:
        return None
    source = source_of(frame.f_code.co_filename)
    top = next((each for each in user_frames() if each.f_code.co_name.startswith(("<module", "<cell"))), None)
    home = (top.f_code.co_filename, top.f_lineno) if top and is_cell(top.f_code.co_filename) else None
    return Site(source.spot(node), source.text, home, through)


def site_of_map(kind: str) -> Site | None:
    """None where a library makes the call, or its text is gone or is too odd to edit."""
    frame, through = sys._getframe(), ""
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("memguard."):
        through = frame.f_code.co_name if frame.f_globals["__name__"] == "memguard.api" else ""
        frame = frame.f_back
    if is_library_file(frame.f_code.co_filename):
        return None

    def fits(node: ast.Call) -> bool:
        if any(isinstance(argument, ast.Starred | ast.GeneratorExp) for argument in node.args):
            return False
        if through:
            return bool(node.args) and resolve(node.func, frame) is vars(sys.modules["memguard.api"])[through]
        is_method = isinstance(node.func, ast.Attribute) and node.func.attr == kind
        return is_method and not isinstance(resolve(node.func.value, frame), type)  # type: ignore[attr-defined]

    return site_in(frame, fits, through)
