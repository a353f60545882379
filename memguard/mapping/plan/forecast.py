"""Make forecasts, as ranges, for plain datasets and for our own workers."""

from __future__ import annotations

import itertools
import math
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import numpy as np

from memguard.core.arrow import files
from memguard.core.machine import Machine
from memguard.core.units import MB
from memguard.forecast.curves import ALLOCATOR_STEP
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.policy import policy_for
from memguard.mapping.plan.costs import (
    CUDA_CONTEXT,
    FINGERPRINTING,
    KEPT_OUTPUT,
    LEAK,
    WORKER_COPIES,
    WORKING_MEMORY,
    Costs,
)
from memguard.mapping.plan.schedule import USUAL_SIZE_SHARE, Budget, Schedule, Weights
from memguard.mapping.profile.measurements import Measurement, Profile
from memguard.mapping.profile.session import short_profile_seconds
from memguard.report.report import Forecast, Range

_SMALLEST_WORKER = 20 * MB  # a worker copies more of the kernel's pages than a short probe has
_WRITING = 20 * MB  # a worker joins small results into larger record batches
_WRITING_SHARE = 1 / 4  # of the whole output, which bounds that in a small job
_GROWING_BUFFER = 1.9  # times the result, near the worst that a doubling buffer reaches
# Another shard's costliest batch, as a share of the costliest of all.
_LEAST_RIVAL = 0.5  # much of a batch's memory does not follow its longest row
_RIVAL_OVER_USUAL = 1.2  # the worst of a shard is above its mean
# Pickling a captured object, to hash it or to send it to a worker, peaks at a multiple of its size.
_HASHING_COPIES, _SENDING_COPIES, _RECEIVING_COPIES = 2.0, 2.0, 2.0
_HASHED_A_SECOND = 300 * MB  # a rough rate for pickling, which probes do not time
_JOINED_A_SECOND = 1000 * MB  # a rough rate for joining the chunks, which probes do not time either
_ENDING_SECONDS = 0.3  # for the last checks, and a brief proof
# The scheduler favours a probe's short bursts, so a slight wait already means that others want every CPU.
_OWN_CROWDING, _FULL_CROWDING = (
    0.05,
    0.2,
)  # what the kernel's own polls cause, and what a program on each CPU adds
_PARALLEL_EFFICIENCY = 0.92  # of each of two workers, which share caches and the disk
_SKIPPED_OVERHEAD = 0.8  # the share of Dataset.map's own time that the fast path saves

# The ranges. A wider one holds the real figure more often, and turns more verdicts from "fits" to "tight".
_NOISE = 25 * MB  # imports and the allocator's own, whatever the job
_DOUBT, _DOUBT_A_DOUBLING = 0.12, 0.025  # in RAM: at the largest probe, and for each doubling past it
_CUT_SHORT_DOUBT = 3  # times as much, where the slope comes from probes that hardly rose above the noise
_UNSEEN_DOUBT = 0.5  # for the share of rows that were not sized, since a longer one may be among them
_PEAKS_APART = 0.85  # the low end for our workers, whose peaks need not fall together
_GPU_LOW, _GPU_HIGH, _ESTIMATED_GPU_HIGH = 0.9, 1.15, 1.35  # a count on the CPU misses CUDA's workspaces
_DISK_LOW, _DISK_HIGH = 0.85, 1.2
_FASTER, _SLOWER = 1.5, 1.6  # time is the least sure: it is carried out from short samples
_QUICKEST_WORKER = 0.02  # seconds to start and end one
_START_SECONDS = 0.3  # for starting and finishing, which rule a short job


@dataclass(frozen=True)
class PlainRun:
    """These are the settings of a call of plain datasets."""

    batch_size: int
    processes: int | None
    in_memory: bool
    excess: str | None = None  # the entry of its breakdown that still takes it past the limit

    @classmethod
    def of(cls, call: MapCall) -> PlainRun:
        """Returns the settings of the call as written."""
        if call.stream is not None:  # which has no write buffer, and no processes
            return cls(call.batch_size if call.batched else 1, None, in_memory=False)
        return cls(call.batch_size, call.arguments["num_proc"] or None, any(map(call.in_memory, call.splits)))


def measured(call: MapCall, profile: Profile, budget: Budget) -> tuple[Forecast, Forecast]:
    """Returns the figures of a job that is already done: as written, and in our run.

    It was measured in one process that wrote to disk, so those of `num_proc`, and a result that stays in RAM, are added.
    """
    run = profile.whole_run
    assert run is not None
    ram, disk = round(run.peak), round(run.output)
    written = tuned = Forecast(
        extra_ram=Range(ram, ram, ram),
        seconds=Range(run.seconds, run.seconds, run.seconds),
        disk=Range(disk, disk, disk),
        breakdown={WORKING_MEMORY: ram} if ram else {},
        unmeasured={"gpu": "the function uses no CUDA model"},
    )
    plain = PlainRun.of(call)
    if plain.processes is not None:
        count = min(plain.processes, call.rows)
        breakdown = {WORKING_MEMORY: count * ram, WORKER_COPIES: count * _SMALLEST_WORKER}
        total = sum(breakdown.values())
        written = replace(written, extra_ram=Range(ram, total, total + _NOISE), breakdown=breakdown)
        if not policy_for(profile.traits).is_pure:  # its run is still to come, in those processes
            tuned = written
    if plain.in_memory and disk > ALLOCATOR_STEP:
        kept = round(_kept_output(call, disk, plain.batch_size, plain.processes))
        total = sum(written.breakdown.values()) + kept
        need = Range(disk, total, round(total * (1 + _DOUBT)))
        breakdown = {**written.breakdown, KEPT_OUTPUT: kept}
        written = replace(written, extra_ram=need, disk=Range(0, 0, 0), breakdown=breakdown)
        if disk > ram and _is_read_back(call, profile) and budget.keeps_in_ram(disk):
            tuned = replace(tuned, extra_ram=Range(disk, disk, disk), breakdown={KEPT_OUTPUT: disk})
    return written, tuned


def _kept_output(call: MapCall, output: float, batch_size: int, processes: int | None) -> float:
    """Returns the peak RAM of a result that is kept in memory.

    Arrow's buffer doubles as it fills, and holds the old bytes while it copies them.
    """
    splits = [split.rows / call.rows * output for split in call.splits]
    one_write = batch_size >= max(split.rows for split in call.splits) / (processes or 1)
    growing = 1.0 if one_write else _GROWING_BUFFER
    peak = max(sum(splits[:index]) + growing * size for index, size in enumerate(splits))
    return peak + 2 * max(splits) if processes else peak  # a process sends its rows back pickled


def _is_read_back(call: MapCall, profile: Profile) -> bool:
    """Returns whether our run puts its result in RAM, if that is small enough."""
    return PlainRun.of(call).in_memory and not profile.traits.has_output


def has_untimed_threads(call: MapCall, profile: Profile) -> bool:
    """Returns whether a model on the CPU or a tokenizer will use threads, whose gain the probes did not measure."""
    if profile.thread_speedup is not None or profile.traits.on_gpu:
        return False
    tokenizes = call.batched and any(
        seen.settings.get("is_fast") for seen in profile.observed.of_kind("text")
    )
    return tokenizes or (profile.traits.weights > 0 and profile.kernel_threads > 1)


class Forecaster:
    """Adds `Costs` up over a whole run, of plain datasets or of our workers, and puts a range around it."""

    def __init__(self, call: MapCall, profile: Profile, machine: Machine, in_kernel: bool = False) -> None:
        self._in_kernel = in_kernel
        self._call, self._profile, self._machine = call, profile, machine
        self.costs = Costs(call, profile)

    @cached_property
    def _own_costs(self) -> Costs:
        """Returns the costs in our own run. On the fast path, one batch is gone before the next begins."""
        call, profile = self._call, self._profile
        is_fast = policy_for(profile.traits).is_pure and all(map(call.is_simple, call.splits))
        return Costs(call, _without_carried(profile)) if is_fast else self.costs

    def plain(self, run: PlainRun) -> Forecast:
        """Forecasts `Dataset.map` itself. With processes, each takes a contiguous shard."""
        call, profile, costs = self._call, self._profile, self.costs
        largest = max(split.rows for split in call.splits)
        processes = min(run.processes or 1, largest)
        batch_size = min(run.batch_size, math.ceil(largest / processes))
        output = costs.output_per_row(batch_size) * call.rows
        uses = self._plain_ram(run, batch_size, processes, output)
        speedup = self._sharded_speedup(processes) if processes > 1 else self._thread_speedup
        hashing = sum(profile.traits.captured.values()) / _HASHED_A_SECOND * len(call.splits)
        work = costs.seconds_per_plain_row(batch_size) * call.rows / speedup
        seconds = (hashing + profile.warm_up_seconds) * self._slowdown(1) + work * self._slowdown(speedup)
        forecast = self._forecast(batch_size, uses, seconds, 0 if run.in_memory else output)
        if forecast.gpu is not None and (copies := self._copies_on_a_gpu(processes)) > 1:
            together = (copies * size + (copies - 1) * CUDA_CONTEXT for size in astuple(forecast.gpu))
            forecast = replace(forecast, gpu=Range(*together))
        if profile.thread_speedup is None and processes == 1 and (span := forecast.seconds) is not None:
            # Its threads were not timed, so they may gain nothing, or every CPU.
            low, high = span.low * speedup / self._machine.cpus, span.high * speedup
            forecast = replace(forecast, seconds=replace(span, low=low, high=high))
        return forecast

    def _plain_ram(self, run: PlainRun, batch_size: int, processes: int, output: float) -> dict[str, float]:
        call, profile, costs = self._call, self._profile, self.costs
        uses = costs.breakdown(batch_size)
        if processes > 1:  # the costliest batch is in one shard only, but its rivals are near it
            usual = self._usual_share(batch_size)
            uses = {name: size * (1 + (processes - 1) * usual) for name, size in uses.items()}
        uses[LEAK] = costs.leak * (max(split.rows for split in call.splits) if run.processes else call.rows)
        if run.in_memory:
            uses[KEPT_OUTPUT] = _kept_output(call, output, batch_size, run.processes)
        elif self._machine.disk.is_ram:
            uses[KEPT_OUTPUT] = output
        captured = sum(profile.traits.captured.values())
        if run.processes is not None:
            table = max(split.bytes_in_ram for split in call.splits)
            each = max(profile.worker_overhead, _SMALLEST_WORKER) + _RECEIVING_COPIES * (captured + table)
            uses[WORKER_COPIES] = processes * each + _SENDING_COPIES * (captured + table) / 2
        # Hashing comes first and is over before the map starts, so it counts only where it is the peak.
        hashing = 0 if call.arguments.get("new_fingerprint") else _HASHING_COPIES * captured
        return {FINGERPRINTING: hashing} if hashing > sum(uses.values()) else uses

    def _copies_on_a_gpu(self, processes: int) -> int:
        """Counts the models on one GPU.

        Each of datasets' processes holds a model, and one that asks for its rank picks its device by that.
        """
        devices = max(len(self._machine.gpus), 1) if self._call.arguments["with_rank"] else 1
        return math.ceil(processes / devices)

    @property
    def size_share(self) -> float:
        return self.costs.size_share or USUAL_SIZE_SHARE

    @property
    def worker_seconds(self) -> float:
        return max(self._profile.start_seconds, _QUICKEST_WORKER)

    def weights(self, number: int) -> Weights:
        density = self._profile.sizes.density.get(number, ()) if self._profile.sizes else ()
        return Weights(max(self._call.splits[number].shards[-1].stop, 1), density, self.size_share)

    def _speedup(self, workers: int) -> float:
        """Workers that wait need no CPU meanwhile, so more of them than CPUs can help."""
        return _parallel(min(workers, self._machine.cpus / max(1 - self.costs.waiting, 1 / workers)))

    def _sharded_speedup(self, processes: int) -> float:
        """Returns the gain from `num_proc`.

        datasets gives each process an equal count of rows, and waits for the slowest.
        """
        slowest = whole = 0.0
        for number, split in enumerate(self._call.splits):
            weights, edges = self.weights(number), np.linspace(0, split.rows, processes + 1).astype(int)
            shards = [weights.between(start, stop) for start, stop in itertools.pairwise(edges.tolist())]
            slowest, whole = slowest + max(shards), whole + sum(shards)
        return min(self._speedup(processes), whole / slowest)

    def _usual_share(self, batch_size: int) -> float:
        sizes = self._profile.sizes
        if sizes is None or not self.costs.pads or batch_size >= self._call.rows:
            return 1.0
        usual = sizes.mean_longest[self._call.batch_size] / sizes.longest
        return min(max(usual, _LEAST_RIVAL) * _RIVAL_OVER_USUAL, 1.0)

    def worker_ram(self, batch_size: int) -> float:
        if self._in_kernel:
            return self._own_costs.ram(batch_size)
        row_bytes = self.costs.output_per_row(batch_size)
        writing = min(row_bytes * self._call.rows * _WRITING_SHARE, _WRITING)
        if (
            self._call.batched and row_bytes * batch_size > files.BATCH_BYTES / 4
        ):  # it is written with no copy
            writing = 0
        return (
            self._own_costs.ram(batch_size) + max(self._profile.worker_overhead, _SMALLEST_WORKER) + writing
        )

    def worker_row_seconds(self, batch_size: int, *, is_pure: bool, is_sorted: bool) -> float:
        """Returns a row's time in one of our workers, whose fast path spares most of datasets' own cost."""
        call, costs = self._call, self.costs
        probed = costs.seconds_per_sorted_row() if is_sorted else costs.seconds_per_row(batch_size)
        if not (is_pure and all(map(call.is_simple, call.splits))):
            return probed
        if self._profile.fast_row_seconds is not None:
            return min(self._profile.fast_row_seconds, probed)
        return probed * (1 - _SKIPPED_OVERHEAD * (1 - costs.function_share))

    def tuned(self, schedule: Schedule) -> Forecast:
        """Forecasts our own run, with its profile and its workers' start."""
        costs, batch_size, workers = self._own_costs, schedule.batch_size, schedule.workers
        held, sizes = batch_size, self._profile.sizes
        if (
            schedule.sort_by and sizes is not None and costs.pads
        ):  # the longest rows then go in smaller batches
            held = max(round(batch_size * sizes.mean / sizes.longest), 1)
        uses = {name: size * workers for name, size in costs.breakdown(held).items()}
        uses[WORKER_COPIES] = workers * (self.worker_ram(held) - costs.ram(held))
        uses[LEAK] = schedule.estimates.leak
        output = schedule.estimates.bytes_per_row * self._call.rows
        if self._machine.disk.is_ram:
            uses[KEPT_OUTPUT] = output
        if (
            schedule.result_in_ram
            and _is_read_back(self._call, self._profile)
            and output > sum(uses.values())
        ):
            uses = {KEPT_OUTPUT: output}  # it is read into RAM once the workers have ended
        if self._profile.before_run:
            # What probes have left in the kernel is among their own figures, if they ran there.
            grown = 0 if self._profile.traits.uses_cuda else self._profile.kernel_growth
            uses[WORKING_MEMORY] = uses.get(WORKING_MEMORY, 0) + grown
            uses[WORKING_MEMORY] += max(self._profile.peak - sum(uses.values()), 0)  # its probes count too
        seconds = self._tuned_seconds(schedule)
        return self._forecast(batch_size, uses, seconds, output, _PEAKS_APART / workers**0.5)

    def _tuned_seconds(self, schedule: Schedule) -> float:
        profile, workers = self._profile, schedule.workers
        work = (schedule.estimates.seconds_per_row or 0) * self._call.rows
        if profile.before_run:
            profiling = profile.elapsed
        else:  # this profile is no part of a run, which makes a short one of its own
            profiling = short_profile_seconds(work / self._machine.cpus) + profile.warm_up_seconds
        starting = profile.warm_up_seconds + self.worker_seconds * workers
        thread_speedup = min(max(self._thread_speedup, 1), schedule.threads)
        speedup = self._speedup(workers) * thread_speedup
        ending = _ENDING_SECONDS + schedule.estimates.bytes_per_row * self._call.rows / _JOINED_A_SECOND
        return profiling + (starting + ending) * self._slowdown(1) + work / speedup * self._slowdown(speedup)

    def _slowdown(self, speedup: float) -> float:
        """Returns how much other programs lengthen work that keeps so many processes busy, as they did the probes.

        The more CPUs it wants, the less it can make up for them on an idle one.
        """
        crowding, cpus = self._profile.crowding, self._machine.cpus
        wanted = min(speedup * (1 - self.costs.waiting), cpus)
        others = min(max(crowding - _OWN_CROWDING, 0) / _FULL_CROWDING, math.ceil(crowding)) * cpus
        return max(1 + crowding, (others + wanted) / cpus)

    @property
    def _thread_speedup(self) -> float:
        """Returns what the kernel's threads gain over the probes' one.

        Where they were not timed, a model or a tokenizer gains between nothing and every CPU. The square root
        is wrong by the least factor either way.
        """
        profile = self._profile
        if profile.thread_speedup is not None:
            return profile.thread_speedup
        if not has_untimed_threads(self._call, profile):
            return 1.0
        share = self.costs.function_share
        return 1 / (1 - share + share / math.sqrt(self._machine.cpus))

    def _forecast(
        self, batch_size: int, uses: dict[str, float], seconds: float, disk: float, floor: float = 1
    ) -> Forecast:
        profile, sizes = self._profile, self._profile.sizes
        breakdown = {name: round(size) for name, size in uses.items() if size >= 1}
        ram = sum(breakdown.values())
        reach = self.costs.reach(batch_size)
        doubt = _DOUBT + _DOUBT_A_DOUBLING * math.log2(reach)
        unseen = _UNSEEN_DOUBT * (1 - sizes.coverage) if sizes else 0
        slack = _NOISE + self.costs.fragmentation(batch_size)
        if profile.cut_short:  # the allocator's noise was carried out with the slope, and may have hidden it
            doubt *= _CUT_SHORT_DOUBT
            slack += ALLOCATOR_STEP * (reach - 1)
        gpu = self.costs.gpu(batch_size)
        gpu_high = _GPU_HIGH if profile.devices else _ESTIMATED_GPU_HIGH
        return Forecast(
            extra_ram=Range(round(ram / (1 + doubt) * floor), ram, round(ram * (1 + doubt + unseen) + slack)),
            gpu=None if gpu is None else _bytes(gpu, _GPU_LOW, gpu_high + unseen),
            seconds=Range(seconds / _FASTER, seconds, seconds * _SLOWER + _START_SECONDS),
            disk=_bytes(disk, _DISK_LOW, _DISK_HIGH + unseen / 2),
            breakdown=breakdown,
            unmeasured={} if gpu is not None else {"gpu": _why_no_gpu(profile)},
        )


def _without_carried(profile: Profile) -> Profile:
    """Takes from each peak what the batch before had left, but for one copy of the output, which a first write makes."""

    def alone(point: Measurement) -> Measurement:
        return replace(point, peak=point.peak - max(point.carried - point.output, 0))

    return replace(
        profile, worst=tuple(replace(each, points=tuple(map(alone, each.points))) for each in profile.worst)
    )


def _parallel(workers: float) -> float:
    return 1 + (workers - 1) * (2 * _PARALLEL_EFFICIENCY - 1)


def _bytes(expected: float, low: float, high: float) -> Range:
    return Range(round(expected * low), round(expected), round(expected * high))


def _why_no_gpu(profile: Profile) -> str:
    if profile.traits.weights:
        return "the model is on the CPU; an estimate needs gpu_memory_limit, and a model that can be traced"
    return "the function uses no CUDA model"
