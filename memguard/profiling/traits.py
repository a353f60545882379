"""Learn what a function does besides returning: its state, and whether its batch matters."""

from __future__ import annotations

from dataclasses import replace

from memguard.profiling.dependence import Outputs
from memguard.profiling.probe_client import Prober
from memguard.profiling.probe_server import Change
from memguard.profiling.sampling import Sample
from memguard.records.failure import Cause, Failure
from memguard.records.profile import Dependence, Traits
from memguard.usercode.values import is_cache_name


def with_state(prober: Prober, traits: Traits) -> Traits:
    """`traits`, plus whatever the probes so far have changed."""
    found = prober.ask("changes", timeout=None)
    changes: list[Change] = [] if isinstance(found, Failure) else found
    changes = [change for change in changes if change.label not in traits.ignored]
    if not changes:
        return traits
    prober.in_any_order = False
    names = tuple(dict.fromkeys([*traits.state, *(change.name for change in changes)]))
    collects = all(change.only_appended_to for change in changes) and (traits.collectors or not traits.state)
    return replace(
        traits, state=names, collectors=tuple(change.label for change in changes) if collects else ()
    )


def without_caches(prober: Prober, traits: Traits, sample: Sample) -> Traits:
    """A variable named as a cache is one if neither repeats nor order change what rows become."""
    if not traits.state or not all(is_cache_name(name) for name in traits.state) or traits.in_kernel:
        return traits
    labels = tuple(change.label for change in prober.ask("changes", timeout=None))
    warm = prober.ask("outputs", sample, 1, False)
    prober.pool.reset()
    forwards = prober.ask("outputs", sample, 1, False)
    prober.pool.reset()
    backwards = prober.ask("outputs_backwards", sample)
    prober.rows_called += 3 * len(sample.rows)
    outputs = (warm, forwards, backwards)
    if all(isinstance(found, Outputs) for found in outputs) and all(
        prober.ask("compare", forwards, other) == (Dependence.NONE, ()) for other in (warm, backwards)
    ):
        prober.in_any_order = True
        return replace(traits, state=(), collectors=(), ignored=labels)
    return traits


def batch_dependence(
    prober: Prober, traits: Traits, sample: Sample, cheap: bool
) -> tuple[Dependence, tuple[str, ...]]:
    if not prober.call.batched:
        return Dependence.NONE, ()
    if prober.needs_its_batch:
        return Dependence.OTHER, ()
    if traits.state and traits.in_kernel:
        return Dependence.UNKNOWN, ()
    count = len(sample.rows)
    windows = [count, 1, *([3] if cheap and count > 6 else [])]
    results = []
    for window in windows:
        if traits.state:
            prober.pool.reset()  # each grouping starts from the notebook's own state
        # A list that is only appended to may rightly differ, in ways that no row's output shows.
        found = prober.ask("outputs", sample, window, bool(traits.state) and not traits.collectors)
        prober.rows_called += count
        if isinstance(found, Failure):
            raised = found.cause in (Cause.EXCEPTION, Cause.REFUSED)
            return Dependence.OTHER if raised else Dependence.UNKNOWN, ()
        results.append(found)
    verdicts = [prober.ask("compare", results[0], other) for other in results[1:]]
    if any(isinstance(verdict, Failure) for verdict in verdicts):
        return Dependence.UNKNOWN, ()
    return max(verdicts, key=lambda verdict: verdict[0].value)
