"""memguard raises these errors itself. A user's own exception is never wrapped in one."""

from __future__ import annotations

from typing import Any


class MemGuardError(Exception):
    """Every error of memguard's derives from this. `report` is the profile, where one was made."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class DoesNotFit(MemGuardError, MemoryError):
    """No allowed tuning brings the work within the limit."""


class WorkerLost(MemGuardError, RuntimeError):
    """A worker died. This is a RuntimeError too, as it is in datasets."""


class WorkerDidNotFit(DoesNotFit, WorkerLost):
    """A worker was stopped on its way past the limit."""


class RowTimeout(MemGuardError, TimeoutError):
    """A row took longer than `row_timeout`."""


class DiskFull(MemGuardError, OSError):
    """The disk is full. This is an OSError too, since the function's own write may be the one that failed."""


class StorageFailed(MemGuardError, OSError):
    """The place that `output` names could not be read or written."""


class NotTheSame(Exception):
    """The named variable holds something else in a fresh interpreter than in the kernel."""


RESUMES = "Finished rows are kept, so the same call goes on from here."


def disk_full_error() -> MemGuardError:
    return DiskFull(f"The disk is full. Free some space, for one with %memguard clean. {RESUMES}")
