"""A model runs with gradients on, though nothing trains it."""

from __future__ import annotations

from collections.abc import Iterator

from memguard.cells.explain import batching
from memguard.cells.explain.editing import Cause, Fix
from memguard.cells.explain.model_run import FORWARD, ModelRun, find_run
from memguard.cells.explain.scene import Scene
from memguard.core.objects.footprints import Use
from memguard.core.units import size_text

# Without gradients a pass still holds a few of its tensors at once, so the graph must be well over one of them.
_TIMES_A_TENSOR = 3


def check(scene: Scene) -> Cause | None:
    run, size = find_run(scene), scene.held(Use.GRAPH)
    if run is None or run.phase != FORWARD or run.trains or run.trainer is not None:
        return None
    if run.seems_to_validate:  # that no backward pass follows is then too unsure to state
        return None
    # The graph of a comprehension's items, or of a Sequential's earlier layers, may have gone with the error.
    if size or run.has_graph:
        size += scene.figures.temporary
    if not scene.is_large(size, run.state) or size < _TIMES_A_TENSOR * scene.figures.asked:
        return None
    return Cause(
        f"{run.name[0].upper()}{run.name[1:]} runs with gradients on, and keeps {size_text(size)} of activations for a "
        "backward pass that this code never makes.",
        "Call it under `with torch.no_grad():`.",
        _fixes(run),
        is_of_a_model=True,
    )


def _fixes(run: ModelRun) -> Iterator[Fix]:
    edits = batching.without_gradients(run)
    effect = "No gradients are kept, and the values are the same."
    # With less than this to spare, the largest layer alone may not fit.
    is_close = run.rows > 1 and 8 * run.scene.figures.asked > run.scene.available
    yield Fix(effect, edits, needs_proof=is_close)
    if batching.batch_loop(run):
        yield from batching.smaller_batches(run, "No gradients are kept, and a batch has {rows}.", edits)
    else:
        yield from batching.in_batches(run)
