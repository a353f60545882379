"""The report as plain text."""

from __future__ import annotations

from collections.abc import Sequence

from memguard.core.units import MB, duration_text, size_text
from memguard.mapping.summary.assess import Assessment
from memguard.report.card import advice_text
from memguard.report.parts import Line, SkippedRow

_LARGEST_PARTS = 3  # of the RAM, as many as fit on a line
_MOST_LINES, _SMALL_RAM = 4, 10 * MB
_MOST_SKIPPED = 5
_SLOW_SECONDS = 5  # a job that is quicker, and fits, has no cause to look for


def report_text(found: Assessment) -> str:
    lines, written = [found.headline], found.as_written
    if written.seconds and written.disk:
        largest = sorted(written.breakdown.items(), key=lambda item: -item[1])[:_LARGEST_PARTS]
        lines.append(
            f"  It would take {duration_text(written.seconds.expected)} and {size_text(written.disk.expected)} "
            f"of disk. RAM: {', '.join(f'{name} {size_text(size)}' for name, size in largest) or 'next to none'}."
        )
    if needs_a_cause(found):
        costly = [line for line in found.lines[1:_MOST_LINES] if line.ram > _SMALL_RAM or line.seconds > 1]
        lines += [f"  {_line_text(line)}" for line in (*found.lines[:1], *costly)]
    if found.awaits_proof:
        lines += [f"  {finding.rule}: {finding.message}" for finding in found.findings]
    else:
        lines += filter(None, [advice_text(found.findings, found.rewrite)])
    lines.append(found.plan_text)
    lines += [f"Changed: {change}" for change in found.changes]
    return "\n".join([*lines, *found.notes])


def needs_a_cause(found: Assessment) -> bool:
    seconds = found.as_written.seconds
    return found.verdict != "fits" or bool(seconds and seconds.expected > _SLOW_SECONDS)


def _line_text(line: Line) -> str:
    costs = [size_text(line.ram)] * bool(line.ram) + [duration_text(line.seconds)] * bool(line.seconds)
    return f"{' and '.join(costs) or 'Next to nothing'}: {f'line {line.line}, ' * bool(line.file)}{line.code}"


def skipped_lines(skipped: Sequence[SkippedRow]) -> list[str]:
    lines = []
    for each in skipped[:_MOST_SKIPPED]:
        split = "" if each.split is None else f", split {each.split!r}"
        source = (
            "" if each.source_row is None else f" (row {each.source_row:,} of the table behind it, .data)"
        )
        lines.append(
            f"Skipped row {each.row:,} of this call's input{split}{source}: {each.error}. It has {each.values}"
        )
    return lines + [f"… and {len(skipped) - _MOST_SKIPPED:,} more."] * (len(skipped) > _MOST_SKIPPED)
