"""Tell whether a function could notice that its stream is read ahead.

That has to be known before the first row is read, since reading may use a stream up. So it goes by their code and
variables. A false alarm costs speed and the stored work, and never a value.
"""

from __future__ import annotations

import functools
import gc
import random
import re
from argparse import Namespace
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from types import BuiltinMethodType, FunctionType, MethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from datasets import IterableDataset

from memguard.core.arrow import streams
from memguard.core.libraries import is_instance, is_library
from memguard.core.objects import values
from memguard.core.process.reasons import Why
from memguard.mapping.function.digest import capture
from memguard.mapping.function.variables import MISSING, Captured, Look

_MOST_OBJECTS, _LONGEST = 20_000, 1000  # a longer container counts, but not what is in it
_CONTAINERS = (dict, list, set, deque)
_WRAPPERS = (SimpleNamespace, Namespace, UserDict, UserList, ChainMap)
_ONLY_LEAD_ON = (tuple, frozenset, functools.partial, MethodType, BuiltinMethodType, MethodWrapperType)
_OWN_PARTS = ("/__dict__", "/__kwdefaults__")  # of a function, which any two callers of it share

_GLOBAL_DRAWS = "the global random generator"
_DRAWS = re.compile(r"random|rand(n|int|perm)?(_like)?|(manual|set)_seed")
_OWN_GENERATORS = frozenset({"Random", "RandomState", "default_rng", "Generator"})
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
_ENVIRONMENT = frozenset({"environ", "getenv"})
_WRITING_METHOD = re.compile(
    r"write(lines|rows?|_text|_bytes)?|save(z|txt|fig)?|dump|export|extractall|unlink|to_(csv|json|pickle)"
)
_WRITING_NAME = re.compile(r"(Named)?Temporary(File|Directory)|urlretrieve")
_WRITING_MODE = re.compile(r"w[bt]?\+?|a[bt]")  # "a" alone is more often a column


@dataclass(frozen=True)
class InStep:
    """This says that the function has to see each row before the next is read."""

    why: str  # the start of a sentence
    may_jump: bool  # over stored rows, which the function then never sees


def in_step(stream: IterableDataset, function: object, keywords: Mapping[str, Any] | None) -> InStep | None:
    look = Look(cautious=True)
    theirs = capture({"the stream": streams.recipe(stream)}, look)
    ours = capture({**(keywords or {}), "the function": function}, look)
    # The recipe has only copies of the arguments of the stream's steps.
    of_the_stream = {*dict(_holders(theirs, ours)), *map(id, _arguments_of(stream))}
    shared = next((name for holder, name in _holders(ours, theirs) if holder in of_the_stream), None)
    if writer := next(_writers(theirs), None):
        why = f"The stream may change files with {writer}"
    elif shared:
        why = f"The stream and the function both use {'an object' if shared == 'the function' else shared}"
    else:
        return None
    only_calls_out = all(reason.why is Why.SERVICE for reason in ours.doubts) and not ours.writers
    return InStep(why, may_jump=only_calls_out and not (_draws(ours) or _draws(theirs)))


def _holders(found: Captured, other: Captured) -> Iterator[tuple[object, str]]:
    """Yields what stands for each place where it could keep or read a changing value, with the place's name."""
    assigned, roots = found.assigned | other.assigned, []
    passes_an_attribute = found.assigned & other.methods or other.assigned & found.methods
    for variable in found.variables.values():
        if variable.is_generator:
            continue
        if variable.name.rpartition(".")[2] in assigned:
            yield variable.place, variable.name
        value = variable.get()
        if variable.label.endswith(_OWN_PARTS) and isinstance(value, dict) and not passes_an_attribute:
            value = tuple(value.values())
        roots.append((variable.name, value))
    if _draws(found):
        yield _GLOBAL_DRAWS, _GLOBAL_DRAWS
    yield from ((id(value), name) for name, value in _changeable(roots))
    if not _ENVIRONMENT.isdisjoint(found.methods):
        yield "os.environ", "os.environ"


def _draws(found: Captured) -> bool:
    """Returns whether the user's code names a global random generator."""
    held = [(each.name, each.get()) for each in found.variables.values() if not each.is_generator]
    owners = [value.__self__ for _, value in held if type(value) in (MethodType, BuiltinMethodType)]
    if any(owner is generator for owner in owners for generator in _GLOBAL_GENERATORS):
        return True
    names = {*found.methods, *(name for name, value in held if callable(value) or type(value) is ModuleType)}
    return _OWN_GENERATORS.isdisjoint(found.attributes) and any(map(_DRAWS.fullmatch, names))


def _arguments_of(stream: IterableDataset) -> Iterator[object]:
    return (value for _, value in _changeable([("the stream", stream)], through=IterableDataset.__module__))


def _changeable(roots: Iterable[tuple[str, object]], through: str = "") -> Iterator[tuple[str, object]]:
    """Yields the changeable objects that the roots hold, nearest first. Only one module's objects are opened."""
    waiting = deque(roots)
    seen: dict[int, object] = {id(MISSING): MISSING}  # it holds each, so that no id is reused
    while waiting and len(seen) < _MOST_OBJECTS:
        name, value = waiting.popleft()
        kind = type(value)
        if kind in values.ATOMS or id(value) in seen or issubclass(kind, type | ModuleType | FunctionType):
            continue
        seen[id(value)] = value
        if issubclass(kind, _ONLY_LEAD_ON) or kind.__module__ == through:
            inner = gc.get_referents(value) if _is_short(value) else []
        elif values.package_of(kind) == "datasets" or not _can_change(value):
            continue
        else:
            yield name, value
            is_open = issubclass(kind, _CONTAINERS + _WRAPPERS) or not is_library(kind.__module__)
            inner = gc.get_referents(value) if is_open and _is_short(value) else []
            if isinstance(value, np.ndarray):
                inner = [value.base]
        waiting.extend((name, each) for each in inner if type(each) not in values.ATOMS)


def _can_change(value: object) -> bool:
    if type(value) is functools._lru_cache_wrapper:
        return not is_library(value.__module__)
    if is_instance(value, "torch", "Tensor") or is_instance(value, "torch", "Generator"):
        return True
    return values.is_changeable(value) and not isinstance(value, np.dtype | np.ufunc)


def _is_short(value: Any) -> bool:
    """Asks the built-in type, since a subclass's own method is code that the user did not call."""
    kinds: tuple[type[Sized], ...] = (*_CONTAINERS, tuple, frozenset)
    return all(kind.__len__(value) <= _LONGEST for kind in kinds if issubclass(type(value), kind))


def _writers(found: Captured) -> Iterator[str]:
    """Yields the calls by which the user's code may write or delete a file. Any library that is not listed may."""
    yield from found.writers
    yield from (reason.subject for reason in found.doubts if reason.why is Why.UNLISTED)
    if "open" in found.attributes:  # which holds its short texts too
        yield from (f'open(..., "{mode}")' for mode in filter(_WRITING_MODE.fullmatch, found.attributes))
    yield from filter(_WRITING_NAME.fullmatch, found.attributes)
    yield from (f".{method}()" for method in sorted(found.methods) if _WRITING_METHOD.fullmatch(method))
