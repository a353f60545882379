"""Know what each of torch's operators does to memory: what it returns, and what it allocates for itself."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from memguard.forecast.hollow.cards import Card
from memguard.forecast.hollow.tensors import Shape, is_hollow

META = torch.device("meta")
SHAPED_BY_VALUES = frozenset(
    "nonzero masked_select index _unique _unique2 unique_dim unique_consecutive bincount repeat_interleave".split()
)
BLAS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addmm_"})
_KIB = 1024
_HOPPER = 9
_FLOAT32, _INDEX = 4, 8


class Role(enum.Enum):
    VIEWS = enum.auto()
    WRITES = enum.auto()
    READS = enum.auto()  # it returns a Python number
    MAKES = enum.auto()


def role_of(op: Any, name: str) -> Role:
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or name in ("_unsafe_view", "set_")
    makes_nothing = op.namespace in ("profiler", "prim") or name.startswith(
        ("_has_compatible", "is_same_size")
    )
    if is_view or makes_nothing:
        return Role.VIEWS
    if name in ("_local_scalar_dense", "equal", "allclose"):
        return Role.READS
    return Role.WRITES if all(result.alias_info for result in op._schema.returns) else Role.MAKES


def signature(values: Any, tensors: list[Any]) -> tuple[Any, ...]:
    """Returns all that decides an operator's output shapes, and collects the tensors among its arguments."""
    key: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
            key.append((value.shape, value.stride() if value.layout is torch.strided else None, value.dtype))
        elif isinstance(value, list | tuple):
            key.append(signature(value, tensors))
        else:
            key.append((type(value), value))
    return tuple(key)


def on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
    return META if isinstance(value, torch.device) else value


def result_shapes(op: Any, args: Any, kwargs: Any) -> Any:
    """Returns the result of the operator's meta kernel, with a `Shape` in place of each tensor."""
    keywords = tree_map(on_meta, kwargs)
    if any(each.name == "device" and each.kwarg_only for each in op._schema.arguments):
        keywords["device"] = META
    result = op(*tree_map(on_meta, args), **keywords)
    return tree_map(lambda each: Shape.of(each) if isinstance(each, torch.Tensor) else each, result)


def all_selected(value: Any) -> Any:
    """An unknown mask may select everything."""
    is_mask = isinstance(value, torch.Tensor) and value.dtype is torch.bool and is_hollow(value)
    return torch.ones(value.shape, dtype=torch.bool) if is_mask else value


def selection(name: str, tensor: Any, chosen: Any) -> Any:
    """Returns the result of indexing by masks, on the meta device."""
    if name == "masked_select":
        repeats = math.prod(torch.broadcast_shapes(tensor.shape, chosen.shape)) // chosen.numel()
        count = int(chosen.sum()) * repeats
        return torch.empty(count, dtype=tensor.dtype, device=META)
    indices = []
    for index in chosen:
        if index is not None and index.dtype is torch.bool:
            indices += [torch.empty(int(index.sum()), dtype=torch.long, device=META)] * index.ndim
        else:
            indices.append(on_meta(index))
    return torch.ops.aten.index.Tensor(on_meta(tensor), indices)


def workspace(card: Card) -> int:
    """Returns the size that torch gives cuBLAS by default."""
    return 32 * _KIB * _KIB if card.capability[0] >= _HOPPER else (2 * 4096 + 8 * 16) * _KIB


def _attention_backward(args: Any, _result: Any) -> Sequence[int]:
    """The query's gradient is summed in float32, and grouped keys and values get a gradient for each head."""
    query, key = args[1:3]
    if query.element_size() == _FLOAT32:
        return ()
    groups = query.shape[1] // key.shape[1]
    return (query.numel() * _FLOAT32, *([key.nbytes * groups] * 2 if groups > 1 else []))


# Without these temporaries, eager attention comes out a sixth too low.
_Sizes = Callable[[Any, Any], Sequence[int]]  # from an operator's arguments and its result
_BOTH: dict[str, _Sizes] = {
    "_safe_softmax": lambda _, result: (result.numel(), result.nbytes),  # it finds and clears the masked rows
}
_CUDA: dict[str, _Sizes] = {
    "_softmax_backward_data": lambda args, _: (args[0].nbytes,),
    "_scaled_dot_product_flash_attention_backward": _attention_backward,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "sort": lambda args, _: (args[0].nbytes, args[0].numel() * _INDEX),
}
_CPU: dict[str, _Sizes] = {
    # oneDNN copies a convolution's tensors into a layout of its own.
    "convolution": lambda args, result: (args[0].nbytes, args[1].nbytes, result.nbytes),
    "convolution_backward": lambda args, _: (args[0].nbytes, args[1].nbytes, args[2].nbytes),
}
GPU_TEMPORARIES, CPU_TEMPORARIES = _BOTH | _CUDA, _BOTH | _CPU

UNCHECKED = {
    "convolution": {"cuDNN's workspace for convolutions is not counted, so the figure is unchecked.": 0.15},
    "mkldnn_rnn_layer": {"cuDNN runs a recurrent layer in its own way, so the figure is unchecked.": 0.5},
    "_grouped_mm": {"No mixture of experts has been compared with a card, so the figure is unchecked.": 0.15},
}
