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
_APART = 1.3  # times the rows; between closer points, a slope is mostly noise
# A square on top of a line: how far the last point must be above that line, and two estimates agree.
_MILD_SIGNAL, _MILD_SHARE = _CLEAR_SIGNAL / 2, 0.04  # noise has a floor, and grows with the peak
_AGREEING = (0.6, 1.6)  # wide, since each is a difference of differences


def extend(points: Points, rows: int) -> float:
    """Between points, a straight line. Beyond them a line too, or a parabola if they clearly bend."""
    counts, values = [count for count, _ in points], np.maximum.accumulate([value for _, value in points])
    if rows <= counts[-1]:
        return float(np.interp(rows, counts, values))
    if len(points) == 1:
        return float(values[0]) * rows / counts[0]
    rising = list(zip(counts, values))
    if (curvature := _curvature(rising) or _mild_curvature(rising)) > 0:
        return float(
            values[-1] + (rows - counts[-1]) * (_slopes(rising)[-1] + curvature * (rows - counts[-2]))
        )
    # The last step alone is noisy when it is short, so reach back to a point well before it.
    anchor = max((index for index, count in enumerate(counts) if 2 * count <= counts[-1]), default=0)
    slope = (values[-1] - values[anchor]) / (counts[-1] - counts[anchor])
    return float(values[-1] + slope * (rows - counts[-1]))


def steepens(points: Points, times: float = _STEEPER) -> bool:
    """Whether the last step rises clearly, and faster than the one before."""
    if len(points) < FEWEST_POINTS:
        return False
    early, late = _slopes(points)[-2:]
    return points[-1][1] - max(value for _, value in points[:-1]) > _CLEAR_SIGNAL and late > times * early


def to_confirm_a_bend(points: Points, whole: int) -> int | None:
    """A size to measure as well, if the points may bend and must be carried far, to `whole` rows.

    Over long strides, a line with a square on top looks the same as two lines that meet.
    """
    if not steepens(points, _SLIGHTLY_STEEPER) or _starts_flat(points):
        return None
    (before, _), (last, _) = points[-2:]
    return last // 2 if last // 2 > _APART * before and whole > 2 * last else None


def _slopes(points: Points) -> list[float]:
    return [(y - x) / (b - a) for (a, x), (b, y) in pairwise(points)]


def _starts_flat(points: Points) -> bool:
    return points[-2][1] - points[-3][1] < _FLAT


def _curvature(points: Points) -> float:
    """The coefficient of rows squared, if the last three points rise as a square alone would."""
    if not steepens(points) or _starts_flat(points):
        return 0.0
    (a, _), (b, _), (c, _) = points[-3:]
    early, late = _slopes(points)[-2:]
    least, most = (times * early * (c + b) / (b + a) for times in _LIKE_A_SQUARE)
    return (late - early) / (c - a) if least <= late <= most else 0.0


def _mild_curvature(points: Points) -> float:
    """A square on top of a line bends less, so four points have to agree on it."""
    if len(points) <= FEWEST_POINTS:
        return 0.0
    (a, _), (b, _), (c, _), (d, peak) = points[-4:]
    first, second, third = _slopes(points)[-3:]
    early, late = (second - first) / (c - a), (third - second) / (d - b)
    clear = (third - second) * (d - c) > max(_MILD_SIGNAL, _MILD_SHARE * peak)
    least, most = (times * late for times in _AGREEING)
    return late if clear and least < early < most else 0.0


def slope(points: Points) -> float:
    last = points[-1][0]
    return (extend(points, 2 * last) - extend(points, last)) / last


def by_batch_size(table: Mapping[int, float], rows: int) -> float:
    sizes = sorted(table)
    return float(np.interp(math.log(rows), np.log(sizes), [table[size] for size in sizes]))
