"""Long lists of numbers are handed to the function as Python lists.

Making them can take a third of the time.

Fix: `with_format("numpy")` for that column. Computed floats may then be float32.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.core.units import BOXED_NUMBER, duration_text
from memguard.mapping.rules._evidence import Evidence
from memguard.mapping.rules._fixes import as_arrays
from memguard.report.report import DECODING

_LONG = 1000  # numbers a row; a short list gains little as an array
_FAIR_SHARE = 0.15  # of the time


def check(evidence: Evidence) -> Advice | None:
    sizes, lost = evidence.profile.sizes, evidence.seconds_in(DECODING)
    if sizes is None or not sizes.boxed or sizes.mean < _LONG * BOXED_NUMBER:
        return None
    if not evidence.is_slow(lost) or lost < _FAIR_SHARE * evidence.seconds:
        return None
    return Advice(
        f"About {duration_text(lost)} of {duration_text(evidence.seconds)} goes to making Python lists of "
        f"{sizes.column!r}, which has {sizes.mean / BOXED_NUMBER:,.0f} numbers a row.",
        'Hand the function arrays, with with_format("numpy").',
        lost / evidence.seconds,
        as_arrays(evidence),
    )
