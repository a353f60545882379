"""Work out what a profile's sliders show: the forecast and the code at other settings."""

from __future__ import annotations

from memguard.core.units import GB, size_text
from memguard.mapping.summary.what_if import Explorer
from memguard.mapping.summary.wording import OPENINGS
from memguard.report import markup
from memguard.report.sliders import Slider, panel, slot

_USUAL_LIMITS = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)  # GB, as machines are sold
_LOOK_UP = (
    "(([sentence, code, verdicts]) => [verdicts[at[2]], table.free[at[2]], sentence, code])"
    "(table.answers[at[0]][at[1]])"
)


def sliders_html(explorer: Explorer) -> str:
    call, sizes = explorer.call, explorer.batch_sizes
    counts, limits = _process_counts(explorer), _limits(explorer)
    answers = [[_answer(explorer, size, count, limits) for count in counts] for size in sizes]
    free = [f", with {size_text(explorer.free_ram(limit))} of RAM free." for limit in limits]
    batch = Slider(call.batch_size_argument, list(map(explorer.label, sizes)), sizes.index(call.batch_size))
    processes = Slider("num_proc", list(map(str, counts)), counts.index(call.processes))
    limit = Slider("memory limit", list(map(size_text, limits)), limits.index(explorer.present_limit))
    sentence, code, by_limit = answers[batch.start][processes.start]
    return panel(
        [batch, processes, limit],
        OPENINGS,
        {"answers": answers, "free": free},
        _LOOK_UP,
        at_start=(int(by_limit[limit.start]), free[limit.start]),
        below=f"<div>{slot(sentence)}</div>"
        + markup.code_block(slot(code), "These settings, for plain datasets"),
    )


def _answer(explorer: Explorer, batch_size: int, processes: int, limits: list[int]) -> tuple[str, str, str]:
    """Returns the sentence, the code, and a digit for the verdict under each limit."""
    scenario = explorer.scenario(batch_size, processes)
    digits = "".join(str(list(OPENINGS).index(explorer.verdict(scenario, limit))) for limit in limits)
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
