"""Take a preflight its whole way: trace the job, search for a batch, try the cards, and find a fix."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from typing import Any

from memguard.core.process import seal
from memguard.forecast.hollow.fit import Fit
from memguard.models.explorer import Explorer
from memguard.models.fixes import find_cure
from memguard.models.job import Job, of_cell
from memguard.models.session import Session
from memguard.models.target import Target, read_target
from memguard.models.view import PreflightView
from memguard.report.report import Report, keep

FIRST_TRACE_SECONDS = 600  # it includes the cell's own work on its data
SEARCH_SECONDS, CURE_SECONDS = 60, 120


def preflight(job: Job, target: Target, on_stage: Callable[[str], None] = lambda _: None) -> Report:
    with closing(Session(job, target)) as session:
        on_stage(f"Tracing the {job.noun} on hollow tensors")
        explorer = Explorer(session, FIRST_TRACE_SECONDS)
        report = explore(explorer, on_stage).report()
    keep(report)
    return report


def explore(explorer: Explorer, on_stage: Callable[[str], None]) -> PreflightView:
    written = explorer.written
    if written.verdict == "unknown":
        return PreflightView(written)
    explorer.allow(SEARCH_SECONDS)
    on_stage("Looking for the largest batch")
    largest, cards = explorer.largest_batch(), explorer.on_cards()
    if written.verdict == "fits":
        return PreflightView(written, largest, explorer.most_rows, cards)
    explorer.allow(CURE_SECONDS)
    on_stage("Trying fixes")
    return PreflightView(
        written, largest, explorer.most_rows, cards, find_cure(explorer), bool(written.job.text)
    )


def check_fit(
    cell: str,
    namespace: dict[str, Any],
    *,
    gpu: str | None = None,
    gpu_memory_limit: int | None = None,
    memory_limit: int | None = None,
    seconds: float = 30,
    finds_batch: bool = True,
    keeps_to_limit: bool = False,
) -> Fit:
    """Says whether a cell's models fit, within `seconds`. The user did not ask for this run, so it needs the seal."""
    if not seal.is_possible():
        return Fit("unknown", reason="this system cannot seal a process")
    try:
        job = of_cell(cell, namespace)
    except (SyntaxError, ValueError):
        return Fit("unknown", reason="the cell is not plain Python")
    with closing(Session(job, read_target(gpu, gpu_memory_limit, memory_limit))) as session:
        if keeps_to_limit:
            session.keep_to_limit()
        explorer = Explorer(session, seconds)
        outcome = explorer.written
        largest = explorer.largest_batch() if finds_batch else None
    if (need := outcome.binding) is None:
        return Fit("unknown", reason=outcome.reason)
    facts, device = outcome.trace.facts, "GPU" if outcome.is_gpu_binding else "RAM"
    return Fit(
        outcome.verdict,
        device,
        need.expected,
        need.room,
        facts.batch_size,
        largest,
        facts.is_accumulation_neutral,
        outcome.reason,
    )
