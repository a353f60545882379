"""Read from a function's text where a value comes from. These are guesses, which proof then tests."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.core.source.edits import first_input
from memguard.core.source.fixes import Spot, Swap
from memguard.core.source.text import Scope, Source, cells, source_of

RATE_NAMES = ("sampling_rate", "sample_rate", "sr")
_BRANCHES = ast.If | ast.IfExp | ast.BoolOp | ast.Try | ast.While | ast.Match
_DEEPEST = 5  # assignments that are followed back


def _assignments(source: Source, name: ast.Name) -> list[ast.Assign]:
    """Returns the earlier assignments to that name in its own function, the latest first."""
    found = [
        node
        for node in ast.walk(source.scope(name))
        if isinstance(node, ast.Assign)
        and (node.end_lineno or 0) < name.lineno
        and any(isinstance(n, ast.Name) and n.id == name.id for n in ast.walk(node.targets[0]))
    ]
    return sorted(found, key=lambda node: -node.lineno)


def rate_expressions(spot: Spot, rate_columns: list[str]) -> list[str]:
    """Returns code that may give the true rate of the audio in this call: one rate, or a list for a list of clips."""
    source = source_of(spot.file)
    call = source.call(spot)
    found = [] if (audio := first_input(call)) is None else list(_rates(source, audio, _DEEPEST))
    claimed = (word.value for word in call.keywords if word.arg == "sampling_rate")
    found += [ast.unparse(value) for value in claimed if not isinstance(value, ast.Constant)]
    if isinstance(scope := source.scope(call), Scope):
        row = next((each.arg for each in scope.args.args if each.arg != "self"), None)
        found += [f"{row}[{column!r}]" for column in rate_columns if row]
    return list(dict.fromkeys(found))


def _rates(source: Source, node: ast.expr, depth: int) -> Iterator[str]:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        if isinstance(node.slice.value, str):
            yield f'{ast.unparse(node.value)}["sampling_rate"]'
            return
        reader = node.value
        if isinstance(reader, ast.Call) and ast.unparse(reader.func).endswith(".read") and reader.args:
            module = ast.unparse(reader.func).removesuffix(".read")
            yield f"{module}.info({ast.unparse(reader.args[0])}).samplerate"
            return
    if isinstance(node, ast.Name):
        for assignment in _assignments(source, node)[:1] if depth else ():
            target = assignment.targets[0]
            if isinstance(target, ast.Tuple) and len(target.elts) == 2:
                yield ast.unparse(target.elts[1])
            else:
                yield from _rates(source, assignment.value, depth - 1)
    elif isinstance(node, ast.ListComp):
        loops = "".join(map(ast.unparse, node.generators))
        yield from (f"[{rate}{loops}]" for rate in _rates(source, node.elt, depth))
    else:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                yield from _rates(source, child, depth)


def before_padding(spot: Spot) -> tuple[str, tuple[Swap, ...]] | None:
    """Returns the list that was padded to make this call's input, and the statements that are then unused."""
    source = source_of(spot.file)
    padded = made = first_input(source.call(spot))
    if isinstance(padded, ast.Name):
        made = next((assignment.value for assignment in _assignments(source, padded)), None)
    loop = next((n for n in ast.walk(made) if isinstance(n, ast.ListComp)), None) if made else None
    if padded is None or loop is None or not isinstance(clips := loop.generators[0].iter, ast.Name):
        return None
    if isinstance(padded, ast.Name) and padded.id == clips.id:  # it was padded under its own name
        gone: list[ast.AST] = [source.statements(loop)[0]]
    else:
        gone = [padded]
    _add_unused(source, gone, keep=clips.id)
    return clips.id, tuple(Swap(source.spot(node), "") for node in gone if isinstance(node, ast.stmt))


def _add_unused(source: Source, gone: list[ast.AST], keep: str) -> None:
    """Grows `gone` by the assignments that only it reads."""
    body = getattr(scope := source.scope(gone[0]), "body", None)
    for node in gone:
        for name in (n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id != keep):
            dead = {id(n) for each in gone for n in ast.walk(each)}
            reads = (n for n in ast.walk(scope) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
            if isinstance(body, list) and all(id(n) in dead for n in reads if n.id == name.id):
                plain = (a for a in _assignments(source, name) if isinstance(a.targets[0], ast.Name))
                gone += [assignment for assignment in plain if assignment in body and assignment not in gone]


def without_method(file: str, line: int, method: str) -> tuple[Swap, ...]:
    """Return the edits that turn each `value.method()` on that line into `value`."""
    source = source_of(file)
    return tuple(
        Swap(source.spot(node), source.code(node)[: source.code(node).rindex(".")].rstrip())
        for node in source.calls
        if isinstance(node.func, ast.Attribute)
        and (node.func.attr, node.func.end_lineno, node.args) == (method, line, [])
    )


def has_branches(file: str, line: int) -> bool:
    """Tell whether the function on that line can take a path that a few rows would not show."""
    source = source_of(file)
    scopes = [n for n in source.nodes() if isinstance(n, Scope) and n.lineno <= line <= (n.end_lineno or 0)]
    return not scopes or any(
        isinstance(node, _BRANCHES) or (isinstance(node, ast.comprehension) and node.ifs)
        for scope in scopes
        for node in ast.walk(scope)
    )


def latest_call_with(keyword: str, value: object, file: str) -> Spot | None:
    """Finds a call with that argument in the file, or else in the latest cell that has one."""
    for source in map(source_of, (*cells()[::-1], file) if file in cells() else (file,)):
        for node in sorted(source.calls, key=lambda node: -node.lineno):
            if any(
                word.arg == keyword and getattr(word.value, "value", None) == value for word in node.keywords
            ):
                return source.spot(node)
    return None


def idle_loop(spot: Spot) -> ast.For | None:
    """Returns the loop around this call, if nothing that the call reads changes from one turn to the next."""
    source = source_of(spot.file)
    call = source.call(spot)
    loop = next((node for node in source.above(call) if isinstance(node, ast.For | Scope)), None)
    if not isinstance(loop, ast.For) or call in ast.walk(loop.iter):
        return None
    changing = {n.id for n in ast.walk(loop) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    is_simple = isinstance(first_input(call), ast.Name | ast.Attribute)
    return (
        loop
        if is_simple and not changing & {n.id for n in ast.walk(call) if isinstance(n, ast.Name)}
        else None
    )


def stride_of(loop: ast.For) -> tuple[str, ast.expr] | None:
    """Returns the variable and the step of `for start in range(0, stop, step)`."""
    turns = loop.iter
    while isinstance(turns, ast.Call) and len(turns.args) == 1:  # such as tqdm(...)
        turns = turns.args[0]
    is_range = (
        isinstance(turns, ast.Call) and ast.unparse(turns.func).endswith("range") and len(turns.args) == 3
    )
    return (loop.target.id, turns.args[2]) if is_range and isinstance(loop.target, ast.Name) else None  # type: ignore[attr-defined]
