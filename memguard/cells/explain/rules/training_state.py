"""The weights fit, but not with the gradients and the optimizer's state that training adds."""

from __future__ import annotations

from typing import Any

from memguard.cells.explain.editing import Cause
from memguard.cells.explain.model_run import (
    ModelRun,
    find_run,
    inner_optimizer,
    optimizer_in_step,
    parameters,
    trained_weights,
    weight_bytes,
)
from memguard.cells.explain.scene import Scene
from memguard.cells.explain.values import attribute
from memguard.core.objects.footprints import Use
from memguard.core.units import size_text

# The copies of each trained weight that an optimizer keeps.
_COPIES = {
    "Adam": 2,
    "AdamW": 2,
    "Adamax": 2,
    "NAdam": 2,
    "RAdam": 2,
    "Adadelta": 2,
    "RMSprop": 1,
    "Adagrad": 1,
}
_MOST_OF_THE_ROOM = 0.85  # a step needs some for its own temporary values


def check(scene: Scene) -> Cause | None:
    run = find_run(scene)
    is_stepping = any(module.startswith("torch.optim") for module, _ in scene.passed)
    optimizer = _optimizer(scene, run, is_stepping=is_stepping)
    trained = trained_weights(optimizer)
    if not trained:
        return None
    size, name = weight_bytes(trained), type(optimizer).__name__
    has_momentum = name == "SGD" and attribute(optimizer, "defaults")["momentum"]
    copies = 1 if has_momentum else _COPIES.get(name, 0)
    weights = max(size, weight_bytes(parameters(run.model)) if run else 0)
    need = weights + size + copies * size
    if is_stepping or optimizer_in_step(scene) is not None:
        need += 2 * max(weight_bytes([each]) for each in trained)
    room = scene.available + scene.held(Use.WEIGHTS, Use.GRADIENTS, Use.OPTIMIZER)
    if need < _MOST_OF_THE_ROOM * room or not scene.is_large(need):
        return None
    state = f", and {name}'s state {size_text(copies * size)}" if copies else ""
    return Cause(
        f"Training needs about {size_text(need)} before any batch, and {size_text(room)} is there for it: the weights "
        f"take {size_text(weights)}, their gradients {size_text(size)}{state}.",
        "Train fewer weights, with LoRA or by freezing layers, or use an optimizer with less state, such as Adafactor.",
    )


def _optimizer(scene: Scene, run: ModelRun | None, *, is_stepping: bool) -> Any:
    """Returns the one that was stepping, or else the one that trains the running model."""
    if (optimizer := optimizer_in_step(scene)) is not None:
        return optimizer
    values = [value for _, value in scene.variables()]
    if run is not None and run.trains:
        weights = set(map(id, parameters(run.model)))
        for value in (run.trainer, *values):
            if not weights.isdisjoint(map(id, trained_weights(value))):
                return inner_optimizer(value)
    if is_stepping:  # the guard has let the step finish
        return inner_optimizer(max(filter(trained_weights, values), key=scene.held_by, default=None))
    return None
