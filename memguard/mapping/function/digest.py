"""Digest a function together with everything that it can reach, one digest for each variable.

The digests make its key. Workers take them again after each task, and any change is state.
"""

from __future__ import annotations

import collections
import pickle
from collections.abc import Callable, Iterator
from itertools import islice
from types import (
    ModuleType,
)
from typing import Any

import numpy as np
import xxhash

from memguard.core.libraries import is_library
from memguard.core.log import log
from memguard.core.objects import models, values
from memguard.core.process.reasons import Why
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function import long_lists
from memguard.mapping.function.definitions import Definitions
from memguard.mapping.function.objects import Objects
from memguard.mapping.function.variables import (
    MISSING,
    Captured,
    Look,
    Variable,
    constant,
    generators,
)

_CONTAINERS = frozenset({list, tuple, dict})
_OFTEN_EMPTY = (collections.OrderedDict, set)  # each layer of a model has a dozen, for its hooks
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
    """Takes what a pickler writes, and keeps only its digest and size."""

    def __init__(self) -> None:
        self.state = xxhash.xxh3_128()
        self.size = 0

    def write(self, data: bytes) -> None:
        self.state.update(data)
        self.size += len(data)


class Walker:
    """Goes from variable to variable. `Definitions` describes the code that it meets, and `Objects` the data."""

    def __init__(self, look: Look) -> None:
        self.look, self.found = look, Captured()
        self._objects, self._definitions = Objects(self), Definitions(self)
        self._queue: collections.deque[Variable] = collections.deque()
        self._labels: dict[object, str] = {}
        self._namesakes: collections.Counter[str] = collections.Counter()
        self._seen: dict[int, tuple[object, str]] = {}  # holds each object, so that no id is reused
        # Of the variable in hand:
        self.name = self.label = ""
        self.size = self.touched = 0
        self.is_at_a_model = False  # at or inside a library's model or preprocessor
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
            self.size, self.touched, self.is_at_a_model, weights = 0, 0, False, found.weights
            found.digests[self.label] = "" if self.label in self.look.skip else self._variable(variable)
            if variable.is_generator:
                found.weights = weights
            else:
                found.sizes[variable.name], found.touched[self.label] = self.size, self.touched
            if not self._queue:
                self._definitions.add_module_attributes()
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
            held = value.values() if is_passed and isinstance(value, dict) else [value]
            if not variable.is_generator and any(map(values.is_changeable, held)):
                self.found.mutable.append(variable.name)
            return self.digest(value)
        except Exception as error:
            return self.opaque(variable, error)

    def opaque(self, value: object, why: object) -> str:
        log.debug("%s holds a %s that cannot be read: %r", self.name, type(value).__qualname__, why)
        self.found.opaque.append(self.name)
        if not self.is_at_a_model:
            self.found.doubt(Why.UNSEEN, self.name)
        return type(value).__qualname__

    def digest(self, value: object) -> str:
        try:
            # A memo would cost memory, and tell equal strings apart.
            return self._pickled(value, fast=True)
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
        if isinstance(value, ModuleType) and not self.is_at_a_model:
            self._definitions.check_module(value, self.label)
        if id(value) not in self._seen:
            self._seen[id(value)] = (value, "cycle")
            outer = self.is_inside_a_model = self.is_at_a_model
            self.is_at_a_model = values.is_steady(value) or (outer and is_library(type(value).__module__))
            try:
                digest = self.digest(self._describe(value))
            except Exception as error:
                digest = self.opaque(value, error)
            self._seen[id(value)], self.is_at_a_model = (value, digest), outer
        return self._seen[id(value)][1]

    def _describe(self, value: Any) -> object:
        kind = type(value)
        if kind in _CONTAINERS:
            return self._long(value)
        if kind in (set, frozenset):
            if set(map(type, value)) in ({str}, {int}):
                return ("set", self._flat(sorted(value)))
            return ("set", self._flat(sorted(self.digest(item) for item in value)))
        if value is MISSING:
            return "stateless"
        return self._definitions.describe(value) or self._objects.describe(value)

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
    """Counts a new model as None, and an old one by its weights alone, so that set-up leaves the digest as it was."""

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
