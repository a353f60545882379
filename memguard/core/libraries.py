"""Tell installed code from the user's own, without importing any."""

from __future__ import annotations

import functools
import os
import site
import sys
import sysconfig
from collections import deque
from pathlib import Path
from types import ModuleType

_GENERATED = ("_cython_", "pybind11_", "nanobind")  # where binding tools put their own types


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [
        *site.getsitepackages(),
        site.getusersitepackages(),
        str(Path(__file__).parents[1]),
    ]
    return tuple(os.path.join(os.path.realpath(folder), "") for folder in folders)


@functools.cache
def is_library_file(path: str) -> bool:
    installed = "site-packages" in path or "dist-packages" in path or path.startswith("<frozen")
    if installed or os.path.realpath(path).startswith(_library_folders()):
        return True
    # pip install --target puts libraries in any folder, beside their records.
    folders = (os.path.join(folder, "") for folder in sys.path if isinstance(folder, str) and folder)
    return any(
        path.removeprefix(folder).partition(os.sep)[0] in _installed_in(folder)
        for folder in folders
        if path.startswith(folder)
    )


@functools.cache
def _installed_in(folder: str) -> frozenset[str]:
    records = (record.read_text(errors="replace") for record in Path(folder).glob("*.dist-info/RECORD"))
    return frozenset(
        line.partition(",")[0].partition("/")[0] for text in records for line in text.splitlines()
    )


def is_library(module_name: str | None) -> bool:
    """Tell whether a module is installed code, which is known by its version instead of being walked."""
    if str(module_name).startswith(_GENERATED):
        return True
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    path = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    if path is None:
        top = str(module_name).partition(".")[0]
        return top in sys.builtin_module_names or (top != module_name and is_library(top))
    return is_library_file(path)


def was_attached(module: ModuleType, name: str) -> bool:
    """Tell whether a library's module holds plain data under a name that its source never mentions."""
    path = vars(module).get("__file__")
    is_data = isinstance(vars(module).get(name), list | dict | set | deque | int | float | str)
    return is_data and isinstance(path, str) and path.endswith(".py") and name.encode() not in _source(path)


@functools.lru_cache(maxsize=32)
def _source(path: str) -> bytes:
    return Path(path).read_bytes() if os.path.isfile(path) else b""


def is_instance(value: object, module: str, name: str) -> bool:
    """Do as isinstance does, without importing the module."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)
