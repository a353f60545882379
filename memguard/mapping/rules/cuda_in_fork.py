"""A function that uses CUDA is given to `num_proc`.

`datasets` forks its workers, and a fork cannot use CUDA once its parent has, even for `torch.cuda.is_available()`.

Fix: leave out `num_proc`. For a GPU to each rank, use `multiprocess.set_start_method("spawn")`.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice, Difference, Fix
from memguard.mapping.rules._evidence import FAILURE, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, traits = evidence.call, evidence.profile.traits
    if not call.plain_forks or not (traits.uses_cuda or traits.fork_refused):
        return None
    fix = Fix("One process uses the GPU.", Difference(mends=True), {"num_proc": None})
    if call.is_ranked and not traits.uses_cuda:
        fix = Fix(
            "Each process starts afresh, and can use its own GPU.",
            helpers=("import multiprocess",),
            settings=('multiprocess.set_start_method("spawn", force=True)',),
            unprovable="it changes how every later process starts",
        )
    return Advice(
        f"num_proc={call.processes} forks workers, and the function uses CUDA, which a fork cannot start again.",
        "Leave out num_proc.",
        FAILURE,
        (fix,),
    )
