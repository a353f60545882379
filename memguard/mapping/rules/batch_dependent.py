"""A row's values depend on the other rows of its batch.

Normalising over a batch does it, as does padding by hand before an extractor that normalises. The result then changes
with `batch_size` and `num_proc`. Packing is reported only where its batches do not fit.

Fix: compute each row from that row alone. The values change.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Fix
from memguard.mapping.call.compare import Dependence
from memguard.mapping.plan.schedule import Obstacle
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence
from memguard.mapping.rules._fixes import without_hand_padding

_PLACE_IN_BATCH = "overflow_to_sample_mapping"


def check(evidence: Evidence) -> Advice | None:
    profile, blocked = evidence.profile, evidence.schedule.obstacle is Obstacle.BATCH
    by_hand = evidence.padded_by_hand
    # Packing and overflowing tokens make new rows, which rightly follow their batch.
    makes_rows = any(
        set(returned.lengths.values()) - {returned.rows} for returned in profile.observed.returned
    )
    makes_rows = makes_rows or (evidence.costs is not None and not evidence.costs.keeps_rows)
    differing = [name for name in profile.dependent_columns if name != _PLACE_IN_BATCH and not makes_rows]
    shows = bool(differing or by_hand) and not profile.traits.state
    if profile.dependence is not Dependence.OTHER or not (shows or blocked):
        return None
    message = f"The same rows gave different values in {', '.join(map(repr, differing))} in one batch and one by one"
    if not differing:
        message = "The same rows gave other rows, or an error, when they were batched differently"
    fixes: tuple[Fix, ...] = ()
    if by_hand is not None:
        why = f": {evidence.where(by_hand)} gets clips padded by hand, and takes the filler for sound"
        words = "Delete your own padding."
        fixes = without_hand_padding(
            by_hand, "Each clip comes out as it would alone, unpadded.", padding="False", return_tensors=None
        )
    elif blocked and not shows:  # a smaller batch cures no difference in the values
        why, words = (
            f", and batches of {evidence.call.batch_size:,} do not fit",
            "Choose a batch_size that fits.",
        )
        fixes = evidence.smaller(evidence.schedule.batch_size)
    else:
        why = ", so the result changes with batch_size and num_proc"
        words = (
            "Compute statistics such as a mean once, over the whole dataset, and pass them in with fn_kwargs."
        )
    return Advice(
        f"{message}{why}.", words, WRONG_RESULT if shows else evidence.ram_share(evidence.ram), fixes
    )
