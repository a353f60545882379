"""A fix as edits to the user's own text, and the cell that they make."""

from __future__ import annotations

import ast
import difflib
import itertools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from memguard.cells.explain.repeats import repeated_changes
from memguard.cells.explain.scene import TIMED, Scene, Site
from memguard.cells.explain.values import names_in
from memguard.core.source.cell_text import diff_of
from memguard.core.source.edits import CannotEdit, edited_call
from memguard.core.source.fixes import NOWHERE, CallEdit
from memguard.core.source.text import Source, cells, source_of

_USUAL_NAMES = {"numpy": "np", "pandas": "pd"}
_INDENT = "    "
_OUTPUT_NAMES = {"Out", "_", "__", "___", "_oh"}


@dataclass(frozen=True)
class Edit:
    source: Source
    start: int
    stop: int
    text: str


@dataclass(frozen=True)
class Fix:
    effect: str  # whole sentences, which say what it alters
    edits: Sequence[Edit]
    needs_proof: bool = False  # it may well not fit, so it is never offered untested
    first_line: str = ""  # a magic that must free memory first
    frees: int = 0  # bytes that the kernel holds now, and that the cell lets go of


@dataclass(frozen=True)
class Cause:
    """What a rule finds. `fixes` may be a generator, so that a failure to edit costs only the fixes."""

    message: str
    advice: str
    fixes: Iterable[Fix] = ()  # the best first
    is_of_a_model: bool = False


@dataclass(frozen=True)
class Draft:
    """A fix as text alone, which outlives the frames."""

    cell: str  # as it is pasted
    code: str  # the same without magics, as it is run
    diff: str
    effect: str
    needs_proof: bool
    frees: int
    statements_after: int  # those that follow the one that failed


def swap(site: Site, text: str) -> Edit:
    return Edit(site.source, *site.source.span(site.source.spot(site.node)), text)


def with_keywords(site: Site, **keywords: str | None) -> Edit:
    return swap(site, edited_call(site.code, CallEdit(NOWHERE, keywords)))


def tight(site: Site) -> str:
    """Returns its code, in brackets if a method or an index could not follow it."""
    is_tight = isinstance(site.node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return site.code if is_tight else f"({site.code})"


def code_with(site: Site, edits: Iterable[Edit]) -> str:
    return _applied(site.source, edits, *site.source.span(site.source.spot(site.node)))


def before(statement: Site, *lines: str) -> Edit:
    start, margin = _line_start(statement)
    return Edit(statement.source, start, start, "".join(f"{margin}{line}\n" for line in lines))


def under(statement: Site, header: str, last: ast.stmt | None = None) -> list[Edit]:
    """Puts a statement into a block, with those after it up to `last`. The lines inside a string keep their spaces."""
    source, (start, _) = statement.source, _line_start(statement)
    strings = [each for each in source.nodes() if isinstance(each, ast.Constant | ast.JoinedStr)]
    inside = {line for each in strings for line in range(each.lineno + 1, (each.end_lineno or 0) + 1)}
    edits = [before(statement, header)]
    text = source.text[start : swap(statement.at(last or statement.node), "").stop]
    for number, line in enumerate(text.split("\n"), statement.node.lineno):
        if line.strip() and number not in inside:
            edits.append(Edit(source, start, start, "\t" if line.startswith("\t") else _INDENT))
        start += len(line) + 1
    return edits


def _line_start(statement: Site) -> tuple[int, str]:
    text, begins = statement.source.text, swap(statement, "").start
    start = text.rfind("\n", 0, begins) + 1
    if text[start:begins].strip() or text.startswith("elif", begins):
        raise CannotEdit("the statement does not begin its line")
    return start, text[start:begins]


def imported(scene: Scene, module: str) -> tuple[str, list[Edit]]:
    """Returns the notebook's name for a module, and the import that it needs if it has none."""
    for name, value in scene.variables():
        if value is sys.modules.get(module, module) and name in scene.namespace and name[0] != "_":
            return name, []
    name = fresh_name(scene, _USUAL_NAMES.get(module, module.rpartition(".")[2]))
    return name, [at_the_top(scene, f"import {module}" if name == module else f"import {module} as {name}")]


def at_the_top(scene: Scene, *lines: str) -> Edit:
    """Puts lines before the cell's first statement that is no import."""
    home = running_statement(scene)
    first = next(
        each
        for each in home.source.tree.body
        if not isinstance(each, ast.Import | ast.ImportFrom) or each is home.node
    )
    return before(home.at(first), *lines)


def fresh_name(scene: Scene, wanted: str) -> str:
    taken = {*scene.namespace}
    for frame in scene.own_frames:
        assert frame.source is not None
        taken |= {each.id for each in frame.source.nodes() if isinstance(each, ast.Name)}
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
    searched = [(site.source, site.source.scope(site.node), site.node.lineno)]
    if site.node.id not in site.frame.live.f_code.co_varnames and scene.home and scene.home.source:
        searched.append((scene.home.source, scene.home.source.tree, scene.home.line))
        earlier = [source_of(file) for file in reversed(cells()) if file != scene.home.source.file]
        searched += [(source, source.tree, sys.maxsize) for source in earlier if site.node.id in source.text]
    for source, scope, line in searched:
        binding = [
            each
            for each in source.nodes()
            if isinstance(each, ast.Name) and each.id == site.node.id and isinstance(each.ctx, ast.Store)
            if source.scope(each) is scope and each.lineno < line
        ]
        if binding:
            last = max(binding, key=lambda each: (each.lineno, each.col_offset))
            match source.statements(last)[0]:
                case ast.Assign([target], value) if target is last:
                    return site.within(source, value)
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if last in targets:
                    return site.within(source, values[targets.index(last)])
            break
    return site


def draft_of(scene: Scene, fix: Fix, typed: str) -> Draft:
    """`typed` is the cell as the user wrote it. An edited statement of another cell is brought along."""
    running = running_statement(scene)
    home, old, new = running.source, [], []
    for source, statement in _brought(scene, fix.edits, home):
        span = source.whole_lines(statement)
        old.append(source.text[slice(*span)] + "\n\n")
        new.append(_applied(source, fix.edits, *span) + "\n\n")
    written = "".join(old) + home.text.strip("\n")
    code = "".join(new) + _applied(home, fix.edits, 0, len(home.text)).strip("\n")
    compile(code, home.file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    written, cell = (_as_typed(text, home, typed) for text in (written, code))
    if fix.first_line:
        if cell.startswith("%%"):
            raise CannotEdit("a cell magic must stay first")
        if any(name in _OUTPUT_NAMES or name.lstrip("_").isdigit() for name in names_in(home.tree)):
            raise CannotEdit("the cell reads an output that would be freed")
        cell = f"{fix.first_line}\n{cell}"
    effect = " ".join([fix.effect, *repeated_changes(scene, running)])
    after = len(home.tree.body) - home.tree.body.index(running.node) - 1
    return Draft(cell, code, diff_of(written, cell), effect, fix.needs_proof, fix.frees, after)


def _brought(scene: Scene, edits: Sequence[Edit], home: Source) -> list[tuple[Source, ast.stmt]]:
    found = {}
    for edit in edits:
        source = edit.source
        if source.file == home.file:
            continue
        statement = next(each for each in source.tree.body if source.whole_lines(each)[1] >= edit.stop)
        # An instance keeps its old class, and a statement that reads its own target cannot run twice.
        can_run_again = isinstance(statement, ast.FunctionDef) or (
            isinstance(statement, ast.Assign)
            and not names_in(statement) & names_in(statement, context=ast.Store)
        )
        if not (scene.is_editable(source) and can_run_again):
            raise CannotEdit("the code is in a module or a class that was loaded earlier")
        found[source.file, statement.lineno] = source, statement
    return list(found.values())


def _applied(source: Source, edits: Iterable[Edit], start: int, stop: int) -> str:
    pieces, reached = [], start
    own = dict.fromkeys(
        (each.start, each.stop, each.text) for each in edits if each.source.file == source.file
    )
    for begins, ends, text in sorted(own, key=lambda edit: edit[:2]):
        if reached <= begins and ends <= stop:
            pieces += [source.text[reached:begins], text]
            reached = ends
    return "".join([*pieces, source.text[reached:stop]])


def _as_typed(code: str, home: Source, typed: str) -> str:
    """IPython turns `!pip` and `%time` into calls, and a rewrite gives them back as they were typed."""
    if home.file in TIMED:
        if home.text.strip() not in typed or ("\n" in code and not typed.lstrip().startswith("%%")):
            raise CannotEdit("it does not fit in the magic")
        return typed.replace(home.text.strip(), code, 1).strip("\n")
    ours, theirs = home.text.strip("\n").split("\n"), typed.strip("\n").split("\n")
    for kind, a, b, c, d in difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        if kind == "replace" and b - a == d - c:
            for python, magic in zip(ours[a:b], theirs[c:d]):
                if "get_ipython()" in python:
                    code = code.replace(python.strip(), magic.strip())
    return code
