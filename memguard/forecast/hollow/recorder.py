"""Start a trace, and follow the phases of the work: forward and backward passes, updates and generation."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _push_mode

from memguard.core.machine import memory
from memguard.forecast.hollow import batches, cuda, kernels
from memguard.forecast.hollow.cards import Card
from memguard.forecast.hollow.loops import Activity, Call, Loop
from memguard.forecast.hollow.mode import HollowMode
from memguard.forecast.hollow.patches import returning, when_imported, wrap
from memguard.forecast.hollow.tensors import block_of, is_hollow
from memguard.forecast.hollow.trace import (
    BACKWARD,
    FORWARD,
    GATHERING,
    GENERATION,
    LOADING,
    MARK,
    OPTIMIZER,
    Kind,
    Mark,
    Trace,
)

_LARGEST_WRITABLE_ARRAY = 2**26  # bytes
_MOVED = "The code leaves its model on the CPU. The forecast is for the same model and batches on the GPU."
_COMPILED = "torch.compile was left out. Compiled code usually holds less, so the figure is unchecked."
_WINDOW = "The cache is counted at its full length, though this model's window may keep it shorter."


class Recorder:
    """There is one in a process, which it changes for good."""

    def __init__(self, trace: Trace, card: Card | None, *, moves_models: bool = False) -> None:
        """`moves_models` puts the models on the card, if the code has put nothing there when the first one runs."""
        self.trace, self.facts, self.activity = trace, trace.facts, Activity(trace)
        self.mode = HollowMode(trace, card)
        self.moves_models = moves_models and card is not None
        self.file = ""  # of the user's code
        self.rows: int | None = None  # in place of the batch's own
        self.before_call: Callable[[int], None] = returning(None)  # gets the size of the input, and may raise
        self.after_work: Callable[[], None] = returning(None)
        self.unfinished = 0  # pieces of work that have begun and not returned
        self.stage = ""  # a phase that covers the passes inside it
        self._mark = Mark(LOADING)
        self._models: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._first_frame = sys._getframe(1)
        self._has_moved = False
        self.ram_at_first = memory.resident(os.getpid())

    def start(self) -> None:
        if self.mode.card is not None:
            cuda.stand_in(self.mode, self.mode.card)
            kernels.follow_the_card(self.mode)
        self._follow_passes()
        self._simplify_torch()
        _bridge_numpy()
        when_imported({"transformers.generation.utils": self._follow_generation})
        memory.reset_peak()
        self.mark(LOADING)
        self.mode.__enter__()

    def line(self) -> int:
        """Returns the line that the user's code has reached, outside any function that it calls."""
        line, frame = 0, sys._getframe()
        while frame.f_back is not None and frame is not self._first_frame:
            if frame.f_code.co_filename == self.file:
                line = frame.f_lineno
            frame = frame.f_back
        return line

    def mark(self, phase: str, shape: tuple[int, ...] | None = None) -> None:
        last = self._mark
        begins_a_step = phase in (FORWARD, LOADING, GATHERING) and last.phase not in (phase, self.stage)
        step = last.step + 1 if begins_a_step else last.step
        self._mark = Mark(self.stage or phase, step, last.shape if shape is None else shape)
        self.trace.marks.append(self._mark)
        for log in (self.trace.gpu, self.trace.host):
            log.add(MARK, len(self.trace.marks) - 1)
        self.note_real_ram()

    def note_real_ram(self) -> None:
        self.trace.real_ram = max(self.trace.real_ram, memory.resident(os.getpid()) - self.ram_at_first)
        self.trace.real_ram_peak = memory.own_peak() - self.ram_at_first

    @contextmanager
    def working(self, stage: str = "") -> Iterator[None]:
        """If an error passes through, the work stays unfinished."""
        outer, unfinished = self.stage, self.unfinished
        self.stage, self.unfinished = outer or stage, unfinished + 1
        try:
            yield
        finally:
            self.stage = outer
        self.unfinished = unfinished
        self.after_work()

    def label(self, tensors: Iterable[Any], kind: Kind) -> None:
        for tensor in tensors:
            if tensor is not None and (block := block_of(tensor)) is not None and block.number >= 0:
                block.log.kinds[block.number] = kind

    def _follow_passes(self) -> None:
        mode = self.mode

        @wrap(torch.nn.Module, "_call_impl")
        def _(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if mode.depth or not _is_a_model(module):
                return original(module, *args, **kwargs)
            if mode.is_generating:
                self.activity.calls.append(Call(0, 0, True))
            else:
                args, kwargs = self._begin_call(module, (args, kwargs), FORWARD)
            with self.working(), self._inside():
                return original(module, *args, **kwargs)

        @wrap(torch.nn.Module, "_apply")
        def _(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            outer, mode.kind = mode.kind, Kind.WEIGHTS
            try:
                return original(module, *args, **kwargs)
            finally:
                mode.kind = outer

        def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
            if mode.depth:
                return original(*args, **kwargs)
            self.mark(BACKWARD)
            self.facts.trains = self.facts.has_run_a_model = True
            self.activity.backward_passes += 1
            with self.working(), self._inside():
                result = original(*args, **kwargs)
                for model in self._models:
                    self.label((each.grad for each in model.parameters()), Kind.GRADIENTS)
            return result

        wrap(torch.autograd, "backward")(backward)
        wrap(torch.autograd, "grad")(backward)

        def before_update(*_: Any) -> None:
            self.mark(OPTIMIZER)
            mode.kind = Kind.OPTIMIZER

        def after_update(*_: Any) -> None:
            mode.kind = Kind.ACTIVATIONS
            self.activity.updates += 1
            self.after_work()

        register_optimizer_step_pre_hook(before_update)
        register_optimizer_step_post_hook(after_update)

    @contextmanager
    def _inside(self) -> Iterator[None]:
        self.mode.depth += 1
        try:
            yield
        finally:
            self.mode.depth -= 1

    def _begin_call(self, model: Any, inputs: Any, phase: str) -> Any:
        """Returns the inputs that the model is to be given."""
        given = batches.tensors_in(inputs)
        size = sum(tensor.numel() for tensor in given)
        self.before_call(size)
        if model not in self._models:
            self._meet(model)
        self.activity.calls.append(Call(self._models[model], size, any(map(is_hollow, given))))
        facts = self.facts
        if self.moves_models and not facts.has_run_a_model and not self.trace.gpu.held:
            self._has_moved, self.trace.notes[_MOVED] = True, 0
        if self._has_moved:
            model.to(cuda.GPU)
            inputs = batches.changed(inputs, lambda tensor: tensor.to(cuda.GPU))
        elif self.moves_models and self._is_on_gpu(given) and not self._is_on_gpu(model.parameters()):
            # An earlier cell had no GPU to put the model on, and it can run only where its input is.
            self.trace.notes[_MOVED] = 0
            model.to(cuda.GPU)
        if self.rows and not self.activity.batches:  # a data loader resizes its own batches
            inputs = batches.resized(inputs, self.rows)
        shape = self.mode.input_shape = batches.shape_of(inputs)
        if not facts.has_run_a_model and not self.activity.batches:
            facts.batch_size = shape[0] if len(shape) > 1 else None
            facts.padding = batches.padding([inputs])
        facts.length = max(facts.length or 0, batches.length_of(inputs) or 0) or None
        facts.has_run_a_model = True
        if phase == FORWARD and torch.is_grad_enabled():
            facts.graph_line = facts.graph_line or self.line()
        self.mark(FORWARD, shape)
        return inputs

    def _is_on_gpu(self, tensors: Iterable[Any]) -> bool:
        return any(map(self.mode.is_on_gpu, tensors))

    def _meet(self, model: Any) -> None:
        self._models[model] = len(self.activity.calls) + 1
        facts, weights = self.facts, list(model.parameters())
        self.label([*weights, *model.buffers()], Kind.WEIGHTS)
        facts.is_float32 |= max(weights, key=torch.numel).dtype is torch.float32
        facts.is_quantized |= bool(getattr(model, "is_quantized", False))
        facts.has_adapters |= hasattr(model, "peft_config")
        for name in ("gradient_checkpointing", "activation_checkpointing"):  # transformers 5 has renamed it
            if hasattr(model, f"{name}_enable") and getattr(model, "supports_gradient_checkpointing", False):
                facts.checkpointing = "" if getattr(model, f"is_{name}") else name
        if hasattr(config := getattr(model, "config", None), "get_text_config"):
            text = config.get_text_config()  # type: ignore[union-attr]
            self.mode.vocabularies.add(getattr(text, "vocab_size", -1))
            facts.longest_allowed = getattr(text, "max_position_embeddings", None)

    def _follow_generation(self, module: Any) -> None:
        """A large batch goes on for as long as it is allowed, so no end-of-text token is believed."""
        new_tokens: int | None = None
        loop: Loop | None = None  # which makes them
        if hasattr(module, "DeferredStopCheck"):  # it waits on CUDA's events, and holds nothing of any size
            module.DeferredStopCheck.is_supported = returning(False)

        @wrap(module.GenerationMixin, "generate")
        def _(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
            if self.mode.depth or self.mode.is_generating:
                return original(model, *args, **kwargs)
            self.before_call(sum(tensor.numel() for tensor in batches.tensors_in((args, kwargs))))
            with self.working(GENERATION):
                args, kwargs = self._begin_call(model, (args, kwargs), GENERATION)
                self.mode.is_generating = True
                try:
                    return original(model, *args, **kwargs)
                finally:
                    self.mode.is_generating = False

        @wrap(module.GenerationMixin, "_validate_generated_length")
        def _(original: Any, model: Any, config: Any, length: int, *args: Any, **kwargs: Any) -> Any:
            nonlocal new_tokens, loop
            new_tokens, loop = config.max_length - length, None
            self.facts.new_tokens = max(self.facts.new_tokens, new_tokens)
            text = model.config.get_text_config()
            window = getattr(text, "sliding_window", 0) or 0
            if getattr(text, "use_sliding_window", True) and 0 < window < config.max_length:
                self.trace.notes[_WINDOW] = 0.1
            return original(model, config, length, *args, **kwargs)

        def has_unfinished_sequences(*_: Any, **__: Any) -> bool:
            nonlocal loop
            assert new_tokens is not None
            if loop is None:
                loop = Loop(self.activity, new_tokens, is_fed_back=True)
            elif loop.is_steady_after_a_turn():
                loop.carry_to_the_end(new_tokens - loop.turns)
                return False
            return loop.turns < new_tokens

        module.GenerationMixin._has_unfinished_sequences = has_unfinished_sequences

    def _simplify_torch(self) -> None:
        def compile(model: Any = None, **_: Any) -> Any:
            self.trace.notes[_COMPILED] = 0.15
            return compile if model is None else model

        def compile_in_place(*_: Any, **__: Any) -> None:
            compile()

        torch.compile, torch.nn.Module.compile = compile, compile_in_place
        torch.jit._state.disable()
        if "torch._dynamo" in sys.modules:  # for a model that was compiled earlier
            torch.compiler.set_stance("force_eager")

        # Under inference mode, operators reach the dispatch mode whole, with their temporaries hidden.
        def enter(context: Any) -> None:
            context.had_gradients = torch.is_grad_enabled()
            torch.set_grad_enabled(context.had_gradients and not context.mode)

        torch.inference_mode.__enter__ = enter
        torch.inference_mode.__exit__ = lambda context, *_: torch._C._set_grad_enabled(context.had_gradients)

        # torch's own copies the storage, which is not seen.
        def deepcopy(tensor: Any, memo: dict[int, Any]) -> Any:
            return memo.setdefault(id(tensor), tensor.detach().clone().requires_grad_(tensor.requires_grad))

        torch.Tensor.__deepcopy__ = deepcopy

        @wrap(threading.Thread, "_bootstrap_inner")
        def _(original: Any, thread: Any) -> None:
            _push_mode(self.mode)  # a dispatch mode holds for one thread
            original(thread)


def _is_a_model(module: Any) -> bool:
    """A loss has no weights, and a parametrization is called whenever its weight is read."""
    is_parametrization = isinstance(module, torch.nn.utils.parametrize.ParametrizationList)
    return not is_parametrization and next(module.parameters(), None) is not None


def _bridge_numpy() -> None:
    """A hollow tensor becomes an array of zeros that keeps it counted, and such arrays are joined as tensors."""
    sources: dict[int, Any] = {}

    @wrap(torch.Tensor, "numpy")
    def _(original: Any, tensor: Any, **kwargs: Any) -> Any:
        array = original(tensor, **kwargs)
        if is_hollow(tensor):
            if array.nbytes <= _LARGEST_WRITABLE_ARRAY:
                array = np.zeros(array.shape, array.dtype)
            else:
                array.flags.writeable = False
            sources[id(array)] = tensor.detach()
            weakref.finalize(array, sources.pop, id(array))
        return array

    def joined_by(join: Any) -> Callable[..., Any]:
        def handler(original: Any, arrays: Any, *args: Any, **kwargs: Any) -> Any:
            are_hollow = isinstance(arrays, list | tuple) and all(id(each) in sources for each in arrays)
            if are_hollow and arrays and kwargs.keys() <= {"axis"}:
                return join([sources[id(each)] for each in arrays], *args, *kwargs.values()).numpy()
            return original(arrays, *args, **kwargs)

        return handler

    for name, join in (("concatenate", torch.cat), ("vstack", torch.vstack), ("stack", torch.stack)):
        wrap(np, name)(joined_by(join))
