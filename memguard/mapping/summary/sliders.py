"""Draw sliders that show a profile's forecast and code at other settings.

Every answer is worked out beforehand, and the browser only looks one up. So they need no kernel, and go on working
in a saved or exported notebook, where a widget would show an error.
"""

from __future__ import annotations

import json
from html import escape

from memguard.core.units import GB, size_text
from memguard.mapping.summary.what_if import Explorer
from memguard.mapping.summary.wording import OPENINGS
from memguard.report import markup
from memguard.report.markup import STRONG

_USUAL_LIMITS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)  # GB, as machines are sold
_VERDICTS = ("fits", "tight", "too_big", "fails")
# It sets text only, so nothing of the user's is ever read as markup. Its slots are those of `sliders_html`.
_ON_INPUT = (
    "const table = JSON.parse(this.dataset.table);"
    "const at = [...this.querySelectorAll('input')].map(input => +input.value);"
    "const [sentence, code, verdicts] = table.answers[at[0]][at[1]];"
    "const [mark, colour, opening] = table.verdicts[verdicts[at[2]]];"
    "const labels = at.map((index, slider) => table.labels[slider][index]);"
    "const slots = this.querySelectorAll('[data-slot]');"
    "[...labels, mark, opening + table.free[at[2]], sentence, code]"
    ".forEach((text, index) => slots[index].textContent = text);"
    "slots[3].style.color = colour;"
)


def sliders_html(explorer: Explorer) -> str:
    call, sizes, counts, limits = (
        explorer.call,
        explorer.batch_sizes,
        _process_counts(explorer),
        _limits(explorer),
    )
    answers = [[_answer(explorer, size, count, limits) for count in counts] for size in sizes]
    verdicts = [(*markup.VERDICTS[name], OPENINGS[name]) for name in _VERDICTS]
    labels = [list(map(explorer.label, sizes)), list(map(str, counts)), list(map(size_text, limits))]
    free = [f", with {size_text(explorer.free_ram(limit))} of RAM free." for limit in limits]
    table = {"answers": answers, "verdicts": verdicts, "labels": labels, "free": free}

    start = [sizes.index(call.batch_size), counts.index(call.processes), limits.index(explorer.present_limit)]
    sentence, code, by_limit = answers[start[0]][start[1]]
    mark, colour, opening = verdicts[int(by_limit[start[2]])]
    verdict = f"{markup.slot(mark, f'color:{colour}')} {markup.slot(opening + free[start[2]])}"
    parts = [
        markup.line("Try other settings", STRONG),
        *map(markup.slider, (call.batch_size_argument, "num_proc", "memory limit"), labels, start),
        f'<div style="margin:6px 0 3px;{STRONG}">{verdict}</div><div>{markup.slot(sentence)}</div>',
        markup.code_block(markup.slot(code), "These settings, for plain datasets"),
    ]
    data = escape(json.dumps(table, separators=(",", ":")), quote=False).replace("'", "&#x27;")
    return f'<div class="memguard-sliders" data-table=\'{data}\' oninput="{escape(_ON_INPUT)}">{"".join(parts)}</div>'


def _answer(explorer: Explorer, batch_size: int, processes: int, limits: list[int]) -> tuple[str, str, str]:
    """Returns the sentence, the code, and a digit for the verdict under each limit."""
    scenario = explorer.scenario(batch_size, processes)
    digits = "".join(str(_VERDICTS.index(explorer.verdict(scenario, limit))) for limit in limits)
    return scenario.sentence, explorer.code(batch_size, processes), digits


def _process_counts(explorer: Explorer) -> list[int]:
    own, most = explorer.call.processes, max(explorer.machine.cpus, 2)
    if explorer.profile.traits.uses_cuda:
        return [own]
    return sorted({own, most, *(2**power for power in range(most.bit_length()))})


def _limits(explorer: Explorer) -> list[int]:
    usual = (size * GB for size in _USUAL_LIMITS if size * GB > explorer.machine.kernel_ram)
    by_label = {size_text(limit): limit for limit in (*usual, explorer.present_limit)}
    return sorted(by_label.values())
