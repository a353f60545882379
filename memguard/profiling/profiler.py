"""The order and budget of the probes."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np

from memguard.call import MapCall
from memguard.capture.state import StateTracker
from memguard.display import Display
from memguard.errors import MemGuardError
from memguard.machine import Machine, cuda
from memguard.options import Options
from memguard.planning.wording import unprotected
from memguard.profiling import effects, scan
from memguard.profiling.ladder import Bounds, climb
from memguard.profiling.probe import Inspection, Probe
from memguard.profiling.prober import Abort, Prober
from memguard.profiling.profile import Point, Profile, Series, Traits
from memguard.profiling.sampling import Batch, Sample
from memguard.running.recovery import disk_full_error
from memguard.sandbox import native
from memguard.sandbox.caller import Caller
from memguard.sandbox.failure import Cause, Failure
from memguard.sandbox.host import capture_function
from memguard.sandbox.inline import Inline
from memguard.sandbox.inside import Setup
from memguard.sandbox.pool import Pool
from memguard.sandbox.watchdog import Watchdog
from memguard.units import MB

NOT_PROBED = "was not probed"
_USES_CUDA = "uses CUDA"
_LONGEST_BUDGET, _SHORTEST_BUDGET = 7.5, 0.5
_SHARE_OF_JOB = 0.12
_LADDER_RAM = 400 * MB
_PLAIN_RUNS = 3


def profile_call(
    call: MapCall, options: Options, machine: Machine, watchdog: Watchdog, display: Display, *, thorough: bool
) -> Profile:
    """With `thorough` off, a short job gets a short profile."""
    if not call.rows:
        return Profile(Traits(), unmeasured="no row reaches the function")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="memguard-", ignore_cleanup_errors=True) as folder:
        profiler = _Profiler(call, options, machine, watchdog, display, Path(folder), thorough)
        if reason := profiler.in_child():
            profiler.in_kernel(reason)
    found = replace(profiler.found, seconds=time.monotonic() - began)
    if options.engine == "kernel" and not found.traits.in_kernel:
        found = replace(found, traits=replace(found.traits, in_kernel='was given engine="kernel"'))
    return found


class _Profiler:
    def __init__(
        self,
        call: MapCall,
        options: Options,
        machine: Machine,
        watchdog: Watchdog,
        display: Display,
        folder: Path,
        thorough: bool,
    ) -> None:
        self._call, self._options, self._machine = call, options, machine
        self._watchdog, self._display, self._folder = watchdog, display, folder
        self._thorough = thorough
        self._began = time.monotonic()
        self._budget = _LONGEST_BUDGET
        self.found = Profile(Traits(), kernel_threads=native.current_threads())

    def _note(self, **figures: object) -> None:
        self.found = replace(self.found, **figures)  # type: ignore[arg-type]

    def _note_traits(self, **traits: object) -> None:
        self._note(traits=replace(self.found.traits, **traits))  # type: ignore[arg-type]

    def _time_left(self) -> float:
        return self._budget - (time.monotonic() - self._began - self.found.warm_up_seconds)

    def in_child(self) -> str | None:
        """Returns why the function needs the kernel, if it does."""
        probe = Probe(self._call, self._folder, self._options.skip_errors, in_kernel=False)
        with closing(Pool(probe, Setup(1, guarded=True), self._watchdog, lambda _: None)) as pool:
            prober = Prober(self._call, pool, self._options.skip_errors)
            try:
                inspection = self._inspect(prober)
                if inspection.on_gpu:
                    return _USES_CUDA
                if inspection.handles:
                    self._note_traits(in_kernel=f"uses {inspection.handles[0]}, a live file or connection")
                    self._leave_unprobed(f"uses {inspection.handles[0]}, which a probe could write to")
                elif self._options.probe:
                    self._probe(prober)
                else:
                    self._leave_unprobed(NOT_PROBED)
            except Abort as abort:
                if abort.failure.cause is Cause.NEEDS_KERNEL:
                    return _USES_CUDA if abort.failure.error else abort.failure.detail
                self._aborted(abort.failure)
            finally:
                self._note(failure=prober.failure, rows_called=prober.rows_called)
        if self.found.traits.outside and inspection.iterators and not self.found.traits.in_kernel:
            self._note_traits(
                in_kernel=f"advances {inspection.iterators[0]}, which no other process can do for it"
            )
        return None

    def in_kernel(self, reason: str) -> None:
        if self._options.engine == "workers":
            raise MemGuardError(
                f'The function {reason}, so it cannot run in workers. Leave out engine="workers".'
            )
        self._began = time.monotonic()
        self.found = Profile(Traits(in_kernel=reason), rows_called=self.found.rows_called)
        probe = Probe(self._call, self._folder, self._options.skip_errors, in_kernel=True)
        prober = Prober(
            self._call,
            Inline(probe, self._watchdog, lambda _: None, Caller.is_async(self._call)),
            self._options.skip_errors,
        )
        inspection = self._inspect(prober)
        # Only a GPU is worth unprotected probes, and only where they can be undone.
        if not self._options.probe or reason != _USES_CUDA or inspection.handles or inspection.iterators:
            self._leave_unprobed(NOT_PROBED)
            return
        self._display.notice(unprotected(reason))
        with self._undone(), open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
            try:
                self._probe(prober)
            except Abort as abort:
                self._aborted(abort.failure)
            finally:
                self._note(failure=prober.failure, rows_called=self.found.rows_called + prober.rows_called)
                cuda.release()

    @contextmanager
    def _undone(self) -> Iterator[None]:
        before = capture_function(self._call, read_gpu=True)
        tracker = StateTracker(before.variables)
        snapshot = tracker.snapshot()
        try:
            yield
        finally:
            if capture_function(self._call, read_gpu=True).changed_since(before.digests):
                tracker.restore(snapshot)
        if stuck := capture_function(self._call, read_gpu=True).changed_since(before.digests):
            raise MemGuardError(
                f"Probing changed {before.variables[stuck[0]].name}, and that could not be undone. "
                "Make it afresh, and use probe=False (--no-probe)."
            )

    def _inspect(self, prober: Prober) -> Inspection:
        self._display.stage("Reading the function")
        found = prober.ask("inspect", timeout=None)
        if isinstance(found, Failure) and found.cause is Cause.CRASH:
            found = prober.ask("inspect", timeout=None)
        if isinstance(found, Failure):
            found = Inspection("", ("the function",), (), (), {}, 0, False)
        self._note_traits(key=found.key, opaque=found.opaque, captured=found.sizes, weights=found.weights)
        self._began = time.monotonic()
        return found

    def _leave_unprobed(self, why: str) -> None:
        traits = replace(self.found.traits, outside=why)
        self.found = Profile(traits, sizes=self.found.sizes, unmeasured=f"the function {why}")

    def _aborted(self, failure: Failure) -> None:
        if failure.cause is Cause.DISK_FULL:
            raise disk_full_error()
        if failure.cause is Cause.OUTSIDE:
            self._leave_unprobed(failure.detail)
        else:
            self._note(worst=(), unmeasured=f"in a probe, the function {failure.detail}")

    def _probe(self, prober: Prober) -> None:
        self._display.stage("Trying the first rows")
        self._warm_up(prober)
        self._display.stage("Sizing every row")
        scanned = self._scan(prober)
        self._display.stage("Timing ordinary rows")
        seconds_a_row = self._time_ordinary_rows(prober, scanned.everywhere)
        self._time_typical_batch(prober, scanned.typical, seconds_a_row)
        self._note(traits=effects.with_state(prober, self.found.traits))
        self._display.stage("Growing the costliest batch")
        self._measure_memory(prober, scanned)
        self._note(traits=effects.with_state(prober, self.found.traits))
        self._display.stage("Checking whether the batch changes a row")
        self._check_batches(prober, scanned, seconds_a_row)
        self._time_threads(prober, scanned.everywhere)
        if not self.found.worst:
            self._note(unmeasured="no probe of the function finished")

    def _warm_up(self, prober: Prober) -> None:
        """Row 0 first, as a serial map would; then rows from all over, if that one fails."""
        number, split = next((number, split) for number, split in enumerate(self._call.splits) if split.rows)
        for row in np.unique(np.linspace(0, split.rows - 1, 32).astype(int)).tolist():
            first = prober.measure(Sample(number, range(row, row + 1)))
            if first is not None or prober.needs_its_batch:
                self._note(warm_up_seconds=first.seconds if first else 0)
                break
        if prober.latest is not None and (gpu := prober.latest.gpu):
            if isinstance(prober.pool, Pool):  # it started CUDA itself, as every worker would again
                raise Abort(Failure(Cause.NEEDS_KERNEL, _USES_CUDA))
            self._note(gpu_uuid=gpu.uuid, gpu_held=gpu.allocated)
        self._note(traits=effects.with_state(prober, self.found.traits))

    def _scan(self, prober: Prober) -> scan.Scan:
        columns = prober.latest.columns if prober.latest else None
        for most_rows in (scan.MOST_ROWS, 100_000):
            found = prober.ask("scan", columns, 2.0, most_rows, timeout=None)
            if isinstance(found, scan.Scan):
                self._note(sizes=found.sizes)
                return found
        raise Abort(replace(found, detail=f"could not be given rows: sizing them {found.detail}"))

    def _time_ordinary_rows(self, prober: Prober, everywhere: Batch) -> float:
        """Equal samples of other rows each time. What stays behind after each is a leak."""
        most = max(min(self._call.window, self._call.rows // _PLAIN_RUNS), 1)
        rows, variant, pace = 1, 0, self.found.warm_up_seconds
        points: list[Point] = []
        while len(points) < _PLAIN_RUNS and variant < 12:
            point = prober.measure(everywhere.without(prober.bad_rows).ordinary(rows, variant))
            variant += 1
            if point is None:
                rows, most = (
                    (min(2 * rows, most), most) if prober.needs_its_batch else (max(rows // 4, 1),) * 2
                )
                points = []
                continue
            pace = point.seconds / rows
            if not self._thorough:
                job = pace * self._call.rows
                self._budget = min(max(_SHARE_OF_JOB * job, _SHORTEST_BUDGET), _LONGEST_BUDGET)
            wanted = int(min(self._budget / 22 / pace, 10 * rows, most))
            roomy = (point.peak - point.kept) * wanted / rows < min(_LADDER_RAM, self._watchdog.headroom / 3)
            if not points and wanted >= 2 * rows and (roomy or rows == 1):
                rows = wanted if roomy else 2
            else:
                points.append(point)
        self._note(plain=tuple(points), warm_up_seconds=max(self.found.warm_up_seconds - pace, 0))
        if isinstance(prober.pool, Pool) and points and prober.latest:
            self._watchdog.refresh()
            self._note(
                worker_overhead=max(self._watchdog.used - self._watchdog.baseline - points[-1].kept, 0)
            )
        return pace

    def _time_typical_batch(self, prober: Prober, typical: Batch, seconds_a_row: float) -> None:
        """A batch's time and output can follow its longest row, which a small sample lacks."""
        plain = self.found.plain
        if not self._call.batched or not plain or typical.longest < 1.2 * plain[-1].longest:
            return
        typical = typical.without(prober.bad_rows)
        bounds = Bounds(min(typical.rows, max(plain[-1].rows, 4)), self._budget / 9, self._ladder_ram())
        self._note(
            typical=_series(typical, climb(lambda rows: prober.measure(typical.replica(rows)), bounds))
        )

    def _ladder_ram(self) -> float:
        return min(_LADDER_RAM, self._watchdog.headroom / 2)

    def _measure_memory(self, prober: Prober, scanned: scan.Scan) -> None:
        prober.ask("pin_heap")
        estimates_gpu = (
            self._options.gpu_memory_limit and self.found.traits.weights and not self.found.gpu_uuid
        )
        seconds = self._time_left() * (0.7 if self._call.batched else 0.9) * (0.7 if estimates_gpu else 1)
        deadline = time.monotonic() + seconds
        batches = list(scanned.worst)
        found = []
        while batches:
            batch = batches.pop(0)
            share = (deadline - time.monotonic()) * (0.6 if batches else 1)
            series = self._grow(prober, batch, scanned.typical, share)
            found += [series] if series.points else []
            # One row's own spike can hide the growth with the rows, so measure that without it.
            if len(found) == 1 and series.points and _is_all_spike(series, self.found.plain):
                rest = scanned.heaviest
                batches.append(rest.without(rest.members[rest.sizes > 4 * max(rest.mean, 1)].tolist()))
        if prober.real_batch is not None:
            found.append(Series(prober.real_batch.rows, 0, 0, (prober.real_batch,)))
        self._note(worst=tuple(found))
        if estimates_gpu:
            batch = scanned.worst[0].without(prober.bad_rows)
            bounds = Bounds(min(batch.rows, 4), 0, self._ladder_ram())
            points = climb(lambda rows: prober.measure(batch.replica(rows), count_tensors=True), bounds)
            self._note(tensors=_series(batch, points) if points else None)

    def _grow(self, prober: Prober, batch: Batch, typical: Batch, seconds: float) -> Series:
        for _ in range(4):  # under on_error="skip", the longest rows may be among the bad ones
            known = len(prober.bad_rows)
            batch = batch.without(prober.bad_rows)
            usual = replace(typical.without(prober.bad_rows), split=batch.split)
            # What one batch leaves behind is still there during the next.
            follows = self._call.splits[batch.split].rows > batch.rows and batch.split == typical.split

            def measure(
                rows: int, batch: Batch = batch, usual: Batch = usual, follows: bool = follows
            ) -> Point | None:
                lead = [replace(usual, start=None).replica(rows)] if follows and rows > 1 else []
                return prober.measure(*lead, batch.replica(rows))

            points = climb(measure, Bounds(batch.rows, seconds, self._ladder_ram(), self._gpu_room()))
            if len(prober.bad_rows) == known or len(points) > 2:
                break
        return _series(batch, points)

    def _gpu_room(self) -> float | None:
        device = self._machine.gpu(self.found.gpu_uuid)
        if self.found.gpu_uuid is None:
            return None
        room = min(
            device.free if device else np.inf,
            (self._options.gpu_memory_limit or np.inf) - self.found.gpu_held,
        )
        return self.found.gpu_held + room / 2

    def _check_batches(self, prober: Prober, scanned: scan.Scan, seconds_a_row: float) -> None:
        everywhere = scanned.everywhere.without(prober.bad_rows)
        pace, most = seconds_a_row, 48
        if self.found.worst:  # the longest row may pad all the others
            last = self.found.worst[0].points[-1]
            pace, most = max(pace, last.seconds / last.rows), min(most, max(last.rows, 4))
        allowed = max(self._time_left(), self._budget / 6) * 0.6
        count = int(min(max(allowed / (3 * max(pace, 0.003)), 5), most))
        sample = everywhere.mixture(count)
        self._note(traits=effects.without_caches(prober, self.found.traits, everywhere.mixture(6)))
        dependence, columns = effects.batch_dependence(prober, self.found.traits, sample, count > 6)
        self._note(dependence=dependence, padded_columns=columns)

    def _time_threads(self, prober: Prober, everywhere: Batch) -> None:
        """Once more with the kernel's own thread setting, in a fresh child so that pools start as they would."""
        plain, pool = self.found.plain, prober.pool
        if not isinstance(pool, Pool) or not plain or self.found.kernel_threads == 1:
            return
        alone = float(np.median([point.seconds for point in plain]))
        if self.found.warm_up_seconds > 3 or (
            not self._thorough and alone / plain[0].rows * self._call.rows < 2
        ):
            return
        pool.reset()
        pool.setup = Setup(self.found.kernel_threads, guarded=True, parallel_tokenizers=True)
        everywhere = everywhere.without(prober.bad_rows)
        timeout = self.found.warm_up_seconds + max(6 * alone, 2.0)
        times: list[float] = []
        for rows in (1, plain[0].rows, plain[0].rows):
            began = time.monotonic()
            point = prober.measure(everywhere.ordinary(rows, len(times)), timeout=timeout)
            if point is None:
                if time.monotonic() - began >= timeout:
                    self._note(threaded=True, thread_speedup=alone * rows / plain[0].rows / timeout)
                return
            self._note(threaded=self.found.threaded or bool(prober.latest and prober.latest.started_threads))
            times.append(point.seconds)
        self._note(thread_speedup=alone / min(times[1:]) if self.found.threaded else 1.0)


def _series(batch: Batch, points: tuple[Point, ...]) -> Series:
    return Series(batch.rows, batch.mean, batch.longest, points)


def _is_all_spike(series: Series, plain: tuple[Point, ...]) -> bool:
    first, last = series.points[0], series.points[-1]
    ordinary = plain[-1].peak if plain else 0
    return last.rows < series.rows and first.peak > ordinary + 16 * MB and last.peak < 2 * first.peak
