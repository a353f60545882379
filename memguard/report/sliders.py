"""Draw sliders that show a forecast at other settings.

Every answer is worked out beforehand, and the browser only looks one up. So they need no kernel, and go on working
in a saved or exported notebook, where a widget would show an error.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

from memguard.report import markup
from memguard.report.markup import STRONG

# It sets text only, so nothing of the user's is ever read as markup.
_ON_INPUT = (
    "const table = JSON.parse(this.dataset.table);"
    "const at = [...this.querySelectorAll('input')].map(input => +input.value);"
    "const [verdict, ending, ...texts] = LOOK_UP;"
    "const [mark, colour, opening] = table.verdicts[verdict];"
    "const labels = at.map((index, slider) => table.labels[slider][index]);"
    "const slots = this.querySelectorAll('[data-slot]');"
    "[...labels, mark, opening + ending, ...texts].forEach((text, index) => slots[index].textContent = text);"
    "slots[labels.length].style.color = colour;"
)


@dataclass(frozen=True)
class Slider:
    name: str
    labels: list[str]
    start: int


def panel(
    sliders: Sequence[Slider],
    openings: Mapping[str, str],
    table: Mapping[str, Any],
    look_up: str,
    at_start: tuple[int, str],
    below: str,
) -> str:
    """Draws the sliders, a sentence with the verdict, and then the HTML of `below`.

    `look_up` is a JavaScript expression in `table` and `at`, the sliders' positions. It gives the verdict's place in
    `openings`, the rest of the sentence, and a text for each slot of `below`. `at_start` has the first two of those.
    """
    verdicts = [(*markup.VERDICTS[name], opening) for name, opening in openings.items()]
    verdict, ending = at_start
    mark, colour, opening = verdicts[verdict]
    sentence = f"{slot(mark, f'color:{colour}')} {slot(opening + ending)}"
    parts = [
        markup.line("Try other settings", STRONG),
        *map(_slider_html, sliders),
        f'<div style="margin:6px 0 3px;{STRONG}">{sentence}</div>',
        below,
    ]
    whole = {**table, "verdicts": verdicts, "labels": [slider.labels for slider in sliders]}
    data = escape(json.dumps(whole, separators=(",", ":")), quote=False).replace("'", "&#x27;")
    script = escape(_ON_INPUT.replace("LOOK_UP", look_up))
    return f'<div class="memguard-sliders" data-table=\'{data}\' oninput="{script}">{"".join(parts)}</div>'


def slot(text: str, style: str = "") -> str:
    """Marks a text that a slider replaces."""
    return f'<span data-slot style="{style}">{escape(text)}</span>'


def _slider_html(slider: Slider) -> str:
    name, last = slider.name, len(slider.labels) - 1
    control = (
        f'<input type="range" min="0" max="{last}" value="{slider.start}" aria-label="{name}" '
        f'style="width:40%;vertical-align:middle"{"" if last else " disabled"}>'
    )
    label = slot(slider.labels[slider.start])
    return f'<div><span style="display:inline-block;width:10em">{name}</span>{control} {label}</div>'
