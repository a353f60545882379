"""One write is too large for Arrow's 32-bit offsets.

A column holds at most 2 GB of text, or 2 billion list items, in one write, however much RAM there is.

Fix: fewer rows in each write.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.mapping.rules._evidence import FAILURE, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, costs = evidence.call, evidence.costs
    if costs is None or not costs.overflows(call.batch_size):
        return None
    return Advice(
        f"One write of {call.batch_size:,} rows would hold {costs.largest_offset(call.batch_size):,.0f} bytes or list "
        "items in a column; Arrow allows 2,147,483,647.",
        f"Use a smaller {call.batch_size_argument}.",
        FAILURE,
        evidence.smaller(),
    )
