"""Follow `from_pretrained` from a config alone, with the allocations that loading the weights would make."""

from __future__ import annotations

import copy
import importlib
import re
from contextlib import suppress
from typing import Any

import torch

from memguard.forecast.hollow import cuda
from memguard.forecast.hollow.patches import returning, when_imported, wrap
from memguard.forecast.hollow.recorder import Recorder
from memguard.forecast.hollow.trace import LOADING, Kind, Untraceable
from memguard.models.traced import quantized

_HUB_ARGUMENTS = "cache_dir token revision subfolder".split()
_LOADER_ARGUMENTS = """
    force_download local_files_only proxies use_auth_token resume_download ignore_mismatched_sizes use_safetensors
    weights_only disable_mmap state_dict tqdm_class max_memory offload_folder offload_buffers offload_state_dict variant
    adapter_name trust_remote_code low_cpu_mem_usage key_mapping use_kernels kernel_config allow_all_kernels from_tf
    from_flax mirror code_revision _fast_init _from_pipeline _from_auto _commit_hash
""".split()
_UNFOLLOWED_ARGUMENTS = ("gguf_file", "tp_plan", "distributed_config")
_WARM_UP_MARGIN = 1.2 * 2**30  # which transformers leaves free when it reserves room for the weights
_FLASH = "FlashAttention-2 was traced as torch's own fused attention, so the figure is unchecked."
_SPILLS = 'With device_map="auto", weights that do not fit would stay in RAM, where they run slowly and cannot be trained.'


def load_without_weights(recorder: Recorder) -> None:
    def patch_models(module: Any) -> None:
        module.PreTrainedModel.from_pretrained = classmethod(
            lambda kind, *args, **kwargs: _from_pretrained(recorder, kind, *args, **kwargs)
        )

        # On finding itself on a GPU, a model of an earlier cell would fetch CUDA kernels from the Hub.
        module.PreTrainedModel.use_kernels = property(returning(False), returning(None))

        @wrap(module.PreTrainedModel, "_init_weights")
        def _(original: Any, model: Any, layer: Any) -> None:
            """Only a buffer's first values can matter."""
            if next(layer.buffers(recurse=False), None) is not None:
                original(model, layer)

    def patch_adapters(module: Any) -> None:
        module.load_peft_weights = returning({})

    when_imported({"transformers.modeling_utils": patch_models, "peft.peft_model": patch_adapters})


def _from_pretrained(
    recorder: Recorder, kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any
) -> Any:
    name = pretrained_model_name_or_path
    if unfollowed := [each for each in _UNFOLLOWED_ARGUMENTS if kwargs.pop(each, None) is not None]:
        raise Untraceable(f"loads a model with {unfollowed[0]}, which is not followed")
    for each in _LOADER_ARGUMENTS:
        kwargs.pop(each, None)
    hub = {each: kwargs.pop(each) for each in _HUB_ARGUMENTS if each in kwargs}
    dtype, older_dtype = kwargs.pop("dtype", None), kwargs.pop("torch_dtype", None)
    device_map, generation = kwargs.pop("device_map", None), kwargs.pop("generation_config", None)
    adapter = (kwargs.pop("adapter_kwargs", None) or {}).get("_adapter_model_path")
    wants_info, attention = kwargs.pop("output_loading_info", False), kwargs.pop("attn_implementation", None)
    settings = quantized.settings_in(kwargs)
    if hasattr(config := kwargs.pop("config", None), "to_dict"):
        config = copy.deepcopy(config)
    else:
        config, kwargs = kind.config_class.from_pretrained(
            config or name, return_unused_kwargs=True, **hub, **kwargs
        )
    config.name_or_path = name
    settings = quantized.checked(getattr(config, "quantization_config", None) or settings)
    attention = attention or config._attn_implementation
    if "flash" in str(attention):
        attention, recorder.trace.notes[_FLASH] = "sdpa", 0.1
        if recorder.mode.card is None or not recorder.mode.card.is_ampere_or_later:
            raise Untraceable("asks for FlashAttention-2, which needs an Ampere card or a later one")
    config._attn_implementation = attention
    dtype = _dtype(dtype or older_dtype, config, settings is not None)
    recorder.mark(LOADING, ())
    with recorder.working():
        with recorder.mode.unrecorded(), torch.device("cpu"):
            model = _built(kind, config, dtype, args, kwargs)
        _load(recorder, model, _device(recorder, device_map, settings is not None), dtype, settings)
        card = recorder.mode.card
        if device_map == "auto" and card and recorder.trace.gpu.held > 0.9 * card.memory:
            recorder.trace.notes[_SPILLS] = 0
    if model.can_generate():
        with suppress(OSError):  # it has no file of its own
            model.generation_config = generation or type(model.generation_config).from_pretrained(name, **hub)
    if adapter:
        model.add_adapter(importlib.import_module("peft").PeftConfig.from_pretrained(adapter, **hub))
    info: dict[str, list[str]] = {
        "missing_keys": [],
        "unexpected_keys": [],
        "mismatched_keys": [],
        "error_msgs": [],
    }
    return (model.eval(), info) if wants_info else model.eval()


def _dtype(given: Any, config: Any, is_quantized: bool) -> Any:
    """A config that names no dtype is taken for float32, which is the most that its weights can be."""
    if isinstance(given, dict):
        given = given.get("")
    if given is None and importlib.import_module("transformers").__version__.startswith("4."):
        given = torch.float16 if is_quantized else torch.float32
    if given in (None, "auto"):
        given = getattr(config, "dtype", None) or torch.float32
    return getattr(torch, given) if isinstance(given, str) else given


def _built(kind: Any, config: Any, dtype: Any, args: Any, kwargs: Any) -> Any:
    for each in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if each is not None:
            each.dtype = dtype
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return kind(config, *args, **kwargs)
    finally:
        torch.set_default_dtype(usual)


def _device(recorder: Recorder, device_map: Any, is_quantized: bool) -> Any:
    if device_map is None:
        device_map = "auto" if is_quantized else torch.utils._device.CURRENT_DEVICE or "cpu"
    if device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        return torch.device("cpu") if recorder.mode.card is None else cuda.GPU
    places = set(device_map.values()) if isinstance(device_map, dict) else {device_map}
    if "disk" in places or len({cuda.device_of(place).type for place in places}) > 1:
        raise Untraceable("spreads a model over several devices, and a forecast is for one")
    device = cuda.device_of(places.pop())
    if device.type == "cuda" and recorder.mode.card is None:
        raise Untraceable('asks for a GPU, and this machine has none. Name a card, such as "T4"')
    return device


def _load(recorder: Recorder, model: Any, device: Any, dtype: Any, settings: Any) -> None:
    """Allocates each weight where it would go, in the order in which it would be read."""
    mode, card = recorder.mode, recorder.mode.card
    packed = quantized.convert(model, settings) if settings else {}
    kept = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype is torch.float16:
        kept += model._keep_in_fp32_modules or ()
    weights = sorted(model.named_parameters(), key=lambda item: _naturally(item[0]))
    log = mode.gpu if device.type == "cuda" else mode.host
    if log is mode.gpu and card is not None:
        total = sum(
            quantized.packed_bytes(each, settings) if id(each) in packed else each.nbytes
            for _, each in weights
        )
        log.borrow(int(min(total, card.memory - _WARM_UP_MARGIN)), kind=Kind.WEIGHTS)
        mode.host.borrow(max(each.nbytes for _, each in weights), kind=Kind.WEIGHTS)
    before, mode.kind, mode.destination = log.held, Kind.WEIGHTS, log
    try:
        for name, weight in weights:
            is_kept = weight.is_floating_point() and any(part in name for part in kept)
            loaded = torch.empty_like(weight, dtype=torch.float32 if is_kept else weight.dtype)
            if id(weight) in packed:
                packed[id(weight)](loaded)
            else:
                weight.data = loaded
            del loaded
        for buffer in model.buffers():
            buffer.data = buffer.clone()
    finally:
        mode.kind, mode.destination = Kind.ACTIVATIONS, None
    if log is mode.host:
        recorder.facts.loaded_bytes += log.held - before
    recorder.facts.is_float32 |= dtype is torch.float32
    recorder.facts.is_quantized |= bool(settings)


def _naturally(name: str) -> list[Any]:
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
