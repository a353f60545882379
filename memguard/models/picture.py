"""Draw the memory through the step in which it peaks, as layers."""

from __future__ import annotations

import base64
from html import escape

from memguard.core.units import size_text
from memguard.forecast.hollow.allocators import CudaAllocator, Malloc
from memguard.forecast.hollow.trace import EMPTY_CACHE, MARK, Kind
from memguard.models.outcome import Outcome
from memguard.report import markup

WASTE = "allocator's waste"
_LAYERS = {
    "weights": markup.BLUE,
    "gradients": "#9a6fdc",
    "optimizer": markup.GREEN,
    "activations": markup.AMBER,
    "logits": "#e06c9f",
    "other": "#3aa8a8",
    WASTE: markup.GREY,
}
_WIDTH, _HEIGHT, _COLUMNS = 560, 150, 140
_TOP, _BOTTOM = 14, 16  # margins, for the labels
_LETTER = 5.5  # the width of one, in a label


def split_at_peak(outcome: Outcome) -> dict[str, int]:
    """Returns the bytes of each layer, which sum to what the allocator holds."""
    assert outcome.binding is not None
    split = {kind.name.lower(): size for kind, size in outcome.at_peak.items()}
    return {**split, WASTE: max(outcome.binding.peaks.reserved - sum(split.values()), 0)}


def _samples(outcome: Outcome) -> list[tuple[str, list[int]]]:
    """Returns the phase and the layers after each event of the step."""
    card, log, step = outcome.card, outcome.log, outcome.peak.step
    allocator = CudaAllocator(card.memory - card.context) if outcome.is_gpu_binding and card else Malloc()
    held, sizes, mark, samples = [0] * len(Kind), {}, None, []
    for block, size in log.events():
        if block == MARK:
            mark = outcome.trace.marks[size]
        elif block == EMPTY_CACHE:
            allocator.empty_cache()
        elif block >= 0:
            if size:
                allocator.allocate(block, size)
                sizes[block] = size
            else:
                allocator.free(block)
            held[log.kinds[block]] += size or -sizes.pop(block)
            if mark is not None and mark.step == step:
                samples.append((mark.phase, [*held, max(allocator.reserved - sum(held), 0)]))
    return samples


def _columns(samples: list[tuple[str, list[int]]]) -> list[tuple[str, list[int]]]:
    """Each column shows its fullest moment, so that the peak is in the picture."""
    edges = [len(samples) * index // _COLUMNS for index in range(_COLUMNS)]
    spans = (samples[start : max(stop, start + 1)] for start, stop in zip(edges, [*edges[1:], len(samples)]))
    return [max(span, key=lambda sample: sum(sample[1][:-1])) for span in spans]


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    style = f'font-family="sans-serif" font-size="11" fill="#8b949e" text-anchor="{anchor}"'
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def picture_html(outcome: Outcome) -> str:
    if outcome.binding is None or not (samples := _samples(outcome)):
        return ""
    columns, width = _columns(samples), _WIDTH / _COLUMNS
    highest, room = max(sum(layers) for _, layers in columns), outcome.binding.room
    shows_room = 0 < room < markup.FAR_LIMIT * highest
    scale = (_HEIGHT - _TOP - _BOTTOM) / max(highest, room if shows_room else 1)
    floor, shapes = _HEIGHT - _BOTTOM, []
    for depth, colour in enumerate(_LAYERS.values()):
        edges = []
        for count in (depth + 1, depth):
            heights = [floor - scale * sum(layers[:count]) for _, layers in columns]
            edges.append(
                [f"{(at + side) * width:.0f},{y:.1f}" for at, y in enumerate(heights) for side in (0, 1)]
            )
        opacity = 0.35 if colour == markup.GREY else 0.9
        shapes.append(
            f'<polygon points="{" ".join(edges[0] + edges[1][::-1])}" fill="{colour}" opacity="{opacity}"/>'
        )
    starts = [at for at, (phase, _) in enumerate(columns) if at == 0 or phase != columns[at - 1][0]]
    for start, stop in zip(starts, [*starts[1:], _COLUMNS]):
        label = columns[start][0].removeprefix("the ")
        shapes.append(f'<path d="M{start * width:.0f},{floor}v5" stroke="#8b949e"/>')
        if len(label) * _LETTER < (stop - start) * width:
            shapes.append(_text(start * width + 3, _HEIGHT - 3, label))
    level = room if shows_room else highest
    if shows_room:
        shapes.append(
            f'<path d="M0,{floor - scale * room:.0f}H{_WIDTH}" stroke="{markup.RED}" stroke-dasharray="5 3"/>'
        )
    top_label = f"{size_text(level)} free, at the dashed line" if shows_room else size_text(level)
    shapes.append(_text(0, _TOP - 4, top_label))
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(shapes)}</svg>'
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    legend = " ".join(
        f'<span style="white-space:nowrap;margin-right:10px"><span style="color:{_LAYERS[name]}">■</span> '
        f"{escape(name)} {size_text(size)}</span>"
        for name, size in split_at_peak(outcome).items()
        if size
    )
    return markup.section(f"{markup.image(source, 'Memory through the step', _WIDTH)}<div>{legend}</div>")
