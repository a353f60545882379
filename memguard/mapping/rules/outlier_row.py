"""One row, far larger than the rest, sets the peak.

It costs that much alone, or its batch is padded to it.

Fix: cut the row short, or leave it out. The result changes.
"""

from __future__ import annotations

from memguard.core.process.failure import Cause
from memguard.core.source.fixes import Advice, Difference, Fix, Wrap
from memguard.core.units import size_text
from memguard.mapping.plan.costs import PADDING
from memguard.mapping.rules._evidence import Evidence

_LONG_ROWS = 97  # the percentile to compare with: the tail's, yet below a few outliers
_FAR_LARGER = 5  # times that; a closer row is only the end of the tail
_WITHOUT_ROW = """def without_row(data, row, split=None):
    if split is not None:
        return type(data)({**data, split: without_row(data[split], row)})
    return data.select(other for other in range(len(data)) if other != row)"""


def check(evidence: Evidence) -> Advice | None:
    call, sizes, costs = evidence.call, evidence.profile.sizes, evidence.costs
    if sizes is None or sizes.longest < _FAR_LARGER * max(sizes.percentiles[_LONG_ROWS], 1):
        return None
    failed = evidence.profile.failure
    if failed and failed.start == sizes.longest_row and failed.failure.cause is Cause.MEMORY:
        size, cost = float(evidence.budget.ram), "More than all the free RAM"
    elif costs is not None:
        size = max(costs.spike(), evidence.written.breakdown.get(PADDING, 0))
        cost = size_text(size)
    else:
        return None
    if not evidence.matters(size):
        return None
    split, row = call.splits[sizes.longest_split], sizes.longest_row
    where = split.describe(row, row + 1)
    fix = Fix(
        f"It leaves out {where}.",
        Difference(same_data=True, mends=True),
        data=Wrap("without_row(", f", {row}{'' if split.name is None else f', {split.name!r}'})"),
        helpers=(_WITHOUT_ROW,),
        apart=True,
    )
    return Advice(
        f"{cost} is owed to {where}: its {sizes.column!r} decodes to "
        f"{size_text(sizes.longest)}, {sizes.longest / max(sizes.median, 1):,.0f} times the median.",
        "Cut that row short, or leave it out.",
        evidence.ram_share(size),
        (fix,),
    )
