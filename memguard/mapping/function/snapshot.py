"""Copy the notebook's objects before a trial call in the kernel, so that they can be put back.

Only a model on a GPU is tried there: CUDA cannot cross a fork, and a second copy of the model may not fit.
"""

from __future__ import annotations

import collections
import enum
import functools
import gc
import io
import logging
import random
import re
from collections.abc import Iterable
from pathlib import PurePath
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from datasets import Dataset

from memguard.core.libraries import is_instance
from memguard.core.objects.values import ATOMS, is_stateless, is_steady
from memguard.mapping.function import long_lists
from memguard.mapping.function.variables import Variable

_SEQUENCES = (list, collections.deque, bytearray)
_LARGEST_COPY = 16 * 2**20
_Inventory = dict[int, Any]

_REFILLED = (
    object,
    tuple,
    dict,
    set,
    *_SEQUENCES,
    collections.OrderedDict,
    collections.defaultdict,
    SimpleNamespace,
)
_NEVER_CHANGING = (
    *(MethodType, functools.partial, staticmethod, classmethod, property, logging.Logger, Dataset),
    *(re.Pattern, PurePath, enum.Enum, np.generic, np.dtype, np.ufunc, range, slice),
)


class Snapshot:
    """A snapshot has the contents of some variables, and of all that they hold. Large arrays are not copied."""

    def __init__(self, variables: dict[str, Variable]) -> None:
        self._variables = variables
        self._bindings = {label: variable.get() for label, variable in variables.items()}
        self._objects = {
            label: {} if variables[label].is_generator else _inventory(value)
            for label, value in self._bindings.items()
        }
        known = {key: item for objects in self._objects.values() for key, item in objects.items()}
        self._kept = {
            key: (item, _small_copy(_contents(item)), _attributes(item))
            for key, item in known.items()
            if _is_data(item)
        }
        # Moving a model rebinds its buffers, but swaps the data inside its parameters.
        self._weights = {
            key: (item, item.data)
            for key, item in known.items()
            if is_instance(item, "torch.nn", "Parameter")
        }

    def restore(self, labels: Iterable[str]) -> None:
        """Refills each object in place, so that every other name for it sees that too."""
        labels = [label for label in labels if label in self._bindings]
        keys = {key for label in labels for key in self._objects[label]}
        for item, content, attributes in (self._kept[key] for key in keys & self._kept.keys()):
            if content is not None and not _unchanged(item, content):
                _refill(item, content)
            if attributes is not None and not _unchanged(vars(item), list(attributes.items())):
                _refill(vars(item), attributes.items())
        for parameter, data in (self._weights[key] for key in keys & self._weights.keys()):
            parameter.data = data
        for label in labels:
            if self._variables[label].get() is not self._bindings[label]:
                self._variables[label].set(self._bindings[label])


def can_restore(value: object) -> bool:
    """Returns whether a change to the object itself can be undone. What it holds is asked in turn."""
    if isinstance(value, np.ndarray):
        return value.nbytes <= _LARGEST_COPY or not value.flags.writeable
    if is_instance(value, "torch", "Tensor"):
        return bool(value.nbytes <= _LARGEST_COPY)  # type: ignore[attr-defined]
    if isinstance(value, _NEVER_CHANGING) or is_steady(value) or is_stateless(value):
        return True
    return all(kind in _REFILLED or _keeps_all_in_its_dict(kind) for kind in type(value).__mro__)


def _keeps_all_in_its_dict(kind: type) -> bool:
    own = vars(kind)
    is_native = any(
        isinstance(member, WrapperDescriptorType | BuiltinFunctionType) for member in own.values()
    )
    return not is_native and not own.get("__slots__")


def _is_data(item: object) -> bool:
    return not isinstance(item, type | ModuleType | FunctionType | logging.Logger)


def _inventory(root: object) -> _Inventory:
    found: _Inventory = {}
    pending = [root]
    while pending:
        item = pending.pop()
        if type(item) in ATOMS or id(item) in found:
            continue
        found[id(item)] = item
        if _is_data(item) and not long_lists.unchanged(item):
            # An instance's dict may be made on demand, at another address in each process.
            own = getattr(item, "__dict__", None)
            pending += [child for child in gc.get_referents(item) if child is not own]
            pending += list(own.values()) if type(own) is dict else []
            pending += [item.bit_generator] if isinstance(item, np.random.Generator) else []
    return found


def _attributes(item: object) -> dict[str, Any] | None:
    own = getattr(item, "__dict__", None)
    return dict(own) if type(own) is dict and own is not item else None


def _contents(item: Any) -> Any:
    if isinstance(item, dict):
        return list(item.items())
    if isinstance(item, (*_SEQUENCES, set)):
        return list(item)
    if isinstance(item, io.StringIO | io.BytesIO) and not item.closed:
        return item.__getstate__()
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate()
    if isinstance(item, np.random.RandomState):
        return item.get_state(legacy=False)
    if isinstance(item, np.random.BitGenerator):
        return item.state
    if isinstance(item, np.ndarray) and item.flags.writeable:
        return item.view()
    if is_instance(item, "torch", "Generator"):
        return item.get_state()
    if is_instance(item, "torch", "Tensor") and not is_instance(item, "torch.nn", "Parameter"):
        return item.detach()
    return None


def _small_copy(content: Any) -> Any:
    if not hasattr(content, "nbytes"):
        return content
    if content.nbytes > _LARGEST_COPY:
        return None
    return content.copy() if isinstance(content, np.ndarray) else content.clone()


def _unchanged(item: Any, content: Any) -> bool:
    """Returns whether it can be left alone. Libraries' own containers may refuse to be refilled."""
    if isinstance(item, dict):
        return len(item) == len(content) and all(
            key == new_key and value is new for (key, value), (new_key, new) in zip(item.items(), content)
        )
    if isinstance(item, (*_SEQUENCES, set)):
        return len(item) == len(content) and all(old is new for old, new in zip(item, content))
    return False


def _refill(item: Any, content: Any) -> None:
    if isinstance(item, dict):
        item.clear()
        for key, value in content:
            item[key] = value
    elif isinstance(item, (*_SEQUENCES, set)):
        item.clear()
        item.update(content) if isinstance(item, set) else item.extend(content)
    elif isinstance(item, io.StringIO | io.BytesIO):
        item.__setstate__(content)  # type: ignore[union-attr]
    elif isinstance(item, random.Random):
        item.setstate(content)
    elif isinstance(item, np.random.BitGenerator):
        item.state = content
    elif isinstance(item, np.ndarray):
        item[...] = content
    elif is_instance(item, "torch", "Tensor"):
        item.detach().copy_(content)
    else:
        item.set_state(content)
