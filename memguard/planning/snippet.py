"""The plan, as arguments and code for plain datasets."""

from __future__ import annotations

import os
from typing import Any

from memguard.call import MapCall
from memguard.planning.breakdown import FINGERPRINTING
from memguard.planning.drafts import statement_with
from memguard.planning.forecast import PlainRun
from memguard.records.forecast import Plan
from memguard.records.profile import Profile
from memguard.records.schedule import Schedule

THREAD_IMPORTS = ("import sys", "import threadpoolctl")
_TO_DISK = ("keep_in_memory", "cache_file_name", "cache_file_names", "load_from_cache_file")
_THREADS_HURT = 0.8  # a speed-up; one nearer to 1 may be timing noise
# Digits of a hash in a name: enough not to collide, and few enough to read.
_IN_A_FINGERPRINT, _IN_A_FILE_NAME = 16, 8


def make_plan(call: MapCall, profile: Profile, schedule: Schedule, plain: PlainRun, folder: str) -> Plan:
    changed = not schedule.keeps_batches(schedule.window)
    sizes = {name: call.arguments[name] for name in ("batch_size", "writer_batch_size")}
    if changed or call.auto_batch:
        sizes[call.window_argument] = schedule.window
    if call.stream is not None:
        return _for_a_stream(call, schedule, sizes["batch_size"])
    arguments: dict[str, Any] = {**sizes, "num_proc": plain.processes}
    if not call.batched and call.kind == "map":
        del arguments["batch_size"]
    if call.arguments["keep_in_memory"]:
        arguments["keep_in_memory"] = False
    if any(not split.in_files and not split.cache_file for split in call.splits):
        arguments.update(_cache_files(call, schedule, folder))
    if plain.excess == FINGERPRINTING and not call.is_dict:  # naming it spares the hashing
        hashes = (schedule.traits.key, call.splits[0].fingerprint)
        arguments["new_fingerprint"] = "".join(digits[:_IN_A_FINGERPRINT] for digits in hashes)
        arguments["load_from_cache_file"] = False
    code = _code(call, profile, schedule, arguments)
    if (plain.processes or 1) < schedule.workers:
        why = "would need more memory" if schedule.regroups_freely else "would change the batches"
        why = "could hang after the function's threads" if profile.threaded else why
        code = f"# Fewer processes than memguard's {schedule.workers}: in plain datasets, more {why}.\n{code}"
    if plain.excess and "new_fingerprint" not in arguments:
        code = f"# Warning: in plain datasets this still passes the limit, mostly for {plain.excess}.\n{code}"
    return Plan(
        sizes["batch_size"], schedule.workers, sizes["writer_batch_size"], schedule.threads, code, arguments
    )


def _for_a_stream(call: MapCall, schedule: Schedule, batch_size: int) -> Plan:
    arguments = {"batch_size": batch_size} if call.batched else {}
    size = f", with batch_size={batch_size}" * call.batched
    code = f"# A stream's own map is lazy, and has one process. Pass the same arguments to memguard{size}."
    return Plan(batch_size, schedule.workers, None, schedule.threads, code, arguments)


def _cache_files(call: MapCall, schedule: Schedule, folder: str) -> dict[str, Any]:
    """Without a file, a dataset that lives in RAM maps into RAM."""
    stem = f"{call.kind}-{schedule.traits.key[:_IN_A_FILE_NAME]}"
    names = {
        split.name: split.cache_file or os.path.join(folder, f"{stem}-{split.fingerprint}-{number}.arrow")
        for number, split in enumerate(call.splits)
    }
    files = {"cache_file_names": names} if call.is_dict else {"cache_file_name": names[None]}
    return {**files, "load_from_cache_file": False}  # datasets would reuse a named file for any function


def _code(call: MapCall, profile: Profile, schedule: Schedule, arguments: dict[str, Any]) -> str:
    changed = {name: value for name, value in arguments.items() if value != call.arguments.get(name)}
    if call.auto_batch:
        changed["batch_size"] = arguments.get("batch_size")
    if schedule.result_in_ram:  # it is small, so it needs no file
        changed = {name: value for name, value in changed.items() if name not in _TO_DISK}
    if "new_fingerprint" in changed:
        changed["load_from_cache_file"] = False
    lines = [statement_with(call, changed)]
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
