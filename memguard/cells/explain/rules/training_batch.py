"""A training batch's activations do not fit."""

from __future__ import annotations

from memguard.cells.explain import batching
from memguard.cells.explain.editing import Cause
from memguard.cells.explain.model_run import find_run
from memguard.cells.explain.scene import Scene
from memguard.core.units import size_text


def check(scene: Scene) -> Cause | None:
    run = find_run(scene)
    if run is None or not run.trains or not run.is_batch_large:
        return None
    setting = batching.setting_of(run)
    accumulate = "gradient_accumulation_steps" if run.trainer is not None else "Gradient accumulation"
    return Cause(
        f"A training batch of {run.batch_text} is too large: its {run.phase} needed over {size_text(run.need)}, "
        f"and {size_text(scene.available)} was free for it.",
        f"Lower {setting} from {run.rows:,}. {accumulate} can bring the effective batch back.",
        batching.smaller_batches(
            run,
            f"A step takes {{rows}} and not {run.rows:,}, so there are more steps and the trained weights differ.",
        ),
        is_of_a_model=True,
    )
