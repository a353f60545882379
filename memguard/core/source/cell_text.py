"""Put fixes into the user's text: the cell to paste, and the statements that it has to bring along."""

from __future__ import annotations

import ast
import difflib
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, ModuleType

from memguard.core.objects.holders import holds, only_joins
from memguard.core.source import timed
from memguard.core.source.edits import CannotEdit, Edit, comment, dedented, edited
from memguard.core.source.fixes import Fix
from memguard.core.source.site import Site
from memguard.core.source.text import Source, cells, is_cell, source_of, user_frames

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Return)
_as_typed: dict[str, list[tuple[str, str]]] = {}  # for the latest guarded cell: Python, and the magic it was


def note_typed(file: str, python: str, typed: str) -> None:
    """Remember a cell's text as the user typed it.

    IPython turns `!pip` and `%time` into calls. A rewrite gives them back as they were typed.
    """
    ours, theirs = python.split("\n"), typed.split("\n")
    changes = difflib.SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    pairs = [
        ("\n".join(ours[a:b]), "\n".join(theirs[c:d])) for kind, a, b, c, d in changes if kind == "replace"
    ]
    _as_typed.clear()
    _as_typed[file] = [pair for pair in pairs if "get_ipython()" in pair[0]]


@dataclass(frozen=True)
class Unit:
    """A unit is a statement that is shown or run whole."""

    source: Source
    statement: ast.stmt

    def text(self, edits: Iterable[Edit] = ()) -> str:
        return dedented(edited(self.source, edits, self.source.whole_lines(self.statement)))

    @property
    def names(self) -> set[str]:
        """Return the names that it binds, if it can stand alone in another cell."""
        statement = self.statement
        if isinstance(statement, _DEFINITIONS):
            return {statement.name}
        targets = statement.targets if isinstance(statement, ast.Assign) else []
        return {target.id for target in targets if isinstance(target, ast.Name)}


class Draft:
    """A draft is the user's code with `fixes`, whose edits to the call at `site` are among their `edits` by now."""

    def __init__(self, site: Site | None, fixes: Sequence[Fix], reached: Iterable[str] = ()) -> None:
        """`reached` names the variables that the mapped function can get at."""
        self._site, self._fixes = site, fixes
        self.edits = [edit for fix in fixes for edit in fix.edits]
        self.home = site.home[0] if site and site.home and site.through != "profile" else None
        self.units = self._edited_units()
        self.adoptions: list[str] = []  # statements that give an instance its edited class
        self._is_held = False  # by an object that cannot be made again
        self.reruns = self._reruns({*reached, *(_names_in(site.node) if site else ())})

    def _edited_units(self) -> list[Unit]:
        site, found = self._site, {}
        for edit in sorted(self.edits, key=lambda edit: (_age(edit.spot.file), edit.spot.line)):
            source = site.source if site and edit.spot.file == site.spot.file else source_of(edit.spot.file)
            statements = source.statements(source.node(edit.spot))
            if site and source is site.source:  # what the call itself lies in is not shown whole
                around = source.statements(site.node)
                statements = [each for each in statements if each not in around]
            if statements:
                found[source.file, statements[-1].lineno] = Unit(source, statements[-1])
        return list(found.values())

    def _reruns(self, reached: set[str]) -> list[Unit]:
        """Returns what must run again before an edit takes effect. A partial or an instance holds the old function."""
        site = self._site
        if site is None:
            return []
        in_place = (self.home, site.spot.file)
        found = [
            unit
            for unit in self.units
            if unit.names
            and (is_cell(unit.source.file) or unit.source.file in in_place)
            and not (unit.source.file in in_place and isinstance(unit.statement, _DEFINITIONS))
        ]
        if not found:
            return []
        namespace, stale = site.frame().f_globals, {name for unit in found for name in unit.names}
        is_old = partial(_is_from, found.copy(), [namespace.get(name) for name in stale])
        holding = {name for name in reached - stale if name in namespace and holds(namespace[name], is_old)}
        for name in sorted(holding):
            kind = type(namespace[name])
            if kind.__name__ in stale and not holds(getattr(namespace[name], "__dict__", is_old), is_old):
                self.adoptions.append(f"{name}.__class__ = {kind.__name__}  # it keeps what it holds")
                holding.remove(name)
        for unit in self._latest_bindings():
            value, statement = namespace.get(min(unit.names)), unit.statement
            is_class = isinstance(statement, ast.ClassDef)
            used = (
                _names_in(*statement.bases) if isinstance(statement, ast.ClassDef) else _names_in(statement)
            )
            if (
                used & stale
                and not unit.names & stale
                and (is_class or (unit.names & holding and callable(value)))
            ):
                found.append(unit)
                stale |= unit.names
        rebound = {
            name for unit in self._latest_bindings() if unit.source.file == self.home for name in unit.names
        }
        self._is_held = bool(holding - stale - rebound)
        return sorted(found, key=lambda unit: (_age(unit.source.file), unit.statement.lineno))

    def _latest_bindings(self) -> list[Unit]:
        assert self._site is not None
        latest: dict[str, Unit] = {}
        running, line = self._site.home or (self._site.spot.file, self._site.spot.line)
        for source in map(source_of, [*(file for file in cells() if file != running), running]):
            for statement in source.tree.body:
                if source.file != running or (statement.end_lineno or 0) < line:
                    for name in (unit := Unit(source, statement)).names:
                        latest.pop(name, None)
                        latest[name] = unit
        return list(latest.values())

    @property
    def is_pasteable(self) -> bool:
        """Tell whether one cell can hold the edits, and they would take effect.

        It cannot where one lies in an imported module, or deep in a statement of another cell.
        """
        in_place = (self.home, self._site.spot.file) if self._site else ()
        return (
            bool(in_place)
            and not self._is_held
            and all(
                unit.source.file in in_place or (is_cell(unit.source.file) and unit.names)
                for unit in self.units
            )
        )

    def helpers(self) -> list[str]:
        """Returns the helpers that the notebook lacks. Raises where one would replace a variable of the user's."""
        frame = self._site.frame() if self._site else next(user_frames(), None)
        namespace, found = frame.f_globals if frame else {}, []
        for helper in dict.fromkeys(helper for fix in self._fixes for helper in fix.helpers):
            ((name, module),) = _bound_by(helper)
            held = namespace.get(name)
            is_same = held is sys.modules.get(module) if module else helper in source_of(_file_of(held)).text
            if name in namespace and not is_same:
                raise CannotEdit(f"it needs the name {name}, which is taken")
            is_imported = isinstance(held, ModuleType) and self._site and self._site.home
            found += [] if is_imported else [helper]
        return sorted(found, key=lambda helper: not helper.startswith("import "))

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(line for fix in self._fixes for line in fix.settings))

    def statement(self, *, as_written: bool = False) -> str:
        """Returns the call's own statement, or `result = ...` where it heads a block, or is only a profile."""
        assert self._site is not None
        source, edits = self._site.source, () if as_written else self.edits
        statement = source.statements(self._site.node)[0]
        if isinstance(statement, _SIMPLE) and self._site.through != "profile":
            return Unit(source, statement).text(edits)
        code = edited(source, edits, source.span(self._site.spot))
        return f"result = {code}" if timed.parses(code) else f"result = ({code})"

    def excerpt(self, statement: str = "") -> str:
        """Returns only the statements that change. `statement` stands in where the call has no source."""
        shown = [
            comment(f"In {unit.source.file}:") + "\n" + unit.text(self.edits)
            if not is_cell(unit.source.file)
            else unit.text(self.edits)
            for unit in self._with_reruns(self.units)
        ]
        last = "\n".join([*self.settings, statement or self.statement()])
        return _joined([*self.helpers(), *shown, *self.adoptions, last])

    def _with_reruns(self, units: list[Unit]) -> list[Unit]:
        distinct = {
            (_age(unit.source.file), unit.statement.lineno, unit.source.file): unit
            for unit in (*units, *self.reruns)
        }
        return [distinct[place] for place in sorted(distinct)]

    def cell(self) -> tuple[str, str]:
        """Returns the cell as it was, and as it is to be."""
        assert self._site is not None
        brought = [unit for unit in self._with_reruns(self.units) if unit.source.file != self.home]
        if self.home is None:
            old = _joined([*(unit.text() for unit in brought), self.statement(as_written=True)])
            last = "\n".join([*self.settings, self.statement()])
            return old, _joined([*self.helpers(), *self._run_again(brought), last])
        if self._site.spot.file != self.home:  # the call is in a helper from another cell
            brought = [
                unit
                for unit in brought
                if unit.source is not self._site.source or unit.statement.col_offset == 0
            ]
            brought.append(Unit(self._site.source, self._site.source.statements(self._site.node)[-1]))
            if not (is_cell(self._site.spot.file) and brought[-1].names):
                raise CannotEdit("the call is in an imported module")
        future, old, new = self._home_texts()
        magic = (
            timed.CELL_MARKER if old.lstrip("\n").startswith(timed.CELL_MARKER) else ""
        )  # it must stay first
        old, new = old.replace(magic, "", 1), new.replace(magic, "", 1)
        old = _joined([future, *(unit.text() for unit in brought), old])
        new = _joined([future, *self.helpers(), *self._run_again(brought), new])
        return timed.as_typed(magic + old), timed.as_typed(magic + new)

    def _run_again(self, units: list[Unit]) -> Iterator[str]:
        for unit in units:
            text = unit.text(self.edits)
            if not isinstance(unit.statement, _DEFINITIONS) and not only_joins(unit.statement):
                text = f"# This makes {min(unit.names)} anew, so any later change to it is lost.\n{text}"
            yield text
        yield from self.adoptions

    def _home_texts(self) -> tuple[str, str, str]:
        """Returns the running cell's imports from __future__, which must stay first; and the rest, old and new."""
        assert self._site is not None and self._site.home is not None and self.home is not None
        source, line = source_of(self.home), self._site.home[1]
        futures = [node for node in source.tree.body if getattr(node, "module", None) == "__future__"]
        start = source.whole_lines(futures[-1])[1] if futures else 0
        running = next(node for node in source.tree.body if (node.end_lineno or 0) >= line)
        middle = (
            source.text.rfind("\n", 0, source.span(source.spot(running))[0]) + 1 if self.settings else start
        )
        new = edited(source, self.edits, (start, middle)) + "".join(f"{each}\n" for each in self.settings)
        texts = [source.text[start:], new + edited(source, self.edits, (middle, len(source.text)))]
        for python, typed in _as_typed.get(self.home, ()):
            texts = [text.replace(python, typed) for text in texts]
        return source.text[:start], texts[0], texts[1]


def _is_from(units: list[Unit], objects: list[object], item: object) -> bool:
    """Tell whether these statements made it."""
    if not isinstance(item, FunctionType):
        return item is not None and any(item is each for each in objects)
    code = item.__code__
    return any(
        unit.source.file == code.co_filename
        and unit.statement.lineno - len(getattr(unit.statement, "decorator_list", ())) <= code.co_firstlineno
        and code.co_firstlineno <= (unit.statement.end_lineno or 0)
        for unit in units
    )


def with_comments(cell: str, comments: str) -> str:
    """Puts comments at the top of a cell, but below a cell magic, which has to be the first line."""
    magic, _, body = cell.partition("\n")
    return f"{magic}\n{comments}{body}" if magic.startswith("%%") else comments + cell


def diff_of(old: str, new: str) -> str:
    lines = list(difflib.unified_diff(old.split("\n"), new.split("\n"), n=1, lineterm=""))[3:]
    return "\n".join("  ..." if line.startswith("@@") else f"{line[0]} {line[1:]}".rstrip() for line in lines)


def _joined(pieces: Iterable[str]) -> str:
    text, previous = "", ""
    for piece in filter(None, (piece.strip("\n") for piece in pieces)):
        both_imports = all(each.startswith("import ") and "\n" not in each for each in (previous, piece))
        if text:
            text += "\n" if both_imports else "\n\n"
        text, previous = text + piece, piece
    return text


def _age(file: str) -> int:
    return cells().index(file) if is_cell(file) else -1


def _names_in(*nodes: ast.AST) -> set[str]:
    return {
        n.id
        for node in nodes
        for n in ast.walk(node)
        if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)
    }


def _bound_by(helper: str) -> Iterator[tuple[str, str]]:
    """Yields the name that a helper binds, with its module if it is an import."""
    for node in ast.parse(helper).body:
        if isinstance(node, ast.Import):
            yield from ((alias.asname or alias.name, alias.name) for alias in node.names)
        elif isinstance(node, ast.FunctionDef):
            yield node.name, ""


def _file_of(function: object) -> str:
    return getattr(getattr(function, "__code__", None), "co_filename", "")
