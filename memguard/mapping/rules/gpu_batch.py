"""A batch does not fit on the GPU.

Activations grow with its rows times its longest row.

Fix: a smaller `batch_size`. Floats may move by rounding.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.core.units import size_text
from memguard.mapping.rules._evidence import FAILURE, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, costs, need, limit = evidence.call, evidence.costs, evidence.written.gpu, evidence.budget.gpu
    if costs is None or need is None or limit is None or need.expected <= limit:
        return None
    estimate = "" if evidence.profile.devices else ", by an estimate made on the CPU"
    message = f"{size_text(need.expected)} of GPU memory is needed{estimate}; there is {size_text(limit)}."
    if (alone := costs.gpu(1) or 0) > limit:
        fix = "Use a smaller model, half precision or shorter inputs."
        return Advice(f"{message} One row alone needs {size_text(alone)}.", fix, FAILURE)
    if call.processes > 1 and (one := costs.gpu(call.batch_size) or 0) <= limit:
        return Advice(
            f"{message} Each of {call.processes} processes holds its own model, and one needs {size_text(one)}.",
            "Use one process for each GPU.",
            need.expected / limit,
        )
    size = evidence.light_batch_size
    return Advice(
        f"{message} Batches of {size:,} instead of {call.batch_size:,} need {size_text(costs.gpu(size) or 0)}.",
        "Use a smaller batch_size.",
        need.expected / limit,
        evidence.smaller(size),
    )
