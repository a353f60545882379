"""Bring the state that a function built up in its worker back to the notebook."""

from __future__ import annotations

import threading
from contextlib import closing
from pathlib import Path

from memguard.calling.host import capture_function
from memguard.errors import DoesNotFit, MemGuardError
from memguard.records.failure import Cause, Failure
from memguard.records.profile import unprotected
from memguard.records.traits import Reason, Why
from memguard.running.context import Context, Restart
from memguard.running.worker import Worker
from memguard.sandbox.pool import Pool
from memguard.sandbox.workers import request
from memguard.usercode.changes import Transition
from memguard.usercode.state import StateTracker
from memguard.usercode.variables import generators

_applying = threading.Lock()


def carry_state(context: Context, pool: Pool, folder: Path, *, final: bool) -> None:
    """Rehearse in a fresh fork first. The notebook is touched only at the end, and only if that worked."""
    file, names = folder / "state", ", ".join(context.traits.state)
    # Only a fork knows the notebook's objects by address.
    possible = pool.forks or {change.label for change in context.changed} <= {g.label for g in generators()}
    wanted = pool.call(request(Worker.pack_state, file)).value if possible else None
    if final:
        pool.reset()
    got = None
    if isinstance(wanted, Transition):
        digests = capture_function(context.call).digests if final and wanted.before else {}
        rehearsed_on = {label: digests[label] for label in digests.keys() & wanted.before.keys()}
        worker = Worker(context.call, context.traits, context.policy, skip_errors=False)
        with closing(Pool(worker, pool.setup, context.watchdog, lambda _: None)) as rehearsal:
            got = rehearsal.call(request(Worker.rehearse_state, file)).value
    if any(isinstance(reply, Failure) and reply.cause is Cause.MEMORY for reply in (wanted, got)):
        if not final:  # the worker's own copy is still in the way
            return
        if all(change.only_appended_to for change in context.changed):
            context.change(
                f"{names} is not filled in the notebook: all that was appended would not fit.", warn=True
            )
            return
        raise DoesNotFit(
            f"What the function keeps in {names} does not fit in the kernel. Keep less, or return it."
        )
    why = Why.STUCK_STATE
    if isinstance(wanted, Transition) and isinstance(got, Transition):
        if not wanted.before.items() <= got.before.items():
            why = Why.CONTESTED_STATE
        elif wanted.after.items() <= got.after.items():
            if not final or _apply(context, file, rehearsed_on):
                return
            why = Why.CONTESTED_STATE
    if context.policy.replays:
        reason = Reason(why, names)
        raise Restart(context.traits.with_reason(reason), unprotected(reason))
    elif context.call.stream is not None:
        raise MemGuardError(
            f"The function's changes to {names} cannot be carried from one part of the stream to the next. "
            'Use engine="kernel".'
        )
    elif final:
        context.change(
            f"the function's changes to {names} could not be carried back to the notebook. "
            'Use engine="kernel" to keep them.',
            warn=True,
        )


def _apply(context: Context, file: Path, rehearsed_on: dict[str, str]) -> bool:
    """Unless another thread has changed those variables since, whose work this would overwrite."""
    with _applying:
        now = capture_function(context.call)
        if now.changed_since(rehearsed_on):
            return False
        StateTracker(now.variables).apply(file)
        return True


def carry_modes(context: Context) -> bool:
    """`model.eval()` in a worker's set-up must reach the notebook, whose later cells count on it."""
    if (modes := context.traits.modes) and context.policy.repeats and not context.traits.uses_cuda:
        layers = capture_function(context.call).layers
        for layer, is_training in zip(layers, modes) if len(layers) == len(modes) else ():
            layer.training = is_training
        return True
    return False
