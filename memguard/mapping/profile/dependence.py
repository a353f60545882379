"""Learn whether a row's output depends on its batch, by mapping the same rows in several groupings.

The rows are a mix of short, long, repeated, null, empty and NaN ones.
"""

from __future__ import annotations

from memguard.core.process.failure import Cause, Failure
from memguard.core.process.workers import request
from memguard.forecast.sampling import Batch, Sample
from memguard.mapping.call.compare import Dependence
from memguard.mapping.profile.probe_client import Prober
from memguard.mapping.profile.probe_server import Probe
from memguard.mapping.profile.session import Session
from memguard.mapping.profile.timing import CHEAPEST_CALL

# More rows catch rarer dependence, and cost more.
_SHARE = 1 / 10  # of the budget
_PASSES = 3  # the rows are mapped together, singly and in threes
_FEWEST_ROWS, _MOST_ROWS = 5, 48  # the fewest are the shortest, the longest, two others and a repeat
_CHECKED_ANYWAY = 4  # rows that are checked together even where the batch size search stopped sooner
_SMALL_MIXTURE = 6  # rows: too few to be worth regrouping in threes
_TELLING_ROWS = 8  # for a proof, where batches were not checked

Verdict = tuple[Dependence, tuple[str, ...]]  # with the columns in which it showed


def check_batches(session: Session, everywhere: Batch, row_seconds: float) -> None:
    """Notes the dependence, and the rows on which a fix should later be proven."""
    everywhere, count = session.usable(everywhere), _rows_to_check(session, row_seconds)
    samples = _with_empty_rows(session.prober, everywhere.mixture(count)) if session.call.batched else []
    smaller = [1, 3] if count > _SMALL_MIXTURE else [1]
    verdicts = [_compare_groupings(session, sample, smaller) for sample in samples]
    dependence, columns = _worst(verdicts + _check_a_cap(session, count))
    telling = samples or [everywhere.mixture(_TELLING_ROWS)]
    session.note(
        dependence=dependence,
        dependent_columns=columns,
        checked_rows=sum(len(set(sample.rows)) for sample in samples),
        telling_rows=tuple((sample.split, row) for sample in telling for row in sample.rows),
    )


def _rows_to_check(session: Session, row_seconds: float) -> int:
    most = _MOST_ROWS
    if session.found.worst:  # the longest row may pad all the others
        last = session.found.worst[0].points[-1]
        row_seconds = max(row_seconds, last.seconds / last.rows)
        most = min(most, max(last.rows, _CHECKED_ANYWAY))
    in_time = _SHARE * session.budget / (_PASSES * max(row_seconds, CHEAPEST_CALL))
    return int(min(max(in_time, _FEWEST_ROWS), most))


def _with_empty_rows(prober: Prober, mixture: Sample) -> list[Sample]:
    """Adds empty rows to a sample. Null, empty and NaN rows are the ones that get filled in from their neighbours."""
    samples = {mixture.split: list(mixture.rows)}
    found = prober.ask(request(Probe.empty_rows, prober.columns_read), timeout=None)
    for empty in [] if isinstance(found, Failure) else found:
        first_rows = range(min(_FEWEST_ROWS, prober.call.splits[empty.split].rows))
        rows = [*(samples.get(empty.split) or first_rows), *empty.rows]
        # A row that fails is no dependence, so any such are found first.
        prober.measure(Sample(empty.split, rows[-len(empty.rows) - 1 :]))
        samples[empty.split] = [row for row in rows if row not in prober.bad_rows]
    return [Sample(split, rows) for split, rows in samples.items() if rows]


def _check_a_cap(session: Session, checked: int) -> list[Verdict]:
    """Checks for a cap on the rows that a batch keeps.

    A function that keeps a batch's best so many rows keeps all of a small sample, so it gets a larger one.
    """
    if not (session.call.batched and session.found.worst):
        return []
    points = session.found.worst[0].points
    if not points[0].keeps_rows or points[-1].keeps_rows or points[-1].rows <= checked:
        return []
    rows = range(min(points[-1].rows, session.call.splits[0].rows))
    sample = Sample(0, [row for row in rows if row not in session.prober.bad_rows])
    return [_compare_groupings(session, sample, [len(rows) // 2 + 1])]


def _compare_groupings(session: Session, sample: Sample, smaller: list[int]) -> Verdict:
    """Compares the sample as one batch with the same rows in batches of each `smaller` size."""
    prober, traits = session.prober, session.found.traits
    if prober.needs_its_batch:
        return Dependence.OTHER, ()
    # A mixed batch has no one rank, and state in the kernel cannot start afresh for each grouping.
    if prober.call.is_ranked or (traits.state and traits.uses_cuda):
        return Dependence.UNKNOWN, ()
    results = []
    for batch_size in (len(sample.rows), *smaller):
        if traits.state:
            prober.pool.reset()  # each grouping starts from the notebook's own state
        found = prober.ask(request(Probe.outputs, sample, batch_size, bool(traits.state)))
        prober.rows_called += len(sample.rows)
        if isinstance(found, Failure):
            raised = found.cause in (Cause.EXCEPTION, Cause.REFUSED)
            return Dependence.OTHER if raised else Dependence.UNKNOWN, ()
        results.append(found)
    verdicts = [prober.ask(request(Probe.compare, results[0], other)) for other in results[1:]]
    return _worst([(Dependence.UNKNOWN, ()) if isinstance(each, Failure) else each for each in verdicts])


def _worst(verdicts: list[Verdict]) -> Verdict:
    return max(verdicts, key=lambda verdict: verdict[0].value, default=(Dependence.NONE, ()))
