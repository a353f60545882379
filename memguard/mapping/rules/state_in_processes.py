"""A function that keeps state is given to `num_proc`.

As in plain `datasets`, each process changes its own copy. Duplicates pass a set of seen rows, the notebook's list
stays empty, and NumPy repeats its draws.

Fix: leave out `num_proc`, or return the values as a column.
"""

from __future__ import annotations

from memguard.core.source.fixes import Advice
from memguard.mapping.function.policy import state_reason
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, state = evidence.call, evidence.profile.traits.state
    if not state or not evidence.schedule.policy.in_plain_processes:
        return None
    return Advice(
        f"The function {state_reason(state)}, and with num_proc={call.processes} each process has its own copy of "
        "that state. No process sees another's rows, and the notebook's own copy stays as it was.",
        "Leave out num_proc if a row must see all the rows before it, or if you read that state afterwards.",
        WRONG_RESULT,
    )
