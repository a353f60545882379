"""Controls that redraw a forecast and its snippet from the profile."""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets

from memguard.reporting import markup
from memguard.reporting.html import figures_html
from memguard.reporting.what_if import Explorer
from memguard.units import GB, size_text

_USUAL_LIMITS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)  # GB, as machines are sold


def what_if(explorer: Explorer) -> Any:
    policy, present = explorer.schedule.policy, explorer.budget.ram + explorer.machine.kernel_ram
    limits = {
        size_text(size * GB): size * GB for size in _USUAL_LIMITS if size * GB > explorer.machine.kernel_ram
    }
    limits[size_text(present)] = present
    style = {"style": {"description_width": "9em"}, "layout": {"width": "32em", "max_width": "98%"}}
    window = widgets.SelectionSlider(
        options=[(f"{size:,}", size) for size in explorer.windows],
        value=explorer.schedule.window,
        description=explorer.call.window_argument,
        **style,
    )
    workers = widgets.IntSlider(
        min=1,
        max=max(explorer.machine.cpus, explorer.call.processes, 2),
        description="num_proc",
        disabled=policy.in_kernel or policy.in_order,
        **style,
    )
    limit = widgets.SelectionSlider(
        options=sorted(limits.items(), key=lambda item: item[1]),
        value=present,
        description="memory limit",
        **style,
    )
    answer = widgets.HTML()

    def redraw(_: object = None) -> None:
        found = explorer.scenario(window.value, workers.value, limit.value)
        free = {"extra_ram": found.free_ram, "gpu": explorer.budget.gpu, "disk": explorer.machine.disk.free}
        figures = figures_html({"Forecast": found.forecast}, free)
        answer.value = markup.frame(
            markup.verdict(found.verdict, found.sentence) + figures + markup.code(found.code)
        )

    for control in (window, workers, limit):
        control.observe(redraw, "value")
    redraw()
    return widgets.VBox([window, workers, limit, answer], layout={"padding": "0 0 0 14px"})
