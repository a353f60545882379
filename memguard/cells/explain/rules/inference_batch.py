"""The batch size of an evaluation, a pipeline or a loop of predictions is too large."""

from __future__ import annotations

from memguard.cells.explain import batching
from memguard.cells.explain.editing import Cause
from memguard.cells.explain.model_run import find_run
from memguard.cells.explain.scene import Scene
from memguard.core.units import size_text


def check(scene: Scene) -> Cause | None:
    run = find_run(scene)
    if run is None or run.trains or not run.is_batch_large:
        return None
    if run.call is not None and batching.batch_loop(run) is None:
        return None
    effect = "A batch has {rows}. Each row's output is the same up to rounding and padding."
    return Cause(
        f"A batch of {run.batch_text} is too large for {run.name}: it needed over {size_text(run.need)}, "
        f"and {size_text(scene.available)} was free for it.",
        f"Lower {batching.setting_of(run)} from {run.rows:,}.",
        batching.smaller_batches(
            run, effect, batching.without_gradients(run) if run.may_keep_graphs else None
        ),
        is_of_a_model=True,
    )
