"""Count the bytes in live torch tensors, as an estimate of what a GPU would have to hold."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from memguard.core.patching import patched

_BLOCK = 512  # bytes; CUDA's allocator rounds every tensor up to it


class TensorCounter(TorchDispatchMode):
    """`peak` is the most that new tensors have held at once. Those before the first model would stay on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, int] = {}
        self._bytes = 0
        self._step_peak = 0  # since the latest call of a generating model
        self.peak = 0
        self.shape: tuple[int, ...] = ()

    def on_module(self, _module: Any, inputs: tuple[Any, ...]) -> None:
        given = next((each for each in inputs if isinstance(each, torch.Tensor)), None)
        if not self.shape and given is not None and given.ndim:
            self.shape = tuple(given.shape)
            self._count(_storages(given))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if self.shape:
            given = {
                id(storage) for storage in _storages((args, kwargs))
            }  # a view of a weight is no new memory
            self._count([storage for storage in _storages(result) if id(storage) not in given])
        return result

    def _count(self, storages: list[Any]) -> None:
        for storage in (each for each in storages if id(each) not in self._live):
            self._live[id(storage)] = math.ceil(storage.nbytes() / _BLOCK) * _BLOCK
            self._bytes += self._live[id(storage)]
            weakref.finalize(storage, self._release, id(storage))
        self.peak, self._step_peak = max(self.peak, self._bytes), max(self._step_peak, self._bytes)

    def _release(self, identity: int) -> None:
        self._bytes -= self._live.pop(identity)

    def on_generate(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """A few rows may all end early, while a large batch goes on for as long as it is allowed."""
        steps: list[int] = []  # the rows of each, beams included

        def on_step(_model: Any, _args: Any, _kwargs: Any, output: Any) -> None:
            steps.append(len(output[0]))

        def before_step(*_: Any) -> None:
            self._step_peak = self._bytes

        with (
            model.register_forward_pre_hook(before_step),
            model.register_forward_hook(on_step, with_kwargs=True),
        ):
            result = original(model, *args, **kwargs)
        with suppress(AttributeError, TypeError, IndexError):  # a model whose cache we cannot size
            settings = {**(kwargs.get("generation_config") or model.generation_config).to_dict(), **kwargs}
            length = getattr(result, "sequences", result).shape[1]
            left = (
                settings["max_new_tokens"] - len(steps)
                if settings.get("max_new_tokens")
                else settings["max_length"] - length
            )
            if settings.get("use_cache") is not False:
                self.peak = max(self.peak, self._step_peak + max(left, 0) * steps[-1] * _cache_a_token(model))
        return result


def _cache_a_token(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    heads = config.num_attention_heads
    width = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or config.hidden_size // heads
    )
    return 2 * config.num_hidden_layers * width * model.dtype.itemsize  # keys and values


@contextmanager
def watching_models(*, counts: bool) -> Iterator[TensorCounter]:
    """Without `counts`, only the shape is noted."""
    counter = TensorCounter()
    with ExitStack() as stack:
        stack.enter_context(torch.nn.modules.module.register_module_forward_pre_hook(counter.on_module))
        if counts:
            stack.enter_context(counter)
            if generation := sys.modules.get("transformers.generation.utils"):
                stack.enter_context(patched(generation.GenerationMixin, "generate", counter.on_generate))
        yield counter


def _storages(values: Any) -> list[Any]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
