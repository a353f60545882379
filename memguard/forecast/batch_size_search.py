"""Grow a probe's batch for as long as time and memory allow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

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

# The seconds that the last probe took. Past the deadline, they decide whether one more is worth it.
_SLOW_ROW = 0.03  # a first stride from here could use much of a short budget
_QUICK = 0.1  # go on until memory shows
_CHEAP = 0.25  # one more, to tell a line from a parabola
_WORTH_CERTAINTY = 0.8  # go on while the noise, carried out to a whole batch, would matter
_BEARABLE = 2.0  # one more, to have three points or to follow a failure


@dataclass(frozen=True)
class Point:
    """What one batch of `rows` rows took. A feature adds its own figures in a subclass."""

    rows: int
    peak: float  # growth in RAM since before the first call
    gpu_allocated: float = field(default=0, kw_only=True)


Measured = TypeVar("Measured", bound=Point)


@dataclass(frozen=True)
class Bounds:
    """Where a climb stops: at the real batch's rows, or near any of the other limits."""

    rows: int
    seconds: float
    ram: float
    gpu: float | None = None
    may_bend: bool = False  # the function sees a whole batch


def search_batch_sizes(measure: Callable[[int], Measured | None], bounds: Bounds) -> tuple[Measured, ...]:
    """Points from one row up. After a size that fails, one smaller is tried; with no point yet, larger ones."""
    deadline = clock.now() + bounds.seconds
    points: list[Measured] = []
    rows: int | None = 1
    misses, whole = 0, bounds.rows
    while rows is not None:
        began = clock.now()
        point = measure(rows)
        now = clock.now()
        if point is not None:
            points.append(point)
            rows = _next_size(points, bounds, now - began, deadline - now)
            continue
        misses += 1
        if points:  # too large: try once between the two
            between = int((points[-1].rows * rows) ** 0.5)
            bounds = replace(bounds, rows=between, seconds=0)
            affordable = len(points) < curves.FEWEST_POINTS or now - began < _BEARABLE
            rows = between if between > points[-1].rows and misses == 1 and affordable else None
        else:
            rows = min(2 * rows, bounds.rows) if misses <= _MOST_FIRST_MISSES and rows < bounds.rows else None
    middle = curves.to_confirm_a_bend(_peaks(points), whole) if bounds.may_bend else None
    if middle and (point := measure(middle)):
        points.insert(-1, point)
    return tuple(points)


def could_reach(points: Sequence[Point], rows: int, noisy: bool = True) -> float:
    """The most that so many rows may add; if `noisy`, with the growth that the allocator may have hidden."""
    return (points[-1].peak - points[0].peak + noisy * curves.ALLOCATOR_STEP) * rows / points[-1].rows


def _peaks(points: Sequence[Point]) -> curves.Points:
    return [(point.rows, point.peak) for point in points]


def _next_size(points: Sequence[Point], bounds: Bounds, took: float, time_left: float) -> int | None:
    last = points[-1]
    if last.rows >= bounds.rows:
        return None
    if len(points) == 1:
        costly = took > _SLOW_ROW or last.peak > _HEAVY_ROW * bounds.ram
        return min((2 if costly else _FIRST_STRIDE) * last.rows, bounds.rows)
    before = points[-2]
    added = last.rows - before.rows
    most = float(_LONGEST_STRIDE * last.rows)
    if (per_row := (last.peak - before.peak) / added) > 0:
        most = min(most, last.rows + (points[0].peak + bounds.ram - last.peak) / per_row)
    if bounds.gpu is not None and (per_row := (last.gpu_allocated - before.gpu_allocated) / added) > 0:
        most = min(most, last.rows + (bounds.gpu - last.gpu_allocated) / per_row)
    # It may be a square, which a long stride would take far past the bound.
    if curves.steepens(_peaks(points)):
        most = min(most, last.rows * (bounds.ram / (last.peak - points[0].peak)) ** 0.5)
    in_time = last.rows * max(_TIME_MARGIN * time_left / took, _stride_worth_overtime(points, bounds, took))
    most = min(most, in_time)
    if most >= bounds.rows:
        return bounds.rows
    # Leave time for one long last step, which says more about the slope than two short ones.
    if in_time > _TIME_FOR_TWO_STRIDES * last.rows:
        most = min(most, _FIRST_OF_TWO * in_time)
    return int(most) if most >= _SHORTEST_STRIDE * last.rows else None


def _stride_worth_overtime(points: Sequence[Point], bounds: Bounds, took: float) -> float:
    """How far to go on even past the deadline, because the points so far cannot be carried out."""
    last = points[-1]
    if last.peak - points[0].peak < _CLEAR_GROWTH:
        matters = bounds.may_bend and could_reach(points, bounds.rows) > bounds.ram
        if took < (longest := _WORTH_CERTAINTY if matters else _QUICK):
            return max(min(max(longest, 2 * _QUICK) / took, _LONGEST_STRIDE), 2)
    if len(points) < curves.FEWEST_POINTS and took < _BEARABLE:
        return 2
    starts_to_bend = curves.steepens(_peaks(points)) and not curves.steepens(_peaks(points[:-1]))
    return 2 if starts_to_bend and bounds.may_bend and took < _CHEAP and bounds.rows > 2 * last.rows else 0
