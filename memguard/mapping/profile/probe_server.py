"""Answer a probe's requests, in a child or, for a GPU function, in the kernel."""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from datasets import Dataset
from datasets.table import MemoryMappedTable

from memguard.core import clock
from memguard.core.arrow import files, internals
from memguard.core.arrow.internals import rebuilt
from memguard.core.arrow.sizes import largest_offset
from memguard.core.machine import cpus, cuda, memory
from memguard.core.process import native
from memguard.core.units import MB
from memguard.forecast.sampling import Sample
from memguard.mapping.call.compare import Dependence, Outputs, compare
from memguard.mapping.call.fast import FastCaller, Unusual
from memguard.mapping.call.invoke import TaskLimits
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.call.plain import Caller, Output
from memguard.mapping.function.policy import Terms, Traits
from memguard.mapping.profile import scan, symptoms, tensors
from memguard.mapping.profile.instruments import TimedCaller, WatchedHost
from memguard.mapping.profile.line_costs import LineTracer
from memguard.mapping.profile.measurements import Measurement, Observations
from memguard.mapping.profile.observer import Observer
from memguard.report.report import Line

SEEN_FILE, LINE_FILE = "seen", "line"
_GIVEN_BACK = 4 * MB  # less may be the allocator's noise
_ROWS_FOR_TYPES = 8
_INDEX_BYTES = 8  # what a filter stores for each row that it keeps
_ALLOWANCE = TaskLimits(batch_seconds=10.0)  # no probe is meant to take so long


@dataclass(frozen=True)
class ProbeReply:
    """A reply is a measurement, with what else the probe learned while it was taken."""

    point: Measurement
    base: int  # what the process held before its first call
    failed: dict[int, str] = field(default_factory=dict)
    columns: tuple[str, ...] | None = None  # those that the function read, where that can be told
    started_threads: bool = False
    gpus: tuple[cuda.CudaUse, ...] = ()


class Probe(WatchedHost):
    """Maps a few rows at a time and measures that. Its results are thrown away."""

    def __init__(self, call: MapCall, traits: Traits, terms: Terms, folder: Path, skip_errors: bool) -> None:
        super().__init__(call, traits, terms, folder)
        self._skip_errors, self._wants_shape = skip_errors, traits.on_gpu

    def begin(self, cursor: memoryview) -> None:
        super().begin(cursor)
        if not self._in_kernel:
            native.release_arena_top()
        self._base: int | None = None
        self._overhead = 0.0
        self._rows_called = 0
        self._device: int | None = None

    def whole_job(self) -> Measurement:
        """Maps every row as written, for a job that may be so small that this is the quickest forecast."""
        base, began, written = self._settle(), clock.now(), 0
        memory.reset_peak()
        for split in self.call.splits:
            for shard in filter(None, split.shards):
                caller = Caller(self.call, split, self.cursor, self._skip_errors, _ALLOWANCE)
                with self.guard():
                    output = caller.run(
                        shard, split.batch_size, self._folder, self.call.arguments.get("features")
                    )
                written += 0 if output.dataset is None else output.dataset.data.nbytes
        return Measurement(self.call.rows, max(memory.own_peak() - base, 0), clock.now() - began, written)

    def empty_rows(self, columns: Sequence[str] | None) -> list[Sample]:
        return scan.empty_samples(self.call, columns)

    def scan(self, columns: Sequence[str] | None, seconds: float, most_rows: int) -> scan.Scan:
        before = self._settle()
        found = scan.scan(self.call, columns, seconds, most_rows)
        if self._base is not None:
            self._base += self._settle() - before  # the scan's own imports are not the function's
        return found

    def pin_heap(self) -> None:
        if not self._in_kernel:
            native.pin_heap()

    def unpin_heap(self) -> None:
        if not self._in_kernel:
            native.unpin_heap()

    def measure(self, samples: list[Sample]) -> ProbeReply:
        """Maps the samples in turn, each as one batch or one write. The figures are the last one's."""
        found = self._measure(samples)
        if found.point.kept < -_GIVEN_BACK and not self._in_kernel:
            # It worked in free memory that it had inherited, and so its growth did not show.
            found = self._measure(samples)
        return found

    def _measure(self, samples: list[Sample]) -> ProbeReply:
        last = samples[-1]
        split = self.call.splits[last.split]
        self._overhead = self._overhead or self._call_overhead()
        rows = last.rows if len(samples) == 1 else [row for sample in samples for row in sample.rows]
        view = self._gather(split.dataset, rows)
        threads = psutil.Process().num_threads()
        cuda.release(collect=False)
        held = self._settle()
        # It may have given back what it inherited, which is no saving of the function's.
        base = self._base = held if self._base is None else min(self._base, held)
        memory.reset_peak()
        earlier, self._rows_called = self._rows_called, self._rows_called + len(rows)
        is_apart = self._times_samples_apart(split)
        lead = len(rows) - len(last.rows)
        arguments = (self.call, split, self.cursor, self._skip_errors, _ALLOWANCE)
        caller = TimedCaller(lead if is_apart else 0, *arguments, last_row=len(rows) - 1)
        # A lone row is the one that may end the probe, and watching it costs next to nothing.
        watching = self._observer(last).watching() if len(rows) == 1 else nullcontext()
        waits = cpus.Waits()
        with self._calling(), tensors.noting_model_input(self._wants_shape) as shape, watching:
            output = caller.run(rows, len(last.rows), self._folder, self.call.arguments.get("features"), view)
            (spent, spent_inside), peak = caller.times(), memory.own_peak()
            waited, gpus = waits.seconds() / len(samples), cuda.read_use()
        timed_samples = 1 if is_apart else len(samples)
        seconds, inside = spent / timed_samples, spent_inside / timed_samples
        if not lead:
            seconds = max(seconds - self._overhead, seconds / 4)
        keeps_rows = output.dataset is not None and len(output.dataset.data) == len(rows)
        written, offset = _written(output, lead if keeps_rows else None, len(samples))
        untouched = _untouched(split, view, rows, output.dataset, lead) if keeps_rows else {}
        gpus.sort(key=lambda use: (use.device != self._device, -use.strain))
        self._device = gpus[0].device if gpus else None
        columns = self.call.columns("input_columns") or caller.columns
        in_function, before_write, failed = caller.in_function, caller.before_write, output.failed
        carried = max(min(caller.after_lead - held, peak - caller.lead_peak), 0)
        del caller, output, view  # so that what stays behind is the function's alone
        self._clear_folder()
        point = Measurement(
            rows=len(last.rows),
            peak=peak - base,
            seconds=seconds,
            function_share=min(inside / seconds, 1),
            output=written,
            kept=self._settle() - base,
            in_function=in_function - base,
            before_write=before_write - base if before_write else None,
            carried=carried,
            earlier_rows=earlier + lead,
            mean=last.mean,
            longest=last.longest,
            largest_offset=offset,
            gpu_allocated=gpus[0].peak_allocated if gpus else 0,
            devices={use.device: (use.peak_allocated, use.peak_reserved) for use in gpus},
            model_input=tuple(shape),
            keeps_rows=keeps_rows,
            untouched=untouched,
            waiting=min(waited / max(inside, 1e-9), 1),
        )
        return ProbeReply(
            point, base, failed, tuple(columns) or None, psutil.Process().num_threads() > threads, tuple(gpus)
        )

    def _times_samples_apart(self, split: Split) -> bool:
        """Returns whether samples in one run can be timed apart.

        Only a plain batched map decodes inside the function's call, where the last sample's start shows.
        """
        call, dataset = self.call, split.dataset
        decodes_first = (
            call.columns("input_columns") or dataset.format["type"] or internals.is_reordered(dataset)
        )
        return call.batched and not decodes_first and not Caller.is_async(call)

    def _ready(self, sample: Sample, batch_size: int, caller: Caller | None = None) -> Callable[[], Output]:
        """Returns a call of these rows. They are gathered beforehand, so that this is no part of its cost."""
        split = self.call.splits[sample.split]
        caller = caller or Caller(self.call, split, self.cursor, self._skip_errors, _ALLOWANCE)
        features, view = self.call.arguments.get("features"), self._gather(split.dataset, sample.rows)
        return lambda: caller.run(sample.rows, batch_size, self._folder, features, view)

    def on_a_card(self, sample: Sample, most_rows: int, limit: int) -> list[Measurement]:
        if self._in_kernel or not hasattr(os, "fork"):  # the trace needs a fork of a sealed process
            return []
        rows = len(sample.rows)
        points = tensors.on_a_card(self._ready(sample, rows), rows, most_rows, limit, self._folder / "trace")
        self._clear_folder()
        return points

    def in_batches(self, sample: Sample, batch_size: int) -> Measurement:
        """Returns the time and output of each row, in batches of this size."""
        split = self.call.splits[sample.split]
        caller = TimedCaller(0, self.call, split, self.cursor, self._skip_errors, _ALLOWANCE)
        run, rows = self._ready(sample, batch_size, caller), len(sample.rows)
        with self.guard():
            caller.start_timing()
            mapped = run().dataset
            spent, inside = caller.times()
        seconds = max(spent - self._overhead, 0)
        written = 0 if mapped is None else mapped.data.nbytes
        share = min(inside / seconds, 1) if seconds else 1
        return Measurement(1, 0, seconds / rows, written / rows, function_share=share)

    def on_the_fast_path(self, sample: Sample) -> float | None:
        """Returns the seconds of each row in a worker, or None where it would give the fast path up."""
        split, rows = self.call.splits[sample.split], sample.rows
        places = [split.places(row, row + 1)[0] for row in rows]
        stored = pa.concat_tables(files.gather(split.dataset.data, places))
        with self.guard(), suppress(Unusual):
            first = FastCaller(self.call, split, self.cursor, self.call.arguments.get("features"), _ALLOWANCE)
            first.table(stored.slice(0, _ROWS_FOR_TYPES), rows[:_ROWS_FOR_TYPES])
            caller, began = (
                FastCaller(self.call, split, self.cursor, first.features, _ALLOWANCE),
                clock.unqueued(),
            )
            caller.table(stored, rows)
            return max(clock.unqueued() - began, 0) / len(rows)
        return None

    def _call_overhead(self) -> float:
        """Times a Dataset.map call with no work in it. Every probe pays that; a real batch does not."""
        one_row, times = Dataset.from_dict({"n": [0]}), []
        for name in "ab":
            began = clock.unqueued()
            one_row.map(
                dict,
                cache_file_name=str(self._folder / f"{name}.arrow"),
                new_fingerprint=name,
                load_from_cache_file=False,
            )
            times.append(clock.unqueued() - began)
        return min(times)

    def _observer(self, sample: Sample) -> Observer:
        dataset = self.call.splits[sample.split].dataset
        return Observer(self._folder / SEEN_FILE, dataset, sample, self.cursor, self.call.batched)

    def observe(self, sample: Sample) -> Observations:
        split = self.call.splits[sample.split]
        caller = symptoms.CuriousCaller(self.call, split, self.cursor, self._skip_errors, _ALLOWANCE)
        with self.guard(), self._observer(sample).watching():
            mapped = caller.run(
                sample.rows, len(sample.rows), self._folder, self.call.arguments.get("features")
            ).dataset
        found = Observations(
            rows=len(sample.rows),
            seconds=caller.seconds,
            read=None if caller.read is None else tuple(caller.read),
            boxed_output=caller.boxed_output,
            gather_seconds=symptoms.gather_seconds(split.dataset),
        )
        if mapped is None:
            return found
        table = mapped.data.table
        stored = symptoms.describe_stored(table, mapped.features, split.dataset, list(sample.rows))
        return replace(found, columns=tuple(symptoms.padded_columns(table, split.dataset)), stored=stored)

    def trace(self, sample: Sample) -> tuple[Line, ...]:
        run, tracer = self._ready(sample, len(sample.rows)), LineTracer(self.cursor, self._folder / LINE_FILE)
        self._settle()
        with self.guard(), tracer.tracing():
            run()
        return tracer.lines()

    def datasets_hashes(self) -> dict[str, str | None]:
        return symptoms.datasets_hashes(self._capture())

    def outputs(self, sample: Sample, batch_size: int, with_state: bool) -> Outputs:
        """Returns what the rows become. Each batch is written on its own, so that none is cast to another's types."""
        caller = Caller(self.call, self.call.splits[sample.split], self.cursor, allowance=_ALLOWANCE)
        folder = self._folder / "compared"
        results = []
        with self.guard():
            for start in range(0, len(sample.rows), batch_size):
                rows = sample.rows[start : start + batch_size]
                results.append(caller.run(rows, len(rows), folder, self.call.arguments.get("features")))
        self._rows_called += len(sample.rows)
        return Outputs(
            [result.file for result in results if result.file is not None],
            [row for result in results for row in result.kept],
            any(result.returned_none for result in results),
            self._capture().digests if with_state else {},
        )

    def compare(self, one: Outputs, other: Outputs) -> tuple[Dependence, tuple[str, ...]]:
        return compare(one, other, self._rounding)

    def _gather(self, dataset: Dataset, rows: Sequence[int]) -> Dataset | None:
        """Puts scattered rows side by side in a file, as the real batch is: gathering has its own cost."""
        if isinstance(rows, range) or internals.is_reordered(dataset):
            return None
        file = files.write(files.gather(dataset.data, rows), dataset.data.schema, self._folder)
        return rebuilt(dataset, MemoryMappedTable.from_file(str(file)), dataset.features, "sample")

    def _clear_folder(self) -> None:
        for file in self._folder.glob("*.arrow"):
            try:
                file.unlink()
            except PermissionError:  # Windows, while it is still mapped
                continue

    def _settle(self) -> int:
        """Frees what can be freed, and returns the RAM that is still in use."""
        gc.collect(1 if self._in_kernel else 2)
        native.trim_heap()
        return memory.resident(os.getpid())


def _written(output: Output, lead: int | None, samples: int) -> tuple[float, float]:
    """Returns the last sample's bytes, and its largest Arrow offset. `lead` is None where rows were not kept."""
    if output.dataset is None:
        return _INDEX_BYTES * len(output.kept) / samples, 0
    table = output.dataset.data.table
    if lead is None:
        return table.nbytes / samples, largest_offset(table) / samples
    return table.slice(lead).nbytes, largest_offset(table.slice(lead))


def _untouched(
    split: Split, view: Dataset | None, rows: Sequence[int], mapped: Any, lead: int
) -> dict[str, float]:
    """Returns the bytes of each column that came out as it went in."""
    if internals.is_reordered(split.dataset):
        return {}
    stored = split.dataset.data.fast_slice(rows[0], len(rows)) if view is None else view.data.table
    before, after = (dict(zip(table.column_names, table.columns)) for table in (stored, mapped.data.table))
    return {
        name: old.slice(lead).nbytes
        for name, old in before.items()
        if name in after and old.equals(after[name])
    }
