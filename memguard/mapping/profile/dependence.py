"""Learn what a function does besides returning: its state, and whether its batch matters."""

from __future__ import annotations

from dataclasses import replace

from memguard.core.process.failure import Cause, Failure
from memguard.core.process.workers import request
from memguard.forecast.sampling import Sample
from memguard.mapping.call.compare import Dependence
from memguard.mapping.function.policy import Traits
from memguard.mapping.profile.probe_client import Prober
from memguard.mapping.profile.probe_server import Probe


def with_state(prober: Prober, traits: Traits) -> Traits:
    """`traits`, plus whatever the probes so far have changed."""
    found = prober.ask(request(Probe.changes), timeout=None)
    if isinstance(found, Failure):
        return traits
    traits = replace(
        traits,
        set_up=tuple(
            label for label in dict.fromkeys(traits.set_up + found.set_up) if label not in found.changes
        ),
        weights=max(traits.weights, found.weights) if found.set_up else traits.weights,
        rounding=found.rounding,
    )
    prober.in_any_order &= not found.changes
    return traits.with_state(tuple(found.changes.values()))


def batch_dependence(
    prober: Prober, traits: Traits, sample: Sample, smaller: list[int]
) -> tuple[Dependence, tuple[str, ...]]:
    if not prober.call.batched:
        return Dependence.NONE, ()
    if prober.needs_its_batch:
        return Dependence.OTHER, ()
    # A mixed batch has no one rank, and state in the kernel cannot start afresh for each grouping.
    if prober.call.is_ranked or (traits.state and traits.uses_cuda):
        return Dependence.UNKNOWN, ()
    count = len(sample.rows)
    batches = [count, *smaller]
    results = []
    for batch_size in batches:
        if traits.state:
            prober.pool.reset()  # each grouping starts from the notebook's own state
        found = prober.ask(request(Probe.outputs, sample, batch_size, bool(traits.state)))
        prober.rows_called += count
        if isinstance(found, Failure):
            raised = found.cause in (Cause.EXCEPTION, Cause.REFUSED)
            return Dependence.OTHER if raised else Dependence.UNKNOWN, ()
        results.append(found)
    verdicts = [prober.ask(request(Probe.compare, results[0], other)) for other in results[1:]]
    known = [(Dependence.UNKNOWN, ()) if isinstance(verdict, Failure) else verdict for verdict in verdicts]
    return max(known, key=lambda verdict: verdict[0].value)
