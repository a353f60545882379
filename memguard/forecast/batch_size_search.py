"""Grow a probe's batch for as long as time and memory allow."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from memguard.core import clock
from memguard.core.units import MB
from memguard.forecast import curves

# Strides, as times the rows of the last point.
_LONGEST_STRIDE = 8  # a longer one trusts the slope so far too much
_SHORTEST_STRIDE = 1.6  # a shorter one costs a whole probe, and says little
_FIRST_STRIDE = 4  # where one row was quick and light; otherwise 2
_TIME_FOR_TWO_STRIDES = 12  # with time for a stride this long, another will follow the next
_FIRST_OF_TWO = 1 / 4  # of the rows that there is time for; the rest is kept for the last stride
_TIME_MARGIN = 0.85  # time may grow faster than the rows
_HEAVY_ROW = 1 / 8  # of the RAM bound; a first stride from here would take half of it
_CLEAR_GROWTH = 24 * MB  # less is too near the allocator's noise to carry out
_MOST_FIRST_MISSES = 3  # with no point yet; a function may need a few rows at once
_MOST_SETTLING = 4  # probes, after the search, to tell a square from a line
_SHORT_OF_A_FAILURE = 1.3  # times fewer rows than a size that failed
_PAIR_BYTES = 32  # a few numbers for each pair of rows; a costlier square shows in the first small probes

# The seconds that the last probe took. Past the deadline, they decide whether one more is worth it.
_SLOW_ROW = 0.03  # a first stride from here could use much of a short budget
_QUICK = 0.1  # go on until memory shows
_WORTH_CERTAINTY = 0.8  # go on while the noise or a bend, carried out to a whole batch, would matter
_BEARABLE = 2.0  # one more, to have three points or to follow a failure


@dataclass(frozen=True)
class Point:
    """A point is what one batch of `rows` rows took. A feature adds its own figures in a subclass."""

    rows: int
    peak: float  # growth in RAM since before the first call
    gpu_allocated: float = field(default=0, kw_only=True)


Measured = TypeVar("Measured", bound=Point)


@dataclass(frozen=True)
class Bounds:
    """A search stops at the real batch's rows, or near any of the other limits."""

    rows: int
    seconds: float
    ram: float
    gpu: float | None = None
    may_bend: bool = False  # the function sees a whole batch


def search_batch_sizes(measure: Callable[[int], Measured | None], bounds: Bounds) -> tuple[Measured, ...]:
    """Measures ever larger batches, from one row up. `measure` returns None for a size that fails."""
    search = _Search(measure, bounds)
    search.grow()
    if bounds.may_bend:
        search.settle_the_shape()
    return tuple(search.points)


class _Search(Generic[Measured]):
    def __init__(self, measure: Callable[[int], Measured | None], bounds: Bounds) -> None:
        self._measure, self._bounds = measure, bounds
        self.points: list[Measured] = []  # by their rows
        self._failed: list[int] = []
        self._took = 0.0  # the latest probe

    def _try(self, rows: int) -> bool:
        began = clock.for_budgets()
        point = self._measure(rows)
        self._took = clock.for_budgets() - began
        if point is None:
            self._failed.append(rows)
        else:
            bisect.insort(self.points, point, key=lambda point: point.rows)
        return point is not None

    def grow(self) -> None:
        """Tries ever larger batches.

        After a size that fails, one smaller is tried. With no point yet, larger ones are.
        """
        bounds, deadline = self._bounds, clock.for_budgets() + self._bounds.seconds
        rows: int | None = 1
        while rows is not None:
            if self._try(rows):
                rows = _next_size(self.points, bounds, self._took, deadline - clock.for_budgets())
            elif self.points:
                last = self.points[-1].rows
                between = int((last * rows) ** 0.5)
                is_affordable = len(self.points) < curves.FEWEST_POINTS or self._took < _BEARABLE
                if between > last and len(self._failed) == 1 and is_affordable:
                    self._try(between)
                return
            elif len(self._failed) <= _MOST_FIRST_MISSES and rows < bounds.rows:
                rows = min(2 * rows, bounds.rows)
            else:
                return

    def settle_the_shape(self) -> None:
        """Adds the points that tell a square from a line, wherever time or a failure ended the growth.

        The two differ many times over at a batch that is far beyond the probes, so the deadline does not hold here.
        """
        for _ in range(_MOST_SETTLING):
            if not self.points or self._bounds.rows <= 2 * self.points[-1].rows:
                return
            rows = self._larger_size() or curves.to_confirm_a_bend(_peaks(self.points))
            if rows is None or rows in self._failed or any(point.rows == rows for point in self.points):
                return
            self._try(rows)

    def _larger_size(self) -> int | None:
        """Returns a larger size to try, if one is worth it.

        A larger batch says most, since it stands further above the noise.
        """
        points, bounds, last = self.points, self._bounds, self.points[-1]
        too_large = min((rows for rows in self._failed if rows > last.rows), default=math.inf)
        failed_unforeseen = too_large < math.inf and _growth(points) < _CLEAR_GROWTH
        if self._took > _WORTH_CERTAINTY or not (failed_unforeseen or curves.starts_to_bend(_peaks(points))):
            return None
        most = min(2 * last.rows, too_large / _SHORT_OF_A_FAILURE, _rows_in_room(points, bounds))
        return int(most) if most >= _SHORTEST_STRIDE * last.rows else None


def could_reach(points: Sequence[Point], rows: int, noisy: bool = True) -> float:
    """Returns the most that so many rows may add; if `noisy`, with what the allocator may have hidden."""
    hidden = curves.ALLOCATOR_STEP if noisy else 0
    return (_growth(points) + hidden) * rows / points[-1].rows


def _peaks(points: Sequence[Point]) -> curves.Points:
    return [(point.rows, point.peak) for point in points]


def _growth(points: Sequence[Point]) -> float:
    return points[-1].peak - points[0].peak


def _next_size(points: Sequence[Point], bounds: Bounds, took: float, time_left: float) -> int | None:
    last = points[-1]
    if last.rows >= bounds.rows:
        return None
    if len(points) == 1:
        costly = took > _SLOW_ROW or last.peak > _HEAVY_ROW * bounds.ram
        return min((2 if costly else _FIRST_STRIDE) * last.rows, bounds.rows)
    in_time = last.rows * max(_TIME_MARGIN * time_left / took, _stride_worth_overtime(points, bounds, took))
    most = min(_LONGEST_STRIDE * last.rows, _rows_in_room(points, bounds), in_time)
    if most >= bounds.rows:
        return bounds.rows
    # Leave time for one long last step, which says more about the slope than two short ones.
    if in_time > _TIME_FOR_TWO_STRIDES * last.rows:
        most = min(most, _FIRST_OF_TWO * in_time)
    return int(most) if most >= _SHORTEST_STRIDE * last.rows else None


def _rows_in_room(points: Sequence[Point], bounds: Bounds) -> float:
    """Returns the rows at which a batch would reach the bound on RAM, or on the GPU."""
    most = math.inf
    if len(points) == 1:
        return most
    before, last = points[-2:]
    added = last.rows - before.rows
    if (per_row := (last.peak - before.peak) / added) > 0:
        most = last.rows + (bounds.ram - _growth(points)) / per_row
    if bounds.gpu is not None and (per_row := (last.gpu_allocated - before.gpu_allocated) / added) > 0:
        most = min(most, last.rows + (bounds.gpu - last.gpu_allocated) / per_row)
    # It may be a square, which a long stride would take far past the bound.
    if curves.steepens(_peaks(points)):
        most = min(most, last.rows * (bounds.ram / _growth(points)) ** 0.5)
    return most


def _stride_worth_overtime(points: Sequence[Point], bounds: Bounds, took: float) -> float:
    """Returns how far to go on even past the deadline, because the points so far cannot be carried out."""
    if _growth(points) < _CLEAR_GROWTH:
        longest = _WORTH_CERTAINTY if _noise_may_hide_much(points, bounds) else _QUICK
        if took < longest:
            return max(min(max(longest, 2 * _QUICK) / took, _LONGEST_STRIDE), 2)
    return 2 if len(points) < curves.FEWEST_POINTS and took < _BEARABLE else 0


def _noise_may_hide_much(points: Sequence[Point], bounds: Bounds) -> bool:
    as_a_line = could_reach(points, bounds.rows)
    as_a_square = min(as_a_line * bounds.rows / points[-1].rows, _PAIR_BYTES * bounds.rows**2)
    return bounds.may_bend and max(as_a_line, as_a_square) > bounds.ram
