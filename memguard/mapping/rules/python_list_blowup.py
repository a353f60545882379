"""Numbers are held as Python lists, at eight times the size of float32.

An unformatted list column arrives that way, and `.tolist()` returns that way.

Fix: the NumPy format for input, and arrays for output. Arrays are stored as float32, where lists were float64.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Difference, Fix
from memguard.core.source.origins import without_method
from memguard.core.units import BOXED_NUMBER, size_text
from memguard.mapping.rules._evidence import Evidence
from memguard.mapping.rules._fixes import as_arrays


def check(evidence: Evidence) -> Advice | None:
    call, sizes, returned = evidence.call, evidence.profile.sizes, evidence.profile.observed.boxed_output
    if sizes is not None and sizes.boxed:
        rows = call.batch_size if call.batch_size_argument == "batch_size" else 1
        size = sizes.heaviest_mean[rows] * rows
        if evidence.matters(size):
            return Advice(
                f"{size_text(size)} goes to {sizes.column!r}, which arrives as Python lists: "
                f"{size / BOXED_NUMBER:,.0f} numbers at once, at {BOXED_NUMBER} bytes each.",
                'Hand the function arrays, with with_format("numpy").',
                evidence.ram_share(size),
                as_arrays(evidence),
            )
    if returned is not None and evidence.matters(size := returned[1] * call.batch_size * BOXED_NUMBER):
        return Advice(
            f"{size_text(size)} goes to {returned[0]!r}, which is returned as Python lists: "
            f"{returned[1]:,.0f} numbers a row, at {BOXED_NUMBER} bytes each.",
            f"Return {returned[0]!r} as the array itself: leave out .tolist() or list(...).",
            evidence.ram_share(size),
            tuple(
                Fix(
                    "Arrays are returned, and stored in their own width.",
                    Difference(float_width=True),
                    edits=edits,
                )
                for line in sorted(evidence.profile.lines, key=lambda line: -line.ram)
                if line.file and (edits := without_method(line.file, line.line, "tolist"))
            ),
        )
    return None
