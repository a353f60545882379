"""Find edits that make a job fit. Those that keep its result are tried first, and each is traced again."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from memguard.core.source.edits import CannotEdit, comment
from memguard.core.source.fixes import Rewrite
from memguard.core.units import size_text
from memguard.forecast.hollow.trace import EVALUATION, Kind
from memguard.models.editing import Editor
from memguard.models.explorer import Explorer
from memguard.models.job import Variant
from memguard.models.outcome import Outcome
from memguard.report.report import Finding

_LEAST_GAIN = 0.02  # of the peak, for a change to be worth showing
_KEEPS = "The result stays the same."
_TRIM = """
def trimmed(rows, collate=TRAINER.data_collator):
    batch = collate(rows)
    mask = batch["attention_mask"]
    width = int(mask.any(0).nonzero().max()) + 1
    return {name: value[:, :width] if value.shape == mask.shape else value for name, value in batch.items()}
TRAINER.data_collator = trimmed
""".strip()


@dataclass(frozen=True)
class Change:
    rule: str
    text: str | None  # the whole job with the change, if it has a place for it
    cause: str
    effect: str  # what the change does, and what it alters
    alters: bool = False


@dataclass(frozen=True)
class Cure:
    outcome: Outcome
    rewrite: Rewrite
    findings: tuple[Finding, ...]


def _held(outcome: Outcome, *kinds: Kind) -> str:
    return size_text(sum(outcome.at_peak[kind] for kind in kinds))


def _no_gradients(now: Outcome, edit: Editor) -> Change | None:
    facts = now.trace.facts
    if facts.trains or not facts.graph_line:
        return None
    cause = (
        f"Gradients are on, which keeps {_held(now, Kind.ACTIVATIONS)} for a backward pass that never comes."
    )
    return Change(
        "gradients-enabled", edit.without_gradients(facts.graph_line), cause, f"Turn them off. {_KEEPS}"
    )


def _gathering(now: Outcome) -> str:
    if now.trace.facts.gathers_logits and now.peak.phase == EVALUATION:
        return (
            f"The evaluation gathers every logit for compute_metrics: {_held(now, Kind.LOGITS)} at the peak."
        )
    return ""


def _reduce_logits(now: Outcome, edit: Editor, *, may_alter: bool = False) -> Change | None:
    if not (cause := _gathering(now)):
        return None
    text, has_moved_argmax = edit.argmax_first()
    if has_moved_argmax:
        return Change(
            "gathered-logits", text, cause, f"Take the argmax of each batch before it is gathered. {_KEEPS}"
        )
    effect = "Take the argmax of each batch. compute_metrics then gets ids, not logits, so take its own argmax out."
    return Change("gathered-logits", text, cause, effect, alters=True) if may_alter else None


def _logits_to_ram(now: Outcome, edit: Editor) -> Change | None:
    if not (cause := _gathering(now)) or not now.is_gpu_binding:
        return None
    effect = f"Move each batch's logits to RAM. {_KEEPS}"
    return Change("logits-on-the-gpu", edit.training_arguments(eval_accumulation_steps=1), cause, effect)


def _trim_padding(now: Outcome, edit: Editor) -> Change | None:
    facts = now.trace.facts
    if not (facts.can_trim and facts.has_trainer):
        return None
    cause = f"The rows are padded past the longest, and {facts.padding or 0:.0%} of the input is padding."
    effect = (
        "Pad each batch only to its longest row. The result stays the same, but for dropout's random draws."
    )
    return Change("padding-waste", edit.on_trainer(*_TRIM.splitlines()), cause, effect)


def _checkpointing(now: Outcome, edit: Editor) -> Change | None:
    facts = now.trace.facts
    if not (facts.trains and facts.checkpointing) or now.peak.phase == EVALUATION:
        return None
    cause = f"Activations take {_held(now, Kind.ACTIVATIONS)} at the peak."
    effect = f"Compute them again in the backward pass, which makes a step slower. {_KEEPS}"
    return Change(
        "activations",
        edit.checkpointing(facts.checkpointing, facts.has_trainer, facts.graph_line),
        cause,
        effect,
    )


def _smaller_batch(now: Outcome, edit: Editor, *, may_alter: bool = False) -> Change | None:
    facts = now.trace.facts
    is_evaluation = facts.has_trainer and now.peak.phase == EVALUATION
    old = facts.eval_batch_size if is_evaluation else facts.batch_size
    keeps = not is_evaluation and (facts.is_accumulation_neutral or not facts.trains)
    if not old or old == 1 or not (keeps or may_alter):
        return None
    new = now.guess_largest_batch(min(old, facts.most_rows or old), old - 1)
    if is_evaluation:
        new = max(new, 1)
    if not new:
        return None
    cause = f"A batch of {old} holds {_held(now, Kind.ACTIVATIONS, Kind.LOGITS)} at the peak."
    if is_evaluation:
        effect = f"Evaluate {new} at a time. eval_loss is a mean over batches, so it can move a little."
        return Change(
            "evaluation-batch",
            edit.training_arguments(per_device_eval_batch_size=new),
            cause,
            effect,
            alters=True,
        )
    if facts.is_accumulation_neutral:
        new = max(size for size in range(1, new + 1) if old % size == 0)
        steps = facts.accumulation * old // new
        text = edit.training_arguments(per_device_train_batch_size=new, gradient_accumulation_steps=steps)
        effect = (
            f"Accumulate {steps} batches of {new}. For a causal language model the gradient stays the same, but for "
            "dropout's random draws."
        )
        return Change("large-batch", text, cause, effect)
    if not facts.trains:
        effect = (
            f"Run {new} rows at a time. A row's own output changes only by rounding, but what is computed over a "
            "batch, such as its mean loss, changes with it."
        )
        return Change("large-batch", edit.batch_size(old, new), cause, effect)
    effect = (
        f"Train on {new} rows at a time. That alters the training: it takes more steps, each with a noisier gradient. "
        "Accumulation is not known to make up for it with this model and loss."
    )
    smaller = (
        edit.training_arguments(per_device_train_batch_size=new)
        if facts.has_trainer
        else edit.batch_size(old, new)
    )
    return Change("large-batch", smaller, cause, effect, alters=True)


def _half_dtype(now: Outcome) -> str:
    return "bfloat16" if now.card is None or now.card.is_ampere_or_later else "float16"


def _mixed_precision(now: Outcome, edit: Editor) -> Change | None:
    facts = now.trace.facts
    if not (facts.has_trainer and facts.is_float32 and now.is_gpu_binding) or facts.is_mixed_precision:
        return None
    text = edit.training_arguments(**{"bf16" if _half_dtype(now) == "bfloat16" else "fp16": True})
    effect = f"Compute in {_half_dtype(now)}. That alters the rounding of every step."
    return Change(
        "float32", text, f"Activations in float32 take {_held(now, Kind.ACTIVATIONS)}.", effect, alters=True
    )


def _weights_are_frozen(now: Outcome) -> bool:
    facts = now.trace.facts
    return (facts.has_adapters or not facts.trains) and not facts.is_quantized


def _half_weights(now: Outcome, edit: Editor) -> Change | None:
    if not (_weights_are_frozen(now) and now.trace.facts.is_float32):
        return None
    text = edit.loading({"dtype": f'"{_half_dtype(now)}"', "torch_dtype": None})
    effect = f"Load them in {_half_dtype(now)}. That alters the outputs by rounding."
    return Change(
        "float32-weights", text, f"Weights in float32 take {_held(now, Kind.WEIGHTS)}.", effect, alters=True
    )


def _lighter_optimizer(now: Outcome, edit: Editor) -> Change | None:
    facts, room = now.trace.facts, now.binding.room if now.binding else 0
    if not (facts.has_trainer and facts.trains) or facts.has_adapters:
        return None
    if (
        2.2 * now.at_peak[Kind.WEIGHTS] > room
    ):  # gradients take as much as the weights, whatever the optimizer
        return None
    effect = "Use Adafactor, which keeps little state. It is another optimizer, and may need another learning rate."
    cause = f"The optimizer takes {_held(now, Kind.OPTIMIZER)}."
    return Change("optimizer-state", edit.training_arguments(optim="adafactor"), cause, effect, alters=True)


def _lora(now: Outcome, edit: Editor) -> Change | None:
    is_a_causal_language_model = now.trace.facts.is_accumulation_neutral
    if not is_a_causal_language_model or now.trace.facts.has_adapters:
        return None
    cause = f"Training every weight takes {_held(now, Kind.GRADIENTS, Kind.OPTIMIZER)} for gradients and the optimizer."
    effect = "Train LoRA adapters. The weights themselves then stay as they are, and it needs a higher learning rate."
    return Change("full-training", edit.with_lora(), cause, effect, alters=True)


def _four_bits(now: Outcome, edit: Editor) -> Change | None:
    if not (_weights_are_frozen(now) and now.is_gpu_binding):
        return None
    settings = (
        'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
        f'bnb_4bit_compute_dtype="{_half_dtype(now)}")'
    )
    text = edit.loading({"quantization_config": settings}, "from transformers import BitsAndBytesConfig")
    effect = "Load them in 4 bits, which needs bitsandbytes. That alters the outputs, and costs some quality."
    return Change("large-weights", text, f"The weights take {_held(now, Kind.WEIGHTS)}.", effect, alters=True)


_RULES: tuple[Callable[[Outcome, Editor], Change | None], ...] = (
    _no_gradients,
    _reduce_logits,
    _logits_to_ram,
    _trim_padding,
    _checkpointing,
    _smaller_batch,
    # From here on, each alters the result.
    partial(_reduce_logits, may_alter=True),
    _mixed_precision,
    partial(_smaller_batch, may_alter=True),
    _half_weights,
    _lighter_optimizer,
    _lora,
    _four_bits,
)


def _helps(before: Outcome, after: Outcome) -> bool:
    if after.verdict == "unknown" or before.binding is None or before.ram is None or after.ram is None:
        return False
    if after.ram.verdict == "too_big" and after.ram.expected > before.ram.expected * (1 + _LEAST_GAIN):
        return False  # it only moves the trouble to the RAM
    now = after.gpu if before.is_gpu_binding else after.ram
    gains = now is not None and now.peaks.allocated < before.binding.peaks.allocated * (1 - _LEAST_GAIN)
    return gains or after.verdict == "fits"


def _next_change(explorer: Explorer, now: Outcome) -> tuple[Change, Outcome] | None:
    editor = Editor(now.job)
    for rule in _RULES:
        if not explorer.has_time:
            break
        try:
            change = rule(now, editor)
        except CannotEdit:
            continue
        if change is not None and change.text not in (None, now.job.text):
            after = explorer.outcome(Variant(explorer.card, change.text))
            if _helps(now, after):
                return change, after
    return None


def find_cure(explorer: Explorer) -> Cure | None:
    now = written = explorer.written
    changes: dict[str, Change] = {}
    while now.verdict != "fits" and now.job.text and (found := _next_change(explorer, now)):
        change, now = found
        changes[change.rule] = change
    if now.binding is None or not changes or now.verdict not in ("fits", "tight"):
        return None
    lines = difflib.unified_diff(written.job.text.splitlines(), now.job.text.splitlines(), lineterm="", n=1)
    diff = "\n".join("…" if line.startswith("@@") else line for line in list(lines)[3:])
    fit = "it fits" if now.verdict == "fits" else "it is still tight"
    proof = f"Traced again, on hollow tensors: {fit}, at {size_text(now.binding.expected)}."
    ordered = sorted(changes.values(), key=lambda change: change.alters)
    findings = tuple(
        Finding(change.rule, change.cause, comment(change.effect), proven=True) for change in ordered
    )
    return Cure(now, Rewrite(now.job.text.rstrip("\n"), diff, proof, tuple(changes)), findings)
