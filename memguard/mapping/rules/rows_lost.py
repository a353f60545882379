"""A batch becomes no rows, with no error.

The function returns `{}` while every column is removed, or returns empty lists, as packing does when no batch fills a
block.

Fix: return a value for each row that should be kept.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.core.units import count_text
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, profile = evidence.call, evidence.profile
    stored, returned = profile.observed.stored, profile.observed.returned
    if call.kind != "map" or not call.batched or stored is None or stored.rows or not returned:
        return None
    given = set(returned[-1].lengths) | set(call.columns("remove_columns") or ())
    # A probe's few rows may rightly be too few to pack, or all be filtered out.
    is_sure = (
        profile.whole_run is not None
        or not returned[-1].lengths
        or not given >= set(evidence.source_features())
    )
    if not is_sure:
        return None
    what = "only empty columns" if returned[-1].lengths else "no columns"
    return Advice(
        f"A batch of {count_text(returned[-1].rows, 'row')} was stored as no rows at all: the function returned {what}.",
        "Return the new columns, with a value for each row that should be kept.",
        WRONG_RESULT,
    )
