"""Controls that redraw a forecast and its snippet from the profile."""

from __future__ import annotations

from typing import Any

import ipywidgets as widgets
from IPython import get_ipython
from IPython.display import display

from memguard.core.units import GB, size_text
from memguard.mapping.summary.what_if import Explorer
from memguard.report import markup
from memguard.report.card import figures_html

_USUAL_LIMITS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)  # GB, as machines are sold


def what_if(explorer: Explorer) -> Any:
    present = explorer.present_limit
    limits = {
        size_text(size * GB): size * GB for size in _USUAL_LIMITS if size * GB > explorer.machine.kernel_ram
    }
    limits[size_text(present)] = present
    style = {"style": {"description_width": "9em"}, "layout": {"width": "32em", "max_width": "98%"}}
    batch_size = widgets.SelectionSlider(
        options=[(explorer.label(size), size) for size in explorer.batch_sizes],
        value=explorer.call.batch_size,
        description=explorer.call.batch_size_argument,
        **style,
    )
    workers = widgets.IntSlider(
        value=explorer.call.processes,
        min=1,
        max=max(explorer.machine.cpus, explorer.call.processes, 2),
        description="num_proc",
        disabled=explorer.profile.traits.uses_cuda,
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
        found = explorer.scenario(batch_size.value, workers.value, limit.value)
        free = {"extra_ram": found.free_ram, "gpu": explorer.budget.gpu, "disk": explorer.machine.disk.free}
        figures = figures_html({"Forecast": found.forecast}, free)
        answer.value = markup.frame(
            markup.verdict(found.verdict, found.sentence)
            + figures
            + markup.code(found.code, "These settings, for plain datasets")
        )

    for control in (batch_size, workers, limit):
        control.observe(redraw, "value")
    redraw()
    heading = widgets.HTML(
        markup.frame(markup.line("Try other settings, until the next cell runs", markup.STRONG))
    )
    return widgets.VBox([heading, batch_size, workers, limit, answer], layout={"padding": "0 0 0 14px"})


def show_until_the_next_cell(widget: Any) -> None:
    """A notebook that is saved later then holds no widget, which could not be shown without its kernel."""
    # By hand, since ipywidgets 7 ignores display_id, and both versions save a repr as the widget's text.
    view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
    bundle = {"application/vnd.jupyter.widget-view+json": view, "text/plain": ""}
    handle, events = display(bundle, raw=True, display_id=True), get_ipython().events

    is_shown = True

    def withdraw(_info: Any = None) -> None:
        nonlocal is_shown
        if is_shown:
            is_shown = False
            handle.update({"text/plain": "", "text/html": ""}, raw=True)
            _close(widget)

    def forget(_result: Any = None) -> None:
        if not is_shown:
            events.unregister("pre_run_cell", withdraw)
            events.unregister("post_run_cell", forget)

    events.register("pre_run_cell", withdraw)
    events.register("post_run_cell", forget)


def _close(widget: Any) -> None:
    for child in (
        *getattr(widget, "children", ()),
        getattr(widget, "layout", None),
        getattr(widget, "style", None),
    ):
        if child is not None:
            _close(child)
    widget.close()
