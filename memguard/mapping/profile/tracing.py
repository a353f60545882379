"""Choose the rows on which a probe charges each line its cost."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from memguard.core.process.failure import Cause, Failure
from memguard.core.process.workers import request
from memguard.core.units import MB
from memguard.forecast.sampling import Sample
from memguard.mapping.profile.line_costs import last_line
from memguard.mapping.profile.probe_client import CALL_SECONDS, Prober
from memguard.mapping.profile.probe_server import LINE_FILE, Probe
from memguard.mapping.profile.scan import Scan
from memguard.mapping.profile.session import Bench
from memguard.report.parts import Line

_SHARE = 1 / 25  # of the budget
_MOST_ROWS = 200  # tracing makes each line of Python many times slower
_WORTH_LINES, _WORTH_LINES_SECONDS = 100 * MB, 5


def trace_lines(bench: Bench, scanned: Scan, row_seconds: float) -> None:
    """On the costliest batch in small, if that is what takes the memory."""
    if not bench.found.worst:
        return
    series, prober = bench.found.worst[0], bench.prober
    last = series.points[-1]
    heavy = (last.peak - series.points[0].peak) * series.rows / last.rows + last.peak > _WORTH_LINES
    if not (bench.effort.makes_every_check or heavy or row_seconds * bench.call.rows >= _WORTH_LINES_SECONDS):
        return
    if bench.spares_rows and last.peak < bench.meter.headroom / 2:
        return
    count = int(max(min(_SHARE * bench.budget / max(row_seconds, 1e-6), last.rows, _MOST_ROWS), 1))
    sample = replace(bench.usable(scanned.worst[0] if heavy else scanned.typical), start=None).replica(count)
    lines = prober.ask(request(Probe.trace, sample))
    prober.rows_called += count
    if not isinstance(lines, Failure):
        bench.note(lines=lines, traced=count)
    if heavy and count > 1:
        alone = prober.ask(request(Probe.trace, Sample(sample.split, sample.rows[:1])))
        prober.rows_called += 1
        bench.note(lines_alone=() if isinstance(alone, Failure) else alone)


def fatal_line(prober: Prober, folder: Path, headroom: int) -> tuple[Line, ...]:
    """The line at which one row alone ran out of memory. That row is called once more to find it."""
    failed = prober.failure
    if failed is None or not failed.failure.worker_lost or failed.failure.cause is not Cause.MEMORY:
        return ()
    sample = Sample(failed.split, range(failed.start, failed.stop))
    if not isinstance(prober.pool.call(request(Probe.trace, sample), CALL_SECONDS).value, Failure):
        return ()
    return last_line(folder / LINE_FILE, headroom)
