"""The result is larger than the free disk.

Every map writes a full copy of the columns that it keeps, changed or not.

Fix: free the old copies, drop columns that are not needed, or write to another disk.
"""

from __future__ import annotations

from memguard.rules._evidence import FAILURE, Advice, Evidence
from memguard.units import size_text


def check(evidence: Evidence) -> Advice | None:
    disk, needed = evidence.machine.disk, evidence.tuned.disk
    if needed is None or needed.expected <= disk.free:
        return None
    return Advice(
        f"The result needs {size_text(needed.expected)} of disk; {size_text(disk.free)} is free under {disk.path}.",
        "# Free old results with %memguard clean, drop unneeded columns with remove_columns=,\n"
        "# or write to a larger disk with %%memguard --output DIR.",
        FAILURE,
    )
