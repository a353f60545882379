"""Find the model that was running: its phase, its batch, and whether anything trains it."""

from __future__ import annotations

import ast
import functools
import sys
from dataclasses import dataclass
from typing import Any

from memguard.cells.explain.gradient_flow import (
    DROP_THE_GRAPH,
    cell_needs_gradients,
    may_reach_a_backward_pass,
    needs_gradients,
)
from memguard.cells.explain.loops import running_comprehension, running_loops
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.stack import Frame, Site
from memguard.cells.explain.values import attribute, entries_of, is_module, is_tensor, shape_text
from memguard.core.libraries import is_instance
from memguard.core.objects.footprints import Use
from memguard.core.source.syntax import last_name
from memguard.core.units import count_text

FORWARD, BACKWARD, STEP, GENERATION = "forward pass", "backward pass", "optimizer's step", "generation"

_MOST_SCANNED = 2 * 10**7  # tokens that are read to find the padding


def submodules(model: Any) -> list[Any]:
    """Lists a model and its layers as `modules()` would, which a subclass may have replaced."""
    found = {id(model): model}
    for child in filter(is_module, attribute(model, "_modules").values()):
        found.update((id(each), each) for each in submodules(child))
    return list(found.values())


def parameters(model: Any) -> list[Any]:
    tables = (attribute(module, "_parameters") for module in submodules(model))
    return list({id(each): each for table in tables for each in table.values() if is_tensor(each)}.values())


def weight_bytes(weights: list[Any]) -> int:
    return sum(each.numel() * each.element_size() for each in weights)


@dataclass(eq=False)
class ModelRun:
    scene: Scene
    model: Any
    inputs: dict[int | str, Any]  # its tensors, by their place or their name in the call
    phase: str
    call: Site | None  # the user's own call of the model, if no library stands between them

    @functools.cached_property
    def trainer(self) -> Any:
        owners = (frame.local("self") for frame in self.scene.library_frames("transformers.trainer"))
        return next((each for each in owners if is_instance(each, "transformers.trainer", "Trainer")), None)

    @property
    def name(self) -> str:
        return self.scene.name_of(self.model, f"the {type(self.model).__name__}")

    @functools.cached_property
    def batch(self) -> Any:
        """Returns the main input, or None where the inputs are not known."""
        tensors = [each for each in self.inputs.values() if each.dim()]
        return self.inputs.get("input_ids", max(tensors, key=lambda each: each.numel(), default=None))

    @property
    def rows(self) -> int:
        """Returns 0 where that is not known, as when a layer takes the positions first and the rows second."""
        if self.batch is None or self.batch.dim() < 2:
            return 0
        layers = submodules(self.model)
        first_layer = layers[1] if len(layers) > 1 else self.model
        return 0 if attribute(first_layer, "batch_first") is False else len(self.batch)

    @property
    def has_tokens(self) -> bool:
        return self.batch is not None and self.batch.dim() == 2 and not self.batch.is_floating_point()

    @functools.cached_property
    def lengths(self) -> list[int]:
        """Lists each row's length without its padding, by the mask, or else by the run of one token that ends most rows."""
        mask = self.inputs.get("attention_mask")
        if self.batch is None or self.batch.is_meta or self.batch.numel() > _MOST_SCANNED:
            return []
        # They are read in RAM, since the GPU may have no room even for a sum.
        if mask is not None and mask.dim() == 2:
            return (mask.cpu().numpy() != 0).sum(1).tolist()
        if not self.has_tokens:
            return []
        tokens = self.batch.cpu().numpy()
        endings = tokens[:, -1].tolist()
        is_real = tokens != max(set(endings), key=endings.count)
        if not is_real.any(1).all():
            return []
        return (tokens.shape[1] - is_real[:, ::-1].argmax(1)).tolist()

    @property
    def padding(self) -> float:
        if not self.lengths:
            return 0
        padded = len(self.lengths) * max(self.lengths)
        return 1 - sum(self.lengths) / max(padded, 1)

    @property
    def batch_text(self) -> str:
        shape = shape_text(tuple(self.batch.shape))
        return f"{shape} tokens" if self.has_tokens else f"{shape} values"

    @functools.cached_property
    def trains(self) -> bool:
        """Tells whether a backward pass may follow. In evaluation mode only the innermost loop counts, as in validation."""
        if self.phase != FORWARD:
            return self.phase != GENERATION
        if self.trainer is not None:
            return not self.scene.library_frames("transformers.trainer", "prediction_step")
        functions = {
            frame.function for frame in self.scene.frames if frame.function != "fit" or not frame.source
        }
        if not functions.isdisjoint({"training_step", "fit"}):
            return True
        return self._is_amid_training and not self.seems_to_validate

    @functools.cached_property
    def _is_amid_training(self) -> bool:
        loops = running_loops(self.scene)
        if loops and not attribute(self.model, "training"):
            return needs_gradients(loops[-1])
        return cell_needs_gradients(self.scene)

    @functools.cached_property
    def seems_to_validate(self) -> bool:
        """Tells whether the code around it trains, but not with this result. A hook or a later turn may still use that."""
        is_read = self.phase == FORWARD and self.call is not None and self.trainer is None
        return is_read and self._is_amid_training and not may_reach_a_backward_pass(self.scene)

    @property
    def has_graph(self) -> bool:
        """Tells whether a graph was seen, or has gone with the unfinished comprehension that kept the model's outputs."""
        running = [frame.live.f_locals for frame in self.scene.frames if frame.function == "forward"]
        tensors = (each for names in running for each in names.values() if is_tensor(each))
        if self.scene.held(Use.GRAPH) or any(each.grad_fn is not None for each in tensors):
            return True
        if (gathering := running_comprehension(self.scene)) is None:
            return False
        return self.may_keep_graphs and DROP_THE_GRAPH.isdisjoint(map(last_name, ast.walk(gathering.node)))

    @property
    def state(self) -> int:
        """Returns the bytes that the work needs whatever its batch is."""
        return self.scene.held(Use.WEIGHTS, Use.GRADIENTS, Use.OPTIMIZER)

    @functools.cached_property
    def need(self) -> int:
        """Returns what this one pass had taken and asked for, without what its callers have gathered from earlier ones."""
        scene, figures = self.scene, self.scene.figures
        entries = [*scene.library_frames("transformers.generation.utils", "generate"), *_module_frames(scene)]
        # An unfinished list of outputs, in a comprehension or a pipeline, is freed with the pass's temporary values.
        may_gather = running_comprehension(scene) or scene.library_frames("transformers.pipelines")
        temporary = 0 if may_gather else figures.temporary
        most = scene.working - figures.temporary + temporary
        if not entries or self.phase == BACKWARD:
            return most
        inside = [
            list(frame.live.f_locals.values()) for frame in scene.frames[scene.frames.index(entries[0]) :]
        ]
        held = scene.size_of(inside, beyond=(self.model, self.inputs))
        return min(held + scene.unnamed + figures.request + temporary, most)

    @property
    def is_batch_large(self) -> bool:
        return self.phase != STEP and self.rows > 1 and self.scene.is_large(self.need, self.state)

    @property
    def may_keep_graphs(self) -> bool:
        """Tells whether gradients may be on. An error in the first layer leaves no graph to show it."""
        if self.phase == GENERATION or self.call is None or _is_under_no_grad(self.scene):
            return False
        is_on = sys.modules["torch"].is_grad_enabled()
        return is_on and any(each.requires_grad for each in parameters(self.model))

    @property
    def share_of_layers(self) -> float:
        """Returns how far the forward pass had got, by the place of the innermost layer that was running."""
        order = [id(module) for module in submodules(self.model)]
        running = [id(frame.local("self")) for frame in _module_frames(self.scene)]
        places = [order.index(each) for each in running if each in order]
        return (max(places) + 1) / len(order) if places and self.phase == FORWARD else 1

    def text(self) -> str:
        """Says what was running, as in "step 412 of training, the forward pass of `model`, a batch of ..."."""
        parts = []
        evaluation = self.scene.library_frames("transformers.trainer", "evaluation_loop")
        if evaluation and type(step := evaluation[0].local("step")) is int:
            parts.append(f"batch {step + 1:,} of evaluation")
        elif self.trainer is not None and self.trains:
            parts.append(f"step {attribute(self.trainer, 'state').global_step + 1:,} of training")
        parts.append(f"the {self.phase} of {self.name}" if self.phase != STEP else f"the {STEP}")
        if self.batch is not None:
            parts.append(f"a batch of {self.batch_text}")
        if self.padding >= 1 / 4:
            parts.append(f"{min(self.padding, 0.99):.0%} of it padding")
        return ", ".join(parts)

    @property
    def rows_text(self) -> str:
        return count_text(self.rows, "row")


def find_run(scene: Scene) -> ModelRun | None:
    if "torch" not in sys.modules:
        return None
    if generating := scene.library_frames("transformers.generation.utils", "generate"):
        frame = generating[0]
        given = {**entries_of(frame.local("model_kwargs")), "input_ids": frame.local("inputs_tensor")}
        inputs = _tensors([], given)
        return ModelRun(scene, frame.local("self"), inputs, GENERATION, _direct_call(scene, frame))
    phase = FORWARD
    if scene.library_frames("torch.autograd", "backward", "grad"):
        phase = BACKWARD
    elif optimizer_in_step(scene) is not None:
        phase = STEP
    for frame in _module_frames(scene) if phase == FORWARD else ():
        if parameters(model := frame.local("self")):  # a loss is a module too
            inputs = _tensors(frame.local("args") or (), frame.local("kwargs") or {})
            return ModelRun(scene, model, inputs, phase, _direct_call(scene, frame))
    if steps := scene.library_frames("transformers.trainer", "training_step", "prediction_step"):
        inputs = _tensors([], entries_of(steps[0].local("inputs")))
        return ModelRun(scene, steps[0].local("model"), inputs, phase, None)
    if phase == FORWARD and not scene.is_large(scene.held(Use.GRAPH)):
        gathering, run = running_comprehension(scene), _finished_call(scene, phase)
        return run if gathering and run and run.call and run.call.node in ast.walk(gathering.node) else None
    return _finished_call(scene, phase)


def is_building_a_model(scene: Scene) -> bool:
    """Tells whether weights were being made, loaded or moved."""
    building = (frame for frame in scene.frames if frame.function in ("__init__", "_apply"))
    if any(is_module(frame.local("self")) for frame in building):
        return True
    calls = [*scene.passed, *((frame.module, frame.function) for frame in scene.frames)]
    return ("transformers.modeling_utils", "from_pretrained") in calls or any(
        module.startswith("torch.nn.") and function in ("__init__", "reset_parameters")
        for module, function in calls
    )


def optimizer_in_step(scene: Scene) -> Any:
    owners = (frame.local("self") for frame in scene.frames if frame.function in ("step", "wrapper"))
    return next(
        (inner_optimizer(each) for each in owners if is_instance(each, "torch.optim", "Optimizer")), None
    )


def _is_under_no_grad(scene: Scene) -> bool:
    """Reads the code, since the error has left any such block by now."""
    blocks = [each for frame in scene.own_frames for each in frame.statements if isinstance(each, ast.With)]
    contexts = {last_name(item.context_expr) for block in blocks for item in block.items}
    has_a_decorator = bool(scene.library_frames("torch.utils._contextlib"))
    return has_a_decorator or not contexts.isdisjoint({"no_grad", "inference_mode"})


def _module_frames(scene: Scene) -> list[Frame]:
    return scene.library_frames("torch.nn.modules.module", "_call_impl")


def _direct_call(scene: Scene, frame: Frame) -> Site | None:
    site = scene.caller_of(frame)
    if site is None:
        return None
    function = site.node.func
    model = function.value if last_name(function) == "generate" else function
    return site if is_module(site.frame.value(model)) else None


def inner_optimizer(owner: Any) -> Any:
    """Follows a Trainer or a scheduler to its optimizer, and accelerate's wrapper to the real one."""
    for _ in range(2):
        if is_instance(inner := attribute(owner, "optimizer"), "torch.optim", "Optimizer"):
            owner = inner
    return owner


def trained_weights(optimizer: Any) -> list[Any]:
    """Returns none for what leads to no optimizer."""
    optimizer = inner_optimizer(optimizer)
    if not is_instance(optimizer, "torch.optim", "Optimizer"):
        return []
    groups = attribute(optimizer, "param_groups") or []
    return [each for group in groups for each in group["params"] if is_tensor(each) and each.requires_grad]


def _finished_call(scene: Scene, phase: str) -> ModelRun | None:
    """After the forward pass its frames are gone, but the variables that it was called with remain."""
    for frame in reversed(scene.frames_outside_models()):
        earlier = [call for call in frame.calls if call.lineno <= frame.line]
        for call in sorted(earlier, key=lambda call: -call.lineno):
            if is_module(model := frame.value(call.func)) and parameters(model):
                named: dict[Any, Any] = {}
                for word in call.keywords:
                    value = frame.value(word.value)
                    named.update({word.arg: value} if word.arg else entries_of(value))
                inputs = _tensors([frame.value(each) for each in call.args], named)
                return ModelRun(scene, model, inputs, phase, Site(frame, call))
    return None


def _tensors(args: Any, kwargs: Any) -> dict[int | str, Any]:
    given = {**dict(enumerate(args)), **kwargs}
    inner = {name: each for value in args for name, each in entries_of(value).items()}
    return {key: value for key, value in {**inner, **given}.items() if is_tensor(value)}
