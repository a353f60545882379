"""All that a rule may look at: the frames of the error, the code that they were running, and the figures."""

from __future__ import annotations

import ast
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import Any

from memguard.cells.explain.holders import Holder, Scope
from memguard.cells.explain.positions import running_node
from memguard.cells.explain.values import is_module, value_of
from memguard.core.guard.frames import entries_of, is_users
from memguard.core.machine.cuda import CudaUse
from memguard.core.objects.footprints import RAM, Sizer, Usage, Use
from memguard.core.objects.variables import variables_in
from memguard.core.source.text import Source, is_cell, parsed, source_of
from memguard.core.units import MB

TIMED = ("<timed exec>", "<timed eval>")  # the files of the code under %time and %%time

# Memory is a cause only if it takes this share of the room. Less may just be the last straw.
_LARGE_SHARE, _LEAST_CAUSE = 1 / 4, 16 * MB
_SIZING_SECONDS = 0.3
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


@dataclass(eq=False)
class Frame:
    live: FrameType
    line: int
    offset: int | None  # of its instruction; None where the stop came later than the shortage
    source: Source | None  # for the user's own code

    @property
    def module(self) -> str:
        return str(self.live.f_globals.get("__name__"))

    @property
    def function(self) -> str:
        return self.live.f_code.co_name

    def local(self, name: str) -> Any:
        return self.live.f_locals.get(name)

    def value(self, node: ast.AST | None) -> Any:
        return value_of(node, self.live)

    @functools.cached_property
    def statements(self) -> list[ast.stmt]:
        """Those of its own function that were running, from the inside out."""
        if self.source is None:
            return []
        on_line = [
            node
            for node in self.source.nodes()
            if isinstance(node, ast.stmt) and node.lineno <= self.line <= (node.end_lineno or 0)
        ]
        if (start := self.node or (on_line[-1] if on_line else None)) is None:
            return []
        around = self.source.statements(start)
        return list(itertools.takewhile(lambda each: not isinstance(each, _DEFINITIONS), around))

    @functools.cached_property
    def node(self) -> ast.expr | None:
        """The expression that was being evaluated, where that is known."""
        if self.source is None or self.offset is None:
            return None
        return running_node(self.source, self.live.f_code, self.line, self.offset)


@dataclass(frozen=True)
class Site:
    """A node of the user's code, with the frame in which its names have their values."""

    frame: Frame
    node: Any

    @property
    def source(self) -> Source:
        assert self.frame.source is not None
        return self.frame.source

    @property
    def code(self) -> str:
        return self.source.code(self.node)

    @property
    def parent(self) -> Any:
        return next(self.source.above(self.node))

    @property
    def statement(self) -> Site:
        return self.at(self.source.statements(self.node)[0])

    def at(self, node: ast.AST) -> Site:
        return Site(self.frame, node)

    def within(self, source: Source, node: ast.AST) -> Site:
        """Returns a node of another cell, whose names are looked up in the same frame."""
        return Site(Frame(self.frame.live, 0, None, source), node)


def read_frames(errors: Sequence[BaseException], lines: Mapping[int, int]) -> list[Frame]:
    """Lists the frames from the user's outermost in. `lines` has where some were, by their ids, at the shortage.

    The first error has the innermost frames, and any that a library raised in its place has those around them.
    """
    entries: dict[int, TracebackType] = {}
    for error in errors:
        outer = {id(entry.tb_frame): entry for entry in entries_of(error.__traceback__)}
        keys, first = list(outer), next(iter(entries), None)
        if first in outer:
            entries = {key: outer[key] for key in keys[: keys.index(first)]} | entries
        elif not any(is_users(entry.tb_frame) for entry in entries.values()):
            entries = outer | entries
    running = {id(frame) for frame, _ in traceback.walk_stack(sys._getframe())}
    frames: list[Frame] = []
    timed = ""
    for key, entry in entries.items():
        live, file = entry.tb_frame, entry.tb_frame.f_code.co_filename
        package = str(live.f_globals.get("__name__")).partition(".")[0]
        if package == "IPython" and live.f_code.co_name == "time":
            timed = live.f_locals.get("expr", "")
        if key in running or package in ("IPython", "memguard") or not (frames or is_users(live)):
            continue
        source = parsed(TIMED[0], timed) if file in TIMED else source_of(file) if is_users(live) else None
        line = lines.get(key, entry.tb_lineno) or 0
        frames.append(Frame(live, line, entry.tb_lasti if line == entry.tb_lineno else None, source))
    return frames


@dataclass(frozen=True)
class Figures:
    """The bytes of the place that ran short, at that moment."""

    place: str
    limit: int  # on a GPU, all that torch may hold there
    used: int
    asked: int  # 0 where the error does not say
    temporary: int  # what was freed as the error left its line
    baseline: int  # in use when the cell began
    was_refused: bool = True  # and not stopped as it grew
    gpu: CudaUse | None = None
    fragments: int = 0  # reserved by torch, and too scattered to use
    free_ram: int = 0  # beside a GPU, for what could move there

    @property
    def free(self) -> int:
        return max(self.limit - self.used, 0)

    @property
    def request(self) -> int:
        """The least that was refused. A request that gave no size was for more than was free."""
        return self.asked or (self.free if self.was_refused else 0)


@dataclass(eq=False)
class Scene:
    error: BaseException | None
    frames: list[Frame]
    namespace: Mapping[str, Any]
    holders: list[Holder]
    figures: Figures
    passed: list[
        tuple[str, str]
    ]  # the module and function of each frame at the shortage, which may have ended since

    @property
    def is_on_gpu(self) -> bool:
        return self.figures.place != RAM

    def held(self, *uses: Use, scope: Scope | None = None) -> int:
        chosen = (holder for holder in self.holders if scope in (None, holder.scope))
        return min(sum(holder.usage.at(self.figures.place, *uses) for holder in chosen), self.figures.used)

    def held_by(self, value: object) -> int:
        """Returns what a variable holds beyond the variables before it."""
        return sum(each.usage.at(self.figures.place) for each in self.holders if each.identity == id(value))

    def size_of(self, value: object, *uses: Use, beyond: object = None) -> int:
        """Returns all that a value holds, whoever shares it, but for what `beyond` holds."""
        sizer = Sizer(_SIZING_SECONDS)
        sizer.add(beyond)
        usage: Usage = sizer.add(value)
        return usage.at(self.figures.place, *uses)

    @functools.cached_property
    def _unexplained(self) -> int:
        return max(self.figures.used - self.figures.temporary - self.held(), 0)

    @functools.cached_property
    def room(self) -> int:
        """The limit, less what Python and the libraries take."""
        return self.figures.limit - min(self._unexplained, self.figures.baseline)

    @property
    def unnamed(self) -> int:
        """What the cell has taken on a GPU that no holder explains. In RAM that could be an import."""
        return max(self._unexplained - self.figures.baseline, 0) if self.is_on_gpu else 0

    @functools.cached_property
    def working(self) -> int:
        """What the failed statement had taken for itself, with the request that was refused."""
        figures, state = self.figures, (Use.WEIGHTS, Use.GRADIENTS, Use.OPTIMIZER)
        in_calls = self.held(scope=Scope.CALL) - self.held(*state, scope=Scope.CALL)
        graphs = self.held(Use.GRAPH) - self.held(Use.GRAPH, scope=Scope.CALL)
        return in_calls + graphs + self.unnamed + figures.temporary + figures.request

    @property
    def available(self) -> int:
        """What the failed statement could have taken in all."""
        return self.figures.free + self.working - self.figures.request

    def is_large(self, size: float, beside: int = 0) -> bool:
        """Tells whether so much memory can be the cause. `beside` is what the work needs in any case."""
        return size >= max(_LARGE_SHARE * (self.room - beside), _LEAST_CAUSE)

    def is_enough(self, size: int) -> bool:
        """Tells whether freeing so much would have let the refused request through."""
        return self.is_large(size) and self.figures.asked <= self.figures.free + size

    @property
    def own_frames(self) -> list[Frame]:
        return [frame for frame in self.frames if frame.source is not None]

    @functools.cached_property
    def home(self) -> Frame | None:
        """The frame of the cell or the script itself."""
        top = [each for each in self.own_frames if each.live.f_locals is self.namespace and each.statements]
        return top[-1] if top else None

    def is_editable(self, source: Source) -> bool:
        return is_cell(source.file) or (self.home is not None and source.file == self.home.source.file)  # type: ignore[union-attr]

    def library_frames(self, package: str, *functions: str) -> list[Frame]:
        """Lists those of a package, from the outermost in; with `functions`, only theirs."""
        return [
            frame
            for frame in self.frames
            if f"{frame.module}.".startswith(f"{package}.")
            and frame.function in (functions or [frame.function])
        ]

    def caller_of(self, frame: Frame) -> Site | None:
        """Returns the user's call that led to a library's frame."""
        before = [each for each in self.frames[: self.frames.index(frame)] if each.source is not None]
        if before and isinstance(before[-1].node, ast.Call):
            return Site(before[-1], before[-1].node)
        return None

    @property
    def operation(self) -> Site | None:
        """The innermost expression of the notebook's or the script's own that was being evaluated."""
        frames = [frame for frame in self.own_frames if frame.source and self.is_editable(frame.source)]
        return Site(frames[-1], frames[-1].node) if frames and frames[-1].node else None

    def frames_outside_models(self) -> list[Frame]:
        """Lists the user's frames down to a model's call. The loops inside that go over layers, and not over data."""
        outside = itertools.takewhile(
            lambda frame: (
                not (frame.function in ("forward", "_call_impl") and is_module(frame.local("self")))
            ),
            self.frames,
        )
        return [frame for frame in outside if frame.source is not None]

    def variables(self) -> Iterator[tuple[str, Any]]:
        yield from variables_in(self.namespace)
        for frame in self.frames_outside_models():
            if frame.live.f_locals is not self.namespace:
                yield from variables_in(frame.live.f_locals)

    def name_of(self, value: object, fallback: str = "") -> str:
        return next((f"`{name}`" for name, each in self.variables() if each is value), fallback)
