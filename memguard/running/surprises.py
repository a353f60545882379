"""What a run does when a task shows that the function does more than its probes did."""

from __future__ import annotations

from dataclasses import replace

from memguard.call import Split
from memguard.errors import MemGuardError
from memguard.records.policy import policy_for
from memguard.records.profile import unprotected
from memguard.records.traits import Reason
from memguard.running.context import Context, Restart
from memguard.running.tasks import Outcome, Task


def note_reason(context: Context, reason: Reason) -> None:
    """For something that the task has already done, and that nothing stopped."""
    traits = context.traits.with_reason(reason)
    if traits == context.traits:
        return
    if not policy_for(traits, context.engine.terms).in_kernel or context.policy.in_kernel:
        context.learn(traits)
    elif context.policy.replays:
        raise Restart(traits, unprotected(reason), afresh=True)
    else:
        context.learn(replace(context.traits, opaque=(*context.traits.opaque, reason.subject)))
        context.change(
            f"the function {reason}. What it did to that stays in its worker: "
            'use engine="kernel" to keep it.',
            warn=True,
        )


def note_state(context: Context, split: Split, task: Task, outcome: Outcome) -> bool:
    """For the first task that changes a variable. Returns whether that state now has to be followed."""
    names = tuple(dict.fromkeys(change.name for change in outcome.changes))
    listed, where = ", ".join(names), split.describe(task.start, task.stop)
    traits = replace(context.traits, state=names)
    context.engine.refuse(traits)
    if not context.policy.in_order and not context.policy.in_kernel:
        raise Restart(traits, f"The function changed {listed}, so from here it runs in order, in one worker.")
    if task.sort_by is not None:
        raise MemGuardError(
            f"The function changed {listed} on {where}, which had been sorted by length. "
            "Its state needs the rows in order: name a batch_size."
        )
    if context.pace.workers > 1 or task.mends:
        if not all(change.only_appended_to for change in outcome.changes):
            cure = "leave out num_proc" if task.mends is None else "pass load_from_cache_file=False"
            raise MemGuardError(
                f"The function changed {listed} on {where}, while other rows were done elsewhere. "
                f"Its state needs every row in one worker: {cure}."
            )
        if context.pace.workers > 1:
            context.change(
                f"{listed} is not filled in the notebook, as with num_proc in plain datasets.", warn=True
            )
            return False
    context.learn(traits)
    context.changed = outcome.changes
    return True
