"""Reach the calls of transformers' tokenizers and extractors, without ever importing transformers."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from memguard.core.patching import patched

IGNORED_ARGUMENT = (
    "pad_to_max_length is ignored or refused by this release of transformers, so it pads nothing."
)

_BASES = {
    "text": ("transformers.tokenization_utils_base", "PreTrainedTokenizerBase"),
    "audio": ("transformers.feature_extraction_sequence_utils", "SequenceFeatureExtractor"),
    "image": ("transformers.image_processing_base", "ImageProcessingMixin"),
}
MOST_CHANNELS = 8  # a longer second axis of audio is time
_METHODS = ("__call__", "batch_encode_plus")
INPUT_KEYWORDS = ("audio", "raw_speech", "text", "images", "text_target", "audio_target")

Handler = Callable[[str, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_thread = threading.local()


@contextmanager
def watching_preprocessors(handler: Handler) -> Iterator[None]:
    """Watch the calls of tokenizers and extractors.

    `handler(kind, preprocessor, call, args, kwargs)` gets each outermost call.

    A processor passes its input on to its own tokenizer or extractor, and is seen there.
    """

    def outermost(kind: str, original: Any, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(_thread, "handler", None) is handler:
            return original(owner, *args, **kwargs)
        outer, _thread.handler = getattr(_thread, "handler", None), handler
        try:
            return handler(kind, owner, functools.partial(original, owner), args, kwargs)
        finally:
            _thread.handler = outer

    with ExitStack() as patches:
        for kind, (module, name) in _BASES.items():
            base = getattr(sys.modules.get(module), name, None)
            classes = [] if base is None else [base]
            for known in classes:
                classes += [child for child in known.__subclasses__() if child not in classes]
                for method in (method for method in _METHODS if method in vars(known)):
                    patches.enter_context(patched(known, method, functools.partial(outermost, kind)))
        yield


def input_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = (*args[:1], *(kwargs.get(name) for name in INPUT_KEYWORDS))
    return next((value for value in given if value is not None), None)


def with_input(
    args: tuple[Any, ...], kwargs: dict[str, Any], new: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    old = input_of(args, kwargs)
    named = {name: new if value is old else value for name, value in kwargs.items()}
    return tuple(new if value is old else value for value in args), named


def is_preprocessor(value: object) -> bool:
    owner = getattr(value, "__self__", value)
    return any(kind.__module__.startswith("transformers.") for kind in type(owner).__mro__)


def ignores_pad_to_max_length() -> bool:
    """Releases that still honour the argument name it in their source."""
    base = getattr(sys.modules.get(_BASES["text"][0]), _BASES["text"][1], None)
    method = getattr(base, "_get_padding_truncation_strategies", None)
    return method is not None and "pad_to_max_length" not in method.__code__.co_consts
