"""Name the reasons why a function is not pure, or cannot be tried in another process."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Why(enum.Enum):
    """Each member is one reason why a function runs as written.

    Code compares the members. Their values are for the user, and read on from "the function".
    """

    # What reading the function shows.
    UNLISTED = "uses {}, which may have effects or keep state"
    SERVICE = "calls a service through {}"
    HANDLE = "uses {}, a live file or connection"
    SHARED = "can write to {}, whose memory other processes share"
    UNSEEN = "uses {}, which memguard cannot see into"
    HEAVY = "uses {}, which a worker has no room to check for changes"
    WRITER = "uses {}, whose writes cannot be held back here"
    ASKS = "asks for input"
    FROZEN = "may reach a hook of yours, which gc.freeze() hides"
    THREAD = "shares the kernel with a thread of yours"
    IN_PLACE = "may change {} in a way that could not be undone"
    IN_STEP = "is a step of its stream"
    # What calling it shows.
    NETWORK = "uses the network"
    PROGRAM = "starts another program"
    FILE = "writes to {}"
    SYSTEM_CALL = "makes the system call {}"
    INHERITED = "uses a file or connection that the kernel has open"
    STATE = "changes {}"
    CALLBACK = "reaches {}, a function of yours, through a library"
    LOGS = "logs to {}, which may do more than write text"
    DRAWS = "draws random numbers"  # STATE, where all that changed is a global random generator
    NONDETERMINISTIC = "gave another output when a row was computed again"
    CUDA = "uses CUDA"
    STARTS_CUDA = "starts CUDA itself"
    FORK_REFUSED = "starts CUDA, which a fork of this kernel cannot"
    # What goes wrong only in another process.
    RAISED = "raised an error in a worker"
    HANGS = "hangs in a worker"
    NOT_SEALED = "could not be sealed ({})"
    NOT_SENT = "cannot be sent to a new process ({})"
    NOT_LOADED = "cannot be loaded in a new process ({})"
    NOT_THE_SAME = "finds another value in {} in a new process"
    NO_ROOM = "needs a new interpreter, for which there is no room"
    # What the user has asked for.
    NOT_PROBED = "was given probe=False"
    KERNEL_NAMED = 'was given engine="kernel"'


@dataclass(frozen=True)
class Reason:
    why: Why
    subject: str = ""

    def __str__(self) -> str:
        return self.why.value.format(self.subject)


class NotPure(BaseException):
    """This ends a trial call. It is no Exception, so that the function's own `except Exception` lets it pass."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason
