"""A row's values depend on the other rows of its batch.

Normalising over a batch does it, and so does padding by hand before an extractor that normalises. The
result then changes with `batch_size` and `num_proc`. Packing, which makes new rows, is reported only
where its batches do not fit.

Fix: compute each row from that row alone. The values change.
"""

from __future__ import annotations

from memguard.records.profile import Dependence
from memguard.records.schedule import Obstacle
from memguard.rules._evidence import WITHOUT_PADDING, WRONG_RESULT, Advice, Evidence, replace_call
from memguard.usercode.quote import DROP


def check(evidence: Evidence) -> Advice | None:
    profile, blocked = evidence.profile, evidence.schedule.obstacle is Obstacle.BATCH
    by_hand = next((seen for seen, clips in evidence.clips() if clips.padded_by_hand), None)
    shows = bool(profile.dependent_columns or by_hand) and not profile.traits.state
    if profile.dependence is not Dependence.OTHER or not (shows or blocked):
        return None
    columns = ", ".join(map(repr, profile.dependent_columns)) or "the result"
    message = f"The same rows gave different values in {columns} in one batch and one by one"
    if not profile.dependent_columns:
        message = "The same rows gave other rows, or an error, when they were batched differently"
    if by_hand is not None:
        why = f": {evidence.where(by_hand)} gets clips padded by hand, and takes the filler for sound"
        fix = replace_call(
            by_hand,
            "Best, delete your own padding. Or take it off again.",
            WITHOUT_PADDING,
            padding=False,
            return_tensors=DROP,
        )
    elif blocked:
        why = f", and batches of {evidence.call.window:,} do not fit"
        fix = (
            f"# If smaller batches are acceptable:\n{evidence.rewritten(batch_size=evidence.schedule.window)}"
        )
    else:
        why = ", so the result changes with batch_size and num_proc"
        fix = "# Compute statistics such as a mean once, over the whole dataset, and pass them in with fn_kwargs."
    return Advice(f"{message}{why}.", fix, WRONG_RESULT if shows else evidence.ram_share(evidence.ram))
