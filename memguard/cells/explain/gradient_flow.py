"""Tell from the user's code whether it asks for gradients, and whether the running line's result can reach that."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from types import FunctionType

from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Frame, Site
from memguard.core.libraries import is_library_file
from memguard.core.source.syntax import all_names, last_name, names_bound, names_in_code, names_read

_NEED_GRADIENTS = frozenset({"backward", "grad", "zero_grad", "autograd"})
_HANDING_ON = (ast.Return, ast.Yield, ast.YieldFrom)
_EXPRESSIONS = ("<lambda>", "<genexpr>")  # functions that hand their value on with no statement


def cell_needs_gradients(scene: Scene) -> bool:
    frames = scene.frames_outside_models()
    return any(needs_gradients(Site(frame, frame.scope)) for frame in frames if frame.scope)


def needs_gradients(site: Site, besides: str = "") -> bool:
    """Tells whether this code asks for gradients, or a function of the user's that it names, `besides` that one."""
    names = {last_name(node) for node in ast.walk(site.node) if isinstance(node, ast.Name | ast.Attribute)}
    pending = list(names - {besides})
    for name in pending:
        function = site.frame.live.f_globals.get(name)
        if type(function) is FunctionType and not is_library_file(function.__code__.co_filename):
            pending += set(names_in_code(function.__code__)) - names
            names.update(pending)
    return not names.isdisjoint(_NEED_GRADIENTS)


def may_reach_a_backward_pass(scene: Scene) -> bool:
    """Follows the running statement's result through those that come after it, and out to each caller it returns to.

    So a line of validation is told from the training step beside it, even with the model left in training mode.
    """
    callee = ""
    for frame in reversed(scene.frames_outside_models()):
        if not frame.statements:
            return True
        users = list(_users_of_the_result(frame))
        if any(needs_gradients(Site(frame, each), callee) for each in users) or _may_be_shared(frame, users):
            return True
        is_returned = any(isinstance(node, _HANDING_ON) for each in users for node in ast.walk(each))
        if not (is_returned or frame.function in _EXPRESSIONS):
            return False
        callee = frame.function
    return False


def _users_of_the_result(frame: Frame) -> Iterator[ast.stmt]:
    running = frame.statements[0]
    yield running
    holders = _holders(running)
    for statement in _simple_statements(_following(frame)):
        if holders & (names_read(statement) | _added_to(statement)):
            holders |= _holders(statement)
            yield statement
        elif isinstance(statement, ast.Assign):
            holders -= names_bound(statement)


def _following(frame: Frame) -> Iterator[ast.stmt]:
    """Yields the rest of each block that is running, from the inside out."""
    for statement in frame.statements:
        parent = Site(frame, statement).parent
        for field in ("body", "orelse", "finalbody"):
            if statement in (block := getattr(parent, field, [])):
                yield from block[block.index(statement) + 1 :]
        if isinstance(parent, ast.Try):
            yield from (*parent.orelse, *parent.finalbody)


def _simple_statements(block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Opens loops and `with` blocks. Any other block counts as one statement, which may not bind what it names."""
    for statement in block:
        if isinstance(statement, ast.For):
            yield ast.Assign([statement.target], statement.iter)
        if isinstance(statement, ast.For | ast.With):
            yield from _simple_statements(statement.body)
        else:
            yield statement


def _added_to(statement: ast.stmt) -> set[str]:
    return names_bound(statement.target) if isinstance(statement, ast.AugAssign) else set()


def _holders(statement: ast.stmt) -> set[str]:
    """Returns the variables that may hold the statement's result: those that it binds, or puts something into."""
    return names_bound(statement).union(*map(all_names, _filled(statement)))


def _filled(statement: ast.stmt) -> Iterator[ast.expr]:
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(owner, _, ast.Store()) | ast.Subscript(owner, _, ast.Store()):
                yield owner
            case ast.Expr(ast.Call(ast.Attribute(owner), [_, *_])):  # such as `losses.append(loss)`
                yield owner


def _may_be_shared(frame: Frame, users: list[ast.stmt]) -> bool:
    """Tells whether a function may put the result where other code can take it, as in an attribute or a global."""
    if frame.scope is None or isinstance(frame.scope, ast.Module):
        return False
    has_globals = any(isinstance(node, ast.Global | ast.Nonlocal) for node in ast.walk(frame.scope))
    return has_globals or any(next(_filled(each), None) for each in users)
