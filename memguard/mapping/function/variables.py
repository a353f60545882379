"""Describe the places outside a function where it can keep a value, and what a walk over them found."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CellType
from typing import Any

import numpy as np
import xxhash

from memguard.core.machine import cuda
from memguard.core.objects.values import is_immutable
from memguard.core.process.reasons import Reason, Why

MISSING = object()


@dataclass(frozen=True)
class Variable:
    """This is a global, an enclosing variable or an attribute, with a way to read it and to set it."""

    name: str  # as the user knows it
    label: str  # the same in every process
    place: object  # equal for two routes to one variable
    get: Callable[[], Any]
    set: Callable[[Any], None]
    is_generator: bool = False
    is_imported: bool = False  # it belongs to a module that a fresh interpreter would import again


def entry(namespace: dict[str, Any], name: str) -> Variable:
    def assign(value: object) -> None:
        namespace[name] = value
        if value is MISSING:
            del namespace[name]

    label = f"{namespace.get('__name__')}.{name}"
    return Variable(
        name,
        label,
        (id(namespace), name),
        lambda: namespace.get(name, MISSING),
        assign,
        is_imported=_is_importable(namespace.get("__name__")),
    )


def _is_importable(module: str | None) -> bool:
    return module != "__main__" and module in sys.modules


def cell(owner: str, name: str, content: CellType) -> Variable:
    def read() -> object:
        try:
            return content.cell_contents
        except ValueError:
            return MISSING

    return Variable(name, f"{owner}:{name}", id(content), read, partial(setattr, content, "cell_contents"))


def attribute(owner: Any, name: str) -> Variable:
    def read() -> object:
        return vars(owner).get(name, MISSING) if isinstance(owner, type) else getattr(owner, name)

    shown = owner.__name__ if name.startswith("__") else f"{owner.__name__}.{name}"
    return Variable(
        shown,
        f"{owner.__qualname__}/{name}",
        (id(owner), name),
        read,
        partial(setattr, owner, name),
        is_imported=_is_importable(owner.__module__) and "<locals>" not in owner.__qualname__,
    )


def constant(name: str, value: object) -> Variable:
    """Returns a variable for what is passed to the call itself, which can be changed in place but not rebound."""
    return Variable(name, name, name, lambda: value, lambda _: None)


def generators() -> list[Variable]:
    """Returns the global random generators as variables of every function, so that a draw changes a digest."""
    sources: list[tuple[str, Any, Any]] = [
        ("random", random.getstate, random.setstate),
        ("numpy.random", np.random.get_state, np.random.set_state),
    ]
    if torch := sys.modules.get("torch"):
        sources.append(("torch.random", torch.get_rng_state, torch.set_rng_state))
    if device := cuda.started():
        sources.append(("torch.cuda.random", device.get_rng_state_all, device.set_rng_state_all))
    return [Variable(name, name, name, get, assign, is_generator=True) for name, get, assign in sources]


@dataclass(frozen=True)
class Look:
    """This says how closely a walk looks."""

    thorough: bool = False  # for the key. A quick look only has to notice changes
    read_gpu: bool = False
    cautious: bool = False  # in the kernel: leave out what could take much memory, or run an import
    portable: bool = False  # files count by their content, and not by their path or time
    # If given, it looks past models. These are the ids of those that were there before.
    past_models: frozenset[int] | None = None
    skip: tuple[str, ...] = ()  # labels of variables to leave unread


@dataclass
class Captured:
    """This holds what a walk over a function found."""

    variables: dict[str, Variable] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)
    doubts: dict[Reason, None] = field(default_factory=dict)  # what a pure function would not show
    writers: dict[str, None] = field(default_factory=dict)  # the native writers that it names
    # The names of variables that hold:
    opaque: list[str] = field(default_factory=list)  # a value that cannot be told from another
    irreversible: list[str] = field(default_factory=list)  # one whose change could not be undone
    functions: set[int] = field(default_factory=set)  # the ids of those that it reaches
    helpers: dict[str, object] = field(default_factory=dict)  # the user's imported code, by name
    sizes: dict[str, int] = field(default_factory=dict)  # by name: roughly what pickling it would write
    touched: dict[str, int] = field(default_factory=dict)  # by label: the bytes that a fork copies to read it
    weights: int = 0  # bytes in torch tensors
    float_types: set[str] = field(default_factory=set)  # of those tensors
    attributes: dict[str, None] = field(default_factory=dict)  # every name that the user's code looks up
    assigned: set[str] = field(default_factory=set)  # those that it assigns to
    methods: set[str] = field(default_factory=set)  # those that it reads as attributes
    mutable: list[str] = field(default_factory=list)  # names of the user's objects that it could change
    can_keep: bool = False  # whether it has anywhere to put a new object for later
    on_gpu: bool = False
    models: set[int] = field(default_factory=set)  # their ids and those of preprocessors, in a look past them
    deferred: tuple[str, ...] = ()  # the variables in which a cautious look left something out

    def key(self) -> str:
        """Returns one digest for all but the global random generators. Work that drew from those is never reused."""
        own = sorted(item for item in self.digests.items() if not self.variables[item[0]].is_generator)
        return xxhash.xxh3_128_hexdigest(repr(own).encode())

    def helpers_digest(self) -> str:
        """Digests the user's imported code and its constants, which no call of the function changes."""
        constants = {
            label: self.digests[label]
            for label, variable in self.variables.items()
            if variable.is_imported
            and variable.name.rpartition(".")[2] not in self.assigned
            and is_immutable(variable.get())
        }
        return xxhash.xxh3_128_hexdigest(repr(sorted({**self.helpers, **constants}.items())).encode())

    def doubt(self, why: Why, subject: str) -> None:
        self.doubts[Reason(why, subject)] = None

    def changed_since(self, before: dict[str, str]) -> list[str]:
        return [label for label, digest in before.items() if self.digests.get(label, digest) != digest]
