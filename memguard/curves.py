"""Carry a few measured points out to a batch that was too large to try."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from memguard.units import MB

Points = Sequence[tuple[int, float]]
_CLEAR_SIGNAL = 12 * MB  # below this, a bend is the allocator's noise


def extend(points: Points, rows: int) -> float:
    """Between points, a straight line. Beyond them a line too, or a parabola if they clearly bend."""
    counts, values = [count for count, _ in points], np.maximum.accumulate([value for _, value in points])
    if rows <= counts[-1]:
        return float(np.interp(rows, counts, values))
    if len(points) == 1:
        return float(values[0]) * rows / counts[0]
    slopes = np.diff(values) / np.diff(counts)
    if (curvature := _curvature(counts, values) or _mild_curvature(counts, values)) > 0:
        return float(values[-1] + (rows - counts[-1]) * (slopes[-1] + curvature * (rows - counts[-2])))
    # The last step alone is noisy when it is short, so reach back to a point well before it.
    anchor = max((index for index, count in enumerate(counts) if 2 * count <= counts[-1]), default=0)
    slope = (values[-1] - values[anchor]) / (counts[-1] - counts[anchor])
    return float(values[-1] + slope * (rows - counts[-1]))


def _curvature(counts: list[int], values: Sequence[float] | np.ndarray) -> float:
    """The coefficient of rows squared, if the last three points rise as a square alone would."""
    if len(counts) < 3:
        return 0.0
    (a, b, c), (x, y, z) = counts[-3:], values[-3:]
    early, late = (y - x) / (b - a), (z - y) / (c - b)
    if (
        z - y < _CLEAR_SIGNAL
        or y - x < _CLEAR_SIGNAL / 8
        or late < 0.75 * early * (c + b) / (b + a)
        or late < 1.5 * early
    ):
        return 0.0
    curvature = (late - early) / (c - a)
    # A flat start and then a line is no parabola: its bend is sharper than any square's.
    return float(curvature) if late <= 1.35 * early * (c + b) / (b + a) else 0.0


def _mild_curvature(counts: list[int], values: np.ndarray) -> float:
    """A square on top of a line bends less, so four points have to agree on it."""
    if len(counts) < 4:
        return 0.0
    rows, peaks = np.array(counts[-4:], float), values[-4:]
    slopes = np.diff(peaks) / np.diff(rows)
    early, late = np.diff(slopes) / (rows[2:] - rows[:2])
    above_the_line = (slopes[2] - slopes[1]) * (rows[3] - rows[2])
    clear = above_the_line > max(_CLEAR_SIGNAL / 2, 0.04 * peaks[3])
    return float(late) if clear and 0.6 * late < early < 1.6 * late else 0.0


def slope(points: Points) -> float:
    last = points[-1][0]
    return (extend(points, 2 * last) - extend(points, last)) / last


def by_batch_size(table: Mapping[int, float], rows: int) -> float:
    sizes = sorted(table)
    return float(np.interp(math.log(rows), np.log(sizes), [table[size] for size in sizes]))
