"""Tell harmless objects from live ones, and read those that pickle would copy or refuse."""

from __future__ import annotations

import asyncio
import ctypes
import functools
import inspect
import io
import marshal
import mmap
import re
import socket
import sys
import threading
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePath
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash

from memguard.core.libraries import is_instance

ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_SLAB_BYTES = 8 * 2**20
_SLAB_ITEMS = 2000
_UNSHARED_MARSHAL = 2  # later versions tell equal strings apart by their reference counts
_STATELESS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Condition,
    asyncio.Lock,
    asyncio.Semaphore,
    asyncio.AbstractEventLoop,
)
_LIVE = (
    ("sqlite3", "Connection"),
    ("sqlite3", "Cursor"),
    ("_csv", "Writer"),
    ("http.client", "HTTPConnection"),
    ("subprocess", "Popen"),
    ("concurrent.futures._base", "Executor"),
    ("multiprocessing.pool", "Pool"),
    ("multiprocessing.managers", "BaseProxy"),
    ("multiprocessing.shared_memory", "SharedMemory"),
    ("multiprocess.managers", "BaseProxy"),
    ("tqdm.std", "tqdm"),
    ("ipywidgets", "Widget"),
)
# Their models and preprocessors answer from their input alone, also where a part of them cannot be read.
_STEADY_PACKAGES = frozenset(
    "transformers tokenizers sentence_transformers peft accelerate torch torchvision torchaudio timm "
    "sklearn onnxruntime sentencepiece tiktoken fasttext fasttext_pybind".split()
)
# Pickling these copies little, so the kernel can afford to do it.
_LIGHT_PACKAGES = (_STEADY_PACKAGES - {"fasttext", "fasttext_pybind"}) | frozenset(
    "numpy pandas scipy pyarrow datasets PIL regex pydantic pydantic_core".split()
)
# Written on every call, and no result depends on them. The class decides, never the name alone.
_BOOKKEEPING = {
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"): (
        "deprecation_warnings",
        "_in_target_context_manager",
        "cache",
    ),
    ("transformers.processing_utils", "ProcessorMixin"): ("_in_target_context_manager",),
    ("transformers.pipelines.base", "Pipeline"): ("call_count",),
}


def package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_steady(value: object) -> bool:
    return package_of(type(value)) in _STEADY_PACKAGES and not isinstance(value, Iterator)


def is_light(kind: type) -> bool:
    package = package_of(kind)
    return package in _LIGHT_PACKAGES or package in sys.stdlib_module_names or package.startswith("_cython_")


def is_stateless(value: object) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    is_stream = any(value is stream for stream in streams)
    return (
        is_stream
        or is_instance(value, "ipykernel.iostream", "OutStream")
        or issubclass(type(value), _STATELESS)
    )


def is_immutable(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(is_immutable, value))
    return type(value) in ATOMS or isinstance(value, np.generic | re.Pattern)


def is_handle(value: object) -> bool:
    """Tell whether a value is something live, whose buffers, offset or threads a second process cannot share."""
    if isinstance(value, io.IOBase):
        return not isinstance(value, io.StringIO | io.BytesIO) and not value.closed
    return isinstance(value, socket.socket) or any(is_instance(value, *kind) for kind in _LIVE)


def is_shared_memory(value: Any) -> bool:
    """Tell whether a write to the value in a fork would reach the kernel, or a file."""
    if isinstance(value, ctypes.Array | ctypes.Structure | ctypes._SimpleCData):
        return not value._b_needsfree_
    if not isinstance(value, np.ndarray) or not value.flags.writeable:
        return False
    while isinstance(value, np.ndarray | memoryview):
        if getattr(value, "mode", None) == "c":
            return False
        value = value.obj if isinstance(value, memoryview) else value.base
    return isinstance(value, mmap.mmap) or (value is not None and is_shared_memory(value))


def bookkeeping_of(value: object) -> set[str]:
    if package_of(type(value)) == "pandas":
        return {"_cache", "_item_cache"}
    return {name for kind, names in _BOOKKEEPING.items() if is_instance(value, *kind) for name in names}


def flat_digest(atoms: Iterable[object]) -> tuple[str, int]:
    """Return the digest and size of many plain values. Pickle would leave a UTF-8 copy in each string."""
    hasher, size, remaining = xxhash.xxh3_128(), 0, iter(atoms)
    while slab := list(islice(remaining, _SLAB_ITEMS)):
        hasher.update(packed := marshal.dumps(slab, _UNSHARED_MARSHAL))
        size += len(packed)
    return hasher.hexdigest(), size


def array_digest(array: Any) -> str:
    """Read a NumPy array or a torch tensor a slab at a time, so that it is never copied whole."""
    hasher = xxhash.xxh3_128(f"{array.dtype}{tuple(array.shape)}".encode())
    for slab in _slabs(array):
        if isinstance(slab, np.ndarray):
            hasher.update(np.ascontiguousarray(slab).reshape(-1).view(np.uint8).data)
        else:
            flat = slab.detach().cpu().contiguous().reshape(-1)
            hasher.update(flat.view(sys.modules["torch"].uint8).numpy().data)
    return hasher.hexdigest()


def _slabs(array: Any) -> Iterator[Any]:
    if array.nbytes <= _SLAB_BYTES or not array.ndim:
        yield array
    elif len(array) == 1:
        yield from _slabs(array[0])
    else:
        step = max(len(array) * _SLAB_BYTES // array.nbytes, 1)
        for start in range(0, len(array), step):
            yield from _slabs(array[start : start + step])


def tokenizer_rules(backend: Any, *, whole: bool, with_padding: bool) -> object:
    """Describe what a Rust tokenizer does. Each call through transformers resets its padding and truncation."""
    stages = (backend.normalizer, backend.pre_tokenizer, backend.post_processor, backend.decoder)
    rules = [*map(repr, stages), repr(sorted(backend.get_added_tokens_decoder().items()))]
    if whole:
        text: str = backend.to_str()
        rules.append(text[max(text.find('"added_tokens"'), 0) :])
    return (rules, (backend.padding, backend.truncation) if with_padding else None)


def is_changeable(value: Any) -> bool:
    """Tell whether a value could hold the user's state. Code, and a library's model or preprocessor, count as fixed."""
    if type(value) in (tuple, frozenset):
        return any(map(is_changeable, value))
    if isinstance(value, MethodType):
        return is_changeable(value.__self__)
    if isinstance(value, functools.partial):
        return any(map(is_changeable, (value.func, *value.args, *value.keywords.values())))
    is_fixed = isinstance(value, type | ModuleType | PurePath | property) or inspect.isroutine(value)
    return not (is_fixed or is_immutable(value) or is_steady(value) or type(value) is object)
