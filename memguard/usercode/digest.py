"""Digest a function together with everything that it can reach, one digest for each variable."""

from __future__ import annotations

import builtins
import copyreg
import enum
import functools
import gc
import importlib.util
import pickle
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from types import BuiltinFunctionType, CodeType, FunctionType, GeneratorType, MappingProxyType, ModuleType
from typing import Any

import numpy as np
import xxhash
from datasets import Dataset

from memguard.libraries import is_instance, is_library, is_library_file
from memguard.tables import internals
from memguard.usercode import code, values
from memguard.usercode.variables import MISSING, Variable, attribute, cell, constant, entry, generators

_PLAIN = frozenset({str, bytes, int, float, bool, type(None), list, tuple, dict, bytearray})
_UNTRACEABLE = ("eval", "exec", "globals", "get_ipython")
_CLASS_MACHINERY = ("_abc_impl", "_is_protocol")


@dataclass
class Captured:
    variables: dict[str, Variable] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    read: set[str] = field(default_factory=set)  # names used for more than being appended to
    handles: list[str] = field(default_factory=list)  # variables that hold a live file or connection
    opaque: list[str] = field(default_factory=list)  # variables whose value cannot be told apart
    iterators: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)  # roughly what pickling each would write
    weights: int = 0  # bytes in torch tensors
    attributes: dict[str, None] = field(default_factory=dict)  # every name that the user's code looks up
    on_gpu: bool = False

    def key(self) -> str:
        """Global random generators are left out: work that drew from them is never reused."""
        own = sorted(item for item in self.digests.items() if not self.variables[item[0]].is_generator)
        return xxhash.xxh3_128_hexdigest(repr(own).encode())

    def changed_since(self, before: dict[str, str]) -> list[str]:
        return [label for label, digest in before.items() if self.digests.get(label, digest) != digest]


def capture(roots: dict[str, object], *, thorough: bool, read_gpu: bool = False) -> Captured:
    """A thorough pass reads weights and vocabularies too. A quick one only has to notice changes."""
    walker = _Walker(thorough, read_gpu)
    for variable in (*(constant(name, value) for name, value in roots.items()), *generators()):
        walker.add(variable)
    return walker.finish()


class _Hasher:
    def __init__(self) -> None:
        self.state = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: bytes) -> None:
        self.state.update(data)
        self.size += len(data)


class _Walker:
    def __init__(self, thorough: bool, read_gpu: bool) -> None:
        self._thorough, self._read_gpu = thorough, read_gpu
        self._found = Captured()
        self._queue: list[Variable] = []
        self._labels: dict[object, str] = {}
        self._seen: dict[int, tuple[object, str]] = {}  # holds each object, so that no id is reused
        self._modules: dict[str, ModuleType] = {}
        self._name = ""
        self._size = 0

    def add(self, variable: Variable) -> str:
        if variable.place not in self._labels:
            label = variable.label
            while label in self._found.variables:
                label += "'"
            self._labels[variable.place] = label
            self._found.variables[label] = variable
            self._queue.append(variable)
        return self._labels[variable.place]

    def finish(self) -> Captured:
        while self._queue:
            variable = self._queue.pop(0)
            self._name, self._size, weights = variable.name, 0, self._found.weights
            label = self._labels[variable.place]
            try:
                self._found.digests[label] = self._digest(variable.get())
            except (RecursionError, ValueError):  # lists or dicts that contain themselves
                self._found.digests[label] = self._opaque(variable)
            if variable.is_generator:
                self._found.weights = weights
            else:
                self._found.sizes[variable.name] = self._size
            if not self._queue:
                self._add_module_attributes()
        return self._found

    def _add_module_attributes(self) -> None:
        for module in list(self._modules.values()):
            for name in self._found.attributes:
                if name in vars(module) and not name.startswith("__"):
                    self.add(entry(vars(module), name))
                    self._found.read.add(name)

    def _digest(self, value: object) -> str:
        hasher = _Hasher()
        pickler = _Pickler(hasher, self._reference)
        pickler.fast = True  # no memo: it would cost memory, and tell equal strings apart
        pickler.dump(value)
        self._size += hasher.size
        return hasher.state.hexdigest()

    def _reference(self, value: object) -> str:
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")
            self._seen[id(value)] = (value, self._digest(self._describe(value)))
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind in (set, frozenset):
            if all(type(item) is str for item in value) or all(type(item) is int for item in value):
                return ("set", sorted(value))
            return ("set", sorted(self._digest(item) for item in value))
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            return code.behaviour_of(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            if not is_library(value.__name__):
                self._modules[value.__name__] = value
            return (value.__name__, code.edition_of(value.__name__))
        if kind is BuiltinFunctionType:
            owner = None if isinstance(value.__self__, ModuleType) else value.__self__
            return (value.__module__, value.__qualname__, owner)
        if value is MISSING or values.is_stateless(value):
            return "stateless"
        if values.is_handle(value):
            self._found.handles.append(self._name)
            return self._opaque(value)
        if isinstance(value, Iterator):
            self._found.iterators.append(self._name)
        return self._wrapper(value) or self._data(value) or self._instance(value)

    def _function(self, function: FunctionType) -> object:
        body = function.__code__
        cells = [
            self.add(cell(function.__qualname__, name, content))
            for name, content in zip(body.co_freevars, function.__closure__ or ())
        ]
        if is_library_file(body.co_filename):
            return (function.__qualname__, body, code.edition_of(function.__module__ or ""), cells)
        usage, namespace = code.usage_of(body), function.__globals__
        self._found.attributes.update(usage.attributes)
        self._found.read |= usage.read
        if any(name in usage.globals and name not in namespace for name in _UNTRACEABLE):
            self._found.opaque.append(function.__name__)
        names = [name for name in usage.globals if name in namespace or not hasattr(builtins, name)]
        own = [self.add(attribute(function, name)) for name in ("__defaults__", "__kwdefaults__", "__dict__")]
        imported = [module for spec in usage.imports for module in _import(namespace, *spec)]
        return (body, cells, own, [self.add(entry(namespace, name)) for name in names], imported)

    def _class(self, kind: type) -> object:
        if kind.__module__ != "__main__" and is_library(kind.__module__):
            return (kind.__module__, kind.__qualname__, code.edition_of(kind.__module__))
        members = [
            self.add(attribute(kind, name))
            for name, member in sorted(vars(kind).items())
            if name not in _CLASS_MACHINERY
            and (not name.startswith("__") or isinstance(member, FunctionType | staticmethod | classmethod))
        ]
        return (kind.__qualname__, kind.__bases__, members)

    def _wrapper(self, value: Any) -> object:
        if isinstance(value, functools._lru_cache_wrapper | staticmethod | classmethod):
            return ("wraps", value.__wrapped__)
        if isinstance(value, property):
            return ("property", value.fget, value.fset)
        if isinstance(value, functools.cached_property):
            return ("property", value.func)
        if isinstance(value, enum.Enum):
            return (type(value), value.name, value.value)
        if isinstance(value, MappingProxyType):
            return ("proxy", dict(value))
        if isinstance(value, weakref.ref):
            return ("weak", value())
        if isinstance(value, GeneratorType):
            # Its place in an inner loop lives on the frame's stack, where only the collector sees it.
            inner = [item for item in gc.get_referents(value) if isinstance(item, Iterator)]
            frame = value.gi_frame
            return (value.gi_code, frame and (frame.f_lasti, dict(frame.f_locals)), inner)
        return None

    def _data(self, value: Any) -> object:
        if isinstance(value, Dataset):
            self._size += 0 if value.cache_files else value.data.nbytes
            return ("dataset", internals.fingerprint_of(value))
        if isinstance(value, np.memmap) and value.mode == "r" and value.filename and not self._thorough:
            return ("read-only", value.shape)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            self._size += value.nbytes
            return values.array_digest(value)
        if is_instance(value, "torch", "Tensor") and not (value.is_sparse or value.is_quantized):
            return self._tensor(value)
        if is_instance(value, "torch", "Generator"):
            return ("generator", value.get_state() if value.device.type == "cpu" else value.initial_seed())
        if is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            attributes = values.library_attributes(vars(value))
            backend = attributes.pop("_tokenizer", None)
            return (type(value), attributes, self._thorough and backend and values.tokenizer_rules(backend))
        return None

    def _tensor(self, tensor: Any) -> object:
        self._size += tensor.nbytes
        self._found.weights += tensor.nbytes
        on_device = tensor.is_cuda or tensor.device.type not in ("cpu", "meta")
        self._found.on_gpu |= on_device
        is_weight = is_instance(tensor, "torch.nn", "Parameter")
        if tensor.is_meta or (on_device and not self._read_gpu) or (is_weight and not self._thorough):
            return ("tensor", tuple(tensor.shape), 0 if tensor.is_inference() else tensor._version)
        return (values.array_digest(tensor), tensor.requires_grad)

    def _instance(self, value: Any) -> object:
        kind = type(value)
        try:
            reducer = copyreg.dispatch_table.get(kind)
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception:
            # Its attributes still show changes, but not all that a result may depend on.
            return (self._opaque(value), values.library_attributes(getattr(value, "__dict__", {})))
        if isinstance(reduced, str):
            return (kind, reduced, code.edition_of(getattr(value, "__module__", None) or ""))
        maker, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict:
            computed = _cached_properties(kind)
            state = {name: item for name, item in state.items() if name not in computed}
            if is_library(kind.__module__):
                state = values.library_attributes(state)
        return (maker, arguments, state or None if type(state) is dict else state, _list(items), _list(pairs))

    def _opaque(self, value: object) -> str:
        self._found.opaque.append(self._name)
        return type(value).__qualname__


class _Pickler(pickle.Pickler):
    """Streams plain containers at C speed, and asks for a digest of everything else."""

    def __init__(self, file: _Hasher, reference: Callable[[object], str]) -> None:
        super().__init__(file, protocol=4)
        self._reference = reference

    def persistent_id(self, value: object) -> str | None:
        return None if type(value) in _PLAIN else self._reference(value)


def _list(items: Any) -> list[Any] | None:
    return None if items is None else list(items)


def _cached_properties(kind: type) -> set[str]:
    members = (member for base in kind.__mro__ for member in vars(base).items())
    return {name for name, member in members if isinstance(member, functools.cached_property)}


def _import(namespace: dict[str, Any], level: int, name: str, members: tuple[str, ...]) -> list[object]:
    """The user's own modules behind an import statement in a function. Libraries are not loaded."""
    found: list[object] = []
    with suppress(Exception):
        name = importlib.util.resolve_name("." * level + name, namespace.get("__package__"))
        spec = importlib.util.find_spec(name.partition(".")[0])
        origin = spec and (spec.origin or next(iter(spec.submodule_search_locations or ()), None))
        if origin and origin not in ("built-in", "frozen") and not is_library_file(origin):
            found += [__import__(name), __import__(name, fromlist=members or ("__name__",))]
    return found
