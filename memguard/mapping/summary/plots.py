"""Draw the report's two plots without pyplot, so that the notebook's own backend and figures are left alone."""

from __future__ import annotations

import base64
import io
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from memguard.core.units import MB, size_text
from memguard.forecast.curves import by_batch_size
from memguard.mapping.profile.measurements import Sizes
from memguard.mapping.summary.assess import Assessment
from memguard.mapping.summary.what_if import Explorer
from memguard.report import markup
from memguard.report.markup import AMBER, BLUE, GREEN, GREY, RED

_WIDTH = 370  # pixels, so that the two fit side by side
_UNEVEN = 1.05  # the longest row over the shortest; closer lengths would plot as a flat block
_INKS = ("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color")
_STYLE = {
    **dict.fromkeys(_INKS, GREY),
    "font.size": 8.5,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def plots_html(report: Assessment, explorer: Explorer) -> str:
    with matplotlib.style.context(["default", _STYLE]):
        shown = [_image(_memory_plot(report, explorer))] if len(explorer.batch_sizes) > 1 else []
        sizes = explorer.profile.sizes
        if sizes is not None and sizes.longest > _UNEVEN * sizes.percentiles[0]:
            shown.append(_image(_lengths_plot(sizes, explorer)))
    return "".join(shown)


def _axes(title: str, label: str) -> Any:
    axes = Figure(figsize=(4.1, 2.9), layout="constrained").subplots()
    axes.set(title=title, xlabel=label)
    return axes


def _image(axes: Any) -> str:
    axes.yaxis.set_major_formatter(FuncFormatter(lambda size, _: size_text(size)))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.figure.legend(loc="outside lower center", ncols=3, columnspacing=1, handletextpad=0.4)
    file = io.BytesIO()
    axes.figure.savefig(file, format="png", dpi=150, transparent=True)
    source = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    return markup.image(source, axes.get_title("left"), _WIDTH)


def _memory_plot(report: Assessment, explorer: Explorer) -> Any:
    argument, batch_sizes = explorer.call.batch_size_argument, explorer.batch_sizes
    axes = _axes(f"Peak extra RAM against {argument}", argument)
    spans = [
        span for batch_size in batch_sizes if (span := explorer.forecast(batch_size).extra_ram) is not None
    ]
    low, expected, high = np.maximum([(span.low, span.expected, span.high) for span in spans], MB).T
    axes.fill_between(batch_sizes, low, high, color=BLUE, alpha=0.2, linewidth=0, label="range")
    axes.plot(batch_sizes, expected, color=BLUE, label="one process")
    points = explorer.profile.worst[0].points
    axes.plot(
        [p.rows for p in points], [max(p.peak, MB) for p in points], "o", color=BLUE, ms=4, label="measured"
    )
    axes.axhline(max(report.free_ram, MB), color=RED, linestyle="--", linewidth=1.2, label="limit")
    for label, batch_size, forecast, marker, colour, size in (
        ("as written", explorer.call.batch_size, report.as_written, "s", AMBER, 6),
        ("plan", explorer.schedule.batch_size, report.tuned, "*", GREEN, 11),
    ):
        if forecast.extra_ram is not None:
            axes.plot(
                batch_size, max(forecast.extra_ram.expected, MB), marker, color=colour, ms=size, label=label
            )
    axes.set(xscale="log", yscale="log")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda rows, _: f"{rows:,.0f}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return axes


def _lengths_plot(sizes: Sizes, explorer: Explorer) -> Any:
    axes = _axes(
        "Row lengths, and their padding" if explorer.pads else "Row lengths", "rows, shortest first (%)"
    )
    share, lengths = np.arange(len(sizes.percentiles)), np.array([*sizes.percentiles[:-1], sizes.longest])
    axes.fill_between(share, lengths, color=BLUE, alpha=0.6, linewidth=0, label="decoded size")
    if explorer.pads:
        written, tuned = (
            by_batch_size(sizes.mean_longest, w)
            for w in (explorer.call.batch_size, explorer.schedule.batch_size)
        )
        hatching = {"facecolor": "none", "edgecolor": AMBER, "hatch": "////", "linewidth": 0}
        axes.fill_between(
            share, np.minimum(lengths, written), written, **hatching, label="padding as written"
        )
        if tuned < written and not explorer.schedule.sort_by:
            axes.axhline(tuned, color=GREEN, linestyle="--", linewidth=1.5, label="in the plan")
    axes.set(xlim=(0, 100), ylim=(0, None))
    return axes
