"""Hold each library name that a function uses, and each class that it captures, against the list."""

from __future__ import annotations

import builtins
import importlib.util
import sys
from contextlib import suppress
from types import FunctionType, ModuleType

from memguard.core.libraries import is_library, is_library_file
from memguard.core.process.reasons import Why
from memguard.mapping.function import code, listed
from memguard.mapping.function.captured import Captured
from memguard.mapping.function.names import DottedName, dotted_names
from memguard.mapping.function.variables import MISSING, cell


class NameCheck:
    """Adds what it finds to the doubts and the writers of `found`."""

    def __init__(self, found: Captured) -> None:
        self._found = found

    def _check(self, name: str) -> None:
        if why := listed.doubt_of(name):
            self._found.doubt(why, name.removeprefix("builtins."))
        if listed.is_native_writer(name):
            self._found.writers[name] = None

    def held(self, member: object) -> None:
        """A library's class or native function, which a variable holds or an object is made of."""
        self._check(listed.name_of(member))

    def held_function(self, function: FunctionType) -> None:
        """A decorator gives its wrapper another's name, while the wrapper's globals show whose code it is."""
        home = function.__globals__.get("__name__")
        if home == function.__module__ or is_library(function.__module__):
            self.held(function)
        if home != function.__module__ and is_library(home) and not is_library(function.__module__):
            self._check(f"{home}.{function.__code__.co_name}")

    def held_module(self, module: ModuleType) -> None:
        """There is no telling what becomes of a library's module that is handed around."""
        if is_library(module.__name__):
            self._found.doubt(Why.UNLISTED, f"the module {module.__name__} as a value")

    def used_by(self, function: FunctionType) -> None:
        """Of a function of the user's own."""
        for method in sorted(code.usage_of(function.__code__).methods):
            if listed.is_method_left_out(method):
                self._found.doubt(Why.UNLISTED, f".{method}()")
            if listed.is_native_writer(method):
                self._found.writers[method] = None
        for name in dotted_names(function.__code__):
            if name.is_imported:
                self._imported(name)
            else:
                self._from_outside(name, function)

    def _imported(self, name: DottedName) -> None:
        package = name.root.partition(".")[0]
        if not package or not _is_installed(package):
            return  # the walk follows the user's own modules
        if not name.attributes and isinstance(module := sys.modules.get(name.root), ModuleType):
            self.held_module(module)
        self._of_a_library(name.root, name.attributes, name.is_assigned)

    def _from_outside(self, name: DottedName, function: FunctionType) -> None:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if name.root in cells:
            value = cell("", name.root, cells[name.root]).get()
        else:
            value = function.__globals__.get(name.root, MISSING)
        if value is MISSING and hasattr(builtins, name.root):
            self._builtin(name.root)
        elif isinstance(value, ModuleType) and is_library(value.__name__):
            if not name.attributes:
                self.held_module(value)
            self._of_a_library(value.__name__, name.attributes, name.is_assigned)
        elif isinstance(value, type) and is_library(value.__module__) and name.attributes:
            self._of_a_library(listed.name_of(value), name.attributes, name.is_assigned)

    def _builtin(self, name: str) -> None:
        """IPython adds its own, such as `display`."""
        value = getattr(builtins, name)
        is_added = callable(value) and getattr(value, "__module__", None) not in ("builtins", "io", "_io")
        self._check(listed.name_of(value) if is_added and name != "input" else f"builtins.{name}")

    def _of_a_library(self, root: str, attributes: tuple[str, ...], is_assigned: bool) -> None:
        name = ".".join((root, *attributes))
        if is_assigned:
            self._found.doubt(Why.UNLISTED, f"an assignment to {name}")
        elif attributes or root not in sys.modules:
            self._check(name)


def _is_installed(package: str) -> bool:
    """Without importing it. One that is not there counts as installed, and so as unlisted."""
    if package in sys.modules:
        return is_library(package)
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        return not origin or origin in ("built-in", "frozen") or is_library_file(origin)
    return True
