"""Decide from what a function was seen to do whether it runs as written, or is tuned because it is pure."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from memguard.core.process.reasons import Reason, Why
from memguard.core.process.serve import SharedImports

# These are the names from `variables.generators`. A draw is noticed as a change to one, like any other state.
_GENERATORS = ("random", "numpy.random", "torch.random", "torch.cuda.random")
_OF_THE_KERNEL_ALONE = (Why.INHERITED, Why.NOT_SENT, Why.NOT_LOADED, Why.NOT_THE_SAME)
_STILL_PROBED = (Why.RAISED, Why.NONDETERMINISTIC, Why.CALLBACK, Why.LOGS)
# Skipping a row of such a function may lose what the row did.
_NOT_RESUMED = (Why.PROGRAM, Why.SYSTEM_CALL, Why.INHERITED, Why.CALLBACK, Why.LOGS)


@dataclass(frozen=True)
class Terms:
    """The terms are what an engine offers."""

    only_kernel: bool = False
    named_workers: bool = False  # the user's word that the function may run outside the kernel
    quick_workers: bool = False  # one starts in well under a second
    gpu_workers: bool = False  # its workers can use CUDA
    seals: bool = True  # the OS can hold back a child's effects


@dataclass(frozen=True)
class Policy:
    """A policy says where a function runs, and what may be done with its rows."""

    why_as_written: Reason | None  # None for a pure function
    in_kernel: bool
    resumes: bool  # stored chunks may stand for rows
    named_workers: bool = False  # it runs in our workers by the user's word, even if it is not pure

    @property
    def is_pure(self) -> bool:
        """Its rows may then be called in any order, and again. Any other gets each once, in order."""
        return self.why_as_written is None

    @property
    def in_plain_processes(self) -> bool:
        """Returns whether each shard has a process of its own, started as `datasets` would start it."""
        return not (self.is_pure or self.in_kernel or self.named_workers)


def policy_for(traits: Traits, terms: Terms = Terms()) -> Policy:
    why = _why_as_written(traits, terms)
    only_calls_out = not (traits.state or _unlisted(traits))
    named_workers = terms.named_workers or (
        traits.shares_a_stream and only_calls_out and not (traits.uses_cuda or terms.only_kernel)
    )
    if named_workers:
        in_kernel = False
    elif why is None:
        in_kernel = traits.uses_cuda
    else:
        in_kernel = terms.only_kernel or not traits.has_processes
    return Policy(why, in_kernel, _resumes(traits, terms, why is None), named_workers)


def _why_as_written(traits: Traits, terms: Terms) -> Reason | None:
    """Returns the one reason that the user is told, or None for a pure function.

    `doubts` come from reading the function. `state` and `stopped_by` come later, so it may seem pure until it is called.
    """
    if traits.state:
        return state_reason(traits.state)
    if terms.only_kernel and not traits.uses_cuda:
        return Reason(Why.KERNEL_NAMED)
    return traits.stopped_by or next(iter(traits.doubts), None) or why_not_probed(traits, terms)


def state_reason(names: tuple[str, ...]) -> Reason:
    variables = [name for name in names if name not in _GENERATORS]
    return Reason(Why.STATE, ", ".join(variables)) if variables else Reason(Why.DRAWS)


def _unlisted(traits: Traits) -> list[Reason]:
    """Returns what takes it beyond the listed libraries and HTTP clients."""
    return [reason for reason in traits.doubts if reason.why is not Why.SERVICE]


def _resumes(traits: Traits, terms: Terms, is_pure: bool) -> bool:
    if traits.state or traits.opaque or traits.was_stopped_by(Why.NONDETERMINISTIC):
        return False
    if is_pure or terms.named_workers or terms.only_kernel or traits.has_output:
        return True
    return not (_unlisted(traits) or traits.writers or any(map(traits.was_stopped_by, _NOT_RESUMED)))


def why_not_probed(traits: Traits, terms: Terms, *, is_asked_for: bool = False) -> Reason | None:
    """Says why no trial call may be made. Without a seal, only `profile` may make one that could do harm."""
    if not traits.may_probe:
        return Reason(Why.NOT_PROBED)
    if traits.stopped_by and traits.stopped_by.why not in _STILL_PROBED:
        return traits.stopped_by
    if found := traits.doubt(Why.ASKS, Why.SHARED):
        return found
    if traits.uses_cuda and traits.doubts_in_kernel:
        return traits.doubts_in_kernel[0]
    if terms.seals and not traits.uses_cuda:
        return None
    if is_asked_for:
        return traits.doubt(Why.SERVICE, Why.HANDLE)
    return next(iter(traits.doubts), Reason(Why.WRITER, traits.writers[0]) if traits.writers else None)


def why_not_in_workers(traits: Traits, terms: Terms) -> Reason | None:
    """Says why the user's word is not enough for it to run outside the kernel."""
    if traits.state:
        return state_reason(traits.state)
    if traits.uses_cuda and not terms.gpu_workers:
        return Reason(Why.CUDA)
    if (traits.fork_refused or traits.was_stopped_by(Why.HANGS)) and not terms.gpu_workers:
        return traits.stopped_by
    if any(map(traits.was_stopped_by, _OF_THE_KERNEL_ALONE)):
        return traits.stopped_by
    return traits.doubt(Why.HANDLE, Why.ASKS)


@dataclass(frozen=True)
class Traits:
    """Traits are what a function was seen to capture and do, besides returning values.

    What follows from that is the `Policy`.
    """

    key: str = ""
    helpers: str = ""  # a digest of the user's imported code, which datasets' own hash leaves out
    opaque: tuple[str, ...] = ()  # variables that the key cannot cover
    doubts: tuple[Reason, ...] = ()  # what reading it shows that a pure function would not
    writers: tuple[str, ...] = ()  # native writers that it names, which Python's audit hook cannot see
    doubts_in_kernel: tuple[Reason, ...] = ()  # why a trial call in the kernel could not be undone
    reached: frozenset[int] | None = field(default=None, repr=False)  # ids of its functions; None if in doubt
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

    @property
    def shared_imports(self) -> SharedImports:
        if self.doubts:
            return SharedImports.NONE
        return SharedImports.PARTS if self.has_processes else SharedImports.ALL

    def doubt(self, *kinds: Why) -> Reason | None:
        return next((reason for reason in self.doubts if reason.why in kinds), None)

    def was_stopped_by(self, why: Why) -> bool:
        return self.stopped_by is not None and self.stopped_by.why is why

    def with_state(self, names: tuple[str, ...]) -> Traits:
        return replace(self, state=tuple(dict.fromkeys(self.state + names)))

    def with_reason(self, reason: Reason) -> Traits:
        """Returns these traits, once a call has shown `reason`."""
        if reason.why in (Why.STARTS_CUDA, Why.FORK_REFUSED) and not self.has_processes:
            return replace(self, uses_cuda=True)
        return replace(self, stopped_by=reason, fork_refused=reason.why is Why.FORK_REFUSED)
