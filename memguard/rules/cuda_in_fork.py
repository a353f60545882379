"""A function that uses CUDA is given to `num_proc`.

`datasets` forks its workers, and CUDA cannot be used in a fork of a process that has started it.

Fix: leave out `num_proc`. One process with batches keeps a GPU busy.
"""

from __future__ import annotations

from memguard.records.fixes import Advice, Difference, Fix
from memguard.rules._evidence import FAILURE, Evidence


def check(evidence: Evidence) -> Advice | None:
    call = evidence.call
    if not evidence.profile.traits.uses_cuda or call.processes == 1:
        return None
    return Advice(
        f"num_proc={call.processes} forks workers, and the function uses CUDA, which a fork cannot start again.",
        "Leave out num_proc.",
        FAILURE,
        (Fix("One process uses the GPU.", Difference(mends=True), {"num_proc": None}),),
    )
