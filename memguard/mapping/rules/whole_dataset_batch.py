"""Every row is in one batch.

With `batch_size=None`, or one above the row count, a small trial passes and the full run dies.

Fix: a smaller `batch_size`. The result changes only if a row's output depends on its batch.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.core.units import size_text
from memguard.mapping.rules._evidence import Evidence


def check(evidence: Evidence) -> Advice | None:
    call, costs, size = evidence.call, evidence.costs, evidence.light_batch_size
    if costs is None or not evidence.is_one_batch:
        return None
    excess = costs.ram(call.batch_size) - costs.ram(size)
    if not evidence.matters(excess):
        return None
    return Advice(
        f"{size_text(costs.ram(call.batch_size))} goes to one batch: batch_size={call.arguments['batch_size']} puts "
        f"all {call.batch_size:,} rows in it. Batches of {size:,} need {size_text(costs.ram(size))}.",
        "Use a smaller batch_size.",
        evidence.ram_share(excess),
        evidence.smaller(),
    )
