"""The attention mask is all ones over padded rows.

They were padded by hand, so the tokenizer or extractor took the padding for data, and so will the model.

Fix: let the extractor pad, which corrects the mask.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence
from memguard.mapping.rules._fixes import without_hand_padding

_CLEAR_PADDING = 0.05  # of a column; shorter constant tails may be real data


def check(evidence: Evidence) -> Advice | None:
    column = next(
        (c for c in evidence.profile.observed.columns if c.mask_covers_it and c.padding > _CLEAR_PADDING),
        None,
    )
    if column is None:
        return None
    by_hand, why = (
        evidence.padded_by_hand,
        "The extractor gets the clips unpadded, so the mask leaves padding out.",
    )
    return Advice(
        f"attention_mask is all ones, yet {column.padding:.0%} of {column.name} is padding: the rows were padded "
        "by hand. A model would take the filler for data.",
        f"Make the mask from each row's length before padding {column.name!r}: ones for data, zeros for filler.",
        WRONG_RESULT,
        () if by_hand is None else without_hand_padding(by_hand, why),
    )
