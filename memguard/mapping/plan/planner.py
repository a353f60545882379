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
from memguard.mapping.plan.schedule import Budget, Obstacle, Schedule
from memguard.mapping.profile.measurements import Profile

# Few enough that two profiles of one call agree, and so can share their chunks.
SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 100, 128, 200, 256, 384, 500, 750, 1000, 2000, 5000, 10_000)
_ENOUGH_FOR_A_BATCH = 200 * MB  # past this a larger batch is no faster on a CPU
_ENOUGH_FOR_A_WRITE = 24 * MB  # past this a larger write is no faster
_HEAVY_BATCH = 500 * MB  # worth a word, if half of it could be saved
_MUCH_FASTER = 1.3  # less may be the timings' noise
_WORTH_A_WORD_SECONDS, _WORTH_SORTING_SECONDS = 5, 2  # of work in all
_MUCH_PADDING = 0.3  # of what a model is given
_WORTH_A_SECOND_WORKER_SECONDS = 0.5  # of work, against the cost of starting it
_FEW_ROWS_LEFT = 3  # one is in hand already, and a second worker's audit would cost another
_THREADS_PAY = 1.1  # measured speed-up
_ONLY_WAITS = 0.9  # of a row's time; threads could hardly shorten the rest
_OTHER_ROWS = 2  # times; first rows that differ so much from the probes' do not stand for the job
_FAIR_SAMPLE = 8  # rows; a smaller probe can be several times slower for its fresh memory alone
_SKIPPED_OVERHEAD = 0.8  # the share of Dataset.map's own time that the fast path saves
_MOST_WAITING_WORKERS = 32  # each takes time to start, and more would hardly be served at once
_USABLE = 0.9  # the meter acts before the limit
_LEAK_ROOM = 0.8  # of that, for workers that leak until they are replaced
_MARGIN = 1.2  # on a size that we choose, for the forecast's own error
_FIRST_UNPROBED_BATCH_SIZE = 8  # rows: safe for nearly any function


def shards_shape_the_rows(call: MapCall, schedule: Schedule) -> bool:
    """Whether another `num_proc` could change the result: each shard has its own batches, rank and state.

    Our own run notices state on a late row. Code that is pasted for plain datasets cannot.
    """
    drops_batches = call.batched and call.arguments.get("drop_last_batch")
    has_own_rows = schedule.regroups_freely and schedule.policy.is_pure and not schedule.traits.mutable
    return bool(not has_own_rows or call.arguments["with_rank"] or drops_batches)


def plan_blind(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Schedule:
    """With nothing measured, batches stay as written. A pure function's writes start small, and grow."""
    policy = policy_for(profile.traits, budget.terms)
    learns_batch_size = call.auto_batch if call.batched else policy.is_pure
    most = machine.cpus if policy.is_pure else max(call.rows, 1)
    workers = 1 if policy.in_kernel else min(call.processes, most)
    return Schedule(
        batch_size=max(
            min(call.batch_size, _FIRST_UNPROBED_BATCH_SIZE) if learns_batch_size else call.batch_size, 1
        ),
        written_batch_size=call.batch_size,
        workers=workers,
        threads=max(machine.cpus // max(workers, call.processes), 1),
        traits=profile.traits,
        policy=policy,
        dependence=profile.dependence,
        regroups_freely=not call.batched or call.auto_batch,
        disk_is_ram=machine.disk.is_ram,
        learns_batch_size=learns_batch_size,
    )


class Planner:
    """Tries sizes against the forecasts, and keeps the best that fits the budget."""

    def __init__(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> None:
        self._call, self._profile, self._machine, self._budget = call, profile, machine, budget
        self._policy = policy_for(profile.traits, budget.terms)
        self.forecaster = Forecaster(call, profile, machine, self._policy.in_kernel)
        self._costs = self.forecaster.costs
        self._rows = call.rows * call.times_longer

    def _room(self, batch_size: int) -> float:
        files = self._costs.output_per_row(batch_size) * self._call.rows * self._machine.disk.is_ram
        return _USABLE * self._budget.ram - files

    def fits(self, batch_size: int, workers: int = 1, margin: float = 1.0) -> bool:
        gpu, gpu_limit = self._costs.gpu(batch_size), self._budget.gpu
        fits_gpu = gpu is None or gpu_limit is None or gpu * margin**0.5 <= gpu_limit
        return fits_gpu and self._fits_ram(batch_size, workers, margin)

    def _fits_ram(self, batch_size: int, workers: int, margin: float) -> bool:
        need = workers * self.forecaster.worker_ram(batch_size) * margin
        return need <= self._room(batch_size) and not self._costs.overflows(batch_size, margin)

    def _max_batch_size(self, batch_size: int, workers: int, free: bool) -> int:
        """Only batches that we may regroup, and have, follow the GPU's measured peaks."""
        call = self._call
        if not (self._profile.devices and call.batched and free and self._policy.is_pure):
            return 0
        sizes = (size for size in self._candidates(call.batch_size) if self._fits_ram(size, workers, _MARGIN))
        return max(next(sizes, 1), batch_size)

    def _candidates(self, most: int) -> list[int]:
        return [most, *(size for size in reversed(SIZES) if size < most)]

    def _largest_fitting(self) -> int:
        return next(
            (size for size in self._candidates(self._call.batch_size) if self.fits(size, margin=_MARGIN)), 1
        )

    def _efficient(self) -> int:
        """The largest size that is still light, and leaves room for a worker on every CPU if any does."""
        call, costs = self._call, self._costs
        enough = _ENOUGH_FOR_A_BATCH if call.batched else _ENOUGH_FOR_A_WRITE
        sizes = self._candidates(min(call.batch_size, DEFAULT_BATCH_SIZE))
        if not self._profile.devices and self._profile.tensors is None:
            sizes = [size for size in sizes if costs.ram(size) - costs.ram(1) <= enough]
        for workers in range(min(self._most_workers(1), self._machine.cpus), 0, -1):
            if fitting := [size for size in sizes if self.fits(size, workers, _MARGIN)]:
                return fitting[0]
        return 1

    def _worthwhile_workers(self, batch_size: int) -> int:
        seconds = self._costs.seconds_per_row(batch_size) * self._rows
        return 1 + int(seconds / (_WORTH_A_SECOND_WORKER_SECONDS + self._profile.warm_up_seconds))

    def _busy_workers(self, batch_size: int) -> int:
        """As many as keep the CPUs busy. Only some of those that wait need one at a time."""
        cpus, work = self._machine.cpus, self._costs.seconds_per_row(batch_size) * self._rows
        # Past this count, one more takes longer to start than it saves.
        paying = math.sqrt(work / self.forecaster.worker_seconds)
        return max(cpus, int(min(cpus / max(1 - self._costs.waiting, 1e-9), paying, _MOST_WAITING_WORKERS)))

    def _most_workers(self, batch_size: int) -> int:
        call, policy = self._call, self._policy
        if policy.in_kernel:
            return 1
        if not policy.is_pure and (policy.in_plain_processes or call.processes > 1):
            return min(call.processes, call.rows)
        if self._is_nearly_done:
            return 1
        pieces = max(
            math.ceil(split.rows * call.times_longer / (batch_size if call.batched else 1))
            for split in call.splits
        )
        return max(min(self._busy_workers(batch_size), pieces, self._worthwhile_workers(batch_size)), 1)

    @property
    def _is_nearly_done(self) -> bool:
        """The first rows' worker then goes on just as it is."""
        done = self._profile.rows_done
        return not self._call.batched and done > 0 and self._rows - done <= _FEW_ROWS_LEFT

    def _workers(self, batch_size: int) -> int:
        counts = range(self._most_workers(batch_size), 1, -1)
        return next((count for count in counts if self.fits(batch_size, count, _MARGIN)), 1)

    def schedule(self) -> Schedule:
        call, profile, costs, policy = self._call, self._profile, self._costs, self._policy
        free = not call.batched or call.auto_batch or profile.dependence is Dependence.NONE
        batch_size, better, obstacle = self._choose_batch_size(free)
        sort_by = None if obstacle else self._sort_column(batch_size)
        if sort_by is not None:
            batch_size, better = min(batch_size, self._efficient()), None
        workers, leak, rows_per_worker = self._workers(batch_size), costs.leak * call.rows, None
        if leak and policy.is_pure and not policy.in_kernel:
            leak = min(
                leak,
                max(
                    _LEAK_ROOM * self._room(batch_size) - workers * self.forecaster.worker_ram(batch_size), 0
                ),
            )
            rows_per_worker = max(leak / workers / costs.leak / 2, 1)
        threads_pay = (profile.thread_speedup or math.inf) > _THREADS_PAY and costs.waiting < _ONLY_WAITS
        return Schedule(
            batch_size=batch_size,
            written_batch_size=call.batch_size,
            workers=workers,
            threads=max(self._machine.cpus // workers, 1) if threads_pay and not self._is_nearly_done else 1,
            traits=profile.traits,
            policy=policy,
            dependence=profile.dependence,
            regroups_freely=free,
            disk_is_ram=self._machine.disk.is_ram,
            seconds_per_row=max(self._seconds_per_row(batch_size, sort_by is not None), 1e-8),
            bytes_per_row=costs.output_per_row(batch_size),
            leak=leak,
            rows_per_worker=rows_per_worker,
            light_batch_size=self._efficient(),
            better_batch_size=better,
            sort_by=sort_by,
            max_batch_size=self._max_batch_size(batch_size, workers, free),
            size_share=self.forecaster.size_share,
            density=profile.sizes.density if profile.sizes else {},
            keeps_rows=costs.keeps_rows,
            result_in_ram=self._budget.keeps_in_ram(costs.output_per_row(batch_size) * call.rows),
            obstacle=obstacle,
        )

    def _seconds_per_row(self, batch_size: int, is_sorted: bool) -> float:
        """In one of our workers. The run's own first rows are the better clock, but the probes the fairer sample."""
        call, profile, costs = self._call, self._profile, self._costs
        probed = costs.seconds_per_sorted_row() if is_sorted else costs.seconds_per_row(batch_size)
        function_share = profile.plain[-1].function_share if profile.plain else 1
        is_fast = self._policy.is_pure and all(map(call.is_simple, call.splits))
        ours = probed * (1 - _SKIPPED_OVERHEAD * (1 - function_share) * is_fast)
        least = probed * function_share
        if is_fast and profile.fast_row_seconds is not None:
            ours = least = profile.fast_row_seconds
        if profile.first_rows and not is_sorted and not (call.batched and batch_size < call.batch_size):
            weights = [self.forecaster.weights(number) for number in range(len(call.splits))]
            done = sum(weights[span.split].between(span.start, span.stop) for span in profile.first_rows)
            first = sum(span.seconds for span in profile.first_rows) / done
            is_fair = bool(profile.plain) and profile.plain[-1].rows >= _FAIR_SAMPLE
            if least / _OTHER_ROWS * is_fair < first < probed * _OTHER_ROWS:
                return first
        return ours

    def _sort_column(self, batch_size: int) -> str | None:
        call, profile, costs = self._call, self._profile, self._costs
        # Batches that fit are kept, unless their size was left to us and a model pays for their padding.
        is_ours = "batch_size" not in call.named and profile.traits.weights
        kept = batch_size >= call.batch_size and not call.auto_batch and not is_ours
        if kept or not call.batched or not self._policy.is_pure or profile.dependence is not Dependence.NONE:
            return None
        seconds = costs.seconds_per_row(batch_size)
        times_faster = seconds / max(costs.seconds_per_sorted_row(), 1e-12)
        # Where rows are regrouped anyway, any sign of padding will do: short timings are noisy.
        masked = profile.traits.weights and any(
            seen.padding > _MUCH_PADDING for seen in profile.observed.of_kind("text")
        )
        likely = masked or (batch_size < call.batch_size and (times_faster > 1 or costs.pads))
        gains = seconds * self._rows > _WORTH_SORTING_SECONDS and (times_faster > _MUCH_FASTER or likely)
        # On a GPU, a budget of padded tokens lets short rows go in far larger batches than the longest.
        ragged = profile.sizes is not None and profile.sizes.longest > _MUCH_FASTER * profile.sizes.mean
        gains = gains or (bool(profile.devices) and batch_size < call.batch_size and ragged)
        return profile.sizes.column if gains and costs.keeps_rows and profile.sizes else None

    def _choose_batch_size(self, free: bool) -> tuple[int, int | None, Obstacle | None]:
        """Promise 3. Returns the size to run, a better one if that is kept, and what prevents a run."""
        call, written, efficient = self._call, self._call.batch_size, self._efficient()
        # A probe's figure has the pages that its fork copied, so as written the guard has the last word on a row.
        is_too_large = self._policy.is_pure and self.forecaster.worker_ram(1) > self._budget.ram
        if self._room(1) <= 0 or is_too_large:
            return 1, None, Obstacle.ROW
        if not call.batched:
            # What a function with state has returned may change until it is written.
            exact = not self._policy.is_pure and self.fits(written)
            return written if exact else efficient, None, None
        if call.auto_batch:
            return efficient, None, None
        if not self.fits(written) and (written > 1 or self._policy.is_pure):
            if free or self._profile.dependence is Dependence.PADDING:
                return efficient, None, None
            return self._largest_fitting(), None, Obstacle.BATCH
        if efficient < written and self._gains_much(written, efficient):
            return (
                written,
                efficient if free or self._profile.dependence is Dependence.PADDING else None,
                None,
            )
        return written, None, None

    def _gains_much(self, written: int, efficient: int) -> bool:
        costs = self._costs
        lighter = costs.ram(written) > max(_HEAVY_BATCH, 2 * costs.ram(efficient))
        seconds, tuned = (costs.seconds_per_row(size) * self._call.rows for size in (written, efficient))
        faster = seconds / self._workers(written) > _MUCH_FASTER * tuned / self._workers(efficient)
        return lighter or (seconds > _WORTH_A_WORD_SECONDS and faster)

    def for_plain_datasets(self, schedule: Schedule) -> PlainRun:
        """The same plan, as far as plain datasets can follow it without changing or losing anything."""
        profile = self._profile
        if shards_shape_the_rows(self._call, schedule) and self._call.processes > 1:
            return PlainRun(schedule.batch_size, self._call.processes, in_memory=False)
        # A fork after threaded work can hang, with no cure from outside.
        shareable = not (
            shards_shape_the_rows(self._call, schedule) or profile.threaded or profile.traits.on_gpu
        )
        for processes in range(schedule.workers if shareable else 1, 1, -1):
            run = PlainRun(schedule.batch_size, processes, in_memory=False)
            ram = self.forecaster.plain(run).extra_ram
            if ram is not None and ram.high <= self._budget.ram:
                return run
        run = PlainRun(schedule.batch_size, None, in_memory=False)
        alone = self.forecaster.plain(run)
        if alone.extra_ram is not None and alone.extra_ram.expected > self._budget.ram:
            return replace(run, excess=max(alone.breakdown, key=alone.breakdown.__getitem__))
        return run
