"""Sliders for the batch, the length and the card. Each answer is scaled from a trace beforehand, so they need no kernel."""

from __future__ import annotations

import json
from html import escape
from typing import Any

import numpy as np

from memguard.core.units import size_text
from memguard.forecast.hollow import need
from memguard.forecast.hollow.trace import EVALUATION, MARK
from memguard.models.outcome import Outcome
from memguard.report import markup

OPENINGS = {"fits": "Fits", "tight": "Tight", "too_big": "Does not fit"}
_BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)
_LENGTHS = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_MOST_WASTE = 1.25  # reserved over allocated; near its limit, the allocator gives the rest back
# It sets text only. Its slots are those of `sliders_html`.
_ON_INPUT = (
    "const table = JSON.parse(this.dataset.table);"
    "const at = [...this.querySelectorAll('input')].map(input => +input.value);"
    "const [verdict, size] = table.answers[at[2]][at[0]][at[1]];"
    "const [mark, colour, opening] = table.verdicts[verdict];"
    "const slots = this.querySelectorAll('[data-slot]');"
    "[...at.map((index, slider) => table.labels[slider][index]), mark, opening + size + table.rooms[at[2]]]"
    ".forEach((text, index) => slots[index].textContent = text);"
    "slots[3].style.color = colour;"
)


class _Scaled:
    """The allocated bytes of one trace after each event, split by how they grow with the batch and the length."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome, log, self._facts = outcome, outcome.log, outcome.trace.facts
        steps, known, is_apart = np.zeros((len(log), 2, 3)), {}, False
        for position, (block, size) in enumerate(log.events()):
            if block == MARK:  # a Trainer's evaluation has a batch size of its own
                is_apart = self._facts.trains and outcome.trace.marks[size].phase == EVALUATION
            elif block >= 0 and size:
                by_length = log.is_of_the_input(block) * (
                    1 + (self._facts.holds_scores and block in log.squares)
                )
                known[block] = (int(log.grows_with_the_batch(block) and not is_apart), by_length), size
                steps[position][known[block][0]] = size
            elif block >= 0:
                steps[position][known[block][0]] = -known[block][1]
        self._held = steps.cumsum(0).reshape(-1, 6)

    def answer(self, rows: int | None, length: int | None) -> tuple[str, float]:
        outcome, facts, found = self._outcome, self._facts, self._outcome.binding
        assert found is not None
        if (rows, length) == (facts.batch_size, facts.length):
            return found.verdict, found.expected
        wider, longer = (rows or 1) / (facts.batch_size or 1), (length or 1) / (facts.length or 1)
        # The cache of a generation holds the new tokens too.
        longer = max(longer, ((length or 1) + facts.new_tokens) / ((facts.length or 1) + facts.new_tokens))
        allocated = (self._held @ np.outer((1, wider), (1, longer, longer**2)).ravel()).max(initial=0)
        reserved = allocated * min(found.peaks.reserved / max(found.peaks.allocated, 1), _MOST_WASTE)
        beside = found.expected - found.peaks.reserved
        high = reserved * (1 + need.GPU_ERROR + need.doubt(outcome.trace)) + 2 * beside
        return (
            "too_big" if reserved + beside > found.room else "tight" if high > found.room else "fits",
            reserved + beside,
        )

    def on(self, outcome: Outcome) -> _Scaled:
        """Returns the same for another card's replay of this trace."""
        other = object.__new__(_Scaled)
        vars(other).update(vars(self), _outcome=outcome)
        return other


def _can_scale(other: Outcome, written: Outcome) -> bool:
    """A card that would take another path needs a trace of its own."""
    generations = {each.card.is_ampere_or_later for each in (other, written) if each.card}
    is_borrowed = (
        other.trace is written.trace and len(generations) > 1 and other.trace.facts.depends_on_generation
    )
    return other.is_gpu_binding and not is_borrowed


def _choices(usual: tuple[int, ...], most: int, own: int | None, *others: int | None) -> list[Any]:
    return (
        [None]
        if own is None
        else sorted({own, *(size for size in usual if size <= most), *filter(None, others)})
    )


def sliders_html(written: Outcome, on_cards: list[Outcome], largest_batch: int | None, most_rows: int) -> str:
    facts = written.trace.facts
    sizes = _choices(_BATCHES, most_rows, facts.batch_size, largest_batch)
    lengths = _choices(_LENGTHS, facts.longest_allowed or max(_LENGTHS), facts.length)
    others = [each for each in on_cards if each.card != written.card and _can_scale(each, written)]
    places = sorted([written, *others], key=lambda each: each.binding.room if each.binding else 0)
    names = [each.card.name if each.card and each.is_gpu_binding else "RAM" for each in places]
    by_trace: dict[int, _Scaled] = {}
    answers = []
    for place in places:
        if id(place.log) not in by_trace:
            by_trace[id(place.log)] = _Scaled(place)
        scaled = by_trace[id(place.log)].on(place)
        table = [[scaled.answer(rows, length) for length in lengths] for rows in sizes]
        if place is written and largest_batch:  # which a trace has shown, and no estimate may contradict
            column = lengths.index(facts.length)
            for rows, row in zip(sizes, table):
                verdict, size = row[column]
                row[column] = "fits" if rows <= largest_batch else verdict.replace("fits", "tight"), size
        answers.append(
            [[(list(OPENINGS).index(verdict), size_text(size)) for verdict, size in row] for row in table]
        )
    labels = [[f"{each:,}" if each else "as it is" for each in values] for values in (sizes, lengths)] + [
        names
    ]
    rooms = [f" of {size_text(each.binding.room if each.binding else 0)}." for each in places]
    verdicts = [(*markup.VERDICTS[name], f"{opening}: about ") for name, opening in OPENINGS.items()]
    start = [
        sizes.index(facts.batch_size),
        lengths.index(facts.length),
        [id(each) for each in places].index(id(written)),
    ]
    verdict_number, size_words = answers[start[2]][start[0]][start[1]]
    mark, colour, opening = verdicts[verdict_number]
    sentence = f"{markup.slot(mark, f'color:{colour}')} {markup.slot(opening + size_words + rooms[start[2]])}"
    parts = [
        markup.line("Try other settings", markup.STRONG),
        *map(markup.slider, ("batch", "length", "card"), labels, start),
        f'<div style="margin:6px 0 3px;{markup.STRONG}">{sentence}</div>',
        markup.line(
            "These are scaled from the trace. Run the preflight on the settings that you choose.",
            markup.QUIET,
        ),
    ]
    data = json.dumps(
        {"answers": answers, "verdicts": verdicts, "labels": labels, "rooms": rooms}, separators=(",", ":")
    )
    data = escape(data, quote=False).replace("'", "&#x27;")
    return f'<div class="memguard-sliders" data-table=\'{data}\' oninput="{escape(_ON_INPUT)}">{"".join(parts)}</div>'
