"""Work out what a preflight's sliders show, by scaling its trace to other batches, lengths and cards."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.core.units import size_text
from memguard.forecast.hollow import need
from memguard.forecast.hollow.trace import EVALUATION, MARK, Log
from memguard.models.outcome import Outcome
from memguard.report import markup
from memguard.report.sliders import Slider, panel

OPENINGS = {"fits": "Fits", "tight": "Tight", "too_big": "Does not fit"}
_BATCHES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)
_LENGTHS = (64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_MOST_WASTE = 1.25  # reserved over allocated; near its limit, the allocator gives the rest back
_LOOK_UP = "(([verdict, size]) => [verdict, size + table.rooms[at[2]]])(table.answers[at[2]][at[0]][at[1]])"
_SCALED = "These are scaled from the trace. Run the preflight on the settings that you choose."


def sliders_html(written: Outcome, on_cards: list[Outcome], largest_batch: int | None, most_rows: int) -> str:
    facts = written.trace.facts
    sizes = _choices(_BATCHES, most_rows, facts.batch_size, largest_batch)
    lengths = _choices(_LENGTHS, facts.longest_allowed or max(_LENGTHS), facts.length)
    others = [each for each in on_cards if each.card != written.card and _can_scale(each, written)]
    places = sorted([written, *others], key=_room)
    names = [each.card.name if each.card and each.is_gpu_binding else "RAM" for each in places]
    batch = Slider("batch", _labels(sizes), sizes.index(facts.batch_size))
    length = Slider("length", _labels(lengths), lengths.index(facts.length))
    card = Slider("card", names, next(index for index, each in enumerate(places) if each is written))
    by_log: dict[Log, Any] = {}  # most cards share one trace
    answers = []
    for place in places:
        if place.log not in by_log:
            by_log[place.log] = _held_by_growth(place)
        table = [[_answer(place, by_log[place.log], rows, tokens) for tokens in lengths] for rows in sizes]
        if place is written and largest_batch:  # which a trace has shown, and no estimate may contradict
            for rows, row in zip(sizes, table):
                verdict, size = row[length.start]
                row[length.start] = (
                    "fits" if rows <= largest_batch else verdict.replace("fits", "tight"),
                    size,
                )
        answers.append(
            [[(list(OPENINGS).index(verdict), size_text(size)) for verdict, size in row] for row in table]
        )
    rooms = [f" of {size_text(_room(each))}." for each in places]
    first_verdict, first_size = answers[card.start][batch.start][length.start]
    return panel(
        [batch, length, card],
        {verdict: f"{opening}: about " for verdict, opening in OPENINGS.items()},
        {"answers": answers, "rooms": rooms},
        _LOOK_UP,
        at_start=(first_verdict, first_size + rooms[card.start]),
        below=markup.line(_SCALED, markup.QUIET),
    )


def _choices(usual: tuple[int, ...], most: int, own: int | None, *others: int | None) -> list[Any]:
    if own is None:
        return [None]
    return sorted({own, *(size for size in usual if size <= most), *filter(None, others)})


def _labels(values: list[Any]) -> list[str]:
    return [f"{each:,}" if each else "as it is" for each in values]


def _room(outcome: Outcome) -> int:
    return outcome.binding.room if outcome.binding else 0


def _can_scale(other: Outcome, written: Outcome) -> bool:
    """A card that would take another path needs a trace of its own."""
    architectures = {each.card.is_ampere_or_later for each in (other, written) if each.card}
    is_borrowed = (
        other.trace is written.trace and len(architectures) > 1 and other.trace.facts.depends_on_architecture
    )
    return other.is_gpu_binding and not is_borrowed


def _held_by_growth(outcome: Outcome) -> Any:
    """Returns the allocated bytes after each event, split by the powers of the batch and the length that they grow by."""
    log, facts = outcome.log, outcome.trace.facts
    changes, blocks, has_its_own_batch = np.zeros((len(log), 2, 3)), {}, False
    for position, (block, size) in enumerate(log.events()):
        if block == MARK:  # a Trainer's evaluation has a batch size of its own
            has_its_own_batch = facts.trains and outcome.trace.marks[size].phase == EVALUATION
        elif block >= 0 and size:
            by_batch = 1 if log.grows_with_the_batch(block) and not has_its_own_batch else 0
            by_length = 0
            if log.is_of_the_input(block):
                by_length = 2 if facts.holds_scores and block in log.squares else 1
            blocks[block] = by_batch, by_length, size
            changes[position, by_batch, by_length] = size
        elif block >= 0:
            by_batch, by_length, freed = blocks[block]
            changes[position, by_batch, by_length] = -freed
    return changes.cumsum(0).reshape(-1, 6)


def _answer(outcome: Outcome, held: Any, rows: int | None, length: int | None) -> tuple[str, float]:
    facts, found = outcome.trace.facts, outcome.binding
    assert found is not None
    if (rows, length) == (facts.batch_size, facts.length):
        return found.verdict, found.expected
    wider, longer = (rows or 1) / (facts.batch_size or 1), (length or 1) / (facts.length or 1)
    # The cache of a generation holds the new tokens too.
    longer = max(longer, ((length or 1) + facts.new_tokens) / ((facts.length or 1) + facts.new_tokens))
    allocated = (held @ np.outer((1, wider), (1, longer, longer**2)).ravel()).max(initial=0)
    reserved = allocated * min(found.peaks.reserved / max(found.peaks.allocated, 1), _MOST_WASTE)
    beside = found.expected - found.peaks.reserved
    high = reserved * (1 + need.GPU_ERROR + need.doubt(outcome.trace)) + 2 * beside
    return need.verdict_of(reserved + beside, high, found.room), reserved + beside
