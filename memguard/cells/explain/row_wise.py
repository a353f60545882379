"""Rewrite an expression to work on a few rows at a time, with the steps after it that treat each row by itself.

`distances(X).argmin(axis=1)` then never holds more than a few rows of distances.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Fix
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import argument, last_name
from memguard.core.units import MB, count_text

_ELEMENTWISE = frozenset("abs sqrt exp log square pow sigmoid tanh astype float cpu detach".split())
_REDUCING = frozenset("sum mean std min max amin amax argmin argmax any all norm".split())
_ALONG_AN_AXIS = frozenset("argsort sort argpartition partition softmax log_softmax topk".split())
_PAIRS_IN_TORCH = frozenset("min max sort topk".split())  # they return values and indices
_SECOND_IS_NO_AXIS = frozenset("norm argpartition partition topk".split())
# malloc gives a block of over 32 MiB back at once. Smaller ones can leave a hole each, between the results.
_SLICE = 34 * MB
_SLICES_AT_ONCE = 12  # the steps after a slice copy it, and the results need room too


@dataclass(frozen=True)
class Chain:
    """A chain is an expression whose rows each come from one row of the input."""

    site: Site
    axes: int
    is_torch: bool
    is_smaller: bool = False  # than the expression that it began with
    is_view: bool = False  # of a larger array, which it would keep alive

    def extended(self) -> Chain:
        longer = self._with_parent()
        return self if longer is None else longer.extended()

    def _with_parent(self) -> Chain | None:
        outer = self.site.at(self.site.parent)
        match outer.node:
            case ast.UnaryOp(ast.USub()):
                return replace(self, site=outer, is_view=False)
            case ast.BinOp(left, _, right) | ast.Compare(left, [_], [right]):
                other = right if left is self.site.node else left
                is_number = type(outer.frame.value(other)) in (int, float)
                return replace(self, site=outer, is_view=False) if is_number else None
            case ast.Subscript(owner, ast.Tuple([ast.Slice(None, None, None), *rest])):
                computed = [each for each in rest if isinstance(each, ast.Name | ast.Call)]
                if owner is self.site.node and all(type(outer.frame.value(each)) is int for each in computed):
                    return replace(self, site=outer, is_smaller=True, is_view=True)
            case ast.Attribute() if isinstance(outer.parent, ast.Call) and outer.parent.func is outer.node:
                return self._with_call(outer.at(outer.parent), 0)
            case ast.Call(ast.Attribute(owner), [first, *_]) if first is self.site.node:
                if type(outer.frame.value(owner)).__name__ == "module":
                    return self._with_call(outer, 1)
        return None

    def _with_call(self, call: Site, given: int) -> Chain | None:
        """`given` is 1 where the rows are the first argument, and 0 where they own the method."""
        name = last_name(call.node)
        if name in _ELEMENTWISE:
            return replace(self, site=call)
        if name not in _REDUCING | _ALONG_AN_AXIS:
            return None
        word = argument(call.node, given + 1 if name in _SECOND_IS_NO_AXIS else given, "axis", "dim")
        axis = -1 if word is None and name in _ALONG_AN_AXIS else call.frame.value(word)
        if type(axis) is not int or axis == 0 or self.axes + axis <= 0:
            return None
        if self.is_torch and name in _PAIRS_IN_TORCH:
            if getattr(call.parent, "attr", "") not in ("values", "indices"):
                return None
            call = call.at(call.parent)
        if name in _REDUCING or name == "topk":
            axes = self.axes if name == "topk" else max(self.axes - 1, 1)
            return Chain(call, axes, self.is_torch, is_smaller=True)
        return replace(self, site=call, is_view=False)


def only_use(site: Site) -> Site | None:
    """Returns the one use of the name that gets this value, if the very next statement has it."""
    name = editing.assigned_name(site)
    reads = editing.later_reads(site, name) if name else []
    if len(reads) != 1 or not isinstance(reads[0].statement.node, ast.Assign | ast.Expr | ast.Return):
        return None
    statement = site.statement
    while True:
        body = getattr(statement.parent, "body", [])
        if statement.node in body[:-1]:
            return reads[0] if body[body.index(statement.node) + 1] is reads[0].statement.node else None
        if not isinstance(statement.parent, ast.With):
            return None
        statement = statement.at(statement.parent)


@dataclass(frozen=True)
class Chunking:
    edits: list[Splice]
    is_smaller: bool
    dropped: str  # a name that is no longer bound

    @property
    def note(self) -> str:
        return f" `{self.dropped}` is no longer made." if self.dropped else ""


def chunked(
    scene: Scene, first: Chain, inner: Sequence[Splice], loop: str, second: Chain | None = None
) -> Chunking:
    """`inner` makes the expression one for a few rows, and `loop` is the comprehension's `for` over them.

    `second` is the only use of the expression's name. Its statement then takes the place of the first.
    """
    first = first.extended()
    last, code = first, splices.code_with(first.site, inner)
    if second is None and not first.is_smaller and (use := only_use(first.site)):
        second = replace(first, site=use)
    if second is not None and (longer := second.extended()).is_smaller:
        if splices.tight(first.site) != first.site.code:
            code = f"({code})"
        use = editing.later_reads(first.site, editing.assigned_name(first.site))[0]
        last, code = longer, splices.code_with(longer.site, [splices.swap(use, code)])
    if last.is_view:
        code += ".clone()" if last.is_torch else ".copy()"
    module, imports = editing.imported(scene, "torch" if last.is_torch else "numpy")
    joined = splices.swap(last.site, f"{module}.{'cat' if last.is_torch else 'concatenate'}([{code} {loop}])")
    if last is first:
        return Chunking([*imports, joined], last.is_smaller, "")
    moved = splices.swap(first.site.statement, splices.code_with(last.site.statement, [joined]))
    start, stop = last.site.source.whole_lines(last.site.statement.node)
    if last.site.source.text[start - 1] != "\n":
        raise CannotEdit("the statement shares its line")
    removed = Splice(last.site.source, start - 1, stop, "")
    return Chunking([*imports, moved, removed], True, editing.assigned_name(first.site))


def in_slices(
    scene: Scene, chain: Chain, rows: Site, count: int, size: int, extra: Sequence[Splice] = ()
) -> Iterator[Fix]:
    """Offers a result of `size` bytes in slices, where the steps after it make it smaller. `rows` has `count` of them."""
    at = editing.fresh_name(scene, "at")
    match rows.node:
        case ast.Subscript(owner, ast.Tuple([ast.Slice(None, None, None), *_])):
            rows = rows.at(owner)
    safe = min(_SLICE, scene.available / _SLICES_AT_ONCE)
    for room in dict.fromkeys((_SLICE, safe)):
        step = _to_two_digits(math.ceil(count * room / size))
        sliced = splices.swap(rows, f"{splices.tight(rows)}[{at}:{at} + {step}]")
        loop = f"for {at} in range(0, {splices.tight(rows)}.shape[0], {step})"
        if (found := chunked(scene, chain, [sliced, *extra], loop)).is_smaller:
            effect = (
                f"It works on {count_text(step, 'row')} at a time, and the result is the same up to rounding."
            )
            yield Fix(effect + found.note, found.edits, needs_proof=room > safe)


def _to_two_digits(number: int) -> int:
    """Rounds up, so that 1,234 becomes 1,300."""
    unit = 10 ** max(len(str(number)) - 2, 0)
    return math.ceil(number / unit) * unit
