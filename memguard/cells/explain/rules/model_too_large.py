"""A model's weights do not fit in the dtype in which they are being loaded, built or moved."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from dataclasses import replace

from memguard.cells.explain import editing
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.holders import Scope
from memguard.cells.explain.model_run import is_building_a_model, parameters, weight_bytes
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Site
from memguard.cells.explain.values import dtype_text, is_module
from memguard.core.objects.footprints import Use
from memguard.core.source import splices
from memguard.core.source.syntax import argument, last_name
from memguard.core.units import size_text

_MOST_OF_THE_ROOM = 0.8  # that narrower weights may take untested, since loading and running need some too
_QUANTIZED = "Quantize it to 8 or 4 bits as it loads, or choose a smaller model."


def check(scene: Scene) -> Cause | None:
    if not is_building_a_model(scene):
        return None
    place = "on the GPU" if scene.is_on_gpu else "in RAM"
    taken = (
        scene.held(scope=Scope.CALL) + scene.held(Use.WEIGHTS, scope=Scope.LOCAL) + scene.figures.temporary
    )
    loading = scene.library_frames("transformers.modeling_utils", "from_pretrained")
    moving = scene.library_frames("torch.nn.modules.module", "_apply")
    model = None
    if loading or moving:
        model = loading[0].local("model") if loading else moving[0].local("self")
    if not is_module(model) or not (weights := parameters(model)):
        if not scene.is_large(size := taken + scene.figures.asked):
            return None
        return Cause(
            f"The model's weights do not fit {place}: the layers so far need {size_text(size)}, "
            f"and {size_text(taken + scene.figures.free)} was free for it.",
            "Build it in a 16-bit dtype such as torch.bfloat16, or make it smaller.",
            _built_narrower(scene),
            is_of_a_model=True,
        )
    size, largest = weight_bytes(weights), max(weights, key=lambda each: each.numel())
    room = scene.figures.free + max(taken, scene.size_of(model))
    if not scene.is_large(size) or 2 * size < room:
        return None
    count = sum(each.numel() for each in weights)
    message = (
        f"The model's {count:,} parameters take {size_text(size)} as {dtype_text(largest.dtype)}, "
        f"and {size_text(room)} was free for them {place}."
    )
    if size < room:
        message += " Loading takes more than the weights themselves."
    if largest.element_size() <= 2:
        return Cause(message, _QUANTIZED)
    if 2 * count > room:
        return Cause(message, f"Even in float16 they take {size_text(2 * count)}. {_QUANTIZED}")
    fixes = _narrower(
        scene, scene.caller_of((loading or moving)[0]), size_text(2 * count), is_loading=bool(loading)
    )
    if 2 * count > _MOST_OF_THE_ROOM * room:
        fixes = (replace(fix, needs_proof=True) for fix in fixes)
    return Cause(
        message,
        f"In float16 or bfloat16 they take {size_text(2 * count)}.",
        fixes,
        is_of_a_model=True,
    )


def _narrower(scene: Scene, call: Site | None, size: str, *, is_loading: bool) -> Iterator[Fix]:
    if call is None:
        return
    torch, imports = editing.imported(scene, "torch")
    # A card before Ampere has no bfloat16, and a CPU is slow in float16.
    dtype = "float16" if scene.is_on_gpu else "bfloat16"
    effect = f"The weights are {dtype}, in {size}. They keep about 3 digits, and inputs of floats need that dtype too."
    if is_loading and last_name(call.node) in ("from_pretrained", "pipeline"):
        keyword = "torch_dtype" if argument(call.node, None, "torch_dtype") else "dtype"
        yield Fix(effect, [*imports, splices.with_keywords(call, **{keyword: f"{torch}.{dtype}"})])
    elif not is_loading and last_name(call.node) in ("to", "cuda") and scene.is_on_gpu:
        owner = call.at(call.node.func.value)
        # A model that is half moved has filled the card, and could not be converted there.
        back = ".cpu()" if isinstance(owner.node, ast.Name | ast.Attribute) else ""
        yield Fix(
            effect, [splices.swap(owner, f"{owner.code}{back}.half()")], frees=scene.held(Use.WEIGHTS) // 2
        )


def _built_narrower(scene: Scene) -> Iterator[Fix]:
    statement = editing.running_statement(scene)
    torch, imports = editing.imported(scene, "torch")
    edits = [
        *imports,
        splices.before(statement, f"{torch}.set_default_dtype({torch}.bfloat16)"),
        splices.after(statement, f"\n{torch}.set_default_dtype({torch}.float32)"),
    ]
    if dtype_text(sys.modules["torch"].get_default_dtype()) == "float32":
        yield Fix(
            "The weights are bfloat16, with about 3 digits. Inputs of floats need that dtype too.",
            edits,
            needs_proof=True,
        )
