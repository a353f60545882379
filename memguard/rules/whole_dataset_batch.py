"""Every row is in one batch.

`batch_size=None`, or a size above the row count, makes memory grow with the dataset. A trial on a
thousand rows passes, and the full run dies.

Fix: a smaller `batch_size`. It changes the result only if a row's output depends on its batch.
"""

from __future__ import annotations

from memguard.rules._evidence import Advice, Evidence
from memguard.units import size_text


def check(evidence: Evidence) -> Advice | None:
    call, costs, size = evidence.call, evidence.costs, evidence.schedule.light_window
    if costs is None or not call.batched or call.window < max(len(split.shards[0]) for split in call.splits):
        return None
    excess = costs.ram(call.window) - costs.ram(size)
    if "batch_size" not in call.named or call.auto_batch or not evidence.matters(excess):
        return None
    return Advice(
        f"{size_text(costs.ram(call.window))} goes to one batch: batch_size={call.arguments['batch_size']} puts "
        f"all {call.window:,} rows in it. Batches of {size:,} need {size_text(costs.ram(size))}.",
        evidence.rewritten(batch_size=size),
        evidence.ram_share(excess),
    )
