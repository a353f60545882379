"""Descriptions of the objects that pickle would copy whole, describe unstably or refuse."""

from __future__ import annotations

import asyncio
import io
import logging
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from memguard.libraries import is_instance

_SLAB_BYTES = 8 * 2**20
_STATELESS = (
    type(threading.Lock()),
    type(threading.RLock()),
    threading.Semaphore,
    threading.Condition,
    threading.local,
    asyncio.Lock,
    asyncio.Semaphore,
    asyncio.AbstractEventLoop,
    logging.Logger,
)
# Libraries write these on every call; no result depends on them.
_BOOKKEEPING = ("deprecation_warnings", "call_count", "_in_target_context_manager", "__weakref__")


def is_stateless(value: object) -> bool:
    streams = (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)
    is_stream = any(value is stream for stream in streams) or is_instance(
        value, "ipykernel.iostream", "OutStream"
    )
    return is_stream or issubclass(type(value), _STATELESS)


def is_handle(value: object) -> bool:
    """Something live, whose buffers, offset or threads a second process cannot share."""
    if isinstance(value, io.IOBase):
        return not isinstance(value, io.StringIO | io.BytesIO) and not value.closed
    live = [
        ("sqlite3", "Connection"),
        ("sqlite3", "Cursor"),
        ("_csv", "Writer"),
        ("subprocess", "Popen"),
        ("concurrent.futures._base", "Executor"),
        ("multiprocessing.pool", "Pool"),
        ("tqdm.std", "tqdm"),
        ("ipywidgets", "Widget"),
    ]
    return isinstance(value, socket.socket) or any(is_instance(value, *kind) for kind in live)


def is_cache_name(name: str) -> bool:
    words = name.lower().replace("_", " ").split()
    return "cache" in name.lower() or any(word in ("memo", "memos", "memoized") for word in words)


def library_attributes(attributes: dict[Any, Any]) -> dict[Any, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if name not in _BOOKKEEPING and not (is_cache_name(str(name)) and hasattr(value, "clear"))
    }


def array_digest(array: Any) -> str:
    """Of a NumPy array or a torch tensor, a slab at a time so that it is never copied whole."""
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


def tokenizer_rules(backend: Any) -> str:
    """A Rust tokenizer's JSON, less the padding and truncation at its head, which each call resets."""
    text: str = backend.to_str()
    return text[max(text.find('"added_tokens"'), 0) :]
