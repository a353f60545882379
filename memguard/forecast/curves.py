"""Judge whether a few measured points bend, and carry them out to a batch that was too large to try."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from memguard.core.units import MB

Points = Sequence[tuple[int, float]]

ALLOCATOR_STEP = 4 * MB  # by which any probe's peak may be off
FEWEST_POINTS = 3  # that can show a bend
_CLEAR_SIGNAL = 12 * MB  # in the last step; below this, a bend is the allocator's noise
_FLAT = _CLEAR_SIGNAL / 8  # in the step before; after a flat one, any line looks like a bend
# How much steeper the last step is than the one before.
_STEEPER = 1.5  # more than noise makes of a line
_SLIGHTLY_STEEPER = 1.12  # proves nothing, but is worth one more probe
_LIKE_A_SQUARE = (0.75, 1.35)  # times what a square alone would do; a sharper bend is two lines that meet
_APART = 1.5  # times the rows; between closer points, a slope is mostly noise
# A square on top of a line: how far the last point must be above that line, and two estimates agree.
_MILD_SIGNAL, _MILD_SHARE = _CLEAR_SIGNAL / 2, 0.04  # noise has a floor, and grows with the peak
_AGREEING = (0.6, 1.6)  # wide, since each is a difference of differences


def extend(points: Points, rows: int, *, may_bend: bool = True) -> float:
    """Returns the value at `rows`: on a straight line between points, and beyond them on a line or a parabola."""
    counts, values = [count for count, _ in points], np.maximum.accumulate([value for _, value in points])
    if rows <= counts[-1]:
        return float(np.interp(rows, counts, values))
    if len(points) == 1:
        return float(values[0]) * rows / counts[0]
    rising = list(zip(counts, values))
    last, value = rising[-1]
    if may_bend and (curvature := _curvature(rising)) > 0:
        before, last_step = _spaced(rising)[-2][0], _slopes(_spaced(rising))[-1]
        return float(value + (rows - last) * (last_step + curvature * (rows - before)))
    return float(value + _line_slope(rising) * (rows - last))


def _line_slope(points: Points) -> float:
    """Returns the slope at the last point.

    The last step alone is noisy when it is short, so this reaches back to a point well before it.
    """
    last, value = points[-1]
    anchor = max((index for index, (count, _) in enumerate(points) if 2 * count <= last), default=0)
    # A line may rise out of a flat stretch, whose points are not on it.
    risen = (at for at in range(anchor, len(points) - 1) if not _is_flat(points, points[at]))
    if (first := next(risen, anchor)) != anchor and value - points[first][1] > ALLOCATOR_STEP:
        anchor = first
    return (value - points[anchor][1]) / (last - points[anchor][0])


def steepens(points: Points, times: float = _STEEPER) -> bool:
    """Returns whether the last step rises clearly, and faster than the one before."""
    points = _spaced(points)
    if len(points) < FEWEST_POINTS:
        return False
    early, late = _slopes(points)[-2:]
    return points[-1][1] - max(value for _, value in points[:-1]) > _CLEAR_SIGNAL and late > times * early


def starts_to_bend(points: Points) -> bool:
    """Returns whether only the last step has steepened, which a square and the start of a line both explain."""
    return steepens(points) and not steepens(_spaced(points)[:-1])


def to_confirm_a_bend(points: Points) -> int | None:
    """Returns a size within the last step to measure as well, if the points may bend and do not yet show how.

    Over long strides, a square looks the same as two lines that meet.
    """
    if not steepens(points, _SLIGHTLY_STEEPER):
        return None
    first, before, last = _spaced(points)[-3:]
    if last[0] // 2 >= _APART * before[0]:
        return last[0] // 2
    # A bend out of a flat stretch needs a third point that has risen.
    has_risen = any(
        not _is_flat(points, point) for point in points[:-1] if point[0] >= first[0] and point != before
    )
    return None if has_risen else (points[-2][0] + last[0]) // 2


def _spaced(points: Points) -> Points:
    """Returns the points without any that is too near the next larger one to give a slope."""
    kept = [points[-1]]
    for point in reversed(points[:-1]):
        if _APART * point[0] <= kept[-1][0]:
            kept.append(point)
    return kept[::-1]


def _slopes(points: Points) -> list[float]:
    return [(y - x) / (b - a) for (a, x), (b, y) in pairwise(points)]


def _is_flat(points: Points, point: tuple[int, float]) -> bool:
    return point[1] - points[0][1] < _FLAT


def _curvature(points: Points) -> float:
    """Returns the coefficient of rows squared, or 0 where the points do not clearly bend."""
    spaced = _spaced(points)
    if not (curvature := _square_curvature(spaced) or _mild_curvature(spaced)):
        return 0.0
    # A point within the last step has the casting vote: it lies nearer the parabola, or nearer the straight line.
    (start, first), (stop, _) = spaced[-2:]
    for rows, value in (point for point in points if start < point[0] < stop):
        below_the_line = first + _slopes(spaced)[-1] * (rows - start) - value
        if below_the_line < curvature * (rows - start) * (stop - rows) / 2:
            return 0.0
    return curvature


def _square_curvature(points: Points) -> float:
    """Returns the curvature if the last three points rise as a square alone would, and otherwise 0."""
    if not steepens(points) or points[-2][1] - points[-3][1] < _FLAT:
        return 0.0
    (a, _), (b, _), (c, _) = points[-3:]
    early, late = _slopes(points)[-2:]
    least, most = (times * early * (c + b) / (b + a) for times in _LIKE_A_SQUARE)
    return (late - early) / (c - a) if least <= late <= most else 0.0


def _mild_curvature(points: Points) -> float:
    """Returns a slight curvature, or 0. A square on top of a line bends less, so four points have to agree on it."""
    if len(points) <= FEWEST_POINTS:
        return 0.0
    (a, _), (b, _), (c, _), (d, peak) = points[-4:]
    first, second, third = _slopes(points)[-3:]
    early, late = (second - first) / (c - a), (third - second) / (d - b)
    clear = (third - second) * (d - c) > max(_MILD_SIGNAL, _MILD_SHARE * peak)
    least, most = (times * late for times in _AGREEING)
    return late if clear and least < early < most else 0.0


def slope(points: Points) -> float:
    """Returns what each row adds past the last point."""
    last = points[-1][0]
    return (extend(points, 2 * last) - extend(points, last)) / last


def by_batch_size(table: Mapping[int, float], rows: int) -> float:
    """Interpolates a table of figures by batch size."""
    sizes = sorted(table)
    return float(np.interp(math.log(rows), np.log(sizes), [table[size] for size in sizes]))
