"""A model is handed all the rows in one call."""

from __future__ import annotations

from memguard.cells.explain import batching
from memguard.cells.explain.editing import Cause
from memguard.cells.explain.model_run import find_run
from memguard.cells.explain.scene import Scene
from memguard.core.units import size_text


def check(scene: Scene) -> Cause | None:
    run = find_run(scene)
    if run is None or run.trains or not run.is_batch_large or run.call is None:
        return None
    return Cause(
        f"One call hands {run.name} all {run.rows_text} at once, as {run.batch_text}. It needed over "
        f"{size_text(run.need)}, and {size_text(scene.available)} was free for it.",
        "Call it on a batch of rows at a time, and join the outputs.",
        batching.in_batches(run),
        is_of_a_model=True,
    )
