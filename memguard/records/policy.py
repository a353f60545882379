"""What we may do with a function, given what it was seen to do. Every such decision is made here."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.records.traits import Reason, Traits, Why


@dataclass(frozen=True)
class Terms:
    """What an engine offers."""

    only_kernel: bool = False
    gpu_workers: bool = False  # its workers can use CUDA


@dataclass(frozen=True)
class Policy:
    in_kernel: bool  # and so unprotected
    in_order: bool  # one process sees the rows one after another
    repeats: bool  # one row may be called again, on its own
    replays: bool  # the work of a lost worker may be done again, from the start if need be
    shares: bool  # it is not repeated, but gets the user's num_proc while it shows no state
    reuses: bool  # stored parts may stand for rows
    why_kernel: Reason | None = None
    why_once: Reason | None = None

    @property
    def once(self) -> bool:
        """Its effects outlive any process of ours, so each row gets one call, and none is a probe."""
        return self.why_once is not None


def policy_for(traits: Traits, terms: Terms = Terms()) -> Policy:
    why_once = _why_once(traits)
    why_kernel = _why_kernel(traits, terms, why_once is not None)
    in_order = bool(why_once or traits.state)
    return Policy(
        in_kernel=why_kernel is not None,
        in_order=in_order,
        repeats=not in_order,
        replays=not why_once and not (why_kernel and traits.state),
        shares=bool(why_once and not why_kernel and not traits.state),
        reuses=not traits.opaque,
        why_kernel=why_kernel,
        why_once=why_once,
    )


def _why_once(traits: Traits) -> Reason | None:
    if traits.handles:
        return Reason(Why.HANDLE, traits.handles[0])
    return traits.outside or (None if traits.probed else Reason(Why.NOT_PROBED))


def _why_kernel(traits: Traits, terms: Terms, once: bool) -> Reason | None:
    if traits.uses_cuda and not terms.gpu_workers:
        return Reason(Why.CUDA)
    if traits.homebound:
        return traits.homebound
    if traits.handles:
        return Reason(Why.HANDLE, traits.handles[0])
    if once and traits.iterators:
        return Reason(Why.ITERATOR, traits.iterators[0])
    return Reason(Why.ASKED) if terms.only_kernel else None
