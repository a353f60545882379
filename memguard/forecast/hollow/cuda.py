"""Stand in for CUDA, so that code written for a GPU runs on hollow tensors with or without one."""

from __future__ import annotations

import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from memguard.forecast.hollow.cards import Card
from memguard.forecast.hollow.mode import HollowMode
from memguard.forecast.hollow.patches import returning, when_imported, wrap
from memguard.forecast.hollow.trace import EMPTY_CACHE, RESET_PEAKS, Untraceable

GPU = torch.device("cuda", 0)
_FACTORIES = "empty zeros ones full rand randn randint arange".split()
_ASKS_FOR_A_GPU = re.compile("cuda|gpu|tf32|bf16|accelerator|bnb|bitsandbytes")
_REMEMBER_ANSWERS = (
    "transformers.utils.import_utils",
    "accelerate.utils.imports",
    "accelerate.utils.environment",
    "peft.import_utils",
)


class _Idle:
    """This stands for a stream, an event or a device's context. None has any work to wait for."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.record = self.wait = self.synchronize = self.wait_stream = self.wait_event = returning(None)
        self.query, self.is_capturing, self.elapsed_time = returning(True), returning(False), returning(1.0)

    def __enter__(self) -> _Idle:
        return self

    def __exit__(self, *_: Any) -> None:
        return None


def device_of(given: Any) -> Any:
    """A bare number means a GPU, which a CPU build of torch refuses."""
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    if device.type == "cuda" and device.index:
        raise Untraceable(f"uses {device}, and a forecast is for one GPU")
    return device


def stand_in(mode: HollowMode, card: Card) -> None:
    _describe(mode, card)
    _move_tensors(mode)
    _make_tensors()
    _share_autocast()
    forget_answers()
    listing = returning(([card.name], 1))  # accelerate would ask nvidia-smi
    when_imported({"accelerate.utils.environment": lambda module: setattr(module, "get_gpu_info", listing)})
    if state := sys.modules.get("accelerate.state"):  # an earlier cell may have settled on the CPU
        for shared in (state.PartialState._shared_state, state.AcceleratorState._shared_state):
            if "device" in shared and not shared.get("_cpu"):
                shared["device"] = GPU


def forget_answers() -> None:
    """Libraries remember what they once found out about the GPU."""
    for module in filter(None, map(sys.modules.get, _REMEMBER_ANSWERS)):
        for name, function in list(vars(module).items()):
            if _ASKS_FOR_A_GPU.search(name) and hasattr(function, "cache_clear"):
                function.cache_clear()


def _describe(mode: HollowMode, card: Card) -> None:
    log, (major, minor) = mode.gpu, card.capability
    properties = SimpleNamespace(name=card.name, total_memory=card.memory, major=major, minor=minor)
    # With no bandwidth to go by, transformers takes its usual path through a mixture of experts.
    vars(properties).update(memory_clock_rate=0, memory_bus_width=0, multi_processor_count=1, is_integrated=0)

    def capability(*_: Any, **__: Any) -> tuple[int, int]:
        mode.trace.facts.depends_on_architecture = True
        return card.capability

    def has_bfloat16(including_emulation: bool = True) -> bool:
        return including_emulation or capability() >= (8, 0)

    answers: dict[str, Any] = {
        "is_available": returning(True),
        "device_count": returning(1),
        "current_device": returning(0),
        "current_device_index": returning(0),
        "current_accelerator": returning(torch.device("cuda")),
        "get_device_name": returning(card.name),
        "get_device_properties": returning(properties),
        "get_device_capability": capability,
        "is_bf16_supported": has_bfloat16,
        "is_current_stream_capturing": returning(False),
        "memory_summary": returning(""),
        "get_rng_state": lambda *_, **__: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "mem_get_info": lambda *_, **__: (max(card.memory - card.context - log.held, 0), card.memory),
        "empty_cache": lambda: log.add(EMPTY_CACHE),
        "stream": returning(nullcontext()),
    }
    for name in "memory_allocated memory_reserved max_memory_allocated max_memory_reserved".split():
        answers[name] = lambda *_, **__: log.held
    for name in "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached".split():
        answers[name] = lambda *_, **__: log.add(RESET_PEAKS)
    for name in "Stream Event device current_stream default_stream".split():
        answers[name] = _Idle
    idle = "_lazy_init init set_device set_device_index synchronize manual_seed manual_seed_all ipc_collect"
    for name in f"{idle} set_rng_state set_rng_state_all reset_accumulated_memory_stats".split():
        answers[name] = returning(None)
    answers["set_per_process_memory_fraction"] = lambda *_, **__: mode.trace.notes.update(
        {"set_per_process_memory_fraction is not followed. Give its bytes as gpu_memory_limit.": 0}
    )
    for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, getattr(torch, "accelerator", None)):
        for name, answer in answers.items():
            if hasattr(module, name):
                setattr(module, name, answer)
    torch.version.cuda = torch.version.cuda or "12.8"
    torch.backends.cudnn.is_acceptable = returning(False)  # a recurrent layer would hand its weights to cuDNN


def _move_tensors(mode: HollowMode) -> None:
    tensor, real_device = torch.Tensor, torch._C.TensorBase.device.__get__
    tensor.device = property(lambda self: GPU if mode.is_on_gpu(self) else real_device(self))
    tensor.is_cuda = property(mode.is_on_gpu)
    tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    tensor.get_device = lambda self: 0 if self.is_cuda else -1
    tensor.cuda = lambda self, device=None, *_, **__: self.to(GPU if device is None else device)
    tensor.cpu = lambda self, *_, **__: self.to("cpu")
    tensor.pin_memory = lambda self, *_, **__: self
    tensor.record_stream = returning(None)

    torch.nn.DataParallel.forward = lambda self, *args, **kwargs: self.module(*args, **kwargs)

    @wrap(torch.nn.Module, "to")
    def _(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return original(module, *(device_of(each) if type(each) is int else each for each in args), **kwargs)

    @wrap(tensor, "to")
    def _(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], torch.Tensor):
            args = (args[0].device, args[0].dtype, *args[1:])
        if args and not isinstance(args[0], torch.dtype):
            kwargs = {**dict(zip(("device", "dtype", "non_blocking", "copy"), args)), **kwargs}
            args = ()
        if (given := kwargs.pop("device", None)) is None:
            return original(self, *args, **kwargs)
        device = device_of(given)
        if device.type not in ("cuda", "cpu") or self.is_meta:
            return original(self, *args, device=device, **kwargs)
        if (device.type == "cuda") == mode.is_on_gpu(self):
            return original(self, *args, **kwargs)
        mode.destination = mode.gpu if device.type == "cuda" else mode.host
        try:
            return original(self, *args, **{**kwargs, "copy": True})
        finally:
            mode.destination = None


def _make_tensors() -> None:
    """The dispatch mode sees the device of most factories. These build their tensor before it is asked."""
    torch.utils._device._device_constructors()  # it remembers the originals, for `with torch.device(...)`

    def from_data(original: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        if device is None:
            device = torch.utils._device.CURRENT_DEVICE
        if device is None or device_of(device).type != "cuda":
            return original(*args, device=device, **kwargs)
        needs_grad = kwargs.pop("requires_grad", False)
        made = original(*args, device="cpu", **kwargs).to(device)
        return made.requires_grad_() if needs_grad else made

    def by_number(original: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = device_of(kwargs["device"])
        return original(*args, **kwargs)

    for name in ("tensor", "as_tensor", "asarray"):
        wrap(torch, name)(from_data)
    for name in _FACTORIES:
        wrap(torch, name)(by_number)

    @wrap(torch.Tensor, "new_tensor")
    def _(original: Any, self: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        return from_data(original, self, *args, device=self.device if device is None else device, **kwargs)

    class Generator(torch.Generator):
        def __new__(cls, device: Any = None) -> Any:
            return super().__new__(cls)

    # `isinstance` must still know the generators that exist already.
    kind = type("Generators", (type(torch.Generator),), {"__instancecheck__": _is_generator})
    torch.Generator = kind("Generator", (Generator,), {})


def _is_generator(_kind: type, value: object) -> bool:
    return isinstance(value, torch._C.Generator)


def _share_autocast() -> None:
    """CUDA's switches become the CPU's, whose rules `kernels` has changed to match."""

    def on_the_cpu(original: Any, *args: Any) -> Any:
        if not (args and isinstance(args[0], str)):  # with no device named, CUDA is meant
            return original("cpu", *args)
        return original("cpu", *args[1:]) if args[0] == "cuda" else original(*args)

    for name in ("is_autocast_enabled", "set_autocast_enabled", "get_autocast_dtype", "set_autocast_dtype"):
        wrap(torch, name)(on_the_cpu)
    torch.set_autocast_dtype("cuda", torch.float16)
