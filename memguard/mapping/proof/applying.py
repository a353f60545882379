"""Make the fixed call. Anything more than new arguments changes the notebook's objects, so it is for a fork only."""

from __future__ import annotations

import ast
import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from memguard.core.objects.holders import only_joins
from memguard.core.source.cell_text import Draft, Unit
from memguard.core.source.edits import CannotEdit, Edit, edited
from memguard.core.source.fixes import Fix, Wrap
from memguard.core.source.syntax import nested_code
from memguard.core.source.text import Source, remember, source_of, user_frames
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.plan.snippet import arguments_of, at_site

_INLINE = ("<listcomp>", "<genexpr>", "<setcomp>", "<dictcomp>")  # edits add and remove these


@dataclass(frozen=True)
class Fixed:
    """This holds the pieces of a call. With no fix, they are those of the call as written."""

    fixes: Sequence[Fix]
    function: Any
    arguments: dict[str, Any]
    names: dict[str, Any]  # in which a fix's code is evaluated

    def _through(self, wraps: Sequence[Wrap | None], value: Any) -> Any:
        for wrap in filter(None, wraps):
            value = eval(wrap.around("_given"), {**self.names, "_given": value})
        return value

    def data(self, data: Any) -> Any:
        return self._through([fix.data for fix in self.fixes], data)

    def result(self, result: Any) -> Any:
        return self._through([fix.result for fix in self.fixes], result)

    def wrapped_function(self) -> Any:
        return self._through([fix.function for fix in self.fixes], self.function)

    def instead(self, data: Any) -> Any:
        """Calls the method that a fix puts in the map's place, or returns None if there is none."""
        for method, given in (fix.instead for fix in self.fixes if fix.instead):
            code = given.around("_function") if isinstance(given, Wrap) else given
            return eval(
                f"_data.{method}({code})", {**self.names, "_data": data, "_function": self.wrapped_function()}
            )
        return None


def as_written(call: MapCall, fixes: Sequence[Fix] = ()) -> Fixed:
    """Returns the call as written, but for the arguments of `fixes`."""
    named = {name: value for name, value in call.arguments.items() if name in call.named}
    return Fixed(fixes, call.function, {**named, **arguments_of(fixes)}, {})


def with_helpers(call: MapCall, fixes: Sequence[Fix]) -> Fixed:
    """Returns the call as written, once the helpers of `fixes` are defined."""
    frame = call.site.frame() if call.site else next(user_frames(), None)
    names = frame.f_globals if frame else {}
    _define(names, fixes)
    return Fixed(fixes, call.function, as_written(call).arguments, names)


def applied(call: MapCall, fixes: Sequence[Fix], reached: Sequence[str]) -> Fixed:
    """Returns the call as it would be once the rewrite had been pasted."""
    if all(fix.only_sets_arguments for fix in fixes):
        return as_written(call, fixes)
    fixed, draft = with_helpers(call, fixes), Draft(call.site, fixes, reached)
    function, arguments, names = fixed.function, fixed.arguments, fixed.names
    for line in draft.settings:
        exec(line, names)
    for file in {edit.spot.file for edit in draft.edits}:
        _swap_code(source_of(file), edited(source_of(file), draft.edits), fixes)
    # The user's other statements are never run again: a constructor may do what no fork undoes.
    settings = [unit for unit in draft.units if _sets_an_object(unit, draft.edits)]
    if settings and call.site is not None:
        for number, unit in enumerate(u for u in draft.reruns if u in settings or only_joins(u.statement)):
            remember(file := f"<fixed statement {number}>", text := unit.text(draft.edits))
            exec(compile(text, file, "exec"), names)
        if all(map(only_joins, (*call.site.node.args, *call.site.node.keywords))):
            function, arguments = _evaluated(call, fixes)
    return Fixed(fixes, function, {**arguments, **arguments_of(fixes)}, names)


def _sets_an_object(unit: Unit, edits: Sequence[Edit]) -> bool:
    """Returns whether an edit lies in the statement itself, and not in a function that it defines."""
    source, statement = unit.source, unit.statement
    nodes = (source.node(edit.spot) for edit in edits if edit.spot.file == source.file)
    return any(statement in source.statements(node) and source.scope(node) is source.tree for node in nodes)


def _define(names: dict[str, Any], fixes: Sequence[Fix]) -> None:
    for helper in (helper for fix in fixes for helper in fix.helpers):
        remember(file := f"<helper {hash(helper)}>", helper)
        exec(compile(helper, file, "exec"), names)


def _evaluated(call: MapCall, fixes: Sequence[Fix]) -> tuple[Any, dict[str, Any]]:
    """Evaluates the call's function and arguments once more, since its names now stand for other objects."""
    site = call.site
    assert site is not None
    edits = [
        edit
        for fix in at_site(call, [Fix("", edits=fix.edits) for fix in fixes], plain=True)
        for edit in fix.edits
    ]
    text = f"({edited(site.source, edits, site.source.span(site.spot))})"
    remember(file := "<fixed call>", text)
    tree: Any = ast.parse(text, mode="eval")
    tree.body.func = ast.copy_location(ast.Name("_collect", ast.Load()), tree.body.func)
    frame = site.frame()
    frame.f_globals["_collect"] = lambda *args, **kwargs: dict(
        zip(("function", *call.arguments), args), **kwargs
    )
    names = frame.f_globals if frame.f_locals is frame.f_globals else {**frame.f_globals, **frame.f_locals}
    arguments = eval(compile(tree, file, "eval"), names)
    return arguments.pop("function", None), arguments


def _blocks(text: str, file: str) -> list[CodeType]:
    whole = compile(text, file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    return [code for code in nested_code(whole) if code is not whole and code.co_name not in _INLINE]


def _swap_code(source: Source, text: str, fixes: Sequence[Fix]) -> None:
    """Gives every live function from that source the code of the edited text, wherever it is held."""
    remember(file := f"<fixed {source.file}>", text)
    old, new = _blocks(source.text, source.file), _blocks(text, file)
    if [code.co_name for code in old] != [code.co_name for code in new]:
        raise CannotEdit("the edit adds or removes a function")
    spaces = [frame.f_globals for frame in user_frames()]
    spaces += [vars(module) for module in list(sys.modules.values()) if _file_of(module) == source.file]
    gc.unfreeze()  # a fork freezes what it inherits, which hides it
    functions = [found for found in gc.get_referrers(*spaces) if type(found) is FunctionType]
    gc.freeze()
    for function in (each for each in functions if each.__code__.co_filename == source.file):
        code = function.__code__
        rivals = [
            at
            for at, each in enumerate(old)
            if (each.co_name, each.co_firstlineno) == (code.co_name, code.co_firstlineno)
        ]
        for at in sorted(rivals, key=lambda at: _outline(old[at]) != _outline(code))[:1]:
            if _outline(old[at], deep=True) != _outline(new[at], deep=True):
                function.__code__ = new[at]
                _define(function.__globals__, fixes)


def _outline(code: CodeType, *, deep: bool = False) -> tuple[Any, ...]:
    values = [_outline(c, deep=deep) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.co_names, values, code.co_code if deep else b""


def _file_of(module: object) -> object:
    return getattr(module, "__dict__", {}).get("__file__")
