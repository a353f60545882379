"""Nothing bounds the length that a tokenizer pads or truncates to.

With no `model_max_length`, `truncation=True` and `padding="max_length"` do nothing. With a huge one, every row is
padded to it. Without truncation, padding follows the longest text.

Fix: give `max_length`. Longer texts are then cut.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Difference
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence
from memguard.mapping.rules._fixes import with_keywords

_UNSET = 10**9  # transformers writes "no limit" as a vast number
_HUGE = 8192  # tokens; few texts come near it, so padding to it is nearly all filler
_USUAL = 512  # tokens, as BERT and its kin take: a starting point for the reader


def check(evidence: Evidence) -> Advice | None:
    for seen in sorted(evidence.seen("text"), key=lambda seen: -seen.width):
        given, most = seen.arguments, seen.settings["model_max_length"] or _UNSET
        to_the_most = given.get("padding") == "max_length"
        if "max_length" in given:
            continue
        if most >= _UNSET and (to_the_most or given.get("truncation")):
            why, cost = (
                "has no model_max_length, so with no max_length it neither truncates nor pads to one",
                WRONG_RESULT,
            )
        elif most >= _HUGE and to_the_most:
            why, cost = (
                f"pads every row to its model_max_length of {most:,} tokens",
                evidence.ram_share(evidence.ram),
            )
        elif given.get("padding") and not given.get("truncation") and seen.width > most:
            why, cost = (
                f"pads a batch to {seen.width:,} tokens; the model takes {most:,}",
                evidence.ram_share(evidence.ram),
            )
        else:
            continue
        length = min(most, _USUAL)
        stated = f"Texts are cut at {length} tokens: choose a length that suits your model."
        fixes = with_keywords(seen, stated, Difference(mends=True), truncation=True, max_length=length)
        return Advice(f"{evidence.where(seen)} {why}.", "Give truncation=True and a max_length.", cost, fixes)
    return None
