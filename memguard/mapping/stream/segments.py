"""Map one segment after another under one plan, and choose how large the next should be."""

from __future__ import annotations

import math
import time
import uuid
import warnings
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from memguard.core.arrow import files
from memguard.core.machine.disk import discard
from memguard.core.process.reasons import Why
from memguard.core.store.chunk import Chunk, table_of
from memguard.core.store.destination import Destination
from memguard.core.units import GB, MB
from memguard.mapping.call.compare import Dependence, compare_tables
from memguard.mapping.call.map_call import DEFAULT_BATCH_SIZE, MapCall
from memguard.mapping.plan.plan import Planned
from memguard.mapping.planning import Planning
from memguard.mapping.profile.measurements import Profile
from memguard.mapping.profile.session import Effort
from memguard.mapping.run import reuse
from memguard.mapping.run.context import Restart
from memguard.mapping.run.job import Job
from memguard.mapping.run.pace import Pace
from memguard.mapping.stream import output_columns
from memguard.mapping.stream.reader import Segment
from memguard.mapping.stream.request import StreamRequest
from memguard.report.progress import Listener
from memguard.report.report import SkippedRow

SEGMENT_SECONDS = 10.0  # what a stop costs
# For workers that are slow to start, where each segment has new ones.
_LONGEST_SECONDS, _STARTS_IN_A_SEGMENT = 30.0, 10
SMALLEST_BYTES, _LARGEST_BYTES = 16 * MB, 1 * GB
_OF_THE_RESULT = (
    1 / 16
)  # so far; for a segment's draft, and for its input on disk, which bounds the extra disk
_OF_THE_HEADROOM, _MOST_IN_RAM = 1 / 5, 256 * MB
_SLOW_START_SECONDS = 0.2  # below this, a new fork is the cheapest way to hand a worker its rows
_FIRST_UNPROBED_ROWS, _FASTEST_GROWTH = 8, 8
_RECHECKED_ROWS = 8
_WORTH_MORE_WORKERS = 0.3  # seconds of work in a segment


class HiddenState(Exception):
    """The function keeps state that the rows so far were made without, since each worker saw only some of them."""


class Segments:
    """Maps each segment of one stream as a `Job`."""

    def __init__(
        self, request: StreamRequest, name: str | None, head: MapCall, planning: Planning, listener: Listener
    ) -> None:
        self._request, self._name, self._planning = request, name, planning
        self._write_rows = min(head.arguments["writer_batch_size"] or DEFAULT_BATCH_SIZE, head.rows)
        planning.engine.refuse(planning.traits)
        self.context = replace(planning.ready_to_run(planning.profile(Effort.BEFORE_RUN)), display=listener)
        self._head = self.context.call
        self._written_bytes = 0
        self._row_bytes = self.context.schedule.estimates.bytes_per_row
        known = self.context.schedule.estimates.seconds_per_row
        self._rows = self._seconds * self.context.pace.workers / known if known else _FIRST_UNPROBED_ROWS
        self.skipped: list[SkippedRow] = []

    @property
    def planned(self) -> Planned:
        """Returns the plan as the report has it, which is for the first rows."""
        return replace(self.context.planned, call=self._head)

    @property
    def _start_seconds(self) -> float:
        profile = self.context.planned.profile
        return profile.start_seconds + profile.warm_up_seconds

    @property
    def _keeps_workers(self) -> bool:
        """Returns whether this machine's workers are sent each segment's file, since new ones would be slow to start."""
        context = self.context
        is_slow = self._start_seconds > _SLOW_START_SECONDS or not context.engine.terms.quick_workers
        return (
            is_slow
            and context.engine.shares_memory
            and context.policy.is_pure
            and not context.policy.in_kernel
        )

    @property
    def _starts_slowly(self) -> bool:
        """Returns whether each segment pays much for starting its workers."""
        is_free = self._keeps_workers or self.context.policy.in_kernel
        return not is_free and self._start_seconds > _SLOW_START_SECONDS

    @property
    def _seconds(self) -> float:
        if not self._starts_slowly:
            return SEGMENT_SECONDS
        return min(max(_STARTS_IN_A_SEGMENT * self._start_seconds, SEGMENT_SECONDS), _LONGEST_SECONDS)

    @property
    def ram_for_input(self) -> float:
        """Forks share the kernel's RAM, so their input needs no disk. 0 for other workers, and for slow starters."""
        context, tuned = self.context, self.context.planned.tuned.extra_ram
        shares = context.engine.terms.quick_workers or context.policy.in_kernel
        if not shares or self._keeps_workers or self._starts_slowly:
            return 0
        headroom = context.meter.headroom - context.destination.ram
        size = min(
            _OF_THE_HEADROOM * headroom, (headroom - (tuned.expected if tuned else 0)) / 2, _MOST_IN_RAM
        )
        return size if size > SMALLEST_BYTES else 0

    def limits(self) -> tuple[float, float, float]:
        """Returns the next segment's rows, its bytes, and the seconds for reading it."""
        on_disk = max(SMALLEST_BYTES, _OF_THE_RESULT * self._written_bytes)
        on_disk = _LARGEST_BYTES if self._starts_slowly else min(on_disk, _LARGEST_BYTES)
        rows = min(self._rows, on_disk / max(self._row_bytes, 1))
        return (
            max(rows, self._request.unit * self.context.pace.workers),
            self.ram_for_input or on_disk,
            self._seconds,
        )

    def note(self, chunk: Chunk) -> None:
        self._written_bytes += chunk.size
        self._row_bytes = chunk.size / (chunk.stop - chunk.start)

    def note_changed(self, names: list[str]) -> None:
        """Hears which of the function's variables the stream has changed. Kept workers have the old values."""
        if names:
            self.close()
        for name in names:
            text = (
                f"reading the stream changes {name}, which the function uses. Rows are read ahead, so it sees "
                "later values than in the stream's own map. If that matters, yield the value with each row, or use "
                "memguard.load(stream.map(...))."
            )
            if text not in self.context.changes:
                self.context.change(text)
                warnings.warn(f"memguard: {text}", stacklevel=2)

    def run(self, segment: Segment, folder: Path) -> Chunk:
        began, rows = time.monotonic(), len(segment.dataset)
        chunk, skipped = self._map(segment, folder)
        self.skipped += skipped
        fitting = rows * self._seconds / (time.monotonic() - began)
        self._rows = min(fitting, _FASTEST_GROWTH * max(rows, self._rows))
        return chunk

    def close(self) -> None:
        pool, self.context.idle_pool = self.context.idle_pool, None
        if pool is not None:
            pool.on_tick = self.context.display.write
            pool.close()

    def agrees(self, segment: Segment, stored: Chunk, folder: Path) -> bool:
        """Returns whether its first rows still come out the same. Files and settings may have changed."""
        rows = min(
            max(self._request.unit, 1 if self._head.batched else _RECHECKED_ROWS), len(segment.dataset)
        )
        self.context.only_checks = True
        try:
            again, _ = self._map(segment.first(rows), folder)
        except Restart as restart:  # those rows have effects, which must not be repeated
            return not (restart.afresh or restart.traits.state or restart.traits.was_stopped_by(Why.RAISED))
        finally:
            self.context.only_checks = False
        if again.file is None or again.features is None or stored.features is None or not stored.rows:
            return not again.rows
        try:
            if not again.features.keys() <= stored.features.keys():
                return False
            now = list(
                files.recast([output_columns.with_all(table_of(again), stored.features)], stored.features)
            )
            before = table_of(stored)
            found, _ = compare_tables(
                [before.slice(0, again.rows)], now, self.context.traits.rounding, [before]
            )
            return found is Dependence.NONE or found is self.context.schedule.dependence is Dependence.PADDING
        except (ValueError, TypeError, NotImplementedError):  # no longer of the stored types
            return False
        finally:
            discard(again.file)

    def _map(self, segment: Segment, folder: Path) -> tuple[Chunk, list[SkippedRow]]:
        context, draft = self.context, folder / uuid.uuid4().hex
        call = self._request.call_on(self._name, segment, writer_batch_size=self._write_rows)
        # Wherever its input is, the output goes to files.
        call = replace(
            call, splits=(replace(call.splits[0], in_files=True),), row_timeout=self._head.row_timeout
        )
        context.planned = replace(
            context.planned,
            call=call,
            schedule=replace(context.schedule, estimates=replace(context.schedule.estimates, density={})),
        )
        context.left_out, context.blamed = {}, None
        context.keeps_workers, context.folders = self._keeps_workers, (folder,)
        context.is_serial = False  # so that the audit looks for state that a new worker would lose
        pace, workers = context.pace, context.pace.workers
        work = (pace.seconds_per_row or math.inf) * call.rows
        if is_brief := work < _WORTH_MORE_WORKERS and context.idle_pool is None:
            pace.workers = 1
        try:
            with closing(self._planning.stored_work(call, Destination(draft))) as stored_work:
                stored_work.open(resume=False)
                mapped = Job(context, stored_work, lambda profile: self._replan(profile, call)).run()
                declared = (
                    None if self._request.given.get("features") else self._request.splits[self._name].features
                )
                file, rows, features = output_columns.write_result(mapped, declared or {}, folder)
                skipped = [replace(each, row=each.row + segment.start) for each in stored_work.skipped]
                touched = reuse.reads_and_writes(stored_work.done_by_split[0].chunks)
        finally:
            discard(draft)
            pace.workers = workers if is_brief else pace.workers
            context.planned = self.planned  # which lets go of the segment
        size, reasons = file.stat().st_size if file else 0, {each.row: each.error for each in skipped}
        chunk = Chunk(
            segment.start,
            segment.stop,
            context.pace.batch_size,
            rows,
            file,
            size,
            features,
            skipped=reasons,
            **touched,
        )
        return chunk, skipped

    def _replan(self, profile: Profile, call: MapCall) -> Planned:
        if profile.traits.was_stopped_by(Why.NONDETERMINISTIC):
            self.context.planned = self._planning.replan(profile)
            self.context.pace, self.skipped = Pace.of(self.context.schedule), []
            raise HiddenState
        planned = self._planning.replan(profile)
        return replace(
            planned,
            call=call,
            schedule=replace(planned.schedule, estimates=replace(planned.schedule.estimates, density={})),
        )
