"""Apply the edits of several fixes to the user's text, and leave its layout and comments as they are."""

from __future__ import annotations

import ast
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from asttokens import ASTTokens
from asttokens.util import replace as replace_spans

from memguard.core.source.fixes import CallEdit, Spot, Swap, Wrap
from memguard.core.source.preprocessors import INPUT_KEYWORDS
from memguard.core.source.text import Source

Edit = CallEdit | Swap
_TIGHT = (ast.Name, ast.Attribute, ast.Subscript, ast.Call, ast.List, ast.ListComp)  # need no brackets


def _merged(edits: Iterable[Edit]) -> dict[Spot, Edit]:
    found: dict[Spot, Edit] = {}
    for edit in edits:
        known = found.get(edit.spot)
        if isinstance(known, CallEdit) and isinstance(edit, CallEdit):
            edit = replace(
                edit,
                keywords={**known.keywords, **edit.keywords},
                defaults={**known.defaults, **edit.defaults},
                first=tuple(dict.fromkeys(known.first + edit.first)),
                new_first=edit.new_first or known.new_first,
                owner=tuple(dict.fromkeys(known.owner + edit.owner)),
                whole=tuple(dict.fromkeys(known.whole + edit.whole)),
                instead=edit.instead or known.instead,
            )
        found[edit.spot] = edit
    return found


def edited(source: Source, edits: Iterable[Edit], span: tuple[int, int] | None = None) -> str:
    """Returns the edited text within `span`, or all of it. An edit inside another, as in a lambda, is made first."""
    by_span = {_span(source, edit): edit for edit in _merged(edits).values() if edit.spot.file == source.file}

    def within(start: int, stop: int, but: tuple[int, int] | None) -> str:
        spans, reached = [], start
        for inner in sorted(by_span, key=lambda inner: (inner[0], -inner[1])):
            if inner != but and reached <= inner[0] and inner[1] <= stop:
                edit, reached = by_span[inner], inner[1]
                new = edit.text if isinstance(edit, Swap) else edited_call(within(*inner, inner), edit)
                spans.append((inner[0] - start, inner[1] - start, new))
        return replace_spans(source.text[start:stop], spans)

    return within(*(span or (0, len(source.text))), None)


def _span(source: Source, edit: Edit) -> tuple[int, int]:
    if isinstance(edit, Swap) and not edit.text:
        start, stop = source.whole_lines(source.statements(source.node(edit.spot))[0])
        return start, stop + source.text.startswith("\n", stop)
    return source.span(edit.spot)


def dedented(statement: str) -> str:
    """Takes the indent off a statement. Lines inside a string keep their spaces."""
    margin = statement[: len(statement) - len(statement.lstrip(" \t"))]
    if not margin:
        return statement
    texts = [
        node
        for node in ast.walk(ast.parse(f"if 1:\n{statement}"))
        if isinstance(node, ast.Constant | ast.JoinedStr)
    ]
    kept = {line for node in texts for line in range(node.lineno - 1, (node.end_lineno or 0) - 1)}
    lines = statement.split("\n")
    return "\n".join(
        line if number in kept else line.removeprefix(margin) for number, line in enumerate(lines)
    )


def comment(text: str) -> str:
    """Wraps the text as a comment, which it stays whatever it holds."""
    lines = textwrap.wrap(
        " ".join(text.split()).replace("\0", ""), 108, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(f"# {line}" for line in lines)


class CannotEdit(Exception):
    """The code has no place for this change."""


def first_input(call: ast.Call) -> ast.expr | None:
    named = (
        word.value for name in (*INPUT_KEYWORDS, "function") for word in call.keywords if word.arg == name
    )
    found = next(iter((*call.args[:1], *named)), None)
    return None if isinstance(found, ast.Starred) else found


class _Call:
    """Edits the text of one call. Each method returns the new text, which is parsed again for the next change."""

    def __init__(self, text: str) -> None:
        self._text = f"({text})"  # so that a chain may run over several lines
        self._tokens = ASTTokens(self._text, parse=True)
        self.node: Any = self._tokens.tree.body[0].value  # type: ignore[union-attr]
        if any(isinstance(argument, ast.GeneratorExp) for argument in self.node.args):
            raise CannotEdit
        token = self._tokens.next_token(self.node.func.last_token)
        while token.string != "(":
            token = self._tokens.next_token(token)
        self._opening = token
        self._arguments = sorted([*self.node.args, *self.node.keywords], key=self._span)

    def _span(self, node: Any) -> tuple[int, int]:
        """Returns the node's place in the text, with any brackets around it."""
        first, last = self._ends(node)
        return first.startpos, last.endpos

    def _ends(self, node: Any) -> tuple[Any, Any]:
        first, last = node.first_token, node.last_token
        while True:
            before, after = self._tokens.prev_token(first), self._tokens.next_token(last)
            if (before.string, after.string) != ("(", ")") or before in (
                self._opening,
                self._tokens.tokens[0],
            ):
                return first, last
            first, last = before, after

    def _with(self, start: int, stop: int, new: str) -> str:
        return (self._text[:start] + new + self._text[stop:])[1:-1]

    def _code(self, node: Any) -> str:
        return self._text[slice(*self._span(node))]

    def _tight(self, node: Any) -> str:
        code = self._code(node)
        return (
            code
            if isinstance(node, _TIGHT) or (code[0] + code[-1] == "()" and _is_one(code))
            else f"({code})"
        )

    def wrapped(self, node: Any, wrap: Wrap) -> str:
        if node is None:
            raise CannotEdit
        is_argument = wrap.before.endswith(("(", ", ")) and wrap.after.startswith((")", ","))
        return self._with(
            *self._span(node), wrap.around(self._code(node) if is_argument else self._tight(node))
        )

    def replaced(self, node: Any, code: str) -> str:
        if node is None:
            raise CannotEdit
        return self._with(*self._span(node), code)

    def given(self, name: str, parameters: Sequence[str]) -> Any:
        by_name = {
            **dict(zip(parameters, self.node.args)),
            **{word.arg: word.value for word in self.node.keywords},
        }
        return by_name.get(name)

    def with_keyword(self, name: str, code: str, parameters: Sequence[str]) -> str:
        if (old := self.given(name, parameters)) is not None:
            return self.replaced(old, code)
        if spread := [word.value for word in self.node.keywords if word.arg is None]:
            if len(spread) > 1:  # any of them may hold it already
                raise CannotEdit
            return self.wrapped(spread[0], Wrap("dict(", f", {name}={code})"))
        closing = self.node.last_token.startpos
        if not self._arguments:
            return self._with(closing, closing, f"{name}={code}")
        start, stop = self._span(self._arguments[-1])
        if self._before(closing).strip():
            return self._with(stop, stop, f", {name}={code}")
        indent = self._before(start)[: len(self._before(start)) - len(self._before(start).lstrip())]
        comma = "" if self._comma_after(self._arguments[-1]) else ","
        end = closing - len(self._before(closing))
        return self._with(stop, end, f"{comma}{self._text[stop:end]}{indent}{name}={code},\n")

    def _before(self, position: int) -> str:
        """Returns the text before the position, on its line."""
        return self._text[self._text.rfind("\n", 0, position) + 1 : position]

    def _comma_after(self, node: Any) -> Any:
        following = self._tokens.next_token(self._ends(node)[1])
        return following if following.string == "," else None

    def without(self, node: Any) -> str:
        start, stop = self._span(node)
        comma, at = self._comma_after(node), self._arguments.index(node)
        after = comma.endpos if comma else stop
        rest, newline, _ = self._text[after:].partition("\n")
        is_first_on_line, is_last_on_line = not self._before(start).strip(), rest.strip()[:1] in ("", "#")
        if is_first_on_line and is_last_on_line and newline:
            return self._with(start - len(self._before(start)), after + len(rest) + 1, "")
        if at and not is_first_on_line:
            return self._with(self._span(self._arguments[at - 1])[1], stop, "")
        return self._with(start, after + (0 if is_last_on_line else len(rest) - len(rest.lstrip())), "")

    def without_keyword(self, name: str) -> str:
        word = next((word for word in self.node.keywords if word.arg == name), None)
        return self._text[1:-1] if word is None else self.without(word)

    def as_method(self, name: str, wrap: Wrap) -> str:
        data = self.node.args[0]
        rest = _Call(self.without(data))
        return rest.replaced(rest.node.func, f"{wrap.around(self._tight(data))}.{name}")

    def instead(self, method: str, arguments: Wrap | str) -> str:
        if isinstance(arguments, Wrap):
            if (function := first_input(self.node)) is None:
                raise CannotEdit
            arguments = arguments.around(self._code(function))
        return self._with(self.node.func.last_token.startpos, len(self._text) - 1, f"{method}({arguments})")


def _is_one(code: str) -> bool:
    """Tell whether its first bracket closes at its end, unlike that of `(a) + (b)`."""
    return isinstance(ast.parse(f"({code}.x)", mode="eval").body, ast.Attribute)


def edited_call(text: str, edit: CallEdit) -> str:
    if edit.as_method:
        text = _Call(text).as_method(*edit.as_method)
    if edit.new_first is not None:
        text = (call := _Call(text)).replaced(first_input(call.node), edit.new_first)
    for wrap in edit.first:
        text = (call := _Call(text)).wrapped(first_input(call.node), wrap)
    for name, code in edit.keywords.items():
        call = _Call(text)
        text = call.without_keyword(name) if code is None else call.with_keyword(name, code, edit.parameters)
    for name, code in edit.defaults.items():
        if name not in edit.keywords and (call := _Call(text)).given(name, edit.parameters) is None:
            text = call.with_keyword(name, code, edit.parameters)
    for wrap in edit.owner:
        text = (call := _Call(text)).wrapped(call.node.func.value, wrap)
    if edit.instead:
        text = _Call(text).instead(*edit.instead)
    for wrap in edit.whole:
        text = wrap.around(text)
    return text
