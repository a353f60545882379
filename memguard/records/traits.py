"""What a function was seen to capture and do, besides returning values."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace


class Why(enum.Enum):
    """Code compares the members. Their values are for the user, and read on from "the function"."""

    NETWORK = "uses the network"
    PROGRAM = "starts another program"
    FILE = "writes to {}"
    KEPT_FILE = "opens {} for writing, and may keep it open"
    DATABASE = "opens the database {}"
    HANDLE = "uses {}, a live file or connection"
    SHARED = "can write to {}, whose memory other processes share"
    UNSEEN = "uses {}, which memguard cannot see into"
    HEAVY = "uses {}, which a worker has no room to check for changes"
    INHERITED = "uses a file or connection that the kernel has open"
    ITERATOR = "advances {}, which no other process can do for it"
    NOT_PROBED = "was not probed"
    CUDA = "uses CUDA"
    STARTS_CUDA = "starts CUDA itself"
    FORK_REFUSED = "starts CUDA, which a fork of this kernel cannot"
    NOT_SENT = "cannot be sent to a new process ({})"
    NOT_LOADED = "cannot be loaded in a new process ({})"
    NOT_THE_SAME = "finds another value in {} in a new process"
    NO_ROOM = "needs a new interpreter, for which there is no room"
    STUCK_STATE = "changes {}, which cannot be carried back from a worker"
    CONTESTED_STATE = "changes {}, which another thread changes too"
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
    unseen: tuple[str, ...] = ()  # those of them that may change without our noticing
    handles: tuple[str, ...] = ()  # variables that hold a live file or connection
    shared: tuple[str, ...] = ()  # variables that a fork would write through
    iterators: tuple[str, ...] = ()
    clients: tuple[str, ...] = ()  # variables that hold a network client
    heavy: dict[str, str] = field(default_factory=dict)  # label and name: too large for a fork to read
    can_keep: bool = False  # it has somewhere to put a new object for later rows
    state: tuple[str, ...] = ()  # variables that it changes, random generators included
    collectors: tuple[str, ...] = ()  # the labels of `state`, if all of it is only ever appended to
    ignored: tuple[str, ...] = ()  # labels of variables whose changes do not count
    probed: bool = True
    outside: Reason | None = None  # what it was about to do to the world
    uses_cuda: bool = False  # on what the kernel already has on a device
    starts_cuda: bool = False  # it loads or moves its own model
    fork_refused: bool = False  # the kernel has touched CUDA, so no fork of it can
    set_up: tuple[str, ...] = ()  # labels of variables whose models only its first call changes
    modes: tuple[bool, ...] = ()  # whether each of their layers is training, after that call
    hangs_in_fork: bool = False
    unsteady: bool = False  # a row came out differently when it was computed again
    homebound: Reason | None = None  # what went wrong in another process that would not in the kernel
    captured: dict[str, int] = field(default_factory=dict)  # bytes by variable
    weights: int = 0
    trains: bool = False  # whether its code asks for gradients
    rounding: float = 0  # how far its model's floats may move, as a share of the largest; 0 with no model

    @property
    def on_gpu(self) -> bool:
        return self.uses_cuda or self.starts_cuda

    def with_reason(self, reason: Reason) -> Traits:
        """These traits, once a sandbox has reported `reason`."""
        if reason.why is Why.CUDA:
            return replace(self, uses_cuda=True)
        if reason.why in (Why.STARTS_CUDA, Why.FORK_REFUSED):
            return replace(
                self, starts_cuda=True, fork_refused=self.fork_refused or reason.why is Why.FORK_REFUSED
            )
        if reason.why is Why.UNSEEN:
            return replace(self, unseen=tuple(dict.fromkeys((*self.unseen, reason.subject))))
        if reason.why in (Why.NETWORK, Why.PROGRAM, Why.FILE, Why.KEPT_FILE, Why.DATABASE):
            return replace(self, outside=reason)
        return replace(self, homebound=reason)
