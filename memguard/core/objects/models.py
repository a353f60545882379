"""Recognise models, and what a first call may do to one without that being state."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from memguard.core.libraries import is_instance, is_library
from memguard.core.patching import patched

_MODELS = (
    ("transformers.pipelines.base", "Pipeline"),
    ("onnxruntime", "InferenceSession"),
)
_PREPROCESSORS = (
    ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    ("transformers.processing_utils", "ProcessorMixin"),
    ("transformers.feature_extraction_utils", "FeatureExtractionMixin"),
    ("transformers.image_processing_base", "ImageProcessingMixin"),
)
_TELLING_VALUES = 16


def is_library_model(value: object) -> bool:
    if is_instance(value, "torch.nn", "Module"):
        return is_library(type(value).__module__)
    return any(is_instance(value, *kind) for kind in _MODELS)


def is_preprocessor(value: object) -> bool:
    return any(is_instance(value, *kind) for kind in _PREPROCESSORS)


def outline(tensor: Any) -> object:
    """Return a tensor's shape and first values.

    A tensor's outline is the same on any device, while that of one filled from the rows differs.
    """
    first = None if tensor.is_meta else tensor.detach().reshape(-1)[:_TELLING_VALUES].cpu().tolist()
    return ("tensor", tuple(tensor.shape), first)


def weights_in_outline(model: Any) -> object:
    module = model if is_instance(model, "torch.nn", "Module") else getattr(model, "model", None)
    if not is_instance(module, "torch.nn", "Module"):
        return None
    floats = (each for each in module.parameters() if type(each).__name__ == "Parameter")  # type: ignore[union-attr]
    return [outline(each) for each in floats]  # a quantised layer rearranges its own on its first call


@contextmanager
def without_idle_draws() -> Iterator[None]:
    """Keep needless random draws from counting as state.

    A pipeline's DataLoader draws a seed for workers that it does not have. No output depends on it.
    """
    loading = sys.modules.get("torch.utils.data.dataloader")
    if loading is None or "transformers.pipelines" not in sys.modules:
        yield
        return

    def begin(original: Any, iterator: Any, loader: Any) -> None:
        is_idle = not loader.num_workers and type(loader.dataset).__module__.startswith(
            "transformers.pipelines"
        )
        with sys.modules["torch"].random.fork_rng(devices=[], enabled=is_idle):
            original(iterator, loader)

    with patched(loading._BaseDataLoaderIter, "__init__", begin):
        yield
