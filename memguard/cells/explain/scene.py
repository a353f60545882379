"""Gather all that a rule may look at: the frames of the error, who holds the memory, and the figures."""

from __future__ import annotations

import ast
import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from memguard.cells.explain.holders import Holder, Scope
from memguard.cells.explain.stack import Frame, Site
from memguard.core.machine.cuda import CudaUse
from memguard.core.objects.footprints import RAM, Sizer, Use
from memguard.core.objects.variables import variables_in
from memguard.core.source.text import Source, is_cell
from memguard.core.units import MB

# Memory is a cause only if it takes this share of the room. Less may just be the last straw.
_LARGE_SHARE, _LEAST_CAUSE = 1 / 4, 16 * MB
_SIZING_SECONDS = 0.3


@dataclass(frozen=True)
class Figures:
    """These are the bytes of the place that ran short, at that moment."""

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
        """Returns the least that was refused. A request that gave no size was for more than was free."""
        return self.asked or (self.free if self.was_refused else 0)


@dataclass(eq=False)
class Scene:
    error: BaseException | None
    frames: list[Frame]
    namespace: Mapping[str, Any]
    holders: list[Holder]
    figures: Figures
    # The module and function of each frame at the shortage, which may have ended since.
    passed: list[tuple[str, str]]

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
        return sizer.add(value).at(self.figures.place, *uses)

    @functools.cached_property
    def _unexplained(self) -> int:
        return max(self.figures.used - self.figures.temporary - self.held(), 0)

    @functools.cached_property
    def room(self) -> int:
        """Returns the limit, less what Python and the libraries take."""
        return self.figures.limit - min(self._unexplained, self.figures.baseline)

    @property
    def unnamed(self) -> int:
        """Returns what the cell has taken on a GPU that no holder explains. In RAM that could be an import."""
        return max(self._unexplained - self.figures.baseline, 0) if self.is_on_gpu else 0

    @functools.cached_property
    def working(self) -> int:
        """Returns what the failed statement had taken for itself, with the request that was refused."""
        figures, state = self.figures, (Use.WEIGHTS, Use.GRADIENTS, Use.OPTIMIZER)
        in_calls = self.held(scope=Scope.CALL) - self.held(*state, scope=Scope.CALL)
        graphs = self.held(Use.GRAPH) - self.held(Use.GRAPH, scope=Scope.CALL)
        return in_calls + graphs + self.unnamed + figures.temporary + figures.request

    @property
    def available(self) -> int:
        """Returns what the failed statement could have taken in all."""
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
        """Returns the frame of the cell or the script itself."""
        top = [each for each in self.own_frames if each.live.f_locals is self.namespace and each.statements]
        return top[-1] if top else None

    def is_editable(self, source: Source) -> bool:
        home = self.home.source if self.home else None
        return is_cell(source.file) or (home is not None and source.file == home.file)

    @property
    def editable_frames(self) -> list[Frame]:
        """Lists those of the notebook's cells or of the script, and none of a module that they import."""
        return [frame for frame in self.frames if frame.source and self.is_editable(frame.source)]

    def library_frames(self, package: str, *functions: str) -> list[Frame]:
        """Lists the frames of a package, or only of these functions of it, from the outermost in."""
        inside = [frame for frame in self.frames if f"{frame.module}.".startswith(f"{package}.")]
        return [frame for frame in inside if not functions or frame.function in functions]

    def caller_of(self, frame: Frame) -> Site | None:
        """Returns the user's call that led to a library's frame."""
        before = [each for each in self.frames[: self.frames.index(frame)] if each.source is not None]
        if before and isinstance(before[-1].node, ast.Call):
            return Site(before[-1], before[-1].node)
        return None

    @property
    def operation(self) -> Site | None:
        """Returns the innermost expression of the notebook's or the script's own that was being evaluated."""
        frames = self.editable_frames
        return Site(frames[-1], frames[-1].node) if frames and frames[-1].node else None

    def frames_outside_models(self) -> list[Frame]:
        """Lists the user's frames down to a model's call. The loops inside that go over layers, and not over data."""
        outside = itertools.takewhile(lambda frame: not frame.is_in_a_model, self.frames)
        return [frame for frame in outside if frame.source is not None]

    def variables(self) -> Iterator[tuple[str, Any]]:
        yield from variables_in(self.namespace)
        for frame in self.frames_outside_models():
            if frame.live.f_locals is not self.namespace:
                yield from variables_in(frame.live.f_locals)

    def name_of(self, value: object, fallback: str = "") -> str:
        return next((f"`{name}`" for name, each in self.variables() if each is value), fallback)
