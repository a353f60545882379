"""The report as plain text."""

from __future__ import annotations

from memguard.reporting.assess import Assessment
from memguard.units import duration_text, size_text

_LARGEST_PARTS = 3  # of the RAM, as many as fit on a line


def report_text(found: Assessment) -> str:
    lines, written = [found.headline], found.as_written
    if written.seconds and written.disk:
        largest = sorted(written.breakdown.items(), key=lambda item: -item[1])[:_LARGEST_PARTS]
        lines.append(
            f"  It would take {duration_text(written.seconds.expected)} and {size_text(written.disk.expected)} "
            f"of disk. RAM: {', '.join(f'{name} {size_text(size)}' for name, size in largest) or 'next to none'}."
        )
    for finding in found.findings:
        lines.append(f"  {finding.rule}: {finding.message}")
        lines.append("    Fix: " + finding.fix.replace("\n", "\n      "))
    lines.append(found.outlook)
    lines += [f"Changed: {change}" for change in found.changes]
    return "\n".join([*lines, *found.notes])
