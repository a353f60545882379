"""Make torch choose the operators that it would on a card.

They are registered with the dispatcher, so that they also hold inside other operators and in checkpointing's
recomputation.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from memguard.forecast.hollow.mode import HollowMode

aten = torch.ops.aten

# What CUDA's autocast runs in float32 and the CPU's does not, from ATen/autocast_mode.h.
_IN_FLOAT32 = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm group_norm cosine_similarity nll_loss nll_loss2d dist pdist renorm
    logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d
    upsample_trilinear3d upsample_bicubic2d
""".split()
_INTO_FLOAT32 = "softmax.int log_softmax.int cumprod cumsum linalg_vector_norm sum sum.dim_IntList".split()
_LEFT_AS_THEY_ARE = "cross_entropy_loss reflection_pad1d reflection_pad2d avg_pool3d max_pool3d".split()
_HALF = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_MASK_ALIGNMENT = 8  # elements
_ALIGNMENT = 16  # bytes of one head, for the fused kernels

_libraries: list[Any] = []  # a registration lasts as long as its library


def follow_the_card(mode: HollowMode) -> None:
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    on_gpu: dict[str, Callable[..., Any]] = {
        "dropout": _dropout,
        "scaled_dot_product_attention": partial(_attention, mode),
        "softmax.int": partial(_softmax, aten._softmax),
        "log_softmax.int": partial(_softmax, aten._log_softmax),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch says that a kernel has been replaced
        for name, kernel in on_gpu.items():
            for key in ("AutogradCPU", "CPU"):
                library.impl(name, partial(_by_device, mode, _operator(name), kernel), key)
        for name in _IN_FLOAT32:
            library.impl(name, partial(_in_float32, _operator(name)), "AutocastCPU")
        for name in _INTO_FLOAT32:
            library.impl(name, partial(_into_float32, _operator(name)), "AutocastCPU")
        for name in _LEFT_AS_THEY_ARE:
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _by_device(mode: HollowMode, op: Any, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if mode.is_on_gpu(args[0]):
        return kernel(*args, **kwargs)
    return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def _without_autocast() -> Any:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU))


def _is_half(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in _HALF


def _in_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    with _without_autocast():
        return op(*(each.float() if _is_half(each) else each for each in args), **kwargs)


def _into_float32(op: Any, *args: Any, **kwargs: Any) -> Any:
    has_dtype = kwargs.get("dtype") is not None or any(isinstance(each, torch.dtype) for each in args)
    if _is_half(args[0]) and not has_dtype:
        kwargs["dtype"] = torch.float32
    with _without_autocast():
        return op(*args, **kwargs)


def _dropout(tensor: Any, probability: float, train: bool) -> Any:
    """CUDA keeps a byte for each element, where the CPU keeps a float."""
    return aten.native_dropout(tensor, probability, True)[0] if train and probability > 0 else tensor


def _softmax(op: Any, tensor: Any, dim: int, dtype: Any = None) -> Any:
    if tensor.dtype is torch.float16 and dtype is torch.float32:
        return op(tensor, dim, True)  # CUDA widens it inside the kernel
    return op(tensor.to(dtype or tensor.dtype), dim, False)


def _attention_kernel(query: Any, key: Any, mask: Any, is_causal: bool, is_ampere: bool) -> str:
    allowed, width = torch.backends.cuda, query.shape[-1]
    if query.ndim != 4 or query.dtype is torch.float64:
        return "math"
    is_square = not is_causal or query.shape[2] == key.shape[2]
    suits_flash = is_ampere and _is_half(query) and mask is None and width <= _WIDEST_FLASH_HEAD and is_square
    if suits_flash and allowed.flash_sdp_enabled():
        return "flash"
    is_aligned = width * query.element_size() % _ALIGNMENT == 0
    suits_efficient = (
        is_aligned and query.shape[1] == key.shape[1] and (is_ampere or query.dtype != torch.bfloat16)
    )
    if (suits_efficient and allowed.mem_efficient_sdp_enabled()) or not allowed.math_sdp_enabled():
        return "efficient"
    return "math"


def _attention(
    mode: HollowMode,
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The fused kernels never hold the matrix of scores. The math path holds it several times, in float32."""
    assert mode.card is not None
    older, newer = (_attention_kernel(query, key, mask, is_causal, is_ampere) for is_ampere in (False, True))
    mode.trace.facts.depends_on_architecture |= (older == "math") != (newer == "math")
    kernel = newer if mode.card.is_ampere_or_later else older
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, is_causal, scale=scale)[0]
    if mask is not None and mask.dtype is torch.bool:
        mask = torch.where(mask, torch.zeros((), dtype=query.dtype), float("-inf"))
    if kernel == "math":
        if newer != "math":
            note = f"On the {mode.card.name} no fused kernel takes this attention, so it holds every score."
            mode.trace.notes[note] = 0
        math = aten._scaled_dot_product_attention_math
        return math(query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=enable_gqa)[0]
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    if mask is not None:
        if excess := -mask.shape[-1] % _MASK_ALIGNMENT:
            mask = torch.nn.functional.pad(mask, (0, excess))[..., :-excess]
        mask = mask.expand(*query.shape[:3], key.shape[2])
    saves = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    efficient = aten._scaled_dot_product_efficient_attention
    return efficient(query, key, value, mask, saves, dropout, is_causal, scale=scale)[0]
