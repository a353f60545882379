"""Carry the costs of lines, as traced on a few rows, out to the call as written."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.costs import WRITER_BUFFER, Costs
from memguard.mapping.profile.measurements import Profile
from memguard.report.report import DECODING, WRITING, Forecast, Line

_WORTH_NAMING = 0.02  # of the time, or of the costliest line's memory
_NOISE = 300_000  # bytes; the allocator's own steps
_CLEARLY_MORE = 1.4  # on several rows than on one
_FEWEST_FOR_A_SLOPE = 6  # traced rows
_MOST_LINES = 12


def costliest_lines(
    call: MapCall, profile: Profile, costs: Costs | None, written: Forecast
) -> tuple[Line, ...]:
    """Returns the lines that matter, in the order of the larger of their shares of the RAM and of the time."""
    if costs is None or written.seconds is None or not profile.lines:
        return profile.lines
    grows = call.batch_size_argument == "batch_size"
    growth = max(costs.ram(call.batch_size) / max(costs.ram(profile.traced), _NOISE), 1) if grows else 1
    growth = min(growth, max(call.batch_size / profile.traced, 1) ** 2)
    shares = _shares_of_time(_timed_for_a_batch(call, profile), costs)
    lines, alone = [], {(line.file, line.line, line.code): line.ram for line in profile.lines_alone}
    for line, share_of_time in zip(profile.lines, shares):
        ram: float = line.ram if line.ram > _NOISE else 0
        on_one_row = alone.get((line.file, line.line, line.code), 0)
        if grows and ram > _CLEARLY_MORE * on_one_row:
            # On a few rows a probe's fixed costs hide the whole's growth, but not this line's own.
            per_row = (ram - on_one_row) / (profile.traced - 1) if alone else 0
            ram = max(ram * growth, on_one_row + per_row * (call.batch_size - 1))
        if line.code == WRITING and not line.file:  # on a few rows, its peak is mostly fixed
            ram = costs.breakdown(call.batch_size)[WRITER_BUFFER]
        seconds = written.seconds.expected * share_of_time
        lines.append(replace(line, ram=round(min(ram, costs.ram(call.batch_size))), seconds=seconds))
    most_ram, all_seconds = max(1, *(line.ram for line in lines)), written.seconds.expected or 1

    def share(line: Line) -> float:
        return max(line.ram / most_ram, line.seconds / all_seconds)

    named = [line for line in lines if share(line) > _WORTH_NAMING or line.code in (DECODING, WRITING)]
    return tuple(sorted(named, key=share, reverse=True)[:_MOST_LINES])


def _timed_for_a_batch(call: MapCall, profile: Profile) -> Sequence[Line]:
    """Carries each line's time out to a whole batch, so that what runs once a batch is not charged to every row."""
    if not call.batched or not profile.lines_alone or profile.traced < _FEWEST_FOR_A_SLOPE:
        return profile.lines
    alone = {(line.file, line.line, line.code): line.seconds for line in profile.lines_alone}
    times = max((call.batch_size - 1) / (profile.traced - 1), 1)

    def carried_out(line: Line) -> Line:
        first = min(alone.get((line.file, line.line, line.code), 0), line.seconds)
        return replace(line, seconds=first + (line.seconds - first) * times)

    return list(map(carried_out, profile.lines))


def _shares_of_time(lines: Sequence[Line], costs: Costs) -> list[float]:
    """Returns each line's share of the time.

    On a few traced rows, writing is mostly the opening of a file. It gets no more than the timed samples left it.
    """
    is_writing = [line.code == WRITING and not line.file for line in lines]
    writing = sum(line.seconds for line, writes in zip(lines, is_writing) if writes)
    others = sum(line.seconds for line in lines) - writing
    share = min(writing / (writing + others or 1), 1 - costs.function_share)
    return [
        share if writes else (1 - share) * line.seconds / (others or 1)
        for line, writes in zip(lines, is_writing)
    ]
