"""Turn a fix into the text of a cell to paste, and say what pasting it would do a second time."""

from __future__ import annotations

import ast
import difflib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from memguard.cells.explain.editing import Fix, running_statement
from memguard.cells.explain.loops import growths, running_loops
from memguard.cells.explain.model_run import parameters, trained_weights
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import is_module, length_of
from memguard.core.objects.variables import variables_in
from memguard.core.source import splices, timed
from memguard.core.source.cell_text import diff_of
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import all_names, names_bound, names_read
from memguard.core.source.text import Source

_OUTPUT_NAMES = {"Out", "_", "__", "___", "_oh"}


@dataclass(frozen=True)
class Draft:
    """A draft is a fix as text alone, which outlives the frames."""

    cell: str  # as it is pasted
    code: str  # the same without magics, as it is run
    diff: str
    effect: str
    needs_proof: bool
    frees: int
    statements_after: int  # those that follow the one that failed


def draft_of(scene: Scene, fix: Fix, typed: str) -> Draft:
    """`typed` is the cell as the user wrote it. An edited statement of another cell is brought along."""
    running = running_statement(scene)
    home, old, new = running.source, [], []
    for source, statement in _brought(scene, fix.edits, home):
        span = source.whole_lines(statement)
        old.append(source.text[slice(*span)] + "\n\n")
        new.append(splices.applied(source, fix.edits, span) + "\n\n")
    written = "".join(old) + home.text.strip("\n")
    code = "".join(new) + splices.applied(home, fix.edits).strip("\n")
    compile(code, home.file, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    written, cell = (_as_typed(text, home, typed) for text in (written, code))
    if fix.first_line:
        if cell.startswith("%%"):
            raise CannotEdit("a cell magic must stay first")
        if any(name in _OUTPUT_NAMES or name.lstrip("_").isdigit() for name in names_read(home.tree)):
            raise CannotEdit("the cell reads an output that would be freed")
        cell = f"{fix.first_line}\n{cell}"
    effect = " ".join([fix.effect, *_repeated_changes(scene, running)])
    after = len(home.tree.body) - home.tree.body.index(running.node) - 1
    return Draft(cell, code, diff_of(written, cell), effect, fix.needs_proof, fix.frees, after)


def _brought(scene: Scene, edits: Sequence[Splice], home: Source) -> list[tuple[Source, ast.stmt]]:
    """Lists the statements of other cells that the edits lie in."""
    found = {}
    for edit in edits:
        source = edit.source
        if source.file == home.file:
            continue
        statement = next(each for each in source.tree.body if source.whole_lines(each)[1] >= edit.stop)
        # An instance keeps its old class, and a statement that reads its own target cannot run twice.
        can_run_again = isinstance(statement, ast.FunctionDef) or (
            isinstance(statement, ast.Assign) and not names_read(statement) & names_bound(statement)
        )
        if not (scene.is_editable(source) and can_run_again):
            raise CannotEdit("the code is in a module or a class that was loaded earlier")
        found[source.file, statement.lineno] = source, statement
    return list(found.values())


def _as_typed(code: str, home: Source, typed: str) -> str:
    """IPython turns `!pip` and `%time` into calls, and a rewrite gives them back as they were typed."""
    if home.file in timed.FILES:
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


def _repeated_changes(scene: Scene, running: Site) -> list[str]:
    """Returns a sentence on each change that was made before `running`, the cell's own statement, failed."""
    assignments = [each for each in running.source.nodes() if isinstance(each, ast.Assign)]
    made = {name for each in assignments for name in names_bound(each) - names_read(each.value)}
    lasting = {name: value for name, value in variables_in(scene.namespace) if name not in made}
    return list(dict.fromkeys([*_updates(running), *_additions(scene, lasting), *_steps(scene, lasting)]))


def _updates(running: Site) -> Iterator[str]:
    """Tells of each statement before the failed one that gives a value from its own old value."""
    bound: set[str] = set()
    for statement in itertools.takewhile(lambda each: each is not running.node, running.source.tree.body):
        if isinstance(statement, ast.Assign | ast.AugAssign):
            targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
            read = {ast.unparse(each) for each in ast.walk(statement.value)}
            for target in targets:
                is_updated = isinstance(statement, ast.AugAssign) or ast.unparse(target) in read
                if is_updated and bound.isdisjoint(all_names(target)):
                    yield f"`{ast.unparse(target)}` was changed before the error, and pasting changes it again."
        bound |= names_bound(statement)


def _additions(scene: Scene, lasting: dict[str, object]) -> Iterator[str]:
    for growth in growths(scene):
        root = growth.variable
        is_lasting = root in lasting and growth.statement.frame.value(ast.Name(root)) is lasting[root]
        if is_lasting and growth.method not in ("=", "add", "update") and length_of(growth.value) != 0:
            yield f"`{growth.name}` keeps what was added before the error, and pasting adds to it again."


def _steps(scene: Scene, lasting: dict[str, object]) -> Iterator[str]:
    loops = running_loops(scene)
    if all(loop.turn == 0 for loop in loops):
        return
    stepped = {
        id(weight)
        for loop in loops
        for node in ast.walk(loop.node)
        if isinstance(node, ast.Attribute) and node.attr == "step"
        for weight in trained_weights(loop.frame.value(node.value))
    }
    for name, value in lasting.items():
        if is_module(value) and not stepped.isdisjoint(map(id, parameters(value))):
            yield f"`{name}` keeps any training steps from before the error, and pasting trains it further."
            return
