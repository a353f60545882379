"""The plan, as arguments and code for plain datasets."""

from __future__ import annotations

from typing import Any

from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.breakdown import FINGERPRINTING
from memguard.mapping.plan.drafts import statement_with
from memguard.mapping.plan.forecast import PlainRun
from memguard.mapping.plan.planner import shards_shape_the_rows
from memguard.mapping.plan.schedule import Schedule
from memguard.mapping.profile.measurements import Profile
from memguard.report.parts import Plan

THREAD_IMPORTS = ("import sys", "import threadpoolctl")
# Made anew each time that the line runs. A fixed name would let one split, or one turn of a loop, replace another's rows.
NEW_FILE = 'f"{datasets.config.HF_DATASETS_CACHE}/mapped/{uuid.uuid4().hex}.arrow"'
_NEW_NAMES = {
    "cache_file_name": NEW_FILE,
    "cache_file_names": f"collections.defaultdict(lambda: {NEW_FILE})",
    "new_fingerprint": "uuid.uuid4().hex",
}
_THREADS_HURT = 0.8  # a speed-up; one nearer to 1 may be timing noise


def make_plan(call: MapCall, profile: Profile, schedule: Schedule, plain: PlainRun) -> Plan:
    """Its arguments name no file and no fingerprint, since one dict may be given to several calls."""
    sizes = {name: call.arguments[name] for name in ("batch_size", "writer_batch_size")}
    if plain.batch_size < call.batch_size or call.auto_batch:
        sizes[call.batch_size_argument] = plain.batch_size
    if call.stream is not None:
        return _for_a_stream(call, schedule, sizes["batch_size"])
    arguments: dict[str, Any] = {**sizes, "num_proc": plain.processes}
    if not call.batched and call.kind == "map":
        del arguments["batch_size"]
    if call.arguments["keep_in_memory"]:
        arguments["keep_in_memory"] = False
    new_names = [] if schedule.result_in_ram else list(names_for_disk(call))
    if plain.excess == FINGERPRINTING and not call.is_dict:  # naming it spares the hashing
        new_names.append("new_fingerprint")
    code = _code(call, profile, schedule, arguments, new_names)
    if (plain.processes or 1) < schedule.workers:
        why = "would change the result" if shards_shape_the_rows(call, schedule) else "would need more memory"
        if schedule.traits.mutable:
            why = f"would lose any change that a rare row makes to {schedule.traits.mutable[0]}"
        why = "could hang after the function's threads" if profile.threaded else why
        code = f"# Fewer processes than memguard's {schedule.workers}: in plain datasets, more {why}.\n{code}"
    if plain.excess and "new_fingerprint" not in new_names:
        code = f"# Warning: in plain datasets this still passes the limit, mostly for {plain.excess}.\n{code}"
    return Plan(
        sizes["batch_size"], schedule.workers, sizes["writer_batch_size"], schedule.threads, code, arguments
    )


def _for_a_stream(call: MapCall, schedule: Schedule, batch_size: int) -> Plan:
    arguments = {"batch_size": batch_size} if call.batched else {}
    size = f", with batch_size={batch_size}" * call.batched
    code = f"# A stream's own map is lazy, and has one process. Pass the same arguments to memguard{size}."
    return Plan(batch_size, schedule.workers, None, schedule.threads, code, arguments)


def names_for_disk(call: MapCall) -> tuple[str, ...]:
    """Without a file, a dataset that lives in RAM maps into RAM."""
    if all(split.in_files or split.cache_file for split in call.splits):
        return ()
    return ("cache_file_names",) if call.is_dict else ("cache_file_name",)


def _code(
    call: MapCall, profile: Profile, schedule: Schedule, arguments: dict[str, Any], new_names: list[str]
) -> str:
    changed = {name: value for name, value in arguments.items() if value != call.arguments.get(name)}
    if call.auto_batch:
        changed["batch_size"] = arguments.get("batch_size")
    if schedule.result_in_ram:  # it is small, so it needs no file
        changed.pop("keep_in_memory", None)
    written = {name: _NEW_NAMES[name] for name in new_names}
    modules = [
        name for name in ("collections", "uuid", "datasets") if f"{name}." in "".join(written.values())
    ]
    lines = [f"import {name}" for name in modules]
    lines.append(statement_with(call, {**changed, **written}, written))
    threads = max(schedule.workers * schedule.threads // (arguments["num_proc"] or 1), 1)
    hurt = (profile.thread_speedup or 1) < _THREADS_HURT
    crowded = profile.threaded and (arguments["num_proc"] or 1) > 1 and profile.kernel_threads > threads
    if hurt or crowded:
        lines = [*THREAD_IMPORTS, *thread_settings(1 if hurt else threads), "", *lines]
    return "\n".join(lines)


def thread_settings(threads: int) -> tuple[str, ...]:
    return (
        f"threadpoolctl.threadpool_limits({threads})",
        f'if "torch" in sys.modules: sys.modules["torch"].set_num_threads({threads})',
    )
