"""Write the plan, and what a fix does to a map, as the user's own call for plain datasets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from memguard.core.source.cell_text import Draft
from memguard.core.source.edits import CannotEdit, edited_call
from memguard.core.source.fixes import NOWHERE, CallEdit, Fix, Spot, Wrap
from memguard.mapping.call.map_call import OUR_OPTIONS, MapCall
from memguard.mapping.plan.costs import FINGERPRINTING
from memguard.mapping.plan.forecast import PlainRun
from memguard.mapping.plan.planner import shards_shape_the_rows
from memguard.mapping.plan.schedule import Schedule
from memguard.mapping.profile.measurements import Profile
from memguard.report.report import Plan

THREAD_IMPORTS = ("import sys", "import threadpoolctl")
# Made anew each time that the line runs. A fixed name would let one split, or one turn of a loop, replace another's rows.
NEW_FILE = 'f"{datasets.config.HF_DATASETS_CACHE}/mapped/{uuid.uuid4().hex}.arrow"'
_NEW_NAMES = {
    "cache_file_name": NEW_FILE,
    "cache_file_names": f"collections.defaultdict(lambda: {NEW_FILE})",
    "new_fingerprint": "uuid.uuid4().hex",
}
_THREADS_HURT = 0.8  # a speed-up; one nearer to 1 may be timing noise
_SMALLEST_WINS = ("batch_size", "writer_batch_size")
_ONLY_OURS = ("output", "on_error", "row_timeout")  # a call that uses one has to stay memguard's


def make_plan(call: MapCall, profile: Profile, schedule: Schedule, plain: PlainRun) -> Plan:
    """Returns the public plan. Its arguments name no file or fingerprint, since several calls may be given them."""
    sizes = {name: call.arguments[name] for name in ("batch_size", "writer_batch_size")}
    if plain.batch_size != call.batch_size or call.auto_batch:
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
        why = _why_fewer_processes(call, profile, schedule)
        code = f"# Fewer processes than memguard's {schedule.workers}: in plain datasets, more {why}.\n{code}"
    if plain.excess and "new_fingerprint" not in new_names:
        code = f"# Warning: in plain datasets this still passes the limit, mostly for {plain.excess}.\n{code}"
    return Plan(
        sizes["batch_size"], schedule.workers, sizes["writer_batch_size"], schedule.threads, code, arguments
    )


def _why_fewer_processes(call: MapCall, profile: Profile, schedule: Schedule) -> str:
    if profile.threaded and profile.thread_speedup is None:
        return "could hang if the function starts threads, which was not checked"
    if profile.threaded:
        return "could hang after the function's threads"
    if schedule.traits.mutable:
        return f"would lose any change that a rare row makes to {schedule.traits.mutable[0]}"
    return "would change the result" if shards_shape_the_rows(call, schedule) else "would need more memory"


def _for_a_stream(call: MapCall, schedule: Schedule, batch_size: int) -> Plan:
    arguments = {"batch_size": batch_size} if call.batched else {}
    size = f", with batch_size={batch_size}" if call.batched else ""
    code = f"# A stream's own map is lazy, and has one process. Pass the same arguments to memguard{size}."
    return Plan(batch_size, schedule.workers, None, schedule.threads, code, arguments)


def names_for_disk(call: MapCall) -> tuple[str, ...]:
    """Returns the argument that names a file for the result. Without one, a dataset in RAM maps into RAM."""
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


def arguments_of(fixes: Sequence[Fix]) -> dict[str, Any]:
    """Joins the fixes' arguments. Of two sizes, the smaller wins."""
    found: dict[str, Any] = {}
    for fix in fixes:
        for name, value in fix.arguments.items():
            found[name] = min(value, found[name]) if name in _SMALLEST_WINS and name in found else value
    return found


def _edit_of(call: MapCall, fixes: Sequence[Fix], spot: Spot) -> CallEdit:
    written = {name: code for fix in fixes for name, code in fix.written.items()}
    arguments = {**call.overridden, **arguments_of(fixes)}
    return CallEdit(
        spot,
        {name: written.get(name) or repr(value) for name, value in arguments.items()},
        first=tuple(dict.fromkeys(fix.function for fix in fixes if fix.function)),
        owner=tuple(dict.fromkeys(fix.data for fix in fixes if fix.data)),
        whole=tuple(dict.fromkeys(fix.result for fix in fixes if fix.result)),
        instead=next((fix.instead for fix in fixes if fix.instead), None),
        parameters=("function", *call.arguments),
    )


def at_site(call: MapCall, fixes: Sequence[Fix], *, plain: bool = False) -> list[Fix]:
    """Returns `fixes`, and one more that edits the call. Those of several calls in a cell can then be joined."""
    if (site := call.site) is None:
        return list(fixes)
    edit = _edit_of(call, fixes, site.spot)
    if site.through:
        ours = [word.arg for word in site.node.keywords if word.arg in OUR_OPTIONS]
        has_unknown_options = any(word.arg is None for word in site.node.keywords)
        if has_unknown_options or (set(ours) & set(_ONLY_OURS) and not plain):
            raise CannotEdit("its options are memguard's own")
        loading = Wrap("memguard.load(", ")") if call.is_loaded else Wrap()
        edit = replace(
            edit, keywords={**dict.fromkeys(ours), **edit.keywords}, as_method=(call.kind, loading)
        )
    return [*fixes, Fix("", edits=(edit,))]


def _made_up(call: MapCall, fixes: Sequence[Fix]) -> str:
    """Writes a call whose own text is not to be had."""
    named = {name: value for name, value in call.arguments.items() if name in call.named}
    words = [
        call.code["function"],
        *(f"{name}={call.code.get(name) or repr(value)}" for name, value in named.items()),
    ]
    text = f"{call.code['data']}.{call.kind}({', '.join(words)})"
    with suppress(SyntaxError):  # an argument whose repr is no code
        text = edited_call(text, replace(_edit_of(call, fixes, NOWHERE), parameters=()))
    note = "  # put your own function in its place" if call.code["function"] == "function" else ""
    return f"result = {text}{note}"


def statement_with(call: MapCall, arguments: Mapping[str, Any], written: Mapping[str, str]) -> str:
    """Returns the call's statement with these arguments, of which `written` has those that are code.

    It needs no live frame, so it also serves after the call.
    """
    fixes = [Fix("", arguments=arguments, written=written)]
    with suppress(CannotEdit):
        if call.site is not None:
            return Draft(call.site, at_site(call, fixes, plain=True)).statement()
    return _made_up(call, fixes)


def excerpt_with(call: MapCall, fixes: Sequence[Fix], reached: Sequence[str]) -> str:
    """Returns only the statements that the fixes change."""
    with suppress(CannotEdit):
        if call.site is not None:
            return Draft(call.site, at_site(call, fixes, plain=True), reached).excerpt()
    return Draft(None, fixes).excerpt(_made_up(call, fixes))
