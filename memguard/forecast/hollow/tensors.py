"""A hollow tensor is a plain CPU tensor over one empty mapping, whose shape comes from torch's meta kernels.

Fake CUDA tensors abort a CPU build at the first backward pass, and the meta device has no autocast and no `item()`.
A tensor is "on the GPU" if its storage is counted in the GPU's log.
"""

from __future__ import annotations

import mmap
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from memguard.forecast.hollow.trace import Kind, Log, Untraceable

_MOST_REAL_INDICES, _MOST_REAL_VALUES = 2**22, 2**8  # elements
_INDEX_TYPES = (torch.int64, torch.int32, torch.bool)


class Block:
    """A block hangs on a storage, and so ends with it."""

    __slots__ = ("is_hollow", "log", "number")

    def __init__(self, log: Log, number: int, is_hollow: bool) -> None:
        self.log, self.number, self.is_hollow = log, number, is_hollow

    def __del__(self) -> None:
        self.log.free(self.number)


def block_of(tensor: Any) -> Block | None:
    try:
        return getattr(tensor.untyped_storage(), "block", None)
    except RuntimeError:  # a sparse tensor has no storage
        return None


def is_hollow(tensor: Any) -> bool:
    return (block := block_of(tensor)) is not None and block.is_hollow


def is_a_weight(tensor: Any) -> bool:
    if (block := block_of(tensor)) is None or block.number < 0:
        return isinstance(tensor, torch.nn.Parameter)
    return block.log.kinds[block.number] == Kind.WEIGHTS


def is_small(elements: int, dtype: Any) -> bool:
    return elements <= (_MOST_REAL_INDICES if dtype in _INDEX_TYPES else _MOST_REAL_VALUES)


class Shape(NamedTuple):
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: Any
    nbytes: int
    is_small: bool

    @classmethod
    def of(cls, tensor: Any) -> Shape:
        small = is_small(tensor.numel(), tensor.dtype)
        return cls(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.untyped_storage().nbytes(), small
        )


def empty_mapping() -> Any:
    """It is read-only, so it costs nothing, and a stray write ends this process instead of filling the RAM."""
    for bits in (44, 40, 37):
        with suppress(OSError, AttributeError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mapping = mmap.mmap(-1, 2**bits, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
            return torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
    raise Untraceable("needs a large empty mapping of memory, which this system does not give")
