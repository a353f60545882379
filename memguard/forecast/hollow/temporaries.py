"""What torch's kernels allocate for themselves. Without it, eager attention comes out a sixth too low."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from memguard.forecast.hollow.cards import Card

BLAS = frozenset({"mm", "addmm", "bmm", "baddbmm", "addmm_"})
_KIB = 1024
_HOPPER = 9
_FLOAT32, _INDEX = 4, 8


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
temporaries = {True: _BOTH | _CUDA, False: _BOTH | _CPU}  # by whether the operator runs on the GPU

unchecked = {
    "convolution": {"cuDNN's workspace for convolutions is not counted, so the figure is unchecked.": 0.15},
    "mkldnn_rnn_layer": {"cuDNN runs a recurrent layer in its own way, so the figure is unchecked.": 0.5},
    "_grouped_mm": {"No mixture of experts has been compared with a card, so the figure is unchecked.": 0.15},
}
