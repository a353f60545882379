"""A file is read whole."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator
from typing import Any

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.core.source import splices
from memguard.core.source.syntax import argument, calls_in, last_name
from memguard.core.units import size_text

# Each library's readers, and the names that they have for the file.
_READERS = {
    "pandas.io": (
        "read_csv",
        "read_table",
        "read_json",
        "read_parquet",
        "read_excel",
        "read_feather",
        "read_pickle",
    ),
    "numpy": ("load", "loadtxt", "genfromtxt"),
    "json": ("load",),
    "pyarrow.parquet": ("read_table",),
    "pathlib": ("read_text", "read_bytes"),
    "torch.serialization": ("load",),
    "joblib": ("load",),
}
_FILE_ARGUMENTS = "filepath_or_buffer path_or_buf path io file fname fp source self f filename".split()
_MOST_EXPANSION = 200  # of a compressed file in RAM; a smaller file cannot be what took the memory
_LOADABLE = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".txt")


def check(scene: Scene) -> Cause | None:
    call, path = _in_a_library(scene) or _in_the_cell(scene) or (None, "")
    if not os.path.isfile(path) or scene.is_on_gpu:
        return None
    size = os.path.getsize(path)
    taken = scene.working
    if not scene.is_large(taken) or size * _MOST_EXPANSION < taken:
        return None
    took = f"needs over {size_text(taken)} in RAM, " if taken > 1.1 * size else ""
    return Cause(
        f"{os.path.basename(path)!r} is read whole. It has {size_text(size)} on disk, {took}"
        f"and {size_text(scene.available)} was free for it.",
        "Read it in pieces or only the columns that you need, or use memguard.load, which keeps the rows on disk.",
        _fixes(scene, call, path) if call else (),
    )


def _path_of(file: Any) -> str:
    if type(file).__module__ in ("_io", "io"):
        file = getattr(file, "name", "")
    return str(file) if type(file) is str or type(file).__module__.startswith("pathlib") else ""


def _in_a_library(scene: Scene) -> tuple[Site | None, str] | None:
    for package, functions in _READERS.items():
        if frames := scene.library_frames(package, *functions):
            paths = (_path_of(frames[0].local(name)) for name in _FILE_ARGUMENTS)
            return scene.caller_of(frames[0]), next(filter(None, paths), "")
    return None


def _in_the_cell(scene: Scene) -> tuple[Site, str] | None:
    """A file's own methods and pickle have no frames. What is chained to a read, such as a split, counts with it."""
    if (site := scene.operation) is None or not isinstance(site.node, ast.Call):
        return None
    if (file := next(filter(None, map(_file_read_by, calls_in(site.node))), None)) is None:
        return None
    if isinstance(file, ast.Call) and last_name(file) == "open":
        file = file.args[0]
    return site, _path_of(site.frame.value(file))


def _file_read_by(call: ast.Call) -> ast.expr | None:
    match call:
        case ast.Call(ast.Attribute(file, "read" | "readlines"), []):
            return file
        case ast.Call(ast.Attribute(_, "load"), [file]):
            return file
    return None


def _fixes(scene: Scene, call: Site, path: str) -> Iterator[Fix]:
    function, name = last_name(call.node), editing.assigned_name(call)
    uses = editing.later_reads(call, name) if name else [call]
    if function == "load" and path.endswith(".npy"):
        effect = "The array is read from the file as it is used, and cannot be changed."
        yield Fix(effect, [splices.with_keywords(call, mmap_mode='"r"')])
    elif function == "readlines":
        yield from _line_by_line(call, uses)
    elif name and uses:
        yield from _fewer_columns(call, name, uses)
    elif name and function.startswith("read_") and path.endswith(_LOADABLE):
        yield from _as_a_dataset(scene, call, name)


def _line_by_line(call: Site, uses: list[Site]) -> Iterator[Fix]:
    if len(uses) != 1 or getattr(uses[0].parent, "iter", None) is not uses[0].node:
        return
    file = call.at(call.node.func.value)
    is_still_open = isinstance(file.node, ast.Call) or uses[0].statement.parent is call.statement.parent
    if is_still_open:
        yield Fix("The lines are read one at a time, and only once.", [splices.swap(call, file.code)])


def _fewer_columns(call: Site, name: str, uses: list[Site]) -> Iterator[Fix]:
    keyword = {"read_csv": "usecols", "read_parquet": "columns"}.get(last_name(call.node))
    if keyword is None or argument(call.node, None, keyword, "index_col"):
        return
    if columns := _columns_used(uses):
        edit = splices.with_keywords(call, **{keyword: repr(columns)})
        yield Fix(f"`{name}` has only the columns that this cell uses.", [edit], needs_proof=True)


def _as_a_dataset(scene: Scene, call: Site, name: str) -> Iterator[Fix]:
    options = {word.arg for word in call.node.keywords} - {"lines", "low_memory"}
    if options or len(call.node.args) != 1:
        return
    memguard, imports = editing.imported(scene, "memguard")
    edit = splices.swap(call, f"{memguard}.load({call.at(call.node.args[0]).code})")
    yield Fix(
        f"`{name}` is a datasets.Dataset with the same rows, on disk. Its to_pandas() gives a frame of any selection.",
        [*imports, edit],
    )


def _columns_used(uses: list[Site]) -> list[str]:
    """Returns none unless each use names its columns, as `frame["a"]` and `frame.groupby("a")["b"]` do."""
    columns = []
    for use in uses:
        picked = [use.parent]
        if last_name(use.parent) == "groupby":
            grouped = use.at(use.at(use.parent).parent)
            picked = [grouped.parent, *(ast.Subscript(grouped.node, each) for each in grouped.node.args)]
        for node in picked:
            if not isinstance(node, ast.Subscript):
                return []
            names = [use.frame.value(each) for each in getattr(node.slice, "elts", [node.slice])]
            if not all(type(each) is str for each in names):
                return []
            columns += names
    return list(dict.fromkeys(columns))
