"""A fast tokenizer is called one row at a time.

Each call has a fixed cost, and only a batch can use more than one core.

Fix: `batched=True`, with the function taking lists. No value changes, unless it pads to the longest.
"""

from __future__ import annotations

import statistics

from memguard.rules._evidence import Advice, Evidence
from memguard.units import duration_text


def check(evidence: Evidence) -> Advice | None:
    call, observed = evidence.call, evidence.profile.observed
    calls = [seen for seen in evidence.seen("text") if seen.settings["is_fast"]]
    others = len(observed.calls) - len(calls) + evidence.profile.traits.weights
    if (
        call.batched
        or call.kind != "map"
        or not calls
        or others
        or not evidence.is_slow(evidence.seconds / 2)
    ):
        return None
    if statistics.median(seen.seconds for seen in calls) * call.rows < 0.2 * evidence.seconds:
        return None  # the time goes elsewhere
    return Advice(
        f"{duration_text(evidence.seconds)} goes to {call.rows:,} separate calls of {calls[0].owner} on {calls[0].place}.",
        f"# Each column then arrives as a list, which the tokenizer takes as it is.\n{evidence.rewritten(batched=True)}",
        0.5,
    )
