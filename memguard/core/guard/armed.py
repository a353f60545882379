"""Hold a block of code under the memory limit, and choose the error and the frames that it shows."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import TracebackType
from typing import Any

from memguard.core.errors import DoesNotFit, MemGuardError
from memguard.core.guard import frames
from memguard.core.guard.block import Block
from memguard.core.guard.final_error import is_explained
from memguard.core.guard.guard import MemoryGuard, guarding_memory
from memguard.core.guard.reach import Reach
from memguard.core.guard.shortage import Explain
from memguard.core.machine import cuda
from memguard.core.process.failure import is_our_frame


@contextmanager
def armed(limit: int | None, function: object = None) -> Iterator[None]:
    """Leave the block with a MemoryError if it, or a process that it starts, would pass the limit.

    With no `limit`, that of the guarded cell holds. Outside a cell, `function` tells which libraries the block can
    reach; without it, any that is imported. It does nothing off the main thread or outside Linux.
    """
    with guarding_memory(detached=False) as guard:
        if guard is None:
            yield
            return
        namespace = getattr(sys.modules.get("__main__"), "__dict__", {})
        with (
            guard.holding("call", limit or guard.asked_limit, namespace, guard.reach_of(function)) as block,
            ending_in_its_stop(guard, block),
        ):
            yield


@contextmanager
def armed_source(
    subject: str,
    source: str,
    limit: int | None,
    namespace: Mapping[str, Any],
    explain: Explain | None = None,
    **facts: Any,
) -> Iterator[None]:
    """Hold a cell or a script, whose source tells what it can reach. `facts` go into the crash log."""
    with guarding_memory() as guard:
        if guard is None:
            yield
            return
        with (
            guard.holding(subject, limit, namespace, Reach(source, namespace), **facts) as block,
            ending_in_its_stop(guard, block),
        ):
            block.explain = explain
            yield


@contextmanager
def ending_in_its_stop(guard: MemoryGuard, block: Block) -> Iterator[None]:
    """End the block in its stop, if it has one. Any error that memory did not cause passes through untouched."""
    error = None
    try:
        yield
    except (Exception, SystemExit) as raised:
        error = raised
    shown = guard.outcome(block, error)
    if shown is not error and shown is not None:
        raise shown from None
    if error is not None:
        raise error


def trim(error: BaseException) -> None:
    """Take our frames out of a traceback. An error of ours ends at the user's own line, and holds no memory."""
    for each in list(frames.linked(error))[1:]:
        each.__traceback__ = without_our_frames(each)
    if isinstance(error, MemGuardError) or is_explained(error):
        if isinstance(error, DoesNotFit):
            frames.free([error])
        # IPython leaves out the first entry, which is its own.
        entries = frames.entries_of(error.__traceback__)
        error.__traceback__ = _joined([*entries[:1], *filter(_is_users, entries[1:])])
    else:
        error.__traceback__ = without_our_frames(error)
        if cuda.is_out_of_memory(error):
            frames.free([error])


def _is_users(entry: TracebackType) -> bool:
    return frames.is_users(entry.tb_frame)


def _joined(entries: list[TracebackType]) -> TracebackType | None:
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def without_our_frames(error: BaseException) -> TracebackType | None:
    """Return the traceback that the code would have had with no guard. A fault of our own keeps all its frames."""
    entries = frames.entries_of(error.__traceback__)
    if isinstance(error, KeyboardInterrupt):
        # What we had called is as little the user's business as our own frames are.
        ours = next((place for place, entry in enumerate(entries) if is_our_frame(entry)), len(entries))
        return _joined([*entries[:ours], *filter(_is_users, entries[ours:])])
    if entries and is_our_frame(entries[-1]) and not isinstance(error, MemGuardError | MemoryError):
        return error.__traceback__
    return _joined([entry for entry in entries if not is_our_frame(entry) and not _is_our_exit(entry)])


def _is_our_exit(entry: TracebackType) -> bool:
    return entry.tb_frame.f_globals.get("__name__") == "contextlib" and bool(
        entry.tb_next and (is_our_frame(entry.tb_next) or _is_our_exit(entry.tb_next))
    )
