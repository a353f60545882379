"""Write the report's sentences: the figure, then the cause, then the next step."""

from __future__ import annotations

import re

from memguard.core.units import count_text, disk_text, duration_text, rough_duration_text, size_text
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.costs import WORKING_MEMORY, Costs
from memguard.mapping.plan.forecast import has_untimed_threads
from memguard.mapping.plan.plan import Planned
from memguard.mapping.plan.schedule import Budget, Obstacle, Schedule
from memguard.mapping.profile.measurements import Profile, why_the_size_is_kept
from memguard.mapping.run.reuse import is_wanted
from memguard.report.report import Forecast, Range

# A share of the time alone, and the seconds of a job that could not win back their start.
_WORTH_PROCESSES, _SHORT_SECONDS = 0.8, 2.0
OPENINGS = {"fits": "Fits", "tight": "Tight", "too_big": "Too big", "fails": "Fails"}
_OVERFLOW = " One write would pass Arrow's limit of 2 GB."


def _about(size: Range) -> str:
    return f"about {size_text(size.expected)}"


def headline(
    call: MapCall,
    profile: Profile,
    verdict: str,
    written: Forecast,
    budget: Budget,
    overflows: bool,
    free_disk: int,
) -> str:
    opening = f"{OPENINGS.get(verdict, 'Fails')} as written"
    if (failed := profile.failure) is not None:
        where = call.splits[failed.split].describe(failed.start, failed.stop)
        return f"{opening}: on {where}, the function {failed.failure.detail.rstrip('.')}."
    if profile.whole_run is not None and written.breakdown.keys() <= {WORKING_MEMORY}:
        return f"{opening}: needs about {size_text(profile.whole_run.peak)} more RAM; {size_text(budget.ram)} is free."
    if (ram := written.extra_ram) is None:
        return f"No forecast: {profile.unmeasured}."
    text = f"{opening}: needs {_about(ram)} more RAM "
    text += f"({size_text(ram.low)} to {size_text(ram.high)}); {size_text(budget.ram)} is free."
    if call.times_longer > 1:
        text += f" That is from the stream's first {count_text(call.rows, 'row')}; later ones may need more."
    if written.disk is not None and written.disk.expected > free_disk:
        text += f" The result needs {_about(written.disk)} of disk; {size_text(free_disk)} is free."
    if written.gpu is not None:
        estimate = "" if profile.devices else ", an estimate from a trace on hollow tensors"
        allowed = "" if budget.gpu is None else f" of {size_text(budget.gpu)}"
        gpu = f"GPU: {_about(written.gpu)}{allowed}{estimate}."
        is_the_cause = budget.gpu is not None and written.gpu.high > budget.gpu and ram.high <= budget.ram
        text = f"{opening}. {gpu} It also {text.partition(': ')[2]}" if is_the_cause else f"{text} {gpu}"
    return text + _OVERFLOW if overflows else text


def needs(forecast: Forecast, overflows: bool) -> str:
    """Gives all the figures of a forecast, for the sliders."""
    ram, seconds, disk = forecast.extra_ram, forecast.seconds, forecast.disk
    assert ram and seconds and disk
    text = f"It needs {_about(ram)} more RAM ({size_text(ram.low)} to {size_text(ram.high)}), "
    text += f"{duration_text(seconds.expected)} and {disk_text(disk.expected)}."
    if forecast.gpu is not None:
        text += f" GPU: {_about(forecast.gpu)}."
    return text + _OVERFLOW if overflows else text


def obstacle(planned: Planned) -> str:
    """Says what keeps the call from running at all."""
    call, schedule, tuned, free = planned.call, planned.schedule, planned.tuned, size_text(planned.room)
    if schedule.obstacle is Obstacle.BATCH:
        why = why_the_size_is_kept(schedule.dependence)
        return (
            f"Batches of {call.batch_size:,} rows do not fit; batch_size={schedule.batch_size} does. {why} "
            'Pass that size, or batch_size="auto".'
        )
    needs = _about(tuned.extra_ram) if tuned.extra_ram else "more"
    if planned.writes_to_ram:
        return (
            f"The run needs {needs}, since its files go to a tmpfs, which is RAM; {free} is free. "
            "Name a real disk with output= (--output) or MEMGUARD_CACHE_DIR."
        )
    return (
        f"One row alone needs {needs} of RAM; {free} is free. Raise the limit, or shorten the longest rows."
    )


def plan_text(call: MapCall, schedule: Schedule, tuned: Forecast) -> str:
    if not call.rows:
        return "No plan: there is nothing to tune."
    text = f"Plan: {_size_text(call, schedule)}{_place_text(schedule)}"
    ram, seconds, disk = tuned.extra_ram, tuned.seconds, tuned.disk
    if schedule.claim is not None:
        if seconds is None or disk is None:
            return f"{text}."
        return f"{text}: {duration_text(seconds.expected)} once they start, {disk_text(disk.expected)} here."
    if ram is None:
        return f"{text}, learning from the run's own chunks." if schedule.policy.is_pure else f"{text}."
    if seconds is None or disk is None:
        return f"{text}: {_about(ram)}."
    text += f": {_about(ram)}, {duration_text(seconds.expected)}, {disk_text(disk.expected)}"
    return f"{text}, {size_text(tuned.gpu.expected)} on the GPU." if tuned.gpu else f"{text}."


def _size_text(call: MapCall, schedule: Schedule) -> str:
    if schedule.learns_batch_size:
        return ""
    name, size = call.batch_size_argument, schedule.batch_size
    return f"{name}={call.arguments[name] if schedule.keeps_batches(size) else size}, "


def _place_text(schedule: Schedule) -> str:
    if (claim := schedule.claim) is not None:
        gpu = ", 1 GPU" if claim.gpus else ""
        asked = f"{count_text(claim.cpus, 'CPU')}{gpu} and {size_text(claim.memory)}"
        return f"on Ray, {count_text(schedule.workers, 'worker')} with {asked} each"
    if schedule.policy.in_kernel:
        return "in the kernel"
    if schedule.policy.in_plain_processes:
        return f"num_proc={schedule.workers}"
    return f"num_proc={schedule.workers}, {count_text(schedule.threads, 'thread')} each"


def padding_change(call: MapCall, schedule: Schedule) -> str | None:
    if schedule.pads_less(call.batched):
        return f"rows are padded to the longest of {schedule.batch_size:,}, not of {call.batch_size:,}."
    return None


def changes(call: MapCall, profile: Profile, schedule: Schedule) -> list[str]:
    """Lists how the run departs from the call. Each entry says what was checked, and claims no more."""
    if profile.is_reused:
        return []
    traits, policy = schedule.traits, schedule.policy
    found = [padding_change(call, schedule) or _size_change(call, profile, schedule)]
    if schedule.sort_by:
        order = f"rows are batched by the length of {schedule.sort_by!r}, to pad less, and put back in order"
        found.append(f"{order}; {_compared(profile)}.")
    would_be_in_ram = any(call.in_memory(split) for split in call.splits if split.rows)
    if call.kind == "map" and would_be_in_ram and not schedule.result_in_ram:
        found.append("the result is on disk, not in RAM.")
    found.append(_sharding_change(call, schedule) or _workers_change(call, profile, schedule))
    if policy.named_workers and policy.why_as_written:
        where = "It runs in workers, as you named them, so any object that it changes is a worker's copy."
        found.append(f"the function {policy.why_as_written}. {where}")
    if traits.set_up and policy.is_pure and (policy.in_kernel or not traits.has_processes):
        names = ", ".join(re.split("[.:/]", label)[-1] for label in traits.set_up)
        found.append(
            f"the function's first call sets up {names}, and a trial call in the kernel has done that."
        )
    return [change for change in found if change]


def _compared(profile: Profile) -> str:
    return (
        f"{count_text(profile.checked_rows, 'row')} came out the same in other batches, apart from rounding"
    )


def _size_change(call: MapCall, profile: Profile, schedule: Schedule) -> str | None:
    if schedule.learns_batch_size and call.batched and call.auto_batch:
        return "batch_size is chosen during the run; a row's output may depend on its batch."
    has_no_buffer = call.stream is not None and not call.batched
    if schedule.learns_batch_size or has_no_buffer or schedule.keeps_batches(schedule.batch_size):
        return None
    if call.batched and schedule.dependence is Dependence.NONE:
        effect = _compared(profile)
    elif call.batched:
        effect = "a row's output may depend on its batch"
    elif call.kind == "filter":
        effect = "the function still gets one row at a time"
    else:
        effect = f"column types are still taken from the first {count_text(call.batch_size, 'row')}"
    return f"{call.batch_size_argument} is {schedule.batch_size:,}, not {call.batch_size:,}; {effect}."


def _sharding_change(call: MapCall, schedule: Schedule) -> str | None:
    shards = min(call.processes, max((split.rows for split in call.splits), default=0))
    if call.stream is not None or shards <= 1:
        return None
    if schedule.policy.in_kernel and not schedule.policy.is_pure:
        copies = f"num_proc={call.processes} would give each a copy"
        return f"it runs in the kernel, so any state passes from shard to shard; {copies}."
    if call.batched and any(len(split.shards) == 1 and split.rows > 1 for split in call.splits):
        return "batches are a serial map's: a shard would have no whole batch, and plain datasets leaves it unmapped."
    return None


def _workers_change(call: MapCall, profile: Profile, schedule: Schedule) -> str | None:
    policy = schedule.policy
    if policy.is_pure and not policy.in_kernel and schedule.workers != call.processes:
        text = f"it runs in {count_text(schedule.workers, 'worker')}, not {call.processes}"
        if not profile.rows_called:
            return f"{text}."
        return (
            f"{text}; {count_text(profile.rows_called, 'probed row')} had no effect and changed no variable."
        )
    if policy.in_plain_processes and schedule.workers < max(len(split.shards) for split in call.splits):
        return f"only {schedule.workers} of the {call.processes} processes run at once, for lack of memory."
    return None


def devices(call: MapCall, profile: Profile, costs: Costs | None) -> list[str]:
    if costs is None or costs.gpu(call.batch_size) is None:
        return []
    found = [
        f"GPU {device.index} ({device.name}): as written, {size_text(costs.gpu(call.batch_size, device) or 0)} of "
        f"{size_text(device.room)}, with {size_text(device.held)} of that held between batches."
        for device in sorted(profile.devices, key=lambda device: device.index)
    ]
    if shape := costs.padded_shape(call.batch_size):
        found.append(f"The GPU's peak is set by a model input of shape {shape}.")
    return found


def tip(planned: Planned) -> str:
    """Offers a much lighter or faster batch size, with its gain, where the call's own is kept."""
    if planned.better is None or planned.schedule.claim is not None:
        return ""
    (size, better), call = planned.better, planned.call
    kept = "Yours" if "batch_size" in call.named else f"The default of {call.arguments['batch_size']:,}"
    padding = " Rows would be padded less." if planned.schedule.dependence is Dependence.PADDING else ""
    figures = _compared_figures(better, planned.tuned)
    return (
        f"batch_size={size} would take about {figures[0]}, in place of {figures[1]}. "
        f'{kept} fits, so it is kept. Pass that size, or batch_size="auto".{padding}'
    )


def _compared_figures(*forecasts: Forecast) -> list[str]:
    """Gives each forecast's RAM, with its time where the times read differently."""
    sizes = [size_text(each.extra_ram.expected) for each in forecasts if each.extra_ram]
    times = [duration_text(each.seconds.expected) for each in forecasts if each.seconds]
    if len(set(times)) < len(forecasts):
        return sizes
    return [f"{size} and {time}" for size, time in zip(sizes, times, strict=True)]


def notes(planned: Planned) -> list[str]:
    call, profile, schedule = planned.call, planned.profile, planned.schedule
    traits, policy, found = schedule.traits, schedule.policy, []
    if profile.is_reused:
        return [f"Reused: {profile.unmeasured}."]
    if policy.is_pure and policy.in_kernel:
        found.append("The function uses CUDA, so it is tuned in the kernel, under the guard.")
    if policy.is_pure and traits.opaque:
        found.append(
            f"What {traits.opaque[0]} holds cannot be compared between runs, so this one is not resumed."
        )
    if call.stream is not None:
        found.append("The stream itself, with any steps that it already has, is read in the kernel.")
    if call.times_longer > 1 and schedule.estimates.seconds_per_row:
        seconds = 1000 * schedule.estimates.seconds_per_row / schedule.workers
        size = 1000 * schedule.estimates.bytes_per_row
        found.append(
            f"Each 1,000 rows like the first take {rough_duration_text(seconds)}, apart from reading them, "
            f"and {disk_text(size)}."
        )
    if profile.sizes is not None and profile.sizes.coverage < 1:
        found.append(f"Only {profile.sizes.coverage:.1%} of the rows were sized, so the ranges are wider.")
    if planned.costs and planned.machine.cpus > 1 and has_untimed_threads(call, profile):
        found.append(
            "The function's threads were not timed, so the time as written is rough. profile times them."
        )
    if profile.cut_short:
        found.append("The probes stayed far smaller than a batch, so the range of RAM is wider.")
    if profile.rows_called:
        found.append(
            f"Profiling took {duration_text(profile.seconds)} and called the function on "
            f"{count_text(profile.rows_called, 'row')}."
        )
    return found


def as_written(call: MapCall, schedule: Schedule, gain: str) -> tuple[str, ...]:
    """Says in one line why the function is not tuned, if it is not."""
    if schedule.policy.is_pure or not call.rows:
        return ()
    return (f"Runs as written, once a row: the function {schedule.policy.why_as_written}. {gain}".rstrip(),)


def gain_of_num_proc(processes: int, alone: Forecast, shared: Forecast | None) -> str:
    caveat = "if its rows can run apart: each process would have its own copy of any state."
    if shared is None or shared.seconds is None or alone.seconds is None:
        return f"num_proc={processes} could make it up to {processes} times as fast, {caveat}"
    if (
        shared.seconds.expected > _WORTH_PROCESSES * alone.seconds.expected
        or alone.seconds.expected < _SHORT_SECONDS
    ):
        return "num_proc would gain little."
    times = f"{duration_text(shared.seconds.expected)} in place of {duration_text(alone.seconds.expected)}"
    return f"num_proc={processes} would take about {times}, {caveat}"


def why_afresh(call: MapCall, schedule: Schedule) -> str:
    """Says why the same call would not go on from a stop, or returns "" if it would."""
    policy = schedule.policy
    if not policy.resumes:
        return (
            "its finished rows cannot be checked"
            if policy.is_pure
            else f"the function {policy.why_as_written}"
        )
    return "" if is_wanted(call) else "the cache is switched off"
