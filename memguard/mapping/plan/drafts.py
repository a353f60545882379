"""Turn what a fix does to a map into edits to the user's own call of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from memguard.core.source.call_text import CannotEdit, edited_call
from memguard.core.source.cell_text import Draft
from memguard.core.source.fixes import NOWHERE, CallEdit, Fix, Spot, Wrap
from memguard.mapping.call.map_call import OUR_OPTIONS, MapCall

_SMALLEST_WINS = ("batch_size", "writer_batch_size")
_ONLY_OURS = ("output", "on_error", "row_timeout")  # a call that uses one has to stay memguard's


def arguments_of(fixes: Sequence[Fix]) -> dict[str, Any]:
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
    """`fixes`, and one more that edits the call. Those of several calls in a cell can then be joined."""
    if (site := call.site) is None:
        return list(fixes)
    edit = _edit_of(call, fixes, site.spot)
    if site.through:
        ours = [word.arg for word in site.node.keywords if word.arg in OUR_OPTIONS]
        if any(word.arg is None for word in site.node.keywords) or (
            not plain and set(ours) & set(_ONLY_OURS)
        ):
            raise CannotEdit("its options are memguard's own")
        loading = Wrap("memguard.load(", ")") if call.is_loaded else Wrap()
        edit = replace(
            edit, keywords={**dict.fromkeys(ours), **edit.keywords}, as_method=(call.kind, loading)
        )
    return [*fixes, Fix("", edits=(edit,))]


def _made_up(call: MapCall, fixes: Sequence[Fix]) -> str:
    """Where the call's own text is not to be had."""
    named = {name: value for name, value in call.arguments.items() if name in call.named}
    words = [
        call.code["function"],
        *(f"{name}={call.code.get(name) or repr(value)}" for name, value in named.items()),
    ]
    text = f"{call.code['data']}.{call.kind}({', '.join(words)})"
    with suppress(SyntaxError):  # an argument whose repr is no code
        text = edited_call(text, replace(_edit_of(call, fixes, NOWHERE), parameters=()))
    note = "  # put your own function in its place" * (call.code["function"] == "function")
    return f"result = {text}{note}"


def statement_with(call: MapCall, arguments: Mapping[str, Any], written: Mapping[str, str]) -> str:
    """It needs no live frame, so it also serves after the call. `written` has the arguments that are code."""
    fixes = [Fix("", arguments=arguments, written=written)]
    with suppress(CannotEdit):
        if call.site is not None:
            return Draft(call.site, at_site(call, fixes, plain=True)).statement()
    return _made_up(call, fixes)


def excerpt_with(call: MapCall, fixes: Sequence[Fix], reached: Sequence[str]) -> str:
    """Only the statements that change."""
    with suppress(CannotEdit):
        if call.site is not None:
            return Draft(call.site, at_site(call, fixes, plain=True), reached).excerpt()
    return Draft(None, fixes).excerpt(_made_up(call, fixes))
