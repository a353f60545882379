"""Carry a function's changes to the notebook's objects from a fork back into the same objects.

A fork shares addresses with its parent, so each object that existed before is named by its id,
and is refilled in place. Every other name for it in the notebook then sees the change too.
"""

from __future__ import annotations

import collections
import gc
import io
import logging
import pickle
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, BinaryIO

import numpy as np

from memguard.libraries import is_instance
from memguard.usercode import long_lists
from memguard.usercode.values import ATOMS, keeping_handlers
from memguard.usercode.variables import MISSING, Variable

_SEQUENCES = (list, collections.deque, bytearray)
_LARGEST_COPY = 16 * 2**20
_Inventory = dict[int, Any]
_State = tuple[list[tuple[Any, Any, dict[str, Any] | None]], dict[str, Any]]


class StateTracker:
    """Made before the function runs: in the fork to `pack`, and in the kernel to `apply`."""

    def __init__(self, variables: dict[str, Variable]) -> None:
        self._variables = variables
        self._objects = {
            label: {} if variable.is_generator else _inventory(variable.get())
            for label, variable in variables.items()
        }
        self._known: _Inventory = {id(MISSING): MISSING}
        for objects in self._objects.values():
            self._known.update(objects)

    def pack(self, labels: Iterable[str], path: Path) -> None:
        with path.open("wb") as file:
            _Packer(file, self._known).dump(
                self._read([label for label in labels if label in self._variables])
            )

    def apply(self, path: Path) -> None:
        with path.open("rb") as file:
            self.restore(_Unpacker(file, self._known).load())

    def snapshot(self) -> Callable[[Iterable[str]], None]:
        """Gives a function that undoes probes made in the kernel itself, by label. Large arrays are not copied."""
        contents, bindings = self._read(list(self._variables))
        kept = {id(item): (item, _small_copy(content), attributes) for item, content, attributes in contents}
        # Moving a model rebinds its buffers, but swaps the data inside its parameters.
        weights = {
            key: item.data for key, item in self._known.items() if is_instance(item, "torch.nn", "Parameter")
        }

        def undo(labels: Iterable[str]) -> None:
            chosen = {label: bindings[label] for label in labels if label in bindings}
            keys = {key for label in chosen for key in self._objects[label]}
            self.restore(([kept[key] for key in keys if key in kept], chosen))
            for key in keys & weights.keys():
                self._known[key].data = weights[key]

        return undo

    def _read(self, labels: list[str]) -> _State:
        objects = {key: item for label in labels for key, item in self._objects[label].items()}
        contents = [(item, _contents(item), _attributes(item)) for item in objects.values() if _is_data(item)]
        return contents, {label: self._variables[label].get() for label in labels}

    def restore(self, state: _State) -> None:
        contents, bindings = state
        for item, content, attributes in contents:
            if content is not None and not _unchanged(item, content):
                _refill(item, content)
            if attributes is not None and not _unchanged(vars(item), list(attributes.items())):
                _refill(vars(item), attributes.items())
        for label, value in bindings.items():
            if self._variables[label].get() is not value:
                self._variables[label].set(value)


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
        if isinstance(item, logging.Logger):  # through its manager it reaches every other
            pending += keeping_handlers(item)
        elif _is_data(item) and not long_lists.unchanged(item):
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
    """Libraries' own containers may refuse to be refilled, so only what differs is touched."""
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


class _Packer(pickle.Pickler):
    def __init__(self, file: BinaryIO, known: _Inventory) -> None:
        super().__init__(file, protocol=5)  # which writes an array without copying it
        self._known = known

    def persistent_id(self, item: object) -> int | None:
        return id(item) if id(item) in self._known else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: BinaryIO, known: _Inventory) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, address: int) -> Any:
        return self._known[address]
