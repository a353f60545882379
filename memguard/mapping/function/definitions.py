"""Describe the user's functions, classes and modules by what they do, and find the variables that they can reach."""

from __future__ import annotations

import builtins
import importlib.util
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, get_args

from memguard.core.libraries import is_library, is_library_file, was_attached
from memguard.core.objects import values
from memguard.mapping.function import code
from memguard.mapping.function.names import NameCheck
from memguard.mapping.function.objects import Walk
from memguard.mapping.function.variables import (
    attribute,
    cell,
    entry,
)

_UNTRACEABLE = ("eval", "exec", "globals", "get_ipython", "__import__", "import_module")
_FUNCTION_ATTRIBUTES = ("__defaults__", "__kwdefaults__", "__dict__")
_CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")
# Python fills these in, and they differ between two runs of one cell, or after a first use.
_CLASS_MACHINERY = ("_abc_impl", "_is_protocol", "__module__", "__firstlineno__", "__static_attributes__")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class Definitions:
    """Describes code. Installed code counts by its version, and the user's own is followed to each of its variables."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._look, self._found = walk, walk.look, walk.found
        self._names = NameCheck(walk.found)
        self._modules: dict[str, ModuleType] = {}
        self._checked_by_name: set[str] = set()  # labels of variables whose every use is a dotted name

    def describe(self, value: Any) -> object:
        """Returns plain data or other objects for the walk to digest, or None if this is no code."""
        kind = type(value)
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            return code.behaviour_of(value)
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            self._modules[value.__name__] = value
            self._note_helper(value.__name__, "", None)
            return (value.__name__, code.edition_of(value.__name__))
        if kind is BuiltinFunctionType or kind.__name__ in _CYTHON_FUNCTIONS:
            self._names.held(value)
            owner = getattr(value, "__self__", None)
            return (value.__module__, value.__qualname__, None if isinstance(owner, ModuleType) else owner)
        return None

    def check_module(self, module: ModuleType, label: str) -> None:
        """Checks a module that the variable with this label holds."""
        if label not in self._checked_by_name:
            self._names.held_module(module)

    def _function(self, function: FunctionType) -> object:
        self._found.functions.add(id(function))
        body = function.__code__
        cells = [
            self._walk.add(cell(function.__qualname__, name, content))
            for name, content in zip(body.co_freevars, function.__closure__ or ())
        ]
        if is_library_file(body.co_filename):
            self._names.held_function(function)
            return (function.__qualname__, body, code.edition_of(function.__module__ or ""), cells)
        usage, namespace = code.usage_of(body), function.__globals__
        self._found.attributes.update(usage.attributes)
        self._found.assigned |= usage.assigned
        self._found.methods |= usage.methods
        self._found.can_keep |= bool(usage.assigned)
        untraceable = (
            name for name in _UNTRACEABLE if name in usage.globals or name in usage.methods - {"eval"}
        )
        self._found.opaque += [f"{name}()" for name in untraceable]
        self._names.used_by(function)
        self._note_helper(function.__module__, function.__qualname__, body)
        names = [name for name in usage.globals if name in namespace or not hasattr(builtins, name)]
        own = [self._walk.add(attribute(function, name)) for name in _FUNCTION_ATTRIBUTES]
        imported = [module for spec in usage.imports for module in self._import(namespace, *spec)]
        # Only their variables count. Whether a library is loaded yet must not change the digest.
        for _, name, _ in usage.imports:
            if isinstance(module := sys.modules.get(name), ModuleType):
                self._modules[name] = module
        read = [self._walk.add(entry(namespace, name)) for name in names]
        holders = (
            label for label in (*cells, *read) if isinstance(self._found.variables[label].get(), ModuleType)
        )
        self._checked_by_name.update(holders)
        return (body, cells, own, read, imported, self._description(function))

    def _note_helper(self, module: str, name: str, body: CodeType | None) -> None:
        """Notes the user's imported code, which datasets' own hash knows by its name alone."""
        if self._look.thorough and module != "__main__" and module in sys.modules and not is_library(module):
            self._found.helpers[f"{module}.{name}"] = (code.edition_of(module), self._walk.digest(body))

    def _class(self, kind: type) -> object:
        module = str(kind.__module__)  # for the type of Cython's functions, it is a descriptor
        if is_library(module) or _is_native(kind):
            self._names.held(kind)
            return (module, kind.__qualname__, code.edition_of(module))
        members = [
            self._walk.add(attribute(kind, name))
            for name, member in sorted(vars(kind).items())
            if name not in _CLASS_MACHINERY and (not name.startswith("__") or _is_the_users_own(name, member))
        ]
        return (kind.__qualname__, type(kind), kind.__bases__, members, self._description(kind))

    def _description(self, owner: Any) -> object:
        """Returns the docstring, annotations and fields, of which prompts are made. Only the key needs them."""
        if not self._look.thorough:
            return None
        annotations: dict[str, object] = {}
        with suppress(NameError):  # from Python 3.14 they are evaluated only now
            annotations = dict(getattr(owner, "__annotations__", {}))
        fields = [getattr(owner, name, None) for name in ("__dataclass_fields__", "__pydantic_fields__")]
        return (
            owner.__doc__,
            _ADDRESS.sub("", repr((annotations, fields))),
            _classes_in(annotations.values()),
        )

    def _import(
        self, namespace: dict[str, Any], level: int, name: str, members: tuple[str, ...]
    ) -> list[object]:
        """Returns the user's own modules behind an import statement in a function. Libraries are not loaded."""
        with suppress(Exception):
            name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
            if name == "__main__":
                return [sys.modules[name]]
            spec = importlib.util.find_spec(name.partition(".")[0])
            origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
            if origin and origin not in ("built-in", "frozen") and not is_library_file(origin):
                if self._look.cautious and not all(
                    hasattr(sys.modules.get(name), m) for m in ("__file__", *members)
                ):
                    self._found.deferred += (name,)
                    return []
                return [__import__(name), __import__(name, fromlist=members or ("__name__",))]
        return []

    def add_module_attributes(self) -> None:
        """Adds each attribute of the modules met so far whose name the user's code looks up."""
        for module in list(self._modules.values()):
            is_own = not is_library(module.__name__)
            for name in self._found.attributes:
                if (
                    name in vars(module)
                    and not name.startswith("__")
                    and (is_own or was_attached(module, name))
                ):
                    self._walk.add(entry(vars(module), name))


def _is_native(kind: type) -> bool:
    """Returns whether it is an extension's class, which may name any module, or none that exists."""
    return any(
        isinstance(member, WrapperDescriptorType | MethodDescriptorType) and member.__objclass__ is kind
        for member in vars(kind).values()
    )


def _is_the_users_own(name: str, member: object) -> bool:
    """Returns whether a class's dunder is a method or a plain value, and not what Python or a library derives."""
    is_method = isinstance(member, FunctionType | staticmethod | classmethod | property)
    return not name.startswith("__annotat") and (
        is_method or (name != "__doc__" and values.is_immutable(member))
    )


def _classes_in(annotations: Iterable[object]) -> list[object]:
    """Lists the classes in some annotations. `list[Answer]` names the user's class, whose own fields then count."""
    return [
        kind
        for annotation in annotations
        for kind in (_classes_in(get_args(annotation)) or [annotation])
        if isinstance(kind, type)
    ]
