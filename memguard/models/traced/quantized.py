"""Stand in for bitsandbytes, whose kernels need a card, with layers and optimizers that only allocate."""

from __future__ import annotations

import importlib
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.metadata import PackageNotFoundError
from types import ModuleType, SimpleNamespace
from typing import Any, ClassVar

import torch

from memguard.forecast.hollow.cuda import forget_answers
from memguard.forecast.hollow.patches import when_imported, wrap
from memguard.forecast.hollow.recorder import Recorder
from memguard.forecast.hollow.trace import Untraceable

_VERSION = "0.49.0"
_WEIGHTS_A_SCALE, _SCALES_A_SCALE, _STATES_A_SCALE = 64, 256, 256
_SMALLEST_8BIT_STATE, _SMALLEST_PAGED_STATE = 4096, 100_000  # elements
_EIGHT_BIT = "8-bit layers follow bitsandbytes' design, and no measurement, so the figure is unchecked."
_PAGED = "A paged optimizer's state can leave the GPU, so it is counted in RAM."

_notes: dict[str, float] = {}


def _empty(beside: Any, *shape: int, dtype: Any) -> Any:
    return beside.new_empty(shape, dtype=dtype)


class Params4bit(torch.nn.Parameter):
    compress_statistics, quant_type = False, "nf4"


class Int8Params(torch.nn.Parameter):
    pass


class _Product(torch.autograd.Function):
    """Multiplies by a packed weight, which each pass unpacks for a moment."""

    @staticmethod
    def forward(context: Any, inputs: Any, layer: Any, bias: Any) -> Any:
        context.layer = layer
        return layer.product(inputs, bias)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return gradient @ context.layer.unpacked(gradient.dtype), None, None


class Linear4bit(torch.nn.Linear):
    compute_dtype: Any

    def pack(self, settings: Any, loaded: Any) -> None:
        scales = _empty(loaded, math.ceil(loaded.numel() / _WEIGHTS_A_SCALE), dtype=torch.float32)
        self.weight = Params4bit(
            _empty(loaded, math.ceil(loaded.numel() / 2), 1, dtype=torch.uint8), requires_grad=False
        )
        nested = None
        if settings.bnb_4bit_use_double_quant:
            nested = _empty(loaded, math.ceil(len(scales) / _SCALES_A_SCALE), dtype=torch.float32)
            scales = torch.empty_like(scales, dtype=torch.uint8)
        self.quant_state = SimpleNamespace(absmax=scales, state2=nested, dtype=loaded.dtype)
        self.compute_dtype = settings.bnb_4bit_compute_dtype

    def unpacked(self, dtype: Any) -> Any:
        scales = self.quant_state.absmax.float()
        return _empty(scales, self.out_features, self.in_features, dtype=self.quant_state.dtype).to(dtype)

    def product(self, inputs: Any, bias: Any) -> Any:
        is_one_token = inputs.numel() == self.in_features
        if is_one_token and not inputs.requires_grad:  # that has a kernel of its own
            return _empty(inputs, *inputs.shape[:-1], self.out_features, dtype=inputs.dtype)
        return torch.nn.functional.linear(inputs, self.unpacked(inputs.dtype), bias)

    def forward(self, inputs: Any) -> Any:
        dtype = self.compute_dtype or inputs.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return _Product.apply(inputs.to(dtype), self, bias).to(inputs.dtype)


class Linear8bitLt(torch.nn.Linear):
    index = None

    def pack(self, settings: Any, loaded: Any) -> None:
        self.weight = Int8Params(_empty(loaded, self.out_features, self.in_features, dtype=torch.int8), False)
        scales = _empty(loaded, self.out_features, dtype=torch.float32)
        self.state = SimpleNamespace(
            SCB=scales, has_fp16_weights=False, threshold=settings.llm_int8_threshold
        )

    def unpacked(self, dtype: Any) -> Any:
        return self.weight.to(dtype)

    def product(self, inputs: Any, _bias: Any) -> Any:
        """The input is rounded to 8 bits, and the sums are made in 32."""
        rounded = inputs.half().to(torch.int8)
        sums = _empty(rounded, *inputs.shape[:-1], self.out_features, dtype=torch.int32)
        return sums.half().to(inputs.dtype)

    def forward(self, inputs: Any) -> Any:
        _notes[_EIGHT_BIT] = 0.15
        return _Product.apply(inputs, self, None)


class GlobalOptimManager:
    in_32_bits: ClassVar[set[int]] = set()

    @classmethod
    def get_instance(cls) -> GlobalOptimManager:
        return cls()

    def register_module_override(self, module: Any, name: str, _settings: Any) -> None:
        self.in_32_bits.add(id(getattr(module, name)))


class _Optimizer(torch.optim.Optimizer):
    """Each update is made in place by one kernel, so only the state takes memory."""

    states, bits, is_paged = 2, 32, False

    def __init__(self, params: Any, lr: float = 1e-3, *_: Any, **settings: Any) -> None:
        self.bits = min(self.bits, settings.pop("optim_bits", 32))
        self.is_paged = settings.pop("is_paged", False) or self.is_paged
        super().__init__(params, {"lr": lr, **settings})

    def step(self, _closure: Any = None) -> None:
        for weight in (each for group in self.param_groups for each in group["params"]):
            if weight.grad is not None and not self.state[weight]:
                self.state[weight] = {f"state{number}": self._state(weight) for number in range(self.states)}

    def _state(self, weight: Any) -> list[Any]:
        count, device = weight.numel(), weight.device
        if self.is_paged and count >= _SMALLEST_PAGED_STATE:
            device, _notes[_PAGED] = "cpu", 0
        if self.bits > 8 or count < _SMALLEST_8BIT_STATE or id(weight) in GlobalOptimManager.in_32_bits:
            return [torch.empty(count, dtype=torch.float32, device=device)]
        scales = _empty(weight, math.ceil(count / _STATES_A_SCALE), dtype=torch.float32)
        return [torch.empty(count, dtype=torch.uint8, device=device), scales]


def _optimizers() -> dict[str, type]:
    found = {}
    for base, states in {"Adam": 2, "AdamW": 2, "Lion": 1, "RMSprop": 1, "SGD": 1, "AdEMAMix": 3}.items():
        for prefix in ("", "Paged"):
            for suffix, bits in {"": 32, "32bit": 32, "8bit": 8}.items():
                # A Trainer knows them by their module's name.
                traits = {
                    "states": states,
                    "bits": bits,
                    "is_paged": bool(prefix),
                    "__module__": "bitsandbytes.optim",
                }
                name = prefix + base + suffix
                found[name] = type(name, (_Optimizer,), traits)
    return found


def stand_in(recorder: Recorder) -> None:
    global _notes
    _notes = recorder.trace.notes
    layers = {kind.__name__: kind for kind in (Params4bit, Int8Params, Linear4bit, Linear8bitLt)}
    optimizers = {**_optimizers(), "GlobalOptimManager": GlobalOptimManager}
    members: dict[str, dict[str, Any]] = {
        "": {"__version__": _VERSION, "supported_torch_devices": {"cuda"}},
        "nn": layers,
        "nn.modules": layers,
        "optim": optimizers,
        "optim.adamw": optimizers,
        "optim.optimizer": optimizers,
        # These two are met in a model that the real library has loaded.
        "functional": {"QuantState": SimpleNamespace},
        "autograd": {},
        "autograd._functions": {"MatmulLtState": SimpleNamespace},
    }
    for name in [name for name in sys.modules if name.startswith("bitsandbytes") or name.endswith(".bnb")]:
        del sys.modules[name]
    for path, content in members.items():
        name = f"bitsandbytes.{path}".rstrip(".")
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(content, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
        if path:
            setattr(sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], module)
    forget_answers()

    def patch_config(module: Any) -> None:
        @wrap(module.BitsAndBytesConfig, "post_init")
        def _(original: Any, settings: Any) -> None:
            with suppress(PackageNotFoundError):  # transformers 4 looks up the library's version
                original(settings)

    when_imported({"transformers.utils.quantization_config": patch_config})


def settings_in(kwargs: dict[str, Any]) -> Any:
    """Takes the quantization out of `from_pretrained`'s arguments."""
    older = {name: kwargs.pop(name) for name in list(kwargs) if name.startswith(("load_in_", "bnb_4bit_"))}
    if settings := kwargs.pop("quantization_config", None):
        return settings
    is_asked = older.get("load_in_4bit") or older.get("load_in_8bit")
    return {**older, "quant_method": "bitsandbytes"} if is_asked else None


def checked(settings: Any) -> Any:
    if settings is None:
        return None
    method = (
        settings.get("quant_method", "bitsandbytes") if isinstance(settings, dict) else settings.quant_method
    )
    if method != "bitsandbytes":
        raise Untraceable(
            f"loads weights quantized by {getattr(method, 'value', method)}, whose kernels are not followed"
        )
    if isinstance(settings, dict):
        settings = importlib.import_module("transformers").BitsAndBytesConfig.from_dict(settings)
    return settings if settings.load_in_4bit or settings.load_in_8bit else None


def packed_bytes(weight: Any, settings: Any) -> int:
    return weight.numel() // 2 if settings.load_in_4bit else weight.numel()


def convert(model: Any, settings: Any) -> dict[int, Callable[[Any], None]]:
    """Changes the linear layers' class. Returns what packs each one's weight once it is loaded, by the weight's id."""
    head, skipped = model.get_output_embeddings(), settings.llm_int8_skip_modules
    if skipped is None:
        skipped = [list(dict(model.named_parameters()))[-1].rpartition(".")[0]]
    skipped = [*skipped, *(model._keep_in_fp32_modules or ())]
    packers: dict[int, Callable[[Any], None]] = {}
    for name, layer in model.named_modules():
        is_skipped = layer is head or any(each == name or each in name.split(".") for each in skipped)
        if type(layer).__name__ in ("Linear", "Conv1D") and not is_skipped:
            if not isinstance(layer, torch.nn.Linear):
                layer.in_features, layer.out_features = layer.weight.shape
            layer.__class__ = Linear4bit if settings.load_in_4bit else Linear8bitLt
            packers[id(layer.weight)] = partial(layer.pack, settings)
    model.config.quantization_config, model.quantization_method = settings, settings.quant_method
    model.is_loaded_in_4bit, model.is_loaded_in_8bit = settings.load_in_4bit, settings.load_in_8bit
    model.is_quantized = True
    model.hf_quantizer = SimpleNamespace(
        is_trainable=True, is_compileable=False, quantization_config=settings
    )
    return packers
