"""A fast tokenizer is called one row at a time.

Each call has a fixed cost, and only a batch can use several cores.

Fix: `batched=True`. No value changes, unless it pads to the longest.
"""

from __future__ import annotations

import statistics

from memguard.core.source.fixes import Advice, Fix
from memguard.core.units import duration_text
from memguard.mapping.rules._evidence import Evidence

_SAVED = 0.5  # of the time; a guess, which only orders the findings
_FAIR_SHARE = 0.2  # of the time, inside the tokenizer; datasets' own cost for each row is much of the rest


def check(evidence: Evidence) -> Advice | None:
    call, observed = evidence.call, evidence.profile.observed
    calls = [seen for seen in evidence.seen("text") if seen.settings["is_fast"]]
    others = len(observed.calls) - len(calls) + evidence.profile.traits.weights
    if (
        call.batched
        or call.kind != "map"
        or not calls
        or others
        or not evidence.is_slow(_SAVED * evidence.seconds)
    ):
        return None
    if statistics.median(seen.seconds for seen in calls) * call.rows < _FAIR_SHARE * evidence.seconds:
        return None  # the time goes elsewhere
    return Advice(
        f"{duration_text(evidence.seconds)} goes to {call.rows:,} separate calls of {calls[0].owner} on {calls[0].place}.",
        "Rewrite the function to take a list for each column, and map it in batches.",
        _SAVED,
        (
            Fix(
                "Each column arrives as a list, which the tokenizer takes as it is.",
                arguments={"batched": True},
            ),
        ),
    )
