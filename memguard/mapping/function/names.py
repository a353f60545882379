"""Hold each dotted name that a function uses, and each class that it captures, against the list of libraries.

The seal cannot see a change to a worker's own memory, such as a line on pyplot's figure, or a row in duckdb's
default connection. This check covers that.
"""

from __future__ import annotations

import builtins
import dis
import functools
import importlib.util
import sys
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType

from memguard.core.libraries import is_library, is_library_file
from memguard.core.process.reasons import Why
from memguard.core.source.syntax import nested_code
from memguard.mapping.function import listed
from memguard.mapping.function.code import steps_of, usage_of
from memguard.mapping.function.variables import MISSING, Captured, cell

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_ASSIGNMENTS = ("STORE_ATTR", "DELETE_ATTR")
_FROM_OUTSIDE = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")


@dataclass(frozen=True)
class DottedName:
    """This is a name such as `np.random.rand`, as the bytecode uses it."""

    root: str  # a variable from outside the function; or a dotted name, if the function imports that itself
    attributes: tuple[str, ...]
    is_imported: bool = False
    is_assigned: bool = False  # to its last attribute


@functools.lru_cache(maxsize=4096)
def dotted_names(code: CodeType) -> tuple[DottedName, ...]:
    blocks = [steps_of(block) for block in nested_code(code)]
    imported = [pair for steps in blocks for pair in _imports(steps)]
    own_cells = {name for block in nested_code(code) for name in block.co_cellvars} - set(code.co_freevars)
    found: dict[DottedName, None] = {}
    for steps in blocks:
        for index, step in enumerate(steps):
            loaded = _loaded(step)
            for name in loaded:
                # Of two values that one instruction loads, only the last can have its attribute read next.
                attributes, is_assigned = (
                    _attributes(steps[index + 1 :]) if name == loaded[-1] else ((), False)
                )
                roots = [(source, True) for variable, source in imported if variable == name]
                if step.opname in _FROM_OUTSIDE and not roots and name not in own_cells:
                    roots = [(name, False)]
                for root, is_imported in roots:
                    found[DottedName(root, attributes, is_imported, is_assigned)] = None
    return tuple(found)


def _loaded(step: dis.Instruction) -> tuple[str, ...]:
    """Returns the variables that an instruction reads. From Python 3.13, one may store a local and load another."""
    if step.opname not in _FROM_OUTSIDE and "LOAD_FAST" not in step.opname:
        return ()
    if step.opname == "LOAD_FAST_AND_CLEAR":  # a comprehension only sets the variable aside
        return ()
    names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
    return names[1:] if step.opname.startswith("STORE_") else names


def _attributes(steps: list[dis.Instruction]) -> tuple[tuple[str, ...], bool]:
    found: list[str] = []
    for step in steps:
        if step.opname in _ASSIGNMENTS:
            return (*found, step.argval), True
        if step.opname not in _ATTRIBUTES:
            break
        found.append(step.argval)
    return tuple(found), False


def _imports(steps: list[dis.Instruction]) -> list[tuple[str, str]]:
    """Returns each variable that an import statement binds, with the dotted name of what it gets."""
    found, module, is_from = [], "", False
    for index, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            level, is_from = steps[index - 2].argval, bool(steps[index - 1].argval)
            module = "." * level + step.argval
        elif step.opname.startswith("STORE_") and index:
            before = steps[index - 1]
            variable = step.argval[0] if isinstance(step.argval, tuple) else step.argval
            if before.opname == "IMPORT_NAME":
                found.append((variable, module.partition(".")[0]))
            elif before.opname == "IMPORT_FROM":
                found.append((variable, f"{module}.{before.argval}" if is_from else module))
    return found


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
        """Checks a library's class or native function, which a variable holds or an object is made of."""
        self._check(listed.name_of(member))

    def held_function(self, function: FunctionType) -> None:
        """Checks a library's function. A wrapper may have another's name, but its globals show whose it is."""
        home = function.__globals__.get("__name__")
        if home == function.__module__ or is_library(function.__module__):
            self.held(function)
        if home != function.__module__ and is_library(home) and not is_library(function.__module__):
            self._check(f"{home}.{function.__code__.co_name}")

    def held_module(self, module: ModuleType) -> None:
        """Doubts a library's module that is handed around, since there is no telling what becomes of it."""
        if is_library(module.__name__):
            self._found.doubt(Why.UNLISTED, f"the module {module.__name__} as a value")

    def used_by(self, function: FunctionType) -> None:
        """Checks the names that a function of the user's own uses."""
        for method in sorted(usage_of(function.__code__).methods):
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
        """Checks a built-in name. IPython adds its own, such as `display`."""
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
    """Finds out without importing it. One that is not there counts as installed, and so as unlisted."""
    if package in sys.modules:
        return is_library(package)
    with suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        return not origin or origin in ("built-in", "frozen") or is_library_file(origin)
    return True
