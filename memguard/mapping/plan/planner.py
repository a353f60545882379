"""Choose the batch size, workers and threads together."""

from __future__ import annotations

import math
from dataclasses import replace

from memguard.core.machine import Machine
from memguard.core.units import MB
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import DEFAULT_BATCH_SIZE, MapCall
from memguard.mapping.function.policy import policy_for
from memguard.mapping.plan.forecast import Forecaster, PlainRun
from memguard.mapping.plan.schedule import Budget, Estimates, Obstacle, Regrouping, Schedule
from memguard.mapping.profile.measurements import Profile
from memguard.report.report import Forecast

# Few enough that two profiles of one call agree, and so can share their chunks.
SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 100, 128, 200, 256, 384, 500, 750, 1000, 2000, 5000, 10_000)

# The batch size.
_ENOUGH_FOR_A_BATCH = 200 * MB  # past this a larger batch is no faster on a CPU
_ALWAYS_WORTH_IT = 24 * MB  # for a batch or a write; past this a larger write is no faster
_CALLS_IN_A_BATCH = 25  # a batch is long enough once it takes this many times the cost of a call
_SHORTEST_BATCH = 8  # rows; with fewer, a model loses much of what batching gains
_SHORTEST_BATCH_SECONDS = 0.01  # a shorter one loses a tenth of its time to datasets' cost of a batch
_HEAVY_BATCH = 500 * MB  # worth a word, if half of it could be saved
_MUCH_FASTER = 1.3  # less may be the timings' noise
_WORTH_A_WORD_SECONDS, _WORTH_SORTING_SECONDS = 5, 2  # of work in all
_MUCH_PADDING = 0.3  # of what a model is given
_FIRST_UNPROBED_BATCH_SIZE = 8  # rows: safe for nearly any function

# Workers and threads.
_WORTH_A_SECOND_WORKER_SECONDS = 0.5  # of work, against the cost of starting it
_MOST_WAITING_WORKERS = 32  # each takes time to start, and more would hardly be served at once
_THREADS_PAY = 1.1  # measured speed-up
_ONLY_WAITS = 0.9  # of a row's time; threads could hardly shorten the rest

# The room.
_USABLE = 0.9  # workers are stopped before the limit
_LEAK_ROOM = 0.8  # of that, for workers that leak until they are replaced
_ALWAYS_LIGHT = 0.1  # of the free RAM: a run may take that much, even if the call as written takes less
_MARGIN = 1.2  # on a size that we choose, for the forecast's own error


def shards_shape_the_rows(call: MapCall, schedule: Schedule) -> bool:
    """Returns whether another `num_proc` could change the result: each shard has its own batches, rank and state.

    Our own run notices state on a late row. Code that is pasted for plain datasets cannot.
    """
    drops_batches = call.batched and call.arguments.get("drop_last_batch")
    has_own_rows = schedule.regroups_freely and schedule.policy.is_pure and not schedule.traits.mutable
    return bool(not has_own_rows or call.arguments["with_rank"] or drops_batches)


def plan_blind(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Schedule:
    """Plans with nothing measured, so batches stay as written. A pure function's writes start small, and grow."""
    policy = policy_for(profile.traits, budget.terms)
    batch_size = max(call.batch_size, 1)
    if call.batched and not call.auto_batch:
        regrouping = Regrouping.FORBIDDEN
    elif call.batched or policy.is_pure:
        regrouping, batch_size = Regrouping.LEARNED, min(batch_size, _FIRST_UNPROBED_BATCH_SIZE)
    else:
        regrouping = Regrouping.ALLOWED
    most_workers = machine.cpus if policy.is_pure else max(call.rows, 1)
    if profile.has_few_rows and policy.is_pure:
        batch_size, most_workers = 1, call.rows
    workers = 1 if policy.in_kernel else min(call.processes, most_workers)
    return Schedule(
        batch_size=batch_size,
        written_batch_size=call.batch_size,
        workers=workers,
        threads=max(machine.cpus // max(workers, call.processes), 1),
        traits=profile.traits,
        policy=policy,
        dependence=profile.dependence,
        regrouping=regrouping,
    )


def _sizes_up_to(most: int) -> list[int]:
    """Returns the batch sizes to try, the largest first."""
    return [most, *(size for size in reversed(SIZES) if size < most)]


class Planner:
    """Tries sizes against the forecasts, and keeps the best that fits the budget."""

    def __init__(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> None:
        self._call, self._profile, self._machine, self._budget = call, profile, machine, budget
        self._policy = policy_for(profile.traits, budget.terms)
        self.forecaster = Forecaster(call, profile, machine, self._policy.in_kernel)
        self._costs = self.forecaster.costs
        self._written = PlainRun.of(call)
        self._rows = call.rows * call.times_longer
        self._regroups_freely = not call.batched or call.auto_batch or profile.dependence is Dependence.NONE
        self._may_shrink = self._regroups_freely or profile.dependence is Dependence.PADDING

    def schedule(self) -> Schedule:
        batch_size, obstacle = self._choose_batch_size()
        sort_by = None if obstacle else self._sort_column(batch_size)
        if sort_by is not None:
            batch_size = min(batch_size, self.efficient_batch_size())
        workers = self._workers(batch_size, self._written)
        return replace(self._schedule_with(batch_size, workers, sort_by), obstacle=obstacle)

    def _schedule_with(self, batch_size: int, workers: int, sort_by: str | None) -> Schedule:
        call, profile = self._call, self._profile
        estimates = self._estimates(batch_size, workers, is_sorted=sort_by is not None)
        return Schedule(
            batch_size=batch_size,
            written_batch_size=call.batch_size,
            workers=workers,
            threads=self._threads(workers),
            traits=profile.traits,
            policy=self._policy,
            dependence=profile.dependence,
            regrouping=Regrouping.ALLOWED if self._regroups_freely else Regrouping.FORBIDDEN,
            estimates=estimates,
            sort_by=sort_by,
            max_batch_size=self._max_batch_size(batch_size, workers),
            result_in_ram=self._budget.keeps_in_ram(estimates.bytes_per_row * call.rows),
        )

    def _estimates(self, batch_size: int, workers: int, *, is_sorted: bool) -> Estimates:
        costs, policy, sizes = self._costs, self._policy, self._profile.sizes
        leak, rows_per_worker = costs.leak * self._call.rows, None
        if leak and policy.is_pure and not policy.in_kernel:  # such workers can be replaced as they grow
            spare = _LEAK_ROOM * self._room(batch_size) - workers * self.forecaster.worker_ram(batch_size)
            leak = min(leak, max(spare, 0))
            rows_per_worker = max(leak / workers / costs.leak / 2, 1)
        seconds = self.forecaster.worker_row_seconds(batch_size, is_pure=policy.is_pure, is_sorted=is_sorted)
        return Estimates(
            seconds_per_row=max(seconds, 1e-8),
            bytes_per_row=costs.output_per_row(batch_size),
            keeps_rows=costs.keeps_rows,
            density=sizes.density if sizes else {},
            size_share=self.forecaster.size_share,
            leak=leak,
            rows_per_worker=rows_per_worker,
        )

    # What fits.

    def _room(self, batch_size: int) -> float:
        room = _USABLE * self._budget.ram
        if self._machine.disk.is_ram:
            room -= self._costs.output_per_row(batch_size) * self._call.rows
        return room

    def _fits(self, batch_size: int, workers: int = 1, margin: float = 1.0) -> bool:
        gpu, gpu_limit = self._costs.gpu(batch_size), self._budget.gpu
        fits_gpu = gpu is None or gpu_limit is None or gpu * margin**0.5 <= gpu_limit
        return fits_gpu and self._fits_ram(batch_size, workers, margin)

    def _fits_ram(self, batch_size: int, workers: int, margin: float) -> bool:
        need = workers * self.forecaster.worker_ram(batch_size) * margin
        return need <= self._room(batch_size) and not self._costs.overflows(batch_size, margin)

    def _light_ram(self, written: PlainRun) -> float:
        """Returns what a run may take: as much as the call as written, or a tenth of what is free."""
        need = self.forecaster.plain(written).extra_ram
        return max(need.expected if need else 0, _ALWAYS_LIGHT * self._budget.ram)

    def _is_light(self, batch_size: int, workers: int, light_ram: float) -> bool:
        """Returns whether the workers stay within `light_ram`.

        The processes that the call names are its own, and so always light.
        """
        return (
            workers <= self._call.processes or workers * self.forecaster.worker_ram(batch_size) <= light_ram
        )

    # The batch size.

    def _choose_batch_size(self) -> tuple[int, Obstacle | None]:
        """Returns the size to run, and what prevents a run. Batches that fit are kept."""
        call, written, is_pure = self._call, self._call.batch_size, self._policy.is_pure
        # A probe's figure has the pages that its fork copied, so as written the guard has the last word on a row.
        is_row_too_large = is_pure and self.forecaster.worker_ram(1) > self._budget.ram
        if self._room(1) <= 0 or is_row_too_large:
            return 1, Obstacle.ROW
        if not call.batched:
            # What a function with state has returned may change until it is written.
            is_kept = not is_pure and self._fits(written)
        else:
            is_kept = not call.auto_batch and (self._fits(written) or (written == 1 and not is_pure))
        if is_kept:
            return written, None
        if self._may_shrink:
            return self.efficient_batch_size(), None
        fitting = (size for size in _sizes_up_to(written) if self._fits(size, margin=_MARGIN))
        return next(fitting, 1), Obstacle.BATCH

    def efficient_batch_size(self) -> int:
        """Returns the largest size that is still light, and leaves room for a worker on every CPU if any does."""
        sizes = _sizes_up_to(min(self._call.batch_size, DEFAULT_BATCH_SIZE))
        if not self._profile.devices and self._profile.tensors is None:
            sizes = [size for size in sizes if self._is_worth_its_ram(size)]
        light_ram = self._light_ram(self._written)
        for workers in range(min(self._most_workers(1), self._machine.cpus), 0, -1):
            fitting = [size for size in sizes if self._fits(size, workers, _MARGIN)]
            # Below the largest size that fits, one more worker is not worth batches that are too short.
            long_enough = [size for size in fitting if not self._is_too_short(size)]
            if light := [
                size for size in long_enough or fitting[:1] if self._is_light(size, workers, light_ram)
            ]:
                return light[0]
        return 1

    def _is_worth_its_ram(self, batch_size: int) -> bool:
        """Returns whether a size gains enough speed on a CPU for what it takes beyond one row."""
        costs, ram = self._costs, self._costs.ram(batch_size) - self._costs.ram(1)
        if ram <= _ALWAYS_WORTH_IT or not self._call.batched or ram > _ENOUGH_FOR_A_BATCH:
            return ram <= _ALWAYS_WORTH_IT
        smaller = max(size for size in SIZES if size < batch_size)
        # Outside a model, a larger batch only spreads the cost of a call over more rows.
        has_spread_it = smaller * costs.seconds_per_row(smaller) > _CALLS_IN_A_BATCH * costs.call_seconds
        return bool(self._profile.traits.weights) or self._is_too_short(smaller) or not has_spread_it

    def _is_too_short(self, batch_size: int) -> bool:
        seconds = batch_size * self._costs.seconds_per_row(batch_size)
        return batch_size < _SHORTEST_BATCH or seconds < _SHORTEST_BATCH_SECONDS

    def better(self, schedule: Schedule) -> tuple[int, Forecast] | None:
        """Returns a much lighter or faster batch size with its forecast, where the caller's own is kept."""
        costs, written, size = self._costs, self._call.batch_size, self.efficient_batch_size()
        is_kept = self._call.batched and schedule.batch_size == written and not schedule.sort_by
        if not (is_kept and self._may_shrink and size < written):
            return None
        is_lighter = costs.ram(written) > max(_HEAVY_BATCH, 2 * costs.ram(size))
        work, new_work = (costs.seconds_per_row(each) * self._call.rows for each in (written, size))
        # A size that the call names is not sorted, and sets the RAM that its workers may take.
        workers = self._workers(size, replace(self._written, batch_size=size))
        is_faster = work / schedule.workers > _MUCH_FASTER * new_work / workers
        if is_lighter or (is_faster and work > _WORTH_A_WORD_SECONDS):
            return size, self.forecaster.tuned(self._schedule_with(size, workers, None))
        return None

    def _max_batch_size(self, batch_size: int, workers: int) -> int:
        """Returns the size to which batches may grow, or 0.

        Only batches that we may regroup follow the GPU's measured peaks during the run.
        """
        call = self._call
        if not (self._profile.devices and call.batched and self._regroups_freely and self._policy.is_pure):
            return 0
        sizes = (size for size in _sizes_up_to(call.batch_size) if self._fits_ram(size, workers, _MARGIN))
        return max(next(sizes, 1), batch_size)

    def _sort_column(self, batch_size: int) -> str | None:
        """Returns the column by whose length rows should be batched, if that is allowed and saves padding."""
        call, profile = self._call, self._profile
        is_allowed = call.batched and self._policy.is_pure and profile.dependence is Dependence.NONE
        if not is_allowed or not self._costs.keeps_rows or profile.sizes is None:
            return None
        is_smaller = batch_size < call.batch_size
        # Batches that fit are kept, unless their size was left to us and a model pays for their padding.
        is_left_to_us = call.auto_batch or ("batch_size" not in call.named and profile.traits.weights)
        if not (is_smaller or is_left_to_us):
            return None
        # On a GPU, a budget of padded tokens lets short rows go in far larger batches than the longest.
        is_ragged = profile.sizes.longest > _MUCH_FASTER * profile.sizes.mean
        if (profile.devices and is_smaller and is_ragged) or self._sorting_saves_time(batch_size):
            return profile.sizes.column
        return None

    def _sorting_saves_time(self, batch_size: int) -> bool:
        profile, costs = self._profile, self._costs
        row_seconds = costs.seconds_per_row(batch_size)
        if row_seconds * self._rows <= _WORTH_SORTING_SECONDS:
            return False
        padding = max((seen.padding for seen in profile.observed.of_kind("text")), default=0)
        if profile.traits.weights and padding > _MUCH_PADDING:
            return True
        times_faster = row_seconds / max(costs.seconds_per_sorted_row(), 1e-12)
        may_pad = bool(profile.traits.weights or profile.observed.calls)
        if may_pad and batch_size < self._call.batch_size:
            # Rows are regrouped anyway, so any sign of padding will do: short timings are noisy.
            return times_faster > 1 or costs.pads
        return times_faster > _MUCH_FASTER and (may_pad or costs.pads)

    # Workers and threads.

    def _workers(self, batch_size: int, written: PlainRun) -> int:
        counts, light_ram = range(self._most_workers(batch_size), 1, -1), self._light_ram(written)
        light = (count for count in counts if self._is_light(batch_size, count, light_ram))
        return next((count for count in light if self._fits(batch_size, count, _MARGIN)), 1)

    def _most_workers(self, batch_size: int) -> int:
        """Returns how many would pay, if memory were no limit."""
        call, policy = self._call, self._policy
        if policy.in_kernel:
            return 1
        if not policy.is_pure and (policy.in_plain_processes or call.processes > 1):
            return min(call.processes, call.rows)
        rows = max(split.rows for split in call.splits) * call.times_longer
        pieces = math.ceil(rows / batch_size) if call.batched else rows
        return max(min(self._busy_workers(batch_size), pieces, self._worthwhile_workers(batch_size)), 1)

    def _worthwhile_workers(self, batch_size: int) -> int:
        work = self._costs.seconds_per_row(batch_size) * self._rows
        return 1 + int(work / (_WORTH_A_SECOND_WORKER_SECONDS + self._profile.warm_up_seconds))

    def _busy_workers(self, batch_size: int) -> int:
        """Returns how many keep the CPUs busy. Of those that wait, only some need one at a time."""
        cpus, work = self._machine.cpus, self._costs.seconds_per_row(batch_size) * self._rows
        to_fill_cpus = cpus / max(1 - self._costs.waiting, 1e-9)
        # Past this count, one more takes longer to start than it saves.
        paying = math.sqrt(work / self.forecaster.worker_seconds)
        return max(cpus, int(min(to_fill_cpus, paying, _MOST_WAITING_WORKERS)))

    def _threads(self, workers: int) -> int:
        """Threads take the CPUs that the workers leave, unless they were measured not to help."""
        speedup = self._profile.thread_speedup or math.inf
        if speedup <= _THREADS_PAY or self._costs.waiting >= _ONLY_WAITS:
            return 1
        return max(self._machine.cpus // workers, 1)

    def for_plain_datasets(self, schedule: Schedule) -> PlainRun:
        """Returns the same plan, as far as plain datasets can follow it without changing or losing anything."""
        call, profile, ram = self._call, self._profile, self._budget.ram
        shards_matter = shards_shape_the_rows(call, schedule)
        if shards_matter and call.processes > 1:
            return PlainRun(schedule.batch_size, call.processes, in_memory=False)
        # A fork after threaded work can hang, with no cure from outside.
        if not (shards_matter or profile.threaded or profile.traits.on_gpu):
            for processes in range(schedule.workers, 1, -1):
                run = PlainRun(schedule.batch_size, processes, in_memory=False)
                need = self.forecaster.plain(run).extra_ram
                if need is not None and need.high <= ram:
                    return run
        run = PlainRun(schedule.batch_size, None, in_memory=False)
        alone = self.forecaster.plain(run)
        if alone.extra_ram is not None and alone.extra_ram.expected > ram:
            return replace(run, excess=max(alone.breakdown, key=alone.breakdown.__getitem__))
        return run
