"""Rows are fetched one by one, through the index that `shuffle`, `filter` or `select` left.

For a cheap function, that costs more than the work.

Fix: map first and shuffle afterwards, or pay once with `flatten_indices`.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Fix, Wrap
from memguard.core.units import duration_text
from memguard.mapping.rules._evidence import Evidence

_RIVALS_THE_WORK = 0.5  # of the function's own time; below this, the fix would hardly be felt


def check(evidence: Evidence) -> Advice | None:
    call, plain = evidence.call, evidence.profile.plain
    work = evidence.seconds * min((point.function_share for point in plain), default=1)
    lost = min(evidence.profile.observed.gather_seconds * call.rows, evidence.seconds)
    if not evidence.is_slow(lost) or lost < _RIVALS_THE_WORK * work:
        return None
    fix = Fix(
        "The cost is paid once, for this call and every later one.",
        data=Wrap(after=".flatten_indices()"),
        apart=True,
        unprovable="it copies the whole dataset",
    )
    return Advice(
        f"About {duration_text(lost)} of {duration_text(evidence.seconds)} goes to fetching {call.rows:,} rows one "
        "by one, through the index of a shuffle, filter or select.",
        "Best, map before you shuffle.",
        lost / evidence.seconds,
        (fix,),
    )
