"""What we may do with a function, given what it was seen to do. Every such decision is made here."""

from __future__ import annotations

from dataclasses import dataclass

from memguard.records.traits import Reason, Traits, Why


@dataclass(frozen=True)
class Terms:
    """What an engine offers."""

    only_kernel: bool = False
    named_workers: bool = False  # the user's word that workers will do, whatever we cannot see
    quick_workers: bool = False  # one starts in well under a second
    gpu_workers: bool = False  # its workers can use CUDA


@dataclass(frozen=True)
class Policy:
    in_kernel: bool  # and so unprotected
    fresh: bool  # any other process is a fresh interpreter, and no fork
    in_order: bool  # one process sees the rows one after another
    repeats: bool  # one row may be called again, on its own
    replays: bool  # the work of a lost worker may be done again, from the start if need be
    shares: bool  # it is not repeated, but gets the user's num_proc while it shows no state
    reuses: bool  # stored parts may stand for rows
    why_kernel: Reason | None = None
    why_once: Reason | None = None
    trusts: bool = False  # the user has named the workers, so what we cannot check is no ground for refusal
    risks: tuple[Reason, ...] = ()  # what would have kept it in the kernel, but for the user's word

    @property
    def once(self) -> bool:
        """Its effects outlive any process of ours, so each row gets one call, and none is a probe."""
        return self.why_once is not None


def policy_for(traits: Traits, terms: Terms = Terms()) -> Policy:
    doubts = _doubts(traits)
    why_once = _why_once(traits, terms)
    why_kernel = _why_kernel(traits, terms, why_once is not None)
    if doubts and not terms.named_workers:
        why_kernel = why_kernel or doubts[0]
    in_order = bool(why_once or traits.state or traits.unsteady)
    return Policy(
        in_kernel=why_kernel is not None,
        fresh=traits.hangs_in_fork or traits.fork_refused or terms.only_kernel,
        in_order=in_order,
        repeats=not in_order,
        replays=not why_once and not (why_kernel and traits.state),
        shares=bool(why_once) and not (why_kernel or traits.state or traits.unsteady or traits.shared),
        reuses=not (traits.opaque or traits.unseen or traits.unsteady),
        why_kernel=why_kernel,
        why_once=why_once,
        trusts=terms.named_workers,
        risks=doubts if terms.named_workers else (),
    )


def _doubts(traits: Traits) -> tuple[Reason, ...]:
    """What may leave its effects behind in a worker, unnoticed."""
    found = [Reason(Why.SHARED, name) for name in traits.shared]
    found += [Reason(Why.UNSEEN, name) for name in traits.unseen]
    found += [Reason(Why.HEAVY, name) for name in traits.heavy.values()]
    if traits.outside and traits.outside.why is Why.KEPT_FILE and traits.can_keep:
        found.append(traits.outside)
    return tuple(found)


def _why_once(traits: Traits, terms: Terms) -> Reason | None:
    if traits.handles:
        return Reason(Why.HANDLE, traits.handles[0])
    if traits.shared:
        return Reason(Why.SHARED, traits.shared[0])
    if traits.unseen and not terms.named_workers:
        return Reason(Why.UNSEEN, traits.unseen[0])
    if traits.outside or traits.clients:
        return traits.outside or Reason(Why.NETWORK)
    if traits.homebound and traits.homebound.why is Why.INHERITED:
        return traits.homebound
    return None if traits.probed else Reason(Why.NOT_PROBED)


def _why_kernel(traits: Traits, terms: Terms, once: bool) -> Reason | None:
    if traits.uses_cuda and not terms.gpu_workers:
        return Reason(Why.CUDA)
    if terms.only_kernel:
        return Reason(Why.ASKED)
    if traits.homebound:
        return traits.homebound
    if traits.handles:
        return Reason(Why.HANDLE, traits.handles[0])
    return Reason(Why.ITERATOR, traits.iterators[0]) if once and traits.iterators else None
