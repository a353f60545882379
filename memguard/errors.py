"""The errors that memguard raises itself. A user's own exception is never wrapped in one."""

from __future__ import annotations

from typing import Any


class MemGuardError(Exception):
    """Base of every error of memguard's. `report` is the profile, where one was made."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class DoesNotFit(MemGuardError, MemoryError):
    """No allowed tuning brings the work within the limit."""


RESUMES = "Finished rows are kept, so the same call goes on from here."


def disk_full_error() -> MemGuardError:
    return MemGuardError(f"The disk is full. Free some space, for one with %memguard clean. {RESUMES}")
