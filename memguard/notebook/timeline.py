"""Draw memory over time as SVG, since matplotlib is too slow to redraw during a run."""

from __future__ import annotations

import base64

from memguard.core.units import duration_text, size_text
from memguard.report import markup
from memguard.report.markup import BLUE, GREEN, GREY, RED

_WIDTH, _HEIGHT, _RIGHT, _TOP, _BOTTOM = 520, 112, 130, 24, 16
_MOST_POINTS = 240  # more would not show at this width, and each redraw sends them all
_LABEL_HEIGHT = 12


class Timeline:
    """Collects a run's readings, and draws them against the forecast and the limit."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._points: list[tuple[float, int]] = []
        self._step = 0.0
        self._latest = 0
        self.limit: float | None = None
        self.forecast: float | None = None

    @property
    def peak(self) -> int:
        return max((used for _, used in self._points), default=0)

    def add(self, seconds: float, used: int) -> None:
        """Add a reading. A long run keeps the highest reading of each stretch, so the drawing stays small."""
        points, self._latest = self._points, used
        if len(points) > 1 and points[-1][0] - points[-2][0] < self._step:
            used = max(used, points.pop()[1])
        points.append((seconds, used))
        if len(points) >= _MOST_POINTS:
            self._points = [(b[0], max(a[1], b[1])) for a, b in zip(points[::2], points[1::2])]
            self._step = 2 * seconds / _MOST_POINTS

    def svg(self) -> str:
        if not self._points:
            return ""
        end, needed = max(self._points[-1][0], 1e-3), max(self.peak, self.forecast or 0, 1)
        limit = self.limit if self.limit is not None and self.limit < markup.FAR_LIMIT * needed else None
        top, floor, right = 1.05 * max(needed, limit or 0), _HEIGHT - _BOTTOM, _WIDTH - _RIGHT

        def height(size: float) -> float:
            return floor - size / top * (floor - _TOP)

        path = " ".join(
            f"{at / end * right:.0f},{height(used):.1f}"
            for at, used in [(0, self._points[0][1]), *self._points]
        )
        of_limit = "" if self.limit is None else f" of {size_text(self.limit)}"
        shapes = [
            f'<polygon points="0,{floor} {path} {right},{floor}" fill="{BLUE}" opacity="0.25"/>',
            f'<polyline points="{path}" fill="none" stroke="{BLUE}" stroke-width="1.5"/>',
            _text(0, 12, f"{self._title}: {size_text(self._latest)}{of_limit}", 'font-weight="600"'),
            _text(0, _HEIGHT - 3, "0 s"),
            _text(right, _HEIGHT - 3, duration_text(end), 'text-anchor="end"'),
        ]
        levels = [(limit, "limit", RED, "6 3"), (self.forecast, "forecast peak", GREEN, "2 3")]
        taken = 0.0
        for size, name, colour, dashes in sorted(levels, key=lambda level: -(level[0] or 0)):
            if size:
                y = height(size)
                taken = max(y + 4, taken + _LABEL_HEIGHT)
                shapes.append(f'<path d="M0 {y:.1f}H{right}" stroke="{colour}" stroke-dasharray="{dashes}"/>')
                shapes.append(_text(right + 6, taken, f"{name} {size_text(size)}"))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" role="img" '
            f'style="max-width:100%;height:auto" font-family="sans-serif" font-size="11">{"".join(shapes)}</svg>'
        )

    def image(self) -> str:
        """Return the drawing as an image.

        Front ends strip inline SVG from a notebook that is not trusted, but show an image.
        """
        source = "data:image/svg+xml;base64," + base64.b64encode(self.svg().encode()).decode()
        return markup.image(source, f"{self._title} over time", _WIDTH) if len(self._points) > 1 else ""


def _text(x: float, y: float, text: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="{GREY}" {more}>{text}</text>'
