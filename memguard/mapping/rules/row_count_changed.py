"""The function changes the number of rows, beside columns that keep the old number.

Chunking and packing do it, and `map` fails with "expected length".

Fix: `remove_columns` for the columns that the function does not return.
"""

from __future__ import annotations

from memguard.core.process.failure import Cause
from memguard.core.source.fixes import Advice, Difference, Fix
from memguard.core.units import count_text
from memguard.mapping.rules._evidence import FAILURE, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, failure = evidence.call, evidence.failure
    if failure is None or failure.cause is not Cause.EXCEPTION or failure.inside:
        return None
    removed = call.columns("remove_columns") or []
    for returned in evidence.profile.observed.returned:
        if len(counts := set(returned.lengths.values()) - {returned.rows}) != 1:
            continue
        (count,) = counts
        old = evidence.source_features(returned.split)
        if left := [name for name in old if name not in removed and returned.lengths.get(name) != count]:
            names = ", ".join(map(repr, left))
            return Advice(
                f"The function made {count_text(count, 'row')} from {returned.rows:,}, "
                f"while {names} kept {returned.rows:,}.",
                f"Remove {names} with remove_columns, or return a value of each for every new row.",
                FAILURE,
                (
                    Fix(
                        f"The result is without {names}.",
                        Difference(mends=True),
                        {"remove_columns": [*removed, *left]},
                    ),
                ),
            )
    return None
