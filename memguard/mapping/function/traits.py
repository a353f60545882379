"""What a function was seen to capture and do, besides returning values."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from memguard.core.process.reasons import Reason, Why


@dataclass(frozen=True)
class Traits:
    """Observations only. What follows from them is the `Policy`."""

    key: str = ""
    helpers: str = ""  # a digest of the user's imported code, which datasets' own hash leaves out
    opaque: tuple[str, ...] = ()  # variables that the key cannot cover
    doubts: tuple[Reason, ...] = ()  # what reading it shows that a pure function would not
    writers: tuple[str, ...] = ()  # native writers that it names, which Python's audit hook cannot see
    doubts_in_kernel: tuple[Reason, ...] = ()  # why a trial call in the kernel could not be undone
    state: tuple[str, ...] = ()  # variables that it changes, random generators included
    mutable: tuple[str, ...] = ()  # those that it could change on a row that was not probed
    stopped_by: Reason | None = None  # what ended a trial call, or showed that it was not pure
    set_up: tuple[str, ...] = ()  # labels of variables whose models only its first call changes
    uses_cuda: bool = False  # in the kernel
    fork_refused: bool = False  # it starts CUDA, and the kernel has touched that, so no fork can
    captured: dict[str, int] = field(default_factory=dict)  # bytes by variable
    heavy: tuple[str, ...] = ()  # labels of those that are too large for a fork to read
    weights: int = 0
    trains: bool = False  # whether its code asks for gradients
    rounding: float = 0  # how far its model's floats may move, as a share of the largest; 0 with no model
    # Of the call:
    may_probe: bool = True
    has_processes: bool = False  # num_proc or an engine puts it outside the kernel
    shares_a_stream: bool = False  # num_proc is named for a stream, whose own map has no processes
    has_output: bool = False

    @property
    def on_gpu(self) -> bool:
        return self.uses_cuda or self.fork_refused or self.was_stopped_by(Why.STARTS_CUDA)

    def doubt(self, *kinds: Why) -> Reason | None:
        return next((reason for reason in self.doubts if reason.why in kinds), None)

    def was_stopped_by(self, why: Why) -> bool:
        return self.stopped_by is not None and self.stopped_by.why is why

    def with_state(self, names: tuple[str, ...]) -> Traits:
        return replace(self, state=tuple(dict.fromkeys(self.state + names)))

    def with_reason(self, reason: Reason) -> Traits:
        """These traits, once a call has shown `reason`."""
        if reason.why in (Why.STARTS_CUDA, Why.FORK_REFUSED) and not self.has_processes:
            return replace(self, uses_cuda=True)
        return replace(self, stopped_by=reason, fork_refused=reason.why is Why.FORK_REFUSED)
