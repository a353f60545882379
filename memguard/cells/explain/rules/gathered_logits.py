"""A Trainer's evaluation gathers the logits of every row before it computes the metrics."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from memguard.cells.explain import batching, editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.model_run import FORWARD, ModelRun
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Frame, Site
from memguard.cells.explain.values import attribute, length_of
from memguard.core.source import splices
from memguard.core.source.edits import CannotEdit
from memguard.core.source.splices import Splice
from memguard.core.source.syntax import argument, calls_in, last_name
from memguard.core.source.text import source_of
from memguard.core.units import size_text

_ADVICE = "Keep only what the metrics need, such as the argmax, with preprocess_logits_for_metrics."
_COPIES = 2  # each batch is joined to a copy of all before it


def check(scene: Scene) -> Cause | None:
    frames = scene.library_frames("transformers.trainer", "evaluation_loop")
    if not frames or not scene.is_large(_COPIES * (size := scene.size_of(frames[0].local("all_preds")))):
        return None
    frame = frames[0]
    done, rows = frame.local("step"), length_of(frame.local("eval_dataset")) or 0
    batches = math.ceil(rows / frame.local("batch_size"))
    whole = size * batches / done if done and batches else 0
    in_all = f" All {batches:,} would take {size_text(whole)}." if whole else ""
    return Cause(
        f"The Trainer keeps every row's logits until the evaluation ends: {size_text(size)} after "
        f"{done:,} batches, and a second copy while it adds each one.{in_all}",
        f"{_ADVICE} Or move them to RAM, with eval_accumulation_steps." if scene.is_on_gpu else _ADVICE,
        _fixes(ModelRun(scene, frame.local("model"), {}, FORWARD, None), frame, whole),
        is_of_a_model=True,
    )


def _fixes(run: ModelRun, frame: Frame, whole: float) -> Iterator[Fix]:
    scene = run.scene
    if scene.is_on_gpu and 0 < (_COPIES + 1) * whole < scene.figures.free_ram:
        effect = f"The logits move to RAM after each batch, where they take {size_text(whole)}. The metrics are the same."
        yield Fix(effect, batching.with_trainer_argument(run, "eval_accumulation_steps", 1))
    if attribute(run.trainer, "preprocess_logits_for_metrics") is not None:
        return
    home, metrics = editing.running_statement(scene), attribute(run.trainer, "compute_metrics")
    is_tuple = type(attribute(frame.local("all_preds"), "tensors")) in (tuple, list)
    reducing = "lambda logits, labels: logits.argmax(-1)"
    if is_tuple:
        reducing = "lambda logits, labels: (logits[0].argmax(-1),)"
    if metrics is None:
        result = home.at(home.node.value)
        is_read = bool(editing.later_reads(result, editing.assigned_name(result)))
        edits = _without_argmax(home.at(home.source.tree), required=is_read)
        effect = "`predictions` holds each position's most likely class, and no longer its logits."
    else:
        edits = _without_argmax(_definition(home, metrics), required=True)
        effect = f"`{metrics.__name__}` gets the argmax that it took itself, so the metrics are the same."
    if call := batching.call_that_made(run, run.trainer):
        edits.append(splices.with_keywords(call, preprocess_logits_for_metrics=reducing))
    else:
        trainer = batching.trainer_name(run)
        lines = [f"{trainer}.compute_metrics = {metrics.__name__}"] if metrics else []
        edits.append(splices.before(home, *lines, f"{trainer}.preprocess_logits_for_metrics = {reducing}"))
    yield Fix(effect, edits)


def _definition(home: Site, function: Any) -> Site:
    code = function.__code__
    source = (
        home.source if code.co_filename == home.frame.live.f_code.co_filename else source_of(code.co_filename)
    )
    for node in source.tree.body:
        if isinstance(node, ast.FunctionDef) and node.lineno == code.co_firstlineno:
            return home.within(source, node)
    raise CannotEdit("the metrics' function was not found")


def _without_argmax(scope: Site, *, required: bool) -> list[Splice]:
    """The code must take one argmax over the last axis, and use the logits for nothing else."""
    calls = [call for call in calls_in(scope.node) if last_name(call) == "argmax"]
    if not calls and not required:
        return []
    if len(calls) != 1 or not isinstance(calls[0].func, ast.Attribute):
        raise CannotEdit("the metrics need more than an argmax")
    call, owner = calls[0], calls[0].func.value
    is_function = type(scope.frame.value(owner)) is ModuleType
    logits = call.args[0] if is_function else owner
    reads = [each for each in ast.walk(scope.node) if ast.dump(each) == ast.dump(logits)]
    if scope.frame.value(argument(call, int(is_function), "axis", "dim")) not in (-1, 2) or len(reads) > 1:
        raise CannotEdit("the metrics need more than an argmax")
    return [splices.swap(scope.at(call), splices.tight(scope.at(logits)))]
