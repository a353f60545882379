"""Another process holds much of the GPU."""

from __future__ import annotations

import sys

from memguard.cells.explain.editing import Cause
from memguard.cells.explain.scene import Scene
from memguard.core.units import GB, size_text

# CUDA's own context is outside torch's count too. The largest in published records is 1.5 GB.
_LARGEST_CONTEXT = 1.5 * GB
_NOTABLE = 1 / 4  # of the card
_FRAMEWORKS = {"tensorflow": "TensorFlow", "jax": "JAX", "cupy": "CuPy", "onnxruntime": "ONNX Runtime"}


def check(scene: Scene) -> Cause | None:
    gpu, figures = scene.figures.gpu, scene.figures
    if gpu is None:
        return None
    others = gpu.outside - min(_LARGEST_CONTEXT, _NOTABLE * gpu.total)
    if others < _NOTABLE * gpu.total or figures.asked > figures.free + others:
        return None
    taken = (
        f"{size_text(gpu.outside)} of the card's {size_text(gpu.total)} is held outside this kernel's torch"
    )
    if frameworks := [title for module, title in _FRAMEWORKS.items() if module in sys.modules]:
        return Cause(
            f"{taken}: by another process, or by {' or '.join(frameworks)} in this one.",
            "nvidia-smi lists the processes. End the one that you do not need, or keep one framework off the GPU.",
        )
    return Cause(
        f"{taken}, by another process.",
        "nvidia-smi lists the processes. Shut down the one that you do not need, which is often another notebook.",
    )
