"""What a function was seen to capture and do, besides returning values."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace


class Why(enum.Enum):
    """Code compares the members. Their values are for the user, and read on from "the function"."""

    NETWORK = "uses the network"
    PROGRAM = "starts another program"
    FILE = "writes to {}"
    DATABASE = "opens the database {}"
    HANDLE = "uses {}, a live file or connection"
    ITERATOR = "advances {}, which no other process can do for it"
    NOT_PROBED = "was not probed"
    CUDA = "uses CUDA"
    NOT_SENT = "cannot be sent to a new process ({})"
    NOT_LOADED = "cannot be loaded in a new process ({})"
    STUCK_STATE = "changes {}, which cannot be carried back from a worker"
    ASKED = 'was given engine="kernel"'


@dataclass(frozen=True)
class Reason:
    why: Why
    subject: str = ""

    def __str__(self) -> str:
        return self.why.value.format(self.subject)


@dataclass(frozen=True)
class Traits:
    """Observations only. What follows from them is the `Policy`."""

    key: str = ""
    opaque: tuple[str, ...] = ()  # variables that the key cannot cover
    handles: tuple[str, ...] = ()  # variables that hold a live file or connection
    iterators: tuple[str, ...] = ()
    state: tuple[str, ...] = ()  # variables that it changes, random generators included
    collectors: tuple[str, ...] = ()  # the labels of `state`, if all of it is only ever appended to
    ignored: tuple[str, ...] = ()  # labels of variables whose changes do not count
    probed: bool = True
    outside: Reason | None = None  # what it was about to do to the world
    uses_cuda: bool = False
    homebound: Reason | None = None  # what went wrong in another process that would not in the kernel
    captured: dict[str, int] = field(default_factory=dict)  # bytes by variable
    weights: int = 0
    trains: bool = False  # whether its code asks for gradients

    def with_reason(self, reason: Reason) -> Traits:
        """These traits, once a sandbox has reported `reason`."""
        if reason.why is Why.CUDA:
            return replace(self, uses_cuda=True)
        if reason.why in (Why.NETWORK, Why.PROGRAM, Why.FILE, Why.DATABASE):
            return replace(self, outside=reason)
        return replace(self, homebound=reason)
