"""A batch is too large.

The default of 1,000 rows suits text. So many decoded images or clips take gigabytes.

Fix: a smaller `batch_size`. The result changes only if a row's output depends on its batch.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.core.units import size_text
from memguard.mapping.rules._evidence import Evidence

_FAR_LIGHTER = 2  # times; a smaller gain would not cure it


def check(evidence: Evidence) -> Advice | None:
    call, costs, size = evidence.call, evidence.costs, evidence.light_batch_size
    need = evidence.written.extra_ram
    if costs is None or need is None or call.batch_size_argument != "batch_size" or evidence.is_one_batch:
        return None
    batch, light = costs.ram(call.batch_size), costs.ram(size)
    is_the_cause = _FAR_LIGHTER * batch * call.processes > need.expected or batch > evidence.budget.ram
    if need.high <= evidence.budget.ram or batch < _FAR_LIGHTER * light or not is_the_cause:
        return None
    place = ""
    if line := max(evidence.lines, key=lambda line: line.ram, default=None):
        place = f", most of it on line {line.line}" if line.file else f", most of it for {line.code}"
    return Advice(
        f"{size_text(batch)} goes to a batch of {call.batch_size:,} rows{place}. "
        f"Batches of {size:,} need {size_text(light)}.",
        "Use a smaller batch_size.",
        evidence.ram_share(batch - light),
        evidence.smaller(),
    )
