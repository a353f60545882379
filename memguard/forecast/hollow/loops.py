"""End a loop once its memory is steady, and write the events of its remaining turns by extrapolation.

A *cycle* is the shortest run of turns that repeats: one turn, or with gradient accumulation all the turns up to the
optimizer's step.
"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from memguard.core.units import MB, size_text
from memguard.forecast.hollow.allocators import ROUNDING, rounded
from memguard.forecast.hollow.trace import Kind, Log, Trace

_CYCLES_WHEN_STEADY = 2  # the optimizer's state exists only from the second
_CYCLES_WHEN_GROWING = 4  # the first is unlike the rest, and three more show a line or a parabola
_MOST_MICRO_BATCHES = 64
_NEGLIGIBLE = 4 * MB  # of growth over the whole loop
_MOST_EVENTS = 60_000  # written for one loop; beyond that, one cycle stands for several
_SMALL = MB  # a block that neither grows nor reaches this matters only in the last cycle
_CLEARLY_HEAVIER = 1.2
UNBOUNDED = 1.0  # by which the range widens for what may be of any size


class Call(NamedTuple):
    """This is one call of a model by the user's code."""

    model: int
    size: int  # of its inputs, in elements
    is_hollow: bool  # whether any input is


@dataclass
class Activity:
    """This counts what the models have done so far."""

    trace: Trace
    calls: list[Call] = field(default_factory=list)
    backward_passes: int = 0
    updates: int = 0
    batches: int = 0  # that data loaders have given
    has_cut_a_loop: bool = False  # so what that loop gathers has fewer items than the code expects


class _Boundary(NamedTuple):
    turns: int
    calls: int
    backward_passes: int
    updates: int
    positions: tuple[int, int]  # in the logs of the GPU and the host
    held: int


class Loop:
    def __init__(self, activity: Activity, total: int | None, *, is_fed_back: bool = False) -> None:
        """`is_fed_back` says that each turn's input is the last one's and a little more."""
        self._activity, self.total, self._is_fed_back = activity, total, is_fed_back
        self._logs = (activity.trace.gpu, activity.trace.host)
        self.turns = 0
        self._boundaries = [self._now()]
        self._awaits_update = True

    def _now(self) -> _Boundary:
        seen, (gpu, host) = self._activity, self._logs
        counts = (len(seen.calls), seen.backward_passes, seen.updates)
        return _Boundary(self.turns, *counts, (len(gpu), len(host)), gpu.held + host.held)

    @property
    def has_run_a_model(self) -> bool:
        return self._has_worked_since(self._boundaries[0])

    def _has_worked_since(self, boundary: _Boundary) -> bool:
        seen = self._activity
        return len(seen.calls) != boundary.calls or seen.backward_passes != boundary.backward_passes

    def is_steady_after_a_turn(self) -> bool:
        self.turns += 1
        last, seen = self._boundaries[-1], self._activity
        if not self._has_worked_since(last):
            return False
        is_accumulating = seen.backward_passes > last.backward_passes and seen.updates == last.updates
        if self._awaits_update and is_accumulating:
            if self.turns - last.turns < _MOST_MICRO_BATCHES:
                return False
            self._awaits_update = False
            note = f"No optimizer stepped in {_MOST_MICRO_BATCHES} backward passes, so none is counted."
            seen.trace.notes[note] = UNBOUNDED
        self._boundaries.append(self._now())
        cycles = len(self._boundaries) - 1
        if cycles < _CYCLES_WHEN_STEADY or (self.total is not None and self.turns >= self.total):
            return False
        earlier, later = ({call.model for call in calls} for calls in self._calls(2))
        # A loop over layers, or over several models, does something new on each turn.
        return earlier == later and (cycles >= _CYCLES_WHEN_GROWING or not self._changes())

    def _calls(self, cycles: int) -> list[list[Call]]:
        return [self._activity.calls[a.calls : b.calls] for a, b in pairwise(self._boundaries[-cycles - 1 :])]

    def input_sizes(self, cycles: int = _CYCLES_WHEN_GROWING) -> list[int]:
        return [max((call.size for call in calls), default=0) for calls in self._calls(cycles)]

    @property
    def grows(self) -> bool:
        if len(self._boundaries) <= _CYCLES_WHEN_STEADY:
            return False
        before, last = self._boundaries[-2:]
        if not self.total:
            return last.held > before.held
        cycles_left = (self.total - self.turns) / (last.turns - before.turns)
        return (last.held - before.held) * cycles_left >= _NEGLIGIBLE

    def working_memory(self) -> list[int]:
        """Returns what the latest cycle took on each device for a while, beyond what it kept."""
        before, last = self._boundaries[-2:]
        spans = zip(self._logs, before.positions, last.positions)
        return [rise(log, start, stop) - max(last.held - before.held, 0) for log, start, stop in spans]

    def _changes(self) -> bool:
        return self.grows or self._is_fed_back or len(set(self.input_sizes(2))) > 1

    @property
    def is_fed_back(self) -> bool:
        steps = {later - earlier for earlier, later in pairwise(self.input_sizes(3))}
        is_hollow = any(call.is_hollow for call in self._calls(1)[0])
        return self._is_fed_back or (is_hollow and len(steps) == 1 and min(steps) > 0)

    @property
    def keeps_memory(self) -> bool:
        return all(
            later.held > earlier.held for earlier, later in pairwise(self._boundaries[-_CYCLES_WHEN_GROWING:])
        )

    def _heaviness(self, usual_input: float) -> float:
        """Returns how much larger a usual turn's input is than those of the turns that are carried out."""
        cycles = self._calls(_CYCLES_WHEN_GROWING - 1)
        is_one_turn = self._boundaries[-1].turns - self._boundaries[-2].turns == 1
        traced = [calls[0].size for calls in cycles if calls]
        if not (usual_input and is_one_turn and any(traced)):
            return 1.0
        heaviness = usual_input / statistics.mean(traced)
        if len(set(traced)) == 1 and heaviness > _CLEARLY_HEAVIER and self.grows:
            note = "A loop's later batches are larger than its first, and may each keep more than is counted."
            self._activity.trace.notes[note] = UNBOUNDED
        return heaviness

    def carry_to_the_end(self, turns_left: int | None, usual_input: float = 0) -> None:
        """`usual_input` is the mean size of the inputs of the turns that are left, where that is known."""
        self._activity.has_cut_a_loop = True
        if len(self._boundaries) <= _CYCLES_WHEN_GROWING:
            return
        boundaries = self._boundaries[-_CYCLES_WHEN_GROWING:]
        before, last = boundaries[-2:]
        turns = last.turns - before.turns
        if turns_left is None:
            if self.keeps_memory:
                growth = size_text((last.held - before.held) / turns)
                note = f"A loop of unknown length keeps {growth} more on each turn, and only {self.turns} are counted."
                self._activity.trace.notes[note] = UNBOUNDED
            return
        sizes_tell = self.is_fed_back or len(set(self.input_sizes(3))) == 1
        inputs = _Inputs(sizes_tell, self.is_fed_back, self._heaviness(usual_input))
        for device, log in enumerate(self._logs):
            edges = [boundary.positions[device] for boundary in boundaries]
            _extrapolate(log, edges, -(-turns_left // turns), inputs)


class _Inputs(NamedTuple):
    """This says how the inputs of the turns to come follow from those that were traced."""

    sizes_tell: bool  # a block that has grown steadily will go on so
    bends: bool  # it may grow with the square of the turns
    heaviness: float  # their mean size, over that of the traced ones


class _Growth(NamedTuple):
    """This says how the block that is allocated at one place in each cycle grows."""

    size: int
    step: int
    bend: int
    is_kept: bool

    def after(self, cycles: int) -> int:
        return self.size + cycles * self.step + self.bend * cycles * (cycles + 1) // 2


def _growth(log: Log, blocks: Sequence[tuple[int, int]], inputs: _Inputs) -> _Growth:
    """Where batches differ, a block's size says more about its batch than about the turns to come."""
    (_, first), (_, second), (number, third) = blocks
    is_kept = all(block in log.live for block, _ in blocks)
    early, late = second - first, third - second
    if early > 0 and late > 0:
        if inputs.sizes_tell and (late == early or (inputs.bends and late > early)):
            return _Growth(third, late, late - early, is_kept)
        if number in log.joined and not is_kept:
            return _Growth(third, (early + late) // 2, 0, is_kept)
    if not is_kept:
        return _Growth(third, 0, 0, is_kept)
    follows_its_batch = bool(early or late)
    mean = (first + second + third) / 3
    return _Growth(int(mean * inputs.heaviness if follows_its_batch else mean), 0, 0, is_kept)


def _extrapolate(log: Log, edges: list[int], left: int, inputs: _Inputs) -> None:
    cycles = [list(log.events(start, stop)) for start, stop in pairwise(edges)]
    made = [[(block, size) for block, size in events if block >= 0 and size] for events in cycles]
    if left <= 0 or not made[-1]:
        return
    if len({len(blocks) for blocks in made}) > 1:
        _keep_the_remainder(log, made, left, rise(log, *edges[-2:]))
        return
    growths = [_growth(log, blocks, inputs) for blocks in zip(*made)]
    if not any(growth.step or growth.is_kept for growth in growths):
        return
    earlier, places = ({block: place for place, (block, _) in enumerate(blocks)} for blocks in made[-2:])
    large = {place for place, each in enumerate(growths) if each.step or each.is_kept or each.size >= _SMALL}
    brief = [
        event for event in cycles[-1] if event[0] < 0 or places.get(event[0], earlier.get(event[0])) in large
    ]
    count = max(min(left, _MOST_EVENTS // len(brief)), 1)
    originals = {place: block for block, place in places.items() if block in log.live}
    held = dict(originals)  # the survivors of the latest cycle
    for before, cycle in pairwise(left * index // count for index in range(count + 1)):
        fresh: dict[int, int] = {}
        for block, value in cycles[-1] if cycle == left else brief:
            if block < 0:
                log.add(block, value)
            elif value and (growth := growths[places[block]]).is_kept:
                size = rounded(growth.after(cycle), ROUNDING) * (cycle - before)
                log.kept.add(more := log.allocate(size, log.kinds[block]))
                log.followers.setdefault(block, []).append(more)
            elif value:
                fresh[places[block]] = log.allocate(growths[places[block]].after(cycle), log.kinds[block])
            elif block in places:
                log.release(fresh.pop(places[block]))
            elif block in earlier and earlier[block] in held:
                log.release(held.pop(earlier[block]))
        for place, block in fresh.items():
            if place in held:
                log.release(held[place])
            held[place] = block
    for place, block in held.items():
        if place not in originals:
            log.release(block)
        elif block != originals[place]:
            log.followers.setdefault(originals[place], []).append(block)


def _keep_the_remainder(log: Log, made: list[list[tuple[int, int]]], left: int, working: int) -> None:
    """Cycles that differ in their steps cannot be matched block by block, but what each leaves behind can be summed."""
    kept = [[(size, block) for block, size in blocks if block in log.live] for blocks in made]
    if growth := min(sum(size for size, _ in blocks) for blocks in kept):
        largest = max(kept[-1])[1]
        log.followers.setdefault(largest, []).append(log.allocate(growth * left, log.kinds[largest]))
        log.borrow(working, kind=Kind.ACTIVATIONS)


def rise(log: Log, start: int, stop: int) -> int:
    """Returns the most that the blocks of a stretch of the log hold at once."""
    sizes: dict[int, int] = {}
    held = most = 0
    for block, size in log.events(start, stop):
        if block >= 0:
            held += size or -sizes.get(block, 0)
            sizes[block], most = size, max(most, held)
    return most
