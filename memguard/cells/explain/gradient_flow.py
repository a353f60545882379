"""Tell from the user's code whether it asks for gradients, and whether the running line's result can reach that."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterable, Iterator
from types import FunctionType

from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Frame, Site
from memguard.core.libraries import is_library_file
from memguard.core.source.syntax import all_names, calls_in, last_name, names_bound, names_in_code, names_read

_NEED_GRADIENTS = frozenset({"backward", "grad", "zero_grad", "autograd"})
DROP_THE_GRAPH = frozenset({"detach", "item", "tolist", "numpy", "argmax", "data"})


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
        if not frame.statements or frame.function == "<genexpr>":
            return True
        users = list(_users_of_the_result(frame))
        if any(needs_gradients(Site(frame, each), callee) for each in users) or _may_be_shared(frame, users):
            return True
        if any(_is_handed_on(frame, each, callee) for each in users) or any(map(_yields, users)):
            return True
        is_returned = any(isinstance(node, ast.Return) for each in users for node in ast.walk(each))
        if not (is_returned or frame.function == "<lambda>"):
            return False
        callee = frame.function
    return False


def _users_of_the_result(frame: Frame) -> Iterator[ast.stmt]:
    running = frame.statements[0]
    yield running
    holders = _holders(running)
    for statement in _simple_statements(frame, _following(frame)):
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


def _simple_statements(frame: Frame, block: Iterable[ast.stmt]) -> Iterator[ast.stmt]:
    """Opens loops and `with` blocks. Any other block counts as one statement, which may not bind what it names."""
    for statement in block:
        if isinstance(statement, ast.For):
            yield ast.Assign([statement.target], statement.iter)
        if isinstance(statement, ast.For | ast.With):
            yield from _simple_statements(frame, statement.body)
        elif isinstance(statement, ast.If) and _is_switched_off(frame, statement.test):
            yield from _simple_statements(frame, statement.orelse)
        else:
            yield statement


def _is_switched_off(frame: Frame, test: ast.expr) -> bool:
    """Tells `if train:` or `if phase == "train":` that is false now."""
    match test:
        case ast.Name():
            return frame.value(test) is False
        case ast.Compare(name, [ast.Eq()], [ast.Constant(str(wanted))]):
            return type(value := frame.value(name)) is str and value != wanted
    return False


def _added_to(statement: ast.stmt) -> set[str]:
    return names_bound(statement.target) if isinstance(statement, ast.AugAssign) else set()


def _holders(statement: ast.stmt) -> set[str]:
    """Returns the variables that may hold the statement's result: those that it binds, or puts something into."""
    if _drops_the_graph(statement):
        return set()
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
    return has_globals or any(next(_filled(each), None) for each in users if not _drops_the_graph(each))


def _drops_the_graph(statement: ast.stmt) -> bool:
    """Tells `loss = total.item()` or `losses.append(total.item())`."""
    match statement:
        case ast.Expr(ast.Call(args=[value])) | ast.Assign(value=value) | ast.AugAssign(value=value):
            return not isinstance(value, ast.Name) and last_name(value) in DROP_THE_GRAPH
    return False


def _yields(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(statement))


def _is_handed_on(frame: Frame, statement: ast.stmt, besides: str) -> bool:
    """Tells whether it calls a method or a local function of the user's, which `needs_gradients` does not read."""
    for call in (call for call in calls_in(statement) if last_name(call) != besides):
        if isinstance(call.func, ast.Attribute):
            owner = type(frame.value(call.func.value))
            function = inspect.getattr_static(owner, call.func.attr, None)
        else:
            function = None if isinstance(frame.scope, ast.Module) else frame.local(last_name(call))
        if type(function) is FunctionType and not is_library_file(function.__code__.co_filename):
            return True
    return False
