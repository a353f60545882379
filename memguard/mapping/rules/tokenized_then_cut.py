"""Long texts are tokenized whole, and then cut to a few tokens.

Truncation comes last, so most of the work is thrown away.

Fix: tokenize only each text's beginning. No value changes.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, CallEdit, Fix, Wrap
from memguard.core.source.quote import callee
from memguard.mapping.profile.measurements import Seen
from memguard.mapping.rules._evidence import Evidence

_FAR_LONGER = 60  # characters for each token that is kept; a token has about four
_BEGINNING = """def beginning_of(text, tokenizer, tokens):
    \"\"\"Enough of the text for twice that many tokens.\"\"\"
    if not isinstance(text, str):
        return [beginning_of(each, tokenizer, tokens) for each in text]
    size = 12 * tokens
    while size < len(text) and len(tokenizer.tokenize(text[:size])) < 2 * tokens:
        size *= 2
    return text[:size]"""


def check(evidence: Evidence) -> Advice | None:
    if not (evidence.is_slow(evidence.seconds) or evidence.matters(evidence.ram)):
        return None
    # The last call had ordinary rows, where earlier ones had the longest.
    for seen in {seen.place: seen for seen in evidence.seen("text")}.values():
        kept = _kept_tokens(evidence, seen)
        if kept and seen.characters > _FAR_LONGER * kept:
            wrap = Wrap("beginning_of(", f", {callee(seen.code)}, {kept})")
            why = "Only each text's beginning is tokenized."
            return Advice(
                f"{evidence.where(seen)} tokenizes texts of {seen.characters:,.0f} characters whole, and they are then "
                f"truncated to {kept:,} tokens. Nearly all of that work is thrown away.",
                "Cut each text short before it is tokenized.",
                max(evidence.ram_share(evidence.ram), 1.0),
                (Fix(why, edits=(CallEdit(seen.spot, first=(wrap,)),), helpers=(_BEGINNING,)),)
                if seen.spot
                else (),
            )
    return None


def _kept_tokens(evidence: Evidence, seen: Seen) -> int:
    if seen.arguments.get("return_overflowing_tokens") or seen.settings["truncation_side"] == "left":
        return 0
    if seen.arguments.get("truncation") or "max_length" in seen.arguments:
        return seen.arguments.get("max_length") or seen.settings["model_max_length"] or 0
    returned = evidence.profile.observed.returned
    if any(set(each.lengths.values()) - {each.rows} for each in returned) or evidence.profile.traits.weights:
        return 0
    widths = [max(each.widths.values(), default=0) for each in returned]
    return max(widths) if len(set(widths)) == 1 and widths[0] < seen.width else 0
