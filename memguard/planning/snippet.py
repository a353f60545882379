"""The plan, as arguments and code for plain datasets."""

from __future__ import annotations

import os
from typing import Any

from memguard.call import MapCall
from memguard.planning.forecast import PlainRun
from memguard.planning.planner import Settings
from memguard.profiling.profile import Profile
from memguard.report import Plan

_KEPT = (
    "with_indices",
    "with_rank",
    "with_split",
    "input_columns",
    "batched",
    "drop_last_batch",
    "remove_columns",
)
_BY_NAME = ("features", "fn_kwargs")  # objects of the caller's, which code cannot spell out


def make_plan(call: MapCall, profile: Profile, settings: Settings, plain: PlainRun, folder: str) -> Plan:
    changed = not settings.keeps_batches(settings.window)
    sizes = {name: call.arguments[name] for name in ("batch_size", "writer_batch_size")}
    if changed or call.auto_batch:
        sizes[call.window_argument] = settings.window
    arguments: dict[str, Any] = {**sizes, "num_proc": plain.processes}
    if not call.batched and call.kind == "map":
        del arguments["batch_size"]
    if call.arguments["keep_in_memory"]:
        arguments["keep_in_memory"] = False
    if any(not split.dataset.cache_files and not split.cache_file for split in call.splits):
        arguments.update(_cache_files(call, settings, folder))
    code = _code(call, profile, settings, arguments)
    return Plan(
        sizes["batch_size"], settings.workers, sizes["writer_batch_size"], settings.threads, code, arguments
    )


def _cache_files(call: MapCall, settings: Settings, folder: str) -> dict[str, Any]:
    """Without a file, a dataset that lives in RAM maps into RAM."""
    names = {
        split.name: split.cache_file
        or os.path.join(
            folder, f"{call.kind}-{settings.traits.key[:8]}-{split.dataset._fingerprint}-{number}.arrow"
        )
        for number, split in enumerate(call.splits)
    }
    files = {"cache_file_names": names} if call.is_dict else {"cache_file_name": names[None]}
    return {**files, "load_from_cache_file": False}  # datasets would reuse a named file for any function


def _code(call: MapCall, profile: Profile, settings: Settings, arguments: dict[str, Any]) -> str:
    name = getattr(call.function, "__name__", "")
    words = [name if name.isidentifier() else "function"]
    words += [f"{key}={call.arguments[key]!r}" for key in _KEPT if call.arguments.get(key)]
    words += [f"{key}={key}" for key in _BY_NAME if call.arguments.get(key) is not None]
    others = call.named - {*_KEPT, *_BY_NAME, *arguments, "self", "function", "batch_size"}
    words += [f"{key}={call.arguments[key]!r}" for key in sorted(others)]
    words += [f"{key}={value!r}" for key, value in arguments.items()]
    lines = [f"dataset = dataset.{call.kind}(", *(f"    {word}," for word in words), ")"]
    threads = max(settings.workers * settings.threads // (arguments["num_proc"] or 1), 1)
    if profile.kernel_threads > threads or (profile.thread_speedup or 1) < 0.8:
        threads = 1 if (profile.thread_speedup or 1) < 0.8 else threads
        lines = [*thread_code(threads), "", *lines]
    if settings.rows_per_worker:
        lines.insert(
            0, "# The function leaks, and plain datasets cannot replace its process: mend that first."
        )
    return "\n".join(lines)


def thread_code(threads: int) -> list[str]:
    return [
        "import sys, threadpoolctl",
        f"threadpoolctl.threadpool_limits({threads})",
        f'if "torch" in sys.modules: sys.modules["torch"].set_num_threads({threads})',
    ]
