"""Describe an object by all that a result could depend on, without copying it."""

from __future__ import annotations

import collections
import contextvars
import copyreg
import ctypes
import enum
import functools
import gc
import io
import logging
import struct
import threading
import weakref
from collections.abc import ItemsView, Iterator, KeysView, ValuesView
from contextlib import suppress
from dataclasses import dataclass
from types import GeneratorType, MappingProxyType, MemberDescriptorType
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Dataset

from memguard.core.arrow import identity, internals
from memguard.core.libraries import is_instance, is_library
from memguard.core.objects import models, values
from memguard.core.process.reasons import Why
from memguard.mapping.function import clients, code, snapshot, tokenizer_settings
from memguard.mapping.function.variables import Captured, Look, Variable

# Large copies of what a Rust tokenizer's backend holds.
_TOKEN_TABLES = ("_vocab", "_merges", "_added_tokens_decoder", "_added_tokens_encoder", "tokens_trie")
_HASH_BYTES = 32
_TREE_COUNTERS = range(7, 11)  # in a search tree's state: statistics of its queries
_DIFFER_BY_VALUE = (np.ndarray, io.IOBase, Iterator, ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_PICKLING = ("__getstate__", "__reduce__", "__reduce_ex__")
_LINK = "_lru_list_elem"


class Walk(Protocol):
    """This is what describing a value needs of the walk that met it."""

    look: Look
    found: Captured
    name: str
    size: int
    touched: int
    is_inside_a_model: bool

    def add(self, variable: Variable) -> str: ...

    def digest(self, value: object) -> str: ...

    def opaque(self, value: object, why: object) -> str: ...


@dataclass(frozen=True)
class _Way:
    """This says how the objects of one type are read."""

    by_attributes: bool  # the user's own way to pickle it may leave out the very thing that changes
    is_light: bool
    left_out: frozenset[str]  # bookkeeping, and a library's cached properties, which follow from the rest


class Objects:
    """Describes data. Each description is plain values, or other objects, which the walk then digests in turn."""

    def __init__(self, walk: Walk) -> None:
        self._walk, self._look, self._found = walk, walk.look, walk.found
        self._ordinary: set[type] = set()
        self._ways: dict[type, _Way] = {}

    def describe(self, value: Any) -> object:
        walk, found = self._walk, self._found
        if not walk.is_inside_a_model and not snapshot.can_restore(value):
            found.irreversible.append(walk.name)
        if type(value) in self._ordinary:
            return self._instance(value)
        if values.is_stateless(value):
            return "stateless"
        if (live := values.is_handle(value)) or values.is_shared_memory(value):
            found.doubt(Why.HANDLE if live else Why.SHARED, walk.name)
            found.opaque.append(walk.name)
            return type(value).__qualname__
        if described := self._wrapper(value) or self._data(value) or self._client(value):
            return described
        # A model has thousands of objects of a few types, so each type is sorted only once.
        if not isinstance(value, _DIFFER_BY_VALUE) and not clients.may_be_client(type(value)):
            self._ordinary.add(type(value))
        return self._instance(value)

    def _wrapper(self, value: Any) -> object:
        if isinstance(value, functools._lru_cache_wrapper) and not is_library(value.__module__):
            return ("wraps", value.__wrapped__, entries_of(value), _own_attributes(value))
        if isinstance(value, functools._lru_cache_wrapper | staticmethod | classmethod):
            return ("wraps", value.__wrapped__)
        if isinstance(value, property):
            return ("property", value.fget, value.fset)
        if isinstance(value, functools.cached_property):
            self._found.can_keep = True
            return ("property", value.func)
        if isinstance(value, enum.Enum):
            return (type(value), value.name, value.value, _own_attributes(value))
        if isinstance(value, MappingProxyType):
            return ("proxy", dict(value))
        if isinstance(value, KeysView | ValuesView | ItemsView) and type(value).__module__ == "builtins":
            return ("view", list(value))
        if isinstance(value, weakref.ref):
            return ("weak", value())
        if isinstance(value, threading.local):
            self._found.can_keep = True
            return (type(value), vars(value))
        if isinstance(value, contextvars.ContextVar):
            return ("context", value.name, value.get(None))
        if isinstance(value, logging.Logger):
            # What a worker logs is sent on by name, which only a registered logger has.
            if value is not logging.root and logging.root.manager.loggerDict.get(value.name) is not value:
                self._found.doubt(Why.UNSEEN, self._walk.name)
            return ("logger", value.name)
        if is_instance(value, "_hashlib", "HASH") or type(value).__module__ in ("_blake2", "_sha3"):
            return (
                value.name,
                value.digest(_HASH_BYTES) if value.name.startswith("shake") else value.digest(),
            )
        if type(value).__module__ == "_json":  # a decoder's scanner, whose settings its decoder holds too
            return type(value)
        if isinstance(value, np.ufunc) and value.__name__.endswith("(vectorized)"):
            return ("vectorized", [item for item in gc.get_referents(value) if callable(item)])
        if isinstance(value, struct.Struct):
            return ("struct", value.format)
        if isinstance(value, GeneratorType):
            # Its place in an inner loop lives on the frame's stack, where only the collector sees it.
            inner = [item for item in gc.get_referents(value) if isinstance(item, Iterator)]
            frame = value.gi_frame
            return (value.gi_code, frame and (frame.f_lasti, dict(frame.f_locals)), inner)
        return None

    def _data(self, value: Any) -> object:
        walk, look = self._walk, self._look
        if isinstance(value, Dataset):
            walk.size += 0 if value.cache_files else value.data.nbytes
            rows = (
                identity.rows_of(value, look.portable) if look.thorough else internals.fingerprint_of(value)
            )
            return (
                "dataset",
                rows,
                value.format,
                _own_attributes(value),
                look.thorough and list(map(value.get_index, value.list_indexes())),
            )
        if isinstance(value, np.memmap) and value.mode == "r" and value.filename and not look.thorough:
            return ("read-only", value.shape)
        if type(value) in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            walk.size += value.nbytes
            walk.touched += value.nbytes if value.flags.writeable else 0  # a write in a fork would copy it
            return values.array_digest(value)
        if isinstance(value, pa.Buffer):
            walk.size += value.size
            return xxhash.xxh3_128_hexdigest(value)
        if is_instance(value, "torch", "Tensor"):
            if value.is_quantized or hasattr(value, "__tensor_flatten__"):
                self._found.float_types.add("quantised")
            if hasattr(value, "__tensor_flatten__"):  # such as torchao's weights, which only wrap others
                names, settings = value.__tensor_flatten__()
                return (type(value), [getattr(value, name) for name in names], repr(settings))
            if value.is_quantized:
                return (value.int_repr(), value.dequantize().sum().item())
            return self._instance(value) if value.is_sparse else self._tensor(value)
        if is_instance(value, "torch", "ScriptObject") and "PackedParams" in str(value._type()):
            return value.__getstate__()  # the weights of torch's own quantised layers
        if any(is_instance(value, "sklearn.neighbors", name) for name in ("KDTree", "BallTree")):
            state = value.__getstate__()
            return (type(value), state[: _TREE_COUNTERS.start], state[_TREE_COUNTERS.stop :])
        if is_instance(value, "torch", "Generator"):
            return ("generator", value.get_state() if value.device.type == "cpu" else value.initial_seed())
        if is_instance(value, "transformers.tokenization_utils_base", "PreTrainedTokenizerBase"):
            attributes = self._attributes(value, vars(value))
            backend = attributes.pop("_tokenizer", None)
            if backend is not None:
                tokenizer_settings.note(value)
                copies = _TOKEN_TABLES if look.thorough else (*_TOKEN_TABLES, "init_kwargs")
                attributes = {name: item for name, item in attributes.items() if name not in copies}
            is_used_directly = any(
                name in self._found.attributes for name in ("backend_tokenizer", "_tokenizer")
            )
            rules = backend and values.tokenizer_rules(
                backend, whole=look.thorough, with_padding=is_used_directly
            )
            return (type(value), attributes, rules)
        return None

    def _tensor(self, tensor: Any) -> object:
        found, look = self._found, self._look
        self._walk.size += tensor.nbytes
        found.weights += tensor.nbytes
        if tensor.is_floating_point():
            found.float_types.add(str(tensor.dtype).removeprefix("torch."))
        on_device = tensor.is_cuda or tensor.device.type not in ("cpu", "meta")
        found.on_gpu |= on_device
        is_weight = is_instance(tensor, "torch.nn", "Parameter")
        if is_weight and not tensor.is_floating_point():
            found.float_types.add("quantised")
        if look.past_models is not None:
            return models.outline(tensor)
        if not on_device and not is_weight and tensor.is_shared():
            found.doubt(Why.SHARED, self._walk.name)
        gradient = tensor.grad if tensor.is_leaf else None
        version = 0 if tensor.is_inference() else tensor._version
        if tensor.is_meta or (on_device and (not look.read_gpu or (is_weight and not look.thorough))):
            return ("tensor", tuple(tensor.shape), version, gradient)
        attached = (_own_attributes(tensor), tensor._backward_hooks and list(tensor._backward_hooks.values()))
        return (values.array_digest(tensor), tensor.requires_grad, gradient, attached)

    def _client(self, value: object) -> object:
        if not clients.is_client(value):
            return None
        self._found.doubt(Why.SERVICE, self._walk.name)
        return (type(value), self._look.thorough and clients.settings_of(value), clients.state_of(value))

    def _instance(self, value: Any) -> object:
        kind, way = type(value), self._way(value)
        if way.by_attributes:
            return (
                kind,
                self._attributes(value, getattr(value, "__dict__", {})),
                _slots(value),
                _items(value),
            )
        reducer = copyreg.dispatch_table.get(kind)
        if self._look.cautious and not way.is_light:
            self._found.deferred += (self._walk.name,)
            return "deferred"
        try:
            reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        except Exception as error:
            # Its attributes still show changes, but not all that a result may depend on.
            attributes = self._attributes(value, getattr(value, "__dict__", {}))
            return (kind, self._walk.opaque(value, error), attributes)
        if isinstance(reduced, str):
            return (kind, reduced, code.edition_of(getattr(value, "__module__", None) or ""))
        maker, arguments, state, items, pairs = (*reduced, None, None, None)[:5]
        if type(state) is dict or state is None:
            state = self._attributes(value, state or {})
        return (kind, maker, arguments, state, _list(items), _list(pairs))

    def _way(self, value: object) -> _Way:
        if (kind := type(value)) not in self._ways:
            authors = [base for base in kind.__mro__[:-1] if any(name in vars(base) for name in _PICKLING)]
            members = (member for base in kind.__mro__ for member in vars(base).items())
            cached = {
                name
                for name, member in members
                if isinstance(member, functools.cached_property) and is_library(member.func.__module__)
            }
            self._ways[kind] = _Way(
                any(not is_library(base.__module__) for base in authors),
                all(map(values.is_light, [*authors, kind] if kind in copyreg.dispatch_table else authors)),
                frozenset(values.bookkeeping_of(value) | cached),
            )
        return self._ways[kind]

    def _attributes(self, value: object, attributes: dict[Any, Any]) -> dict[Any, Any]:
        left_out = self._way(value).left_out
        if self._look.past_models is not None and is_instance(value, "torch.nn", "Module"):
            left_out |= {"training"}
        return {name: item for name, item in attributes.items() if name not in left_out}


def _own_attributes(value: object) -> dict[str, object]:
    """Returns those that the user may have set on a library's object, whose own are private."""
    return {name: item for name, item in vars(value).items() if not name.startswith("_")}


def _list(items: Any) -> list[Any] | None:
    return None if items is None else list(items)


def _slots(value: object) -> dict[str, object]:
    found = {}
    for base in type(value).__mro__:
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType):
                with suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def _items(value: object) -> object:
    """Returns what a built-in base class holds."""
    bases: tuple[Any, ...] = (dict, list, tuple, set, frozenset, str, bytes, int, float)
    for base in bases:
        if isinstance(value, base):
            return dict(value.items()) if isinstance(value, dict) else base(value)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    return list(value) if isinstance(value, collections.deque) else None


def entries_of(wrapper: Any) -> list[tuple[object, object]]:
    """Returns the keys and results in a `functools.cache`, which shows them only to the cycle collector.

    They are state, since the same call may not make the same entry again.
    """
    info, held = wrapper.cache_info(), gc.get_referents(wrapper)
    if not info.currsize:
        return []
    if info.maxsize is None:
        entries = list(
            next(item for item in held if type(item) is dict and item is not vars(wrapper)).items()
        )
    else:  # each link gives its key, its result and its type
        links = [at for at, item in enumerate(held) if type(item) is type and item.__name__ == _LINK]
        entries = [(held[at - 2], held[at - 1]) for at in links[: info.currsize]]
    if len(entries) != info.currsize:
        raise TypeError("this Python lays an lru_cache out otherwise")
    return entries
