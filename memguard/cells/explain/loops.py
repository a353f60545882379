"""Read the user's loops that were running: how far each had got, and what it adds to on every turn."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import is_pandas, length_of
from memguard.core.source.syntax import argument, calls_in, last_name, names_bound

_WRAPPERS = ("tqdm", "enumerate", "zip", "list", "sorted", "reversed", "iter", "track")
_ROW_BY_ROW = ("iterrows", "itertuples")
_ITEM_BY_ITEM = (*_ROW_BY_ROW, "items", "values", "keys")
_ADDING = ("append", "extend", "add", "update", "insert", "appendleft")
_JOINING = ("cat", "concat", "concatenate", "vstack", "hstack", "append")


class Loop(Site):
    """A loop is a `for` or a `while`, or one `for` of a comprehension."""

    @property
    def iterable(self) -> ast.expr | None:
        """Returns what it goes over, without a progress bar or an `enumerate` around that."""
        node = getattr(self.node, "iter", None)
        while isinstance(node, ast.Call):
            if last_name(node) in _WRAPPERS and node.args:
                node = node.args[0]
            elif last_name(node) in _ITEM_BY_ITEM and isinstance(node.func, ast.Attribute):
                node = node.func.value
            else:
                break
        return node

    @property
    def turns(self) -> int | None:
        items = self.frame.value(self.iterable)
        is_over_columns = (
            is_pandas(items) and items.ndim == 2 and last_name(self.node.iter) not in _ROW_BY_ROW
        )
        return None if is_over_columns else length_of(items)

    @property
    def turn(self) -> int | None:
        """Returns the number of turns before this one, where its variable shows that."""
        if not isinstance(self.node, ast.For):
            return None
        target, items = self.node.target, self.frame.value(self.iterable)
        counters = [call for call in calls_in(self.node.iter) if last_name(call) == "enumerate"]
        if counters and isinstance(target, ast.Tuple):
            given = argument(counters[0], 1, "start")
            count, start = self.frame.value(target.elts[0]), self.frame.value(given) if given else 0
            return count - start if type(count) is int and type(start) is int else None
        current = self.frame.value(target)
        if type(items) is range and type(current) is int and current in items:
            return items.index(current)
        if type(items) in (list, tuple):
            places = [place for place, item in enumerate(items) if item is current]
            return places[0] if len(places) == 1 else None
        return None

    @property
    def progress(self) -> str:
        if self.turn is None:
            return ""
        return f"turn {self.turn + 1:,}" + (f" of {self.turns:,}" if self.turns else "")


def running_loops(scene: Scene) -> list[Loop]:
    """Lists the loops from the outermost in."""
    return [
        Loop(frame, statement)
        for frame in scene.frames_outside_models()
        for statement in reversed(frame.statements)
        if isinstance(statement, ast.For | ast.While)
    ]


def running_comprehension(scene: Scene) -> Site | None:
    """Returns the outermost comprehension that builds a collection."""
    for frame in scene.frames_outside_models():
        if frame.source is None or not frame.statements:
            continue
        if frame.node is None:
            around = [getattr(frame.statements[0], "value", None)]
        else:
            around = [frame.node, *frame.source.above(frame.node)]
        if found := [each for each in around if isinstance(each, ast.ListComp | ast.DictComp | ast.SetComp)]:
            return Site(frame, found[-1])
    return None


@dataclass(frozen=True)
class Growth:
    """A growth is a statement that adds to the same value on each turn."""

    statement: Site
    target: ast.expr
    added: ast.expr
    # A name such as "append"; or "=" for an entry that is set, "+" for a sum, and "cat" for arrays that are joined.
    method: str
    loops: tuple[Loop, ...]  # over which the value lasts, from the outermost in

    @property
    def name(self) -> str:
        return self.statement.at(self.target).code

    @property
    def variable(self) -> str:
        return _variable_of(self.target)

    @property
    def value(self) -> Any:
        return self.statement.frame.value(self.target)

    @property
    def is_one_a_turn(self) -> bool:
        return self.method in ("append", "=") and self.statement.node in self.loops[-1].node.body

    def share_done(self) -> float | None:
        """Returns how much of all the turns had been made."""
        total, done = 1, 0
        for loop in self.loops:
            if not (turns := loop.turns):
                return None
            total, done = total * turns, done * turns + (loop.turn or 0)
        if self.is_one_a_turn:
            done = length_of(self.value) or 0
        elif self.loops[0].turn is None:
            return None
        return done / total if 0 < done <= total else None


def growths(scene: Scene) -> Iterator[Growth]:
    for outer in running_loops(scene):
        if any(isinstance(each, ast.For | ast.While) for each in outer.source.statements(outer.node)[1:]):
            continue
        for node in ast.walk(outer.node):
            if not (found := _addition(node)):
                continue
            around = [each for each in outer.source.above(node) if isinstance(each, ast.For | ast.While)]
            lasting = [Loop(outer.frame, each) for each in around if not _makes_anew(each, found[0])]
            if lasting:
                yield Growth(Site(outer.frame, node), *found, tuple(reversed(lasting)))


def _addition(node: ast.AST) -> tuple[ast.expr, ast.expr, str] | None:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(target, method), [*_, added])) if method in _ADDING:
            return target, added, method
        case ast.AugAssign(target, ast.Add(), added):
            return target, added, "+"
        case ast.Assign([target], ast.BinOp(left, ast.Add(), added)) if _is_same(target, left):
            return target, added, "+"
        case ast.Assign([target], ast.Call() as call) if joined := _joined_to(target, call):
            return target, joined, "cat"
        case ast.Assign([ast.Subscript(target)], added):
            return target, added, "="
    return None


def _joined_to(target: ast.expr, call: ast.Call) -> ast.expr | None:
    """Returns `more` for a call such as `np.concatenate([target, more])` or `np.append(target, more)`."""
    match call.args:
        case [ast.List([first, more]) | ast.Tuple([first, more]), *_] | [first, more, *_]:
            if last_name(call) in _JOINING and _is_same(target, first):
                return more
    return None


def _variable_of(target: ast.expr) -> str:
    """Returns "history" for `history["loss"]` or `history.losses`."""
    return ast.unparse(target).partition("[")[0].partition(".")[0]


def _is_same(one: ast.AST, other: ast.AST) -> bool:
    return ast.unparse(one) == ast.unparse(other)


def _makes_anew(loop: ast.AST, target: ast.expr) -> bool:
    """Tells whether each turn binds the value afresh, so that nothing piles up from one to the next."""
    assignments = [each for each in ast.walk(loop) if isinstance(each, ast.Assign) and not _addition(each)]
    return _variable_of(target) in names_bound(*assignments)
