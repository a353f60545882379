"""Make the error in which a stopped block ends, from the errors that were raised on the way."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.guard import frames, refusals, unfinished
from memguard.core.guard.frames import Place
from memguard.core.guard.shortage import Explain, Shortage, largest_text
from memguard.core.process.failure import is_raised_by_the_user
from memguard.core.tracebacks import traceback_of

_SHOWN = "_shown_by_memguard"
# Their caller has the same line, and IPython misquotes theirs.
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>")


def is_explained(error: BaseException) -> bool:
    return _SHOWN in vars(error)


def final_error(
    found: Shortage,
    errors: list[BaseException],
    explain: Explain | None,
    namespace: Mapping[str, Any],
    used: Callable[[], int],
) -> BaseException:
    """Return one MemoryError with the user's own frames. `used` is read after the errors' frames have been freed."""
    entries = [entry for each in errors for entry in traceback.walk_tb(each.__traceback__)]
    if errors and not found.child and found.went_on_to is None:
        found.places = _with_inner(found.places, frames.places_in(errors[0].__traceback__))
        inner = [frame for frame, _ in traceback.walk_tb(errors[0].__traceback__)]
        found.unfinished |= unfinished.unfinished_in(inner, None)
    unfinished.mend_optimizer(frame for frame, _ in entries)
    running = set(map(id, frames.stack_of(sys._getframe())[0]))
    ended = {id(frame): frame for frame, _ in entries if frames.is_users(frame) and id(frame) not in running}
    largest = "" if explain else largest_text(namespace, ended.values())
    del entries, ended
    if explain:
        explanation = explain(found, errors)
    else:
        explanation = f"Largest variables: {largest}." if largest else ""
        frames.free(errors)
    shown = MemoryError(found.text(used(), explanation))
    setattr(shown, _SHOWN, True)
    # The error adds the frames that are still running as it passes them.
    own = [place for place in found.places if place.is_users and place.code.co_name not in _INLINE]
    places = [place for place in own if place.frame_id not in running] or own[-1:]
    return shown.with_traceback(traceback_of([place.location for place in places]))


def refusal_behind(error: BaseException) -> BaseException | None:
    """Libraries wrap a refusal in errors of their own. The user's own `raise` is left alone."""
    for each in frames.linked(error):
        if isinstance(each, MemGuardError) or is_raised_by_the_user(each):
            break
        if refusals.is_refusal(each) or (isinstance(each, OSError) and "Cannot allocate memory" in str(each)):
            return each
        if not (places := frames.places_in(each.__traceback__)) or places[-1].is_users:
            break
    return None


def _with_inner(heard: list[Place], passed: list[Place]) -> list[Place]:
    """Add the traceback's inner frames to the places that were heard of.

    Before Python 3.12, a refusal is first heard of at a handler, and its traceback has the frames below that.
    """
    ids = [place.frame_id for place in passed]
    if heard and heard[-1].frame_id in ids:
        return [*heard, *passed[len(ids) - ids[::-1].index(heard[-1].frame_id) :]]
    return heard
