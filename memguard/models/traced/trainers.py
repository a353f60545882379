"""Run a Trainer for a few steps and one evaluation, with its folder in scratch and its loggers off."""

from __future__ import annotations

import importlib
import inspect
from pathlib import Path
from typing import Any

import torch

from memguard.core.libraries import is_library
from memguard.forecast.hollow import cuda
from memguard.forecast.hollow.loops import Loop
from memguard.forecast.hollow.patches import returning, when_imported, wrap
from memguard.forecast.hollow.recorder import Recorder
from memguard.forecast.hollow.trace import EVALUATION, Untraceable
from memguard.models.traced.loaders import Loaders

_UNFOLLOWED = ("deepspeed", "fsdp", "use_liger_kernel", "activation_offloading")
_MICRO_BATCHES = 2  # of a step; the second meets the gradients of the first, and the rest are like it
_FUSED_LOSS = "On CUDA, TRL computes its loss with Triton. That was followed in its source, and the figure is unchecked."
_METRICS = "compute_metrics was not run, so what it takes for itself is not counted."
_FINDS_BATCH = "auto_find_batch_size would try smaller batches. The forecast is for the first that it tries."


def shorten(recorder: Recorder, loaders: Loaders, scratch: Path) -> None:
    when_imported(
        {
            "transformers.trainer": lambda module: _patch_trainer(module, recorder, loaders, scratch),
            "transformers.pipelines.base": lambda module: _patch_pipeline(module, recorder),
            "trl.trainer.utils": lambda module: _patch_fused_loss(module, recorder),
        }
    )


def _quieten(args: Any, scratch: Path) -> None:
    if unfollowed := [name for name in _UNFOLLOWED if getattr(args, name, None)]:
        raise Untraceable(f"trains with {unfollowed[0]}, which is not followed")
    args.output_dir = args.logging_dir = str(scratch / "trainer")
    args.report_to, args.push_to_hub, args.load_best_model_at_end = [], False, False
    args.save_strategy = type(args.save_strategy)("no")
    args.metric_for_best_model = args.metric_for_best_model and "loss"
    args.skip_memory_metrics, args.torch_compile = True, False
    vars(args).pop("_setup_devices", None)  # an earlier cell may have settled on the CPU
    args.device  # noqa: B018 (reading it resets accelerate, which must come before a Trainer makes its Accelerator)


def _patch_trainer(module: Any, recorder: Recorder, loaders: Loaders, scratch: Path) -> None:
    kind, facts = module.Trainer, recorder.facts
    for name in "save_model save_state save_metrics push_to_hub create_model_card _save_checkpoint".split():
        setattr(kind, name, returning(None))
    signature = inspect.signature(kind.__init__)

    @wrap(kind, "__init__")
    def _(original: Any, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        call.arguments["args"] = call.arguments.get("args") or module.TrainingArguments(str(scratch))
        _quieten(call.arguments["args"], scratch)
        original(*call.args, **call.kwargs)
        args[0].is_prepared_for_tracing = True

    def prepare(trainer: Any) -> None:
        if not vars(trainer).setdefault("is_prepared_for_tracing", False):  # it was made in an earlier cell
            _quieten(trainer.args, scratch)
            trainer.create_accelerator_and_postprocess()
            if trainer.args.device.type == "cuda" and not getattr(trainer.model, "is_quantized", False):
                trainer.model.to(cuda.GPU)
            trainer.is_prepared_for_tracing = True
        recorder.moves_models &= not trainer.args.use_cpu
        handler = trainer.callback_handler
        handler.callbacks = [each for each in handler.callbacks if not is_library(type(each).__module__)]
        facts.has_trainer, facts.eval_batch_size = True, trainer.args.eval_batch_size
        facts.is_mixed_precision = trainer.args.fp16 or trainer.args.bf16

    @wrap(kind, "train")
    def _(original: Any, trainer: Any, *_: Any, **__: Any) -> Any:
        prepare(trainer)
        facts.accumulation = trainer.args.gradient_accumulation_steps
        facts.is_accumulation_neutral = is_accumulation_neutral(trainer)
        if trainer.args.auto_find_batch_size:
            recorder.trace.notes[_FINDS_BATCH] = 0
        trainer.add_callback(steps := _steps_callback(module.TrainerCallback, recorder))
        trainer.training_step, loaders.is_driven = steps.first_micro_batches(trainer.training_step), True
        try:
            with recorder.working():
                return original(trainer)
        finally:
            loaders.is_driven = False
            del trainer.training_step

    for name in ("evaluate", "predict"):
        wrap(kind, name)(_after(prepare))

    @wrap(kind, "evaluation_loop")
    def _(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        usual = trainer.compute_metrics, trainer.args.eval_accumulation_steps, loaders.is_driven
        if trainer.compute_metrics is not None and not trainer.args.batch_eval_metrics:
            trainer.compute_metrics, recorder.trace.notes[_METRICS] = lambda *_, **__: {}, 0
            facts.gathers_logits |= trainer.preprocess_logits_for_metrics is None
        loaders.is_driven = False
        try:
            with recorder.working(EVALUATION):
                if (held := trainer.args.eval_accumulation_steps or 1) > 1:
                    # One pass shows what the GPU gathers between two moves, and the next what the RAM does in all.
                    loaders.most_batches = held
                    original(trainer, *args, **kwargs)
                    loaders.most_batches, trainer.args.eval_accumulation_steps = None, 1
                return original(trainer, *args, **kwargs)
        finally:
            trainer.compute_metrics, trainer.args.eval_accumulation_steps, loaders.is_driven = usual


def _after(prepare: Any) -> Any:
    def handler(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not trainer.is_in_train:
            prepare(trainer)
        return original(trainer, *args, **kwargs)

    return handler


def is_accumulation_neutral(trainer: Any) -> bool:
    """Only a causal language model divides its loss by the tokens of the whole step.

    A Trainer believes that of any model whose `forward` takes `**kwargs`, so for classifiers, taggers and T5 four
    micro-batches give four times the gradient.
    """
    model = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
    has_a_causal_name = type(model).__name__.endswith(("ForCausalLM", "GPT2LMHeadModel"))
    is_causal = has_a_causal_name and is_library(model.__module__)
    has_own_loss = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    if not is_causal or has_own_loss or type(trainer).__name__ not in ("Trainer", "SFTTrainer"):
        return False
    # The loss that balances experts is a mean over the batch.
    has_experts = hasattr(model.config, "output_router_logits")
    return (
        trainer.model_accepts_loss_kwargs
        and not has_experts
        and "self.loss_function(" in inspect.getsource(type(model))
    )


def _steps_callback(base: Any, recorder: Recorder) -> Any:
    class Steps(base):
        def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.loop, self.micro_batches = Loop(recorder.activity, state.max_steps), 0

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.micro_batches = 0
            if self.loop.is_steady_after_a_turn() or state.global_step >= state.max_steps:
                self.loop.carry_to_the_end(state.max_steps - state.global_step)
                control.should_training_stop, control.should_evaluate = True, args.eval_strategy != "no"

        def first_micro_batches(self, training_step: Any) -> Any:
            def step(model: Any, *args: Any, **kwargs: Any) -> Any:
                self.micro_batches += 1
                if self.micro_batches <= _MICRO_BATCHES:
                    return training_step(model, *args, **kwargs)
                return torch.zeros((), device=training_step.__self__.args.device)

            return step

    return Steps()


def _patch_pipeline(module: Any, recorder: Recorder) -> None:
    @wrap(module.Pipeline, "__call__")
    def _(original: Any, pipeline: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        results = original(pipeline, inputs, *args, **kwargs)
        if isinstance(inputs, list) and isinstance(results, list) and 0 < len(results) < len(inputs):
            results += results[-1:] * (len(inputs) - len(results))  # for the batches that were left out
        return results


def _patch_fused_loss(module: Any, recorder: Recorder) -> None:
    """On CUDA, TRL scores only the labelled tokens, with kernels that work in place on one tile of the logits."""
    if recorder.mode.card is None or not hasattr(module, "_use_triton"):
        return
    kernels: Any = importlib.import_module("trl.kernels.chunked_logprob")

    def uses_triton(device: Any) -> bool:
        recorder.trace.notes[_FUSED_LOSS] = 0.1
        return device.type == "cuda"

    module._use_triton, kernels._use_triton = uses_triton, returning(False)
    module._supports_trl_loss_kernel = returning(False)
    kernels._forward_tile = kernels._backward_tile = returning(None)
