"""A per-row map holds too many results before it writes them.

`writer_batch_size` counts rows, and a write peaks at about three times their size: 3 GB for 1,000 rows of 1 MB.

Fix: a smaller `writer_batch_size`. Types come from the first write, so add `features=` if early rows hold only None.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.core.units import size_text
from memguard.mapping.plan.costs import WRITER_BUFFER
from memguard.mapping.rules._evidence import Evidence

_MOST_INFLATED = 100  # Python's objects against Arrow's bytes; more is the noise of a probe on very few rows


def check(evidence: Evidence) -> Advice | None:
    call, costs, size = evidence.call, evidence.costs, evidence.written.breakdown.get(WRITER_BUFFER, 0)
    if costs is None or call.batch_size_argument != "writer_batch_size" or not evidence.matters(size):
        return None
    if size > _MOST_INFLATED * call.batch_size * costs.output_per_row(call.batch_size):
        return None
    return Advice(
        f"{size_text(size)} goes to results that wait to be written: {call.batch_size:,} rows of "
        f"{size_text(costs.output_per_row(call.batch_size))} each, and the copies made to write them.",
        "Use a smaller writer_batch_size.",
        evidence.ram_share(size),
        evidence.smaller(),
    )
