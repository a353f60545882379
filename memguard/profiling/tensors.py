"""Count the bytes in live torch tensors, as an estimate of what a GPU would have to hold."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorCounter(TorchDispatchMode):
    """While entered, `peak` is the most that new tensors have held at once."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, int] = {}
        self._bytes = 0
        self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = {id(storage) for storage in _storages((args, kwargs))}  # a view of a weight is no new memory
        for storage in _storages(result):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._release, id(storage))
        self.peak = max(self.peak, self._bytes)
        return result

    def _release(self, identity: int) -> None:
        self._bytes -= self._live.pop(identity)


def _storages(values: Any) -> list[Any]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
