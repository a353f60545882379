"""Which error a guarded cell or script shows, and with which frames."""

from __future__ import annotations

from types import TracebackType

import tblib

from memguard.errors import MemGuardError
from memguard.guards.memory.guard import MemoryGuard
from memguard.libraries import is_library_file
from memguard.records.failure import is_our_frame


def as_shown(error: BaseException, memory: MemoryGuard | None) -> tuple[BaseException, TracebackType | None]:
    """An error of ours, or one that the guard can explain, ends at the user's own line."""
    shown = memory.explained(error) if memory else error
    is_ours = shown is not error or isinstance(error, MemGuardError)
    return shown, _users_frames(error) if is_ours else without_our_frames(error)


def _entries(error: BaseException) -> list[TracebackType]:
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _is_users(entry: TracebackType) -> bool:
    return not is_library_file(entry.tb_frame.f_code.co_filename)


def _joined(entries: list[TracebackType]) -> TracebackType | None:
    kept = None
    for entry in reversed(entries):
        kept = TracebackType(kept, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return kept


def without_our_frames(error: BaseException) -> TracebackType | None:
    """The traceback that the cell would have had with no magic. A fault of our own keeps all of its frames."""
    entries = _entries(error)
    if isinstance(error, KeyboardInterrupt):
        return _joined(list(filter(_is_users, entries)))
    return (
        error.__traceback__
        if is_our_frame(entries[-1])
        else _joined([e for e in entries if not is_our_frame(e)])
    )


def _users_frames(error: BaseException) -> TracebackType | None:
    """Down to the last line of the user's own. They are copies, since IPython cannot show a frame that was cleared."""
    entries = [entry for entry in _entries(error) if not is_our_frame(entry)]
    while entries and not _is_users(entries[-1]):
        entries.pop()
    return tblib.Traceback(_joined(entries)).as_traceback() if entries else None
