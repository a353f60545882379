"""Turn a trace into a range of bytes and a verdict, for a card or for the RAM."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from memguard.core.units import MB
from memguard.forecast.hollow.allocators import CudaAllocator, Malloc, Peaks, replay
from memguard.forecast.hollow.cards import Card
from memguard.forecast.hollow.trace import Trace

Events = Sequence[tuple[int, int]]

GPU_ERROR = 0.07  # the replay has been this far below a published figure for reserved memory
_LEAST_CONTEXT, _MOST_CONTEXT = 0.5, 2  # times the card's own
# Small objects land between the tensors, so a real heap has more holes than the replay's.
_RAM_ERROR, _RAM_ALLOWANCE = 0.3, 150 * MB


@dataclass(frozen=True)
class Need:
    low: float
    expected: float
    high: float
    room: int
    verdict: str  # "fits", "tight" or "too_big"
    peaks: Peaks


def doubt(trace: Trace) -> float:
    """Returns the share by which what was not checked widens the range."""
    return max(trace.notes.values(), default=0)


def on_card(events: Events, card: Card, widening: float = 0) -> Need:
    """The allocator gives its cache back before it fails, so the verdict comes from a replay within the card."""
    peaks = replay(events, CudaAllocator(card.memory - card.context))
    margin, most_context = 1 + GPU_ERROR + widening, _MOST_CONTEXT * card.context
    safe = (card.memory - most_context) / margin
    high = peaks.reserved * margin + most_context
    if peaks.overflows:
        verdict = "too_big"
    elif peaks.reserved > safe and (peaks.allocated > safe or replay(events, CudaAllocator(safe)).overflows):
        verdict = "tight"
    else:
        verdict, high = "fits", min(high, card.memory)
    low = peaks.allocated / margin + _LEAST_CONTEXT * card.context
    return Need(low, peaks.reserved + card.context, high, card.memory, verdict, peaks)


def in_ram(events: Events, trace: Trace, room: int, widening: float = 0) -> Need:
    peaks = replay(events, Malloc())
    expected = peaks.reserved + trace.real_ram
    # Weights that are only read can stay mapped from their file.
    mapped = 0 if trace.facts.trains else trace.facts.loaded_bytes
    low = max(peaks.allocated - mapped, 0) / (1 + widening) + trace.real_ram / 2
    high = (
        peaks.reserved * (1 + _RAM_ERROR + widening)
        + max(trace.real_ram, trace.real_ram_peak)
        + _RAM_ALLOWANCE
    )
    return Need(low, expected, high, room, verdict_of(expected, high, room), peaks)


def verdict_of(expected: float, high: float, room: int) -> str:
    if expected > room:
        return "too_big"
    return "tight" if high > room else "fits"
