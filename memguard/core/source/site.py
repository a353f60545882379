"""Find the place in the user's code where a guarded call is being made."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from memguard.core.libraries import is_library_file
from memguard.core.source.fixes import Spot
from memguard.core.source.text import (
    Scope,
    Source,
    is_cell,
    parsed,
    resolve,
    running_call,
    source_frame,
    source_of,
    user_frames,
)

_REPEATING = Scope | ast.For | ast.While | ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp
# These may differ from call to call, since they change neither what the function gets nor what it does.
_BESIDE_THE_FUNCTION = ("desc", "cache_file_name", "cache_file_names", "new_fingerprint", "remove_columns")


@dataclass(frozen=True)
class Site:
    """A site is one call in the user's source."""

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
        """Tell whether nothing more is done to its result there."""
        return isinstance(next(self.source.above(self.node)), ast.stmt)

    @property
    def follows_a_call(self) -> bool:
        return isinstance(getattr(self.node.func, "value", None), ast.Call)

    @property
    def is_shared(self) -> bool:
        """Tell whether other calls may come through the same line: it is in a loop, or in a function."""
        return any(isinstance(node, _REPEATING) for node in self.source.above(self.node))

    @property
    def has_one_function(self) -> bool:
        """Tell whether each of those calls gets the same function and arguments, as far as the text shows."""
        around = [node for node in self.source.above(self.node) if isinstance(node, _REPEATING)]
        if not around:
            return True
        keywords = [each for each in self.node.keywords if each.arg not in _BESIDE_THE_FUNCTION]
        given = [*self.node.args[bool(self.through) :], *keywords]
        own = {n.arg for part in given for n in ast.walk(part) if isinstance(n, ast.arg)}
        used = {
            n.id
            for part in given
            for n in ast.walk(part)
            if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
        }
        inside = {id(n) for part in given for n in ast.walk(part)}
        changing = {
            n.arg if isinstance(n, ast.arg) else n.id
            for n in ast.walk(around[-1])
            if id(n) not in inside
            and (isinstance(n, ast.arg) or (isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)))
        }
        return not (used - own) & changing

    def frame(self) -> FrameType:
        """Returns the call's frame, which exists only while it lasts. A fork that is made meanwhile has it too."""
        return next(frame for frame in user_frames() if frame.f_code.co_filename == self.spot.file)


def site_in(frame: FrameType, fits: Callable[[ast.Call], bool], through: str = "") -> Site | None:
    if (node := running_call(frame, fits)) is None:
        return None
    holder = source_frame(frame)
    source = source_of(holder.f_code.co_filename)
    top = next((each for each in user_frames() if each.f_code.co_name.startswith(("<module", "<cell"))), None)
    home = None
    if top is not None and is_cell(file := source_frame(top).f_code.co_filename):
        is_timed_here = top is frame and holder is not frame
        home = (file, node.lineno if is_timed_here else source_frame(top).f_lineno)
    return Site(source.spot(node), source.text, home, through)


def site_of_map(kind: str) -> Site | None:
    """Returns None where a library makes the call, or its text is gone or is too odd to edit."""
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
