"""Grow a probe's batch for as long as time and memory allow."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from memguard.profiling.profile import Point
from memguard.units import MB

_FEWEST_POINTS = 3
_LONGEST_STRIDE = 8
_QUICK = 0.1
_CLEAR_GROWTH = 24 * MB


@dataclass(frozen=True)
class Bounds:
    rows: int
    seconds: float
    ram: float
    gpu: float | None = None


def climb(measure: Callable[[int], Point | None], bounds: Bounds) -> tuple[Point, ...]:
    """Points from one row up. A size that fails is passed over, twice at the most."""
    deadline = time.monotonic() + bounds.seconds
    points: list[Point] = []
    rows: int | None = 1
    misses = 0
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
            bounds = Bounds(between, 0, bounds.ram, bounds.gpu)
            rows = (
                between
                if between > points[-1].rows and misses == 1 and len(points) < _FEWEST_POINTS
                else None
            )
        else:
            rows = min(2 * rows, bounds.rows) if misses <= 3 and rows < bounds.rows else None
    return tuple(points)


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
    most = min(most, in_time)
    if most >= bounds.rows:
        return bounds.rows
    # One long last step says more about the slope than two short ones.
    if in_time > 12 * last.rows:
        most = min(most, in_time / 4)
    return int(most) if most >= 1.6 * last.rows else None
