"""Grow a probe's batch for as long as time and memory allow."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise

from memguard.records.profile import Point
from memguard.units import MB

_FEWEST_POINTS = 3
_LONGEST_STRIDE = 8
_QUICK = 0.1
_CLEAR_GROWTH = 24 * MB
_CHEAP_SECONDS = 0.25  # a probe that is worth doing past the deadline, to tell a line from a parabola


@dataclass(frozen=True)
class Bounds:
    rows: int
    seconds: float
    ram: float
    gpu: float | None = None
    may_bend: bool = False  # the function sees a whole batch


def climb(measure: Callable[[int], Point | None], bounds: Bounds) -> tuple[Point, ...]:
    """Points from one row up. A size that fails is passed over, twice at the most."""
    deadline = time.monotonic() + bounds.seconds
    points: list[Point] = []
    rows: int | None = 1
    misses, whole = 0, bounds.rows
    while rows is not None:
        began = time.monotonic()
        point = measure(rows)
        now = time.monotonic()
        if point is not None:
            points.append(point)
            rows = _next_size(points, bounds, now - began, deadline - now)
            continue
        misses += 1
        if points:  # too large: try once between the two
            between = int((points[-1].rows * rows) ** 0.5)
            bounds = replace(bounds, rows=between, seconds=0)
            affordable = len(points) < _FEWEST_POINTS or now - began < 8 * _CHEAP_SECONDS
            rows = between if between > points[-1].rows and misses == 1 and affordable else None
        else:
            rows = min(2 * rows, bounds.rows) if misses <= 3 and rows < bounds.rows else None
    if bounds.may_bend and (middle := _to_confirm_a_bend(points, whole)) and (point := measure(middle)):
        points.insert(-1, point)
    return tuple(points)


def _to_confirm_a_bend(points: list[Point], whole: int) -> int | None:
    """Over long strides, a line with a square on top and two lines that meet look alike."""
    if not _steepens(points, 1.12) or points[-2].peak - points[-3].peak < _CLEAR_GROWTH / 16:
        return None
    middle = points[-1].rows // 2
    return middle if middle > 1.3 * points[-2].rows and whole > 2 * points[-1].rows else None


def _next_size(points: list[Point], bounds: Bounds, took: float, time_left: float) -> int | None:
    last = points[-1]
    if last.rows >= bounds.rows:
        return None
    if len(points) == 1:
        return min(2 * last.rows if took > 0.03 or last.peak > bounds.ram / 8 else 4 * last.rows, bounds.rows)
    before = points[-2]
    added = last.rows - before.rows
    most = float(_LONGEST_STRIDE * last.rows)
    if (per_row := (last.peak - before.peak) / added) > 0:
        most = min(most, last.rows + (points[0].peak + bounds.ram - last.peak) / per_row)
    if bounds.gpu is not None and (per_row := (last.gpu_allocated - before.gpu_allocated) / added) > 0:
        most = min(most, last.rows + (bounds.gpu - last.gpu_allocated) / per_row)
    in_time = 0.85 * last.rows * time_left / took
    if len(points) < _FEWEST_POINTS:
        in_time = max(in_time, 2 * last.rows) if took < 2.0 else in_time
    if took < _QUICK and last.peak - points[0].peak < _CLEAR_GROWTH:  # nothing to carry out from yet
        in_time = max(in_time, last.rows * min(2 * _QUICK / took, _LONGEST_STRIDE))
    if _steepens(points):  # it may be a square, which a long stride would take far past the bound
        most = min(most, last.rows * (bounds.ram / (last.peak - points[0].peak)) ** 0.5)
        if bounds.may_bend and took < _CHEAP_SECONDS and not _steepens(points[:-1]):
            in_time = max(in_time, 2 * last.rows) if bounds.rows > 2 * last.rows else in_time
    most = min(most, in_time)
    if most >= bounds.rows:
        return bounds.rows
    # One long last step says more about the slope than two short ones.
    if in_time > 12 * last.rows:
        most = min(most, in_time / 4)
    return int(most) if most >= 1.6 * last.rows else None


def _steepens(points: list[Point], times: float = 1.5) -> bool:
    if len(points) < _FEWEST_POINTS:
        return False
    early, late = ((b.peak - a.peak) / (b.rows - a.rows) for a, b in pairwise(points[-3:]))
    return (
        points[-1].peak - max(point.peak for point in points[:-1]) > _CLEAR_GROWTH / 2
        and late > times * early
    )
