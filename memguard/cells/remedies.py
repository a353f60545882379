"""Fixes for a large call outside any map. Each is tried in a child, or says that it is untested."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from memguard.cells import sizing
from memguard.core.machine import memory
from memguard.core.process.child import start_method
from memguard.core.process.meter import Meter
from memguard.core.process.pool import Pool
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.core.source import origins, preprocessors
from memguard.core.source.cell_text import Draft, diff_of
from memguard.core.source.edits import CannotEdit, comment, first_input
from memguard.core.source.fixes import CallEdit, Fix, Rewrite, Wrap
from memguard.core.source.site import Site, site_in
from memguard.core.source.text import resolve, user_frames
from memguard.core.units import size_text

_TIMEOUT = 60  # seconds; mapping a file reads only its index


def site_of(is_target: Callable[[object], bool]) -> Site | None:
    frame = next(user_frames(), None)
    return frame and site_in(frame, lambda node: is_target(resolve(node.func, frame)))


def _rewrite(site: Site, fix: Fix, proof: str, rule: str, notes: str = "") -> Rewrite | None:
    with suppress(CannotEdit):
        if (draft := Draft(site, [fix])).is_pasteable:
            old, new = draft.cell()
            return Rewrite(notes + new, diff_of(old, new), proof, (rule,))
    return None


def mapped_call(site: Site, column: str, call: sizing.DirectCall) -> Rewrite | None:
    """Turn the call into a map where it stands, if its result is read only by the names of its columns."""
    items = first_input(site.node)
    if items is None or len(list(call.parallel_inputs())) > 1 or not _is_read_by_column(site):
        return None
    if type(call.items) is not list or any(each.arg is None for each in site.node.keywords):
        return None
    tensors = {"pt": "torch", "np": "numpy"}.get(call.kwargs.get("return_tensors", ""))
    whole = Wrap(
        f'memguard.map(memguard.load({{"{column}": {site.source.code(items)}}}), lambda rows: ',
        f', batched=True, remove_columns=["{column}"])' + (f'.with_format("{tensors}")' if tensors else ""),
    )
    edit = CallEdit(site.spot, {"return_tensors": None}, new_first=f'rows["{column}"]', whole=(whole,))
    effect = "Its columns are on disk, and are read as they are used."
    if call.kwargs.get("padding") in (True, "longest"):
        effect += " A row is padded only to the longest of its batch."
    fix = Fix("", edits=(edit,), helpers=("import memguard",))
    return _rewrite(site, fix, f"{effect} Untested: it would map the whole list.", "large-call")


def _is_read_by_column(site: Site) -> bool:
    source = site.source
    uses: list[ast.AST] = [site.node]
    match next(source.above(site.node)):
        case ast.Assign([ast.Name(name)]) if source.scope(site.node) is source.tree:
            uses = [
                n
                for n in source.nodes()
                if isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Load)
            ]
    return all(isinstance(next(source.above(use)), ast.Subscript) for use in uses)


def one_slice_a_turn(
    site: Site, loop: ast.For, kind: str, call: sizing.DirectCall, meter: Meter, free: int
) -> Rewrite | None:
    """For a loop that counts through the list, and then never uses its count."""
    if (stride := origins.stride_of(loop)) is None or len(list(call.parallel_inputs())) > 1:
        return None
    start, step = stride
    size = step.value if isinstance(step, ast.Constant) else resolve(step, site.frame())
    if not isinstance(size, int) or size < 1:
        return None
    first = call.items[:size]
    args, kwargs = preprocessors.with_input(call.args, call.kwargs, first)
    need = sizing.forecast(kind, replace(call, args=args, kwargs=kwargs, items=first), meter)
    if need is None or need.expected > free:
        return None
    why = "Each turn takes its own slice, so what it makes holds only that slice."
    edit = CallEdit(site.spot, first=(Wrap(after=f"[{start} : {start} + {site.source.code(step)}]"),))
    proof = f"Run on part of the first slice: one turn needs about {size_text(need.expected)}."
    return _rewrite(site, Fix(why, edits=(edit,)), proof, "whole-list-each-turn", f"{comment(why)}\n")


@dataclass(frozen=True)
class _MappedLoad:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def begin(self, cursor: memoryview) -> None:
        """It calls no function of the user's, so it has no position to report."""

    def growth(self) -> int:
        before = memory.resident(os.getpid())
        loaded = sys.modules["torch"].load(*self.args, **{**self.kwargs, "mmap": True})
        grown = memory.resident(os.getpid()) - before
        del loaded
        return grown


def mapped_load(
    site: Site | None, args: tuple[Any, ...], kwargs: dict[str, Any], meter: Meter
) -> Rewrite | None:
    if site is None or start_method() != "fork":
        return None
    with closing(Pool(_MappedLoad(args, kwargs), Setup(1, sealed=True), meter, lambda _: None)) as pool:
        grown = pool.call(request(_MappedLoad.growth), timeout=_TIMEOUT).value
    if not isinstance(grown, int):
        return None
    fix = Fix("", edits=(CallEdit(site.spot, {"mmap": "True"}),))
    return _rewrite(site, fix, f"Run on your file: it takes {size_text(grown)}.", "large-file")
