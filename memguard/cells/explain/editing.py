"""Describe a cause and its fixes, and find the places in the user's cells that a fix has to edit."""

from __future__ import annotations

import ast
import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import all_names
from memguard.core.source.text import Source, cells, source_of

_USUAL_NAMES = {"numpy": "np", "pandas": "pd"}


@dataclass(frozen=True)
class Fix:
    effect: str  # whole sentences, which say what it alters
    edits: Sequence[Splice]
    needs_proof: bool = False  # it may well not fit, so it is never offered untested
    first_line: str = ""  # a magic that must free memory first
    frees: int = 0  # bytes that the kernel holds now, and that the cell lets go of


@dataclass(frozen=True)
class Cause:
    """A cause is what a rule finds. `fixes` may be a generator, so that a failure to edit costs only the fixes."""

    message: str
    advice: str
    fixes: Iterable[Fix] = ()  # the best first
    is_of_a_model: bool = False


def imported(scene: Scene, module: str) -> tuple[str, list[Splice]]:
    """Returns the notebook's name for a module, and the import that it needs if it has none."""
    for name, value in scene.variables():
        if value is sys.modules.get(module, module) and name in scene.namespace and name[0] != "_":
            return name, []
    name = fresh_name(scene, _USUAL_NAMES.get(module, module.rpartition(".")[2]))
    return name, [at_the_top(scene, f"import {module}" if name == module else f"import {module} as {name}")]


def at_the_top(scene: Scene, *lines: str) -> Splice:
    """Puts lines before the cell's first statement that is no import."""
    home = running_statement(scene)
    first = next(
        each
        for each in home.source.tree.body
        if not isinstance(each, ast.Import | ast.ImportFrom) or each is home.node
    )
    return splices.before(home.at(first), *lines)


def fresh_name(scene: Scene, wanted: str) -> str:
    taken = {*scene.namespace}
    for frame in scene.own_frames:
        assert frame.source is not None
        taken |= all_names(frame.source.tree)
    names = itertools.chain([wanted], (f"{wanted}{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken)


def running_statement(scene: Scene) -> Site:
    """Returns the cell's own statement that was running."""
    if scene.home is None:
        raise CannotEdit("the cell's text is not known")
    return Site(scene.home, scene.home.statements[-1])


def later_reads(site: Site, name: str) -> list[Site]:
    """Lists the uses of a name after a statement, in the same cell or function."""
    end = site.statement.node.end_lineno, site.statement.node.end_col_offset
    return [
        site.at(each)
        for each in ast.walk(site.source.scope(site.node))
        if isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Load)
        if (each.lineno, each.col_offset) > end
    ]


def assigned_name(site: Site) -> str:
    """Returns the one name that gets this expression's value, if there is one."""
    match site.parent:
        case ast.Assign([ast.Name(name)]):
            return name
    return ""


def origin(scene: Scene, site: Site) -> Site:
    """Follows a name back to the expression that was last assigned to it, in this cell or an earlier one."""
    if not isinstance(site.node, ast.Name):
        return site
    name, home = site.node.id, scene.home
    searched = [(site.source, site.source.scope(site.node), site.node.lineno)]
    if name not in site.frame.live.f_code.co_varnames and home and home.source:
        searched.append((home.source, home.source.tree, home.line))
        earlier = [source_of(file) for file in reversed(cells()) if file != home.source.file]
        searched += [(source, source.tree, sys.maxsize) for source in earlier if name in source.text]
    for source, scope, line in searched:
        found = [
            each for each in bindings(source, name) if source.scope(each) is scope and each.lineno < line
        ]
        if found:
            value = _value_assigned(source, max(found, key=lambda each: (each.lineno, each.col_offset)))
            return site if value is None else site.within(source, value)
    return site


def bindings(source: Source, name: str) -> list[ast.Name]:
    return [
        each
        for each in source.nodes()
        if isinstance(each, ast.Name) and each.id == name and isinstance(each.ctx, ast.Store)
    ]


def _value_assigned(source: Source, name: ast.Name) -> ast.expr | None:
    match source.statements(name)[0]:
        case ast.Assign([target], value) if target is name:
            return value
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if name in targets:
            return values[targets.index(name)]
    return None
