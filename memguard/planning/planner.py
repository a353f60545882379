"""Choose the batch size, workers and threads together."""

from __future__ import annotations

import math
from dataclasses import replace

from memguard.call import DEFAULT_WINDOW, MapCall
from memguard.machine import Machine
from memguard.planning.forecast import Forecaster, PlainRun
from memguard.records.policy import Policy, policy_for
from memguard.records.profile import Dependence, Profile
from memguard.records.schedule import Budget, Obstacle, Schedule
from memguard.tables import internals
from memguard.units import MB

# Few enough that two profiles of one call agree, and so can share their chunks.
SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 100, 128, 200, 256, 384, 500, 750, 1000, 2000, 5000, 10_000)
_ENOUGH_FOR_A_BATCH = 200 * MB  # past this a larger batch is no faster on a CPU
_ENOUGH_FOR_A_WRITE = 24 * MB  # past this a larger write is no faster
_HEAVY_BATCH = 500 * MB  # worth a word, if half of it could be saved
_MUCH_FASTER = 1.3  # less may be the timings' noise
_WORTH_A_WORD_SECONDS, _WORTH_SORTING_SECONDS = 5, 2  # of work in all
_MUCH_PADDING = 0.3  # of what a model is given
_WORTH_A_SECOND_WORKER_SECONDS = 0.5  # of work, against the cost of starting it
_THREADS_PAY = 1.1  # measured speed-up
_WORTH_BORROWING = 50 * MB  # of disk, against a result that needs its input's files
_SKIPPED_OVERHEAD = 0.8  # the share of Dataset.map's own time that the fast path saves
_MOST_BORROWED_BATCHES = 2000
_USABLE = 0.9  # the watchdog acts before the limit
_LEAK_ROOM = 0.8  # of that, for workers that leak until they are replaced
_MARGIN = 1.2  # on a size that we choose, for the forecast's own error
_FIRST_UNPROBED_WINDOW = 8  # rows: safe for nearly any function


def plan_blind(call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> Schedule:
    """With nothing measured, batches stay as written and the run learns from its own chunks."""
    free = not call.batched or call.auto_batch
    window = min(call.window, _FIRST_UNPROBED_WINDOW) if free else call.window
    policy = policy_for(profile.traits, budget.terms)
    workers = 1 if policy.in_order or policy.in_kernel else min(call.processes, machine.cpus)
    threads = max(machine.cpus // max(workers, call.processes), 1)
    return Schedule(
        max(window, 1),
        call.window,
        workers,
        threads,
        profile.traits,
        policy,
        profile.dependence,
        free,
        machine.disk.is_ram,
        free,
    )


class Planner:
    """Tries sizes against the forecasts, and keeps the best that fits the budget."""

    def __init__(self, call: MapCall, profile: Profile, machine: Machine, budget: Budget) -> None:
        self._call, self._profile, self._machine, self._budget = call, profile, machine, budget
        self._policy = policy_for(profile.traits, budget.terms)
        self.forecaster = Forecaster(call, profile, machine, self._policy.in_kernel)
        self._costs = self.forecaster.costs

    def _room(self, window: int) -> float:
        files = self._costs.output_per_row(window) * self._call.rows * self._machine.disk.is_ram
        return _USABLE * self._budget.ram - files

    def fits(self, window: int, workers: int = 1, margin: float = 1.0) -> bool:
        gpu, gpu_limit = self._costs.gpu(window), self._budget.gpu
        return (
            workers * self.forecaster.worker_ram(window) * margin <= self._room(window)
            and (gpu is None or gpu_limit is None or gpu * margin**0.5 <= gpu_limit)
            and not self._costs.overflows(window, margin)
        )

    def _candidates(self, most: int) -> list[int]:
        return [most, *(size for size in reversed(SIZES) if size < most)]

    def _largest_fitting(self) -> int:
        return next(
            (size for size in self._candidates(self._call.window) if self.fits(size, margin=_MARGIN)), 1
        )

    def _efficient(self) -> int:
        """The largest size that is still light, and leaves room for a worker on every CPU if any does."""
        call, costs = self._call, self._costs
        enough = _ENOUGH_FOR_A_BATCH if call.batched else _ENOUGH_FOR_A_WRITE
        sizes = self._candidates(min(call.window, DEFAULT_WINDOW))
        if self._profile.gpu_uuid is None and self._profile.tensors is None:
            sizes = [size for size in sizes if costs.ram(size) - costs.ram(1) <= enough]
        for workers in range(self._most_workers(self._policy, 1), 0, -1):
            if fitting := [size for size in sizes if self.fits(size, workers, _MARGIN)]:
                return fitting[0]
        return 1

    def _worthwhile_workers(self, window: int) -> int:
        seconds = self._costs.seconds_per_row(window) * self._call.rows
        return 1 + int(seconds / (_WORTH_A_SECOND_WORKER_SECONDS + self._profile.warm_up_seconds))

    def _most_workers(self, policy: Policy, window: int) -> int:
        if policy.in_order or policy.in_kernel:
            return 1
        pieces = max(
            math.ceil(split.rows / (window if self._call.batched else 1)) for split in self._call.splits
        )
        return max(min(self._machine.cpus, pieces, self._worthwhile_workers(window)), 1)

    def _workers(self, policy: Policy, window: int) -> int:
        counts = range(self._most_workers(policy, window), 1, -1)
        return next((count for count in counts if self.fits(window, count, _MARGIN)), 1)

    def schedule(self) -> Schedule:
        call, profile, costs = self._call, self._profile, self._costs
        free = not call.batched or call.auto_batch or profile.dependence is Dependence.NONE
        window, better, obstacle = self._choose_window(free)
        sort_by = None if obstacle else self._sort_column(window)
        if sort_by is not None:
            window, better = min(window, self._efficient()), None
        borrowed, saved = self._borrowed()
        traits, policy, leak = profile.traits, self._policy, costs.leak * call.rows
        spare = self._room(window) - self.forecaster.worker_ram(window)
        if policy.in_order and leak > spare and not obstacle:
            if traits.collectors and not policy.in_kernel:  # nothing reads it, so no row can depend on it
                traits = replace(traits, state=(), ignored=traits.ignored + traits.collectors)
                policy = policy_for(traits, self._budget.terms)
            elif leak > 2 * spare:
                obstacle = Obstacle.STATE
        workers = self._workers(policy, window)
        rows_per_worker = None
        if leak and not policy.in_order and not policy.in_kernel:
            leak = min(
                leak, max(_LEAK_ROOM * self._room(window) - workers * self.forecaster.worker_ram(window), 0)
            )
            rows_per_worker = max(leak / workers / costs.leak / 2, 1)
        seconds = costs.seconds_per_sorted_row() if sort_by else costs.seconds_per_row(window)
        return Schedule(
            window=window,
            written_window=call.window,
            workers=workers,
            threads=max(self._machine.cpus // workers, 1)
            if (profile.thread_speedup or math.inf) > _THREADS_PAY
            else 1,
            traits=traits,
            policy=policy,
            dependence=profile.dependence,
            regroups_freely=free,
            disk_is_ram=self._machine.disk.is_ram,
            seconds_per_row=max(seconds * self._share_left(), 1e-8),
            bytes_per_row=max(costs.output_per_row(window) - saved, 0),
            leak=leak,
            rows_per_worker=rows_per_worker,
            light_window=self._efficient(),
            better_window=better,
            sort_by=sort_by,
            borrowed=borrowed,
            density=profile.sizes.density if profile.sizes else {},
            keeps_rows=costs.keeps_rows,
            result_in_ram=self._budget.keeps_in_ram(costs.output_per_row(window) * call.rows),
            obstacle=obstacle,
        )

    def _share_left(self) -> float:
        """Of plain datasets' time, once its own work on each row and value is mostly skipped."""
        call, profile = self._call, self._profile
        if self._policy.in_order or not profile.plain or not all(map(call.is_simple, call.splits)):
            return 1.0
        quick = sum(max(split.rows - split.window, 0) for split in call.splits) / call.rows
        return 1 - _SKIPPED_OVERHEAD * quick * (1 - profile.plain[-1].function_share)

    def _sort_column(self, window: int) -> str | None:
        call, profile, costs = self._call, self._profile, self._costs
        # Batches that fit are kept, unless their size was left to us and a model pays for their padding.
        is_ours = "batch_size" not in call.named and profile.traits.weights
        kept = window >= call.window and not call.auto_batch and not is_ours
        if kept or not call.batched or self._policy.in_order or profile.dependence is not Dependence.NONE:
            return None
        seconds = costs.seconds_per_row(window)
        times_faster = seconds / max(costs.seconds_per_sorted_row(), 1e-12)
        # Where rows are regrouped anyway, any sign of padding will do: short timings are noisy.
        masked = profile.traits.weights and any(
            seen.padding > _MUCH_PADDING for seen in profile.observed.of_kind("text")
        )
        likely = masked or (window < call.window and (times_faster > 1 or costs.pads))
        gains = seconds * call.rows > _WORTH_SORTING_SECONDS and (times_faster > _MUCH_FASTER or likely)
        return profile.sizes.column if gains and costs.keeps_rows and profile.sizes else None

    def _borrowed(self) -> tuple[int, float]:
        """The leading columns that can stay in the input's files, and the bytes a row that this saves."""
        call, (count, size) = self._call, self._costs.untouched()
        in_files = all(
            s.in_files
            and not internals.is_reordered(s.dataset)
            and not s.cache_file
            and not call.in_memory(s)
            and call.is_simple(s)
            for s in call.splits
        )
        # A result that borrows costs the kernel 3 KB for each of the input's record batches.
        light = sum(split.record_batches for split in call.splits) <= _MOST_BORROWED_BATCHES
        # The first write goes through Dataset.map, which copies them.
        saved = size * sum(max(split.rows - split.window, 0) for split in call.splits)
        if (
            in_files
            and light
            and self._budget.may_borrow
            and not self._policy.in_order
            and saved > _WORTH_BORROWING
        ):
            return count, saved / call.rows
        return 0, 0.0

    def _choose_window(self, free: bool) -> tuple[int, int | None, Obstacle | None]:
        """Promise 3. Returns the size to run, a better one if that is kept, and what prevents a run."""
        call, written, efficient = self._call, self._call.window, self._efficient()
        if self._room(1) <= 0 or self.forecaster.worker_ram(1) > self._budget.ram:
            return 1, None, Obstacle.ROW
        if not call.batched:
            # With no retries, only the first write as written is sure to infer the same types.
            exact = self._policy.in_order and self._costs.ram(written) < min(_HEAVY_BATCH, self._room(1) / 2)
            return written if exact else efficient, None, None
        if call.auto_batch:
            return efficient, None, None
        if not self.fits(written):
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
        policy = self._policy
        faster = seconds / self._workers(policy, written) > _MUCH_FASTER * tuned / self._workers(
            policy, efficient
        )
        return lighter or (seconds > _WORTH_A_WORD_SECONDS and faster)

    def for_plain_datasets(self, schedule: Schedule) -> PlainRun:
        """The same plan, as far as plain datasets can follow it without changing or losing anything."""
        profile = self._profile
        # Each shard restarts the batches; and a fork after threaded work can hang, with no cure from outside.
        shareable = schedule.regroups_freely and not self._policy.in_order and not profile.threaded
        for processes in range(schedule.workers if shareable else 1, 1, -1):
            run = PlainRun(schedule.window, processes, in_memory=False)
            ram = self.forecaster.plain(run).extra_ram
            if ram is not None and ram.high <= self._budget.ram:
                return run
        run = PlainRun(schedule.window, None, in_memory=False)
        alone = self.forecaster.plain(run)
        if alone.extra_ram is not None and alone.extra_ram.expected > self._budget.ram:
            return replace(run, excess=max(alone.breakdown, key=alone.breakdown.__getitem__))
        return run
