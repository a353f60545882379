"""torch has reserved enough of the GPU, but in pieces that are too small for the request."""

from __future__ import annotations

from memguard.cells.explain.editing import Cause
from memguard.cells.explain.scene import Scene
from memguard.core.units import size_text

_NOTABLE = 1 / 10  # of the card; every long run leaves a little


def check(scene: Scene) -> Cause | None:
    figures = scene.figures
    if not figures.asked or figures.fragments < max(figures.asked, _NOTABLE * figures.limit):
        return None
    return Cause(
        f"The GPU is fragmented: torch holds {size_text(figures.fragments)} that no tensor uses, "
        f"but in no piece as large as the {size_text(figures.asked)} that was asked for.",
        "Restart the kernel, and before torch first uses the GPU set "
        'os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True".',
    )
