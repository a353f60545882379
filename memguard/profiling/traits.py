"""Learn what a function does besides returning: its state, and whether its batch matters."""

from __future__ import annotations

from dataclasses import replace

from memguard.profiling.probe_client import Abort, Prober
from memguard.profiling.probe_server import Probe
from memguard.profiling.sampling import Sample
from memguard.records.failure import Cause, Failure
from memguard.records.policy import policy_for
from memguard.records.profile import Dependence
from memguard.records.traits import Reason, Traits, Why
from memguard.sandbox.workers import request


def with_state(prober: Prober, traits: Traits) -> Traits:
    """`traits`, plus whatever the probes so far have changed."""
    found = prober.ask(request(Probe.changes), timeout=None)
    if isinstance(found, Failure):
        return traits
    changes, changed = found.changes, {change.label for change in found.changes}
    traits = replace(
        traits,
        set_up=tuple(label for label in dict.fromkeys(traits.set_up + found.set_up) if label not in changed),
        weights=max(traits.weights, found.weights) if found.set_up else traits.weights,
        rounding=found.rounding,
        modes=found.modes or traits.modes,
    )
    for reason in (Reason(Why.UNSEEN, name) for name in found.unseen):
        if policy_for(traits := traits.with_reason(reason), prober.terms).once:
            raise Abort(Failure.because(Cause.OUTSIDE, reason))
    if not changes:
        return traits
    prober.in_any_order = False
    names = tuple(dict.fromkeys([*traits.state, *(change.name for change in changes)]))
    collects = all(change.only_appended_to for change in changes) and (traits.collectors or not traits.state)
    return replace(
        traits, state=names, collectors=tuple(change.label for change in changes) if collects else ()
    )


def batch_dependence(
    prober: Prober, traits: Traits, sample: Sample, smaller: list[int]
) -> tuple[Dependence, tuple[str, ...]]:
    if not prober.call.batched:
        return Dependence.NONE, ()
    if prober.needs_its_batch:
        return Dependence.OTHER, ()
    # A mixed batch has no one rank. A function that picks its GPU by that is probed on rank 0 alone.
    if (prober.call.is_ranked and not traits.on_gpu) or (traits.state and traits.uses_cuda):
        return Dependence.UNKNOWN, ()
    count = len(sample.rows)
    windows = [count, *smaller]
    results = []
    for window in windows:
        if traits.state:
            prober.pool.reset()  # each grouping starts from the notebook's own state
        # A list that is only appended to may rightly differ, in ways that no row's output shows.
        found = prober.ask(
            request(Probe.outputs, sample, window, bool(traits.state) and not traits.collectors)
        )
        prober.rows_called += count
        if isinstance(found, Failure):
            raised = found.cause in (Cause.EXCEPTION, Cause.REFUSED)
            return Dependence.OTHER if raised else Dependence.UNKNOWN, ()
        results.append(found)
    verdicts = [prober.ask(request(Probe.compare, results[0], other)) for other in results[1:]]
    known = [(Dependence.UNKNOWN, ()) if isinstance(verdict, Failure) else verdict for verdict in verdicts]
    return max(known, key=lambda verdict: verdict[0].value)
