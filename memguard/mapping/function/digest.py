"""Digest a function together with everything that it can reach, one digest for each variable."""

from __future__ import annotations

import builtins
import collections
import importlib.util
import pickle
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, get_args

import numpy as np
import xxhash

from memguard.core.libraries import is_library, is_library_file, was_attached
from memguard.core.log import log
from memguard.core.objects import models, values
from memguard.core.process.reasons import Why
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function import code, long_lists
from memguard.mapping.function.names import NameCheck
from memguard.mapping.function.objects import Objects
from memguard.mapping.function.variables import (
    MISSING,
    Captured,
    Look,
    Variable,
    attribute,
    cell,
    constant,
    entry,
    generators,
)

_CONTAINERS = frozenset({list, tuple, dict})
_OFTEN_EMPTY = (collections.OrderedDict, set)  # each layer of a model has a dozen, for its hooks
_UNTRACEABLE = ("eval", "exec", "globals", "get_ipython", "__import__", "import_module")
_FUNCTION_PARTS = ("__defaults__", "__kwdefaults__", "__dict__")
_CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")
# Python fills these in, and they differ between two runs of one cell, or after a first use.
_CLASS_MACHINERY = ("_abc_impl", "_is_protocol", "__module__", "__firstlineno__", "__static_attributes__")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_OBJECT_BYTES = 64  # a small object's header and its slot, which a pickle leaves out


def capture(roots: dict[str, object], look: Look = Look()) -> Captured:
    walker = Walker(look)
    for name, value in roots.items():
        walker.add(constant(name, value))
    for variable in generators():
        walker.add(variable)
    return walker.finish()


def capture_function(call: MapCall, look: Look = Look()) -> Captured:
    roots: dict[str, object] = {"the function": call.function, "fn_kwargs": call.arguments["fn_kwargs"]}
    for number, split in enumerate(call.splits):
        roots["the transform" + "'" * number] = split.dataset.format["format_kwargs"]
    if (
        on_error := np.geterrcall()
    ) is not None:  # it may be a file or a native method, which has no code to trap
        roots["numpy.geterrcall()"] = on_error
    return capture(roots, look)


class _Hasher:
    def __init__(self) -> None:
        self.state = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: bytes) -> None:
        self.state.update(data)
        self.size += len(data)


class Walker:
    """Follows code from variable to variable. `Objects` describes the data that it meets."""

    def __init__(self, look: Look) -> None:
        self.look, self.found = look, Captured()
        self._objects, self._names = Objects(self), NameCheck(self.found)
        self._queue: collections.deque[Variable] = collections.deque()
        self._labels: dict[object, str] = {}
        self._namesakes: collections.Counter[str] = collections.Counter()
        self._seen: dict[int, tuple[object, str]] = {}  # holds each object, so that no id is reused
        self._modules: dict[str, ModuleType] = {}
        self._checked_by_name: set[str] = set()  # labels of variables whose every use is a dotted name
        # Of the variable in hand:
        self.name = self.label = ""
        self.size = self.touched = 0
        self.steady = False  # at or inside a library's model or preprocessor
        self.is_inside_a_model = False

    def add(self, variable: Variable) -> str:
        if variable.place not in self._labels:
            self._namesakes[variable.label] += 1
            count = self._namesakes[variable.label]
            label = variable.label if count == 1 else f"{variable.label}#{count}"
            self._labels[variable.place] = label
            self.found.variables[label] = variable
            self._queue.append(variable)
        return self._labels[variable.place]

    def finish(self) -> Captured:
        found = self.found
        while self._queue:
            variable = self._queue.popleft()
            self.name, self.label = variable.name, self._labels[variable.place]
            self.size, self.touched, self.steady, weights = 0, 0, False, found.weights
            found.digests[self.label] = "" if self.label in self.look.skip else self._variable(variable)
            if variable.is_generator:
                found.weights = weights
            else:
                found.sizes[variable.name], found.touched[self.label] = self.size, self.touched
            if not self._queue:
                self._add_module_attributes()
        return found

    def _variable(self, variable: Variable) -> str:
        try:
            value = variable.get()
            if variable.is_generator and isinstance(value, tuple):  # hundreds of plain numbers
                return xxhash.xxh3_128_hexdigest(pickle.dumps(value))
            is_empty = isinstance(value, dict | list) and not len(value)
            self.found.can_keep |= is_empty and "/__" not in variable.label
            # The arguments are ours to pass, and a function's own parts are mostly empty.
            is_passed = (
                variable.name == "fn_kwargs"
                or variable.name.startswith("the transform")
                or "/__" in variable.label
            )
            parts = value.values() if is_passed and isinstance(value, dict) else [value]
            if not variable.is_generator and any(map(values.is_changeable, parts)):
                self.found.mutable.append(variable.name)
            return self.digest(value)
        except Exception as error:
            return self.opaque(variable, error)

    def _add_module_attributes(self) -> None:
        for module in list(self._modules.values()):
            is_own = not is_library(module.__name__)
            for name in self.found.attributes:
                if (
                    name in vars(module)
                    and not name.startswith("__")
                    and (is_own or was_attached(module, name))
                ):
                    self.add(entry(vars(module), name))

    def opaque(self, value: object, why: object) -> str:
        log.debug("%s holds a %s that cannot be read: %r", self.name, type(value).__qualname__, why)
        self.found.opaque.append(self.name)
        if not self.steady:
            self.found.doubt(Why.UNSEEN, self.name)
        return type(value).__qualname__

    def digest(self, value: object) -> str:
        try:
            return self._pickled(
                value, fast=True
            )  # no memo: it would cost memory, and tell equal strings apart
        except ValueError:  # lists or dicts that contain themselves
            return self._pickled(value, fast=False)

    def _pickled(self, value: object, *, fast: bool) -> str:
        hasher = _Hasher()
        blind = self.look.past_models is not None
        pickler = _PastModels(hasher, self._reference, self) if blind else _Pickler(hasher, self._reference)
        pickler.fast = fast
        pickler.dump(value)
        self.size += hasher.size
        self.touched += hasher.size + _OBJECT_BYTES * pickler.objects
        return hasher.state.hexdigest()

    def _reference(self, value: object) -> str:
        if isinstance(value, ModuleType) and not self.steady and self.label not in self._checked_by_name:
            self._names.held_module(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")
            outer = self.is_inside_a_model = self.steady
            self.steady = values.is_steady(value) or (outer and is_library(type(value).__module__))
            try:
                digest = self.digest(self._describe(value))
            except Exception as error:
                digest = self.opaque(value, error)
            self._seen[id(value)], self.steady = (value, digest), outer
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._long(value)
        if kind in (set, frozenset):
            if set(map(type, value)) in ({str}, {int}):
                return ("set", self._flat(sorted(value)))
            return ("set", self._flat(sorted(self.digest(item) for item in value)))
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
        return "stateless" if value is MISSING else self._objects.describe(value)

    def _long(self, items: Any) -> object:
        if known := long_lists.unchanged(items):
            self.size += known.size
            return known.digest
        columns = (items.keys(), items.values()) if type(items) is dict else (items,)
        if not all(set(map(type, column)) <= values.ATOMS for column in columns):
            self.touched += _OBJECT_BYTES * len(items)
            return (type(items), [self.digest(slab) for column in columns for slab in _slabs(column)])
        if type(items) is not list:
            return (type(items), [self._flat(column) for column in columns])
        digest, size = values.flat_digest(items)
        self.size += size
        if self.look.cautious:
            long_lists.remember(items, digest, size)
        return digest

    def _flat(self, atoms: Any) -> str:
        digest, size = values.flat_digest(atoms)
        self.size += size
        self.touched += size + _OBJECT_BYTES * len(atoms)
        return digest

    def _function(self, function: FunctionType) -> object:
        self.found.functions.add(id(function))
        body = function.__code__
        cells = [
            self.add(cell(function.__qualname__, name, content))
            for name, content in zip(body.co_freevars, function.__closure__ or ())
        ]
        if is_library_file(body.co_filename):
            self._names.held_function(function)
            return (function.__qualname__, body, code.edition_of(function.__module__ or ""), cells)
        usage, namespace = code.usage_of(body), function.__globals__
        self.found.attributes.update(usage.attributes)
        self.found.assigned |= usage.assigned
        self.found.methods |= usage.methods
        self.found.can_keep |= bool(usage.assigned)
        untraceable = (
            name for name in _UNTRACEABLE if name in usage.globals or name in usage.methods - {"eval"}
        )
        self.found.opaque += [f"{name}()" for name in untraceable]
        self._names.used_by(function)
        self._note_helper(function.__module__, function.__qualname__, body)
        names = [name for name in usage.globals if name in namespace or not hasattr(builtins, name)]
        own = [self.add(attribute(function, name)) for name in _FUNCTION_PARTS]
        imported = [module for spec in usage.imports for module in self._import(namespace, *spec)]
        # Only their variables count. Whether a library is loaded yet must not change the digest.
        for _, name, _ in usage.imports:
            if isinstance(module := sys.modules.get(name), ModuleType):
                self._modules[name] = module
        read = [self.add(entry(namespace, name)) for name in names]
        holders = (
            label for label in (*cells, *read) if isinstance(self.found.variables[label].get(), ModuleType)
        )
        self._checked_by_name.update(holders)
        return (body, cells, own, read, imported, self._description(function))

    def _note_helper(self, module: str, name: str, body: CodeType | None) -> None:
        """datasets' own hash knows imported code by its name alone."""
        if self.look.thorough and module != "__main__" and module in sys.modules and not is_library(module):
            self.found.helpers[f"{module}.{name}"] = (code.edition_of(module), self.digest(body))

    def _class(self, kind: type) -> object:
        module = str(kind.__module__)  # for the type of Cython's functions, it is a descriptor
        if is_library(module) or _is_native(kind):
            self._names.held(kind)
            return (module, kind.__qualname__, code.edition_of(module))
        members = [
            self.add(attribute(kind, name))
            for name, member in sorted(vars(kind).items())
            if name not in _CLASS_MACHINERY
            and (not name.startswith("__") or _is_written_by_hand(name, member))
        ]
        return (kind.__qualname__, type(kind), kind.__bases__, members, self._description(kind))

    def _description(self, owner: Any) -> object:
        """Prompts and schemas are made from docstrings, annotations and fields. Only the key needs them."""
        if not self.look.thorough:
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
        """The user's own modules behind an import statement in a function. Libraries are not loaded."""
        with suppress(Exception):
            name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
            if name == "__main__":
                return [sys.modules[name]]
            spec = importlib.util.find_spec(name.partition(".")[0])
            origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
            if origin and origin not in ("built-in", "frozen") and not is_library_file(origin):
                if self.look.cautious and not all(
                    hasattr(sys.modules.get(name), m) for m in ("__file__", *members)
                ):
                    self.found.deferred += (name,)
                    return []
                return [__import__(name), __import__(name, fromlist=members or ("__name__",))]
        return []


class _Pickler(pickle.Pickler):
    """Streams plain containers at C speed, and asks for a digest of everything else."""

    def __init__(self, file: _Hasher, reference: Callable[[object], str]) -> None:
        super().__init__(file, protocol=4)
        self._reference = reference
        self.objects = 0

    def persistent_id(self, value: Any) -> str | None:
        kind = type(value)
        if kind in values.ATOMS or kind is bytearray:
            return None
        if kind in _CONTAINERS and (count := len(value)) < long_lists.LONG:
            self.objects += count + 1
            return None
        if kind in _OFTEN_EMPTY and not value and not getattr(value, "__dict__", None):
            return kind.__name__
        return self._reference(value)


class _PastModels(_Pickler):
    """A new model counts as None, and an old one by its weights alone. So set-up leaves the digest as it was."""

    def __init__(self, file: _Hasher, reference: Callable[[object], str], walker: Walker) -> None:
        super().__init__(file, reference)
        self._known, self._met = walker.look.past_models, walker.found.models

    def persistent_id(self, value: Any) -> str | None:
        if value is None or value is MISSING:
            return "none"
        is_model = models.is_library_model(value)
        if is_model or models.is_preprocessor(value):
            # torch's own layers are put together by the user's code, perhaps from the rows.
            if self._known and id(value) not in self._known and values.package_of(type(value)) != "torch":
                return "none"
            self._met.add(id(value))
        return repr(models.weights_in_outline(value)) if is_model else super().persistent_id(value)


def _slabs(items: Any) -> Iterator[list[object]]:
    remaining = iter(items)
    while slab := list(islice(remaining, long_lists.LONG - 1)):
        yield slab


def _is_native(kind: type) -> bool:
    """An extension's class may name any module, or none that exists."""
    return any(
        isinstance(member, WrapperDescriptorType | MethodDescriptorType) and member.__objclass__ is kind
        for member in vars(kind).values()
    )


def _is_written_by_hand(name: str, member: object) -> bool:
    """Of a class's dunders: its methods and plain values, and not what Python or a library derives."""
    is_method = isinstance(member, FunctionType | staticmethod | classmethod | property)
    return not name.startswith("__annotat") and (
        is_method or (name != "__doc__" and values.is_immutable(member))
    )


def _classes_in(annotations: Iterable[object]) -> list[object]:
    """`list[Answer]` names the user's class, whose own fields then count."""
    return [
        kind
        for annotation in annotations
        for kind in (_classes_in(get_args(annotation)) or [annotation] * isinstance(annotation, type))
    ]
