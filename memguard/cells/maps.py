"""Route `map` and `filter` through memguard for the length of one cell."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from memguard.core.patching import inside_guarded_call, patched

Handler = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]
_OUR_FRAMES = 3  # above the caller: the check, the guard and the patch's wrapper


def _is_the_cells_own() -> bool:
    """cast, class_encode_column and others are built on map, and so is our own run."""
    caller = sys._getframe(_OUR_FRAMES).f_globals.get("__name__", "")
    return not caller.startswith("datasets.") and not inside_guarded_call()


@contextmanager
def intercepting(on_call: Handler, on_streaming: Callable[[], None]) -> Iterator[None]:
    def guard(kind: str, original: Any, data: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_call(kind, data, args, kwargs) if _is_the_cells_own() else original(data, *args, **kwargs)

    def let_through(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if _is_the_cells_own():
            on_streaming()
        return original(*args, **kwargs)

    with ExitStack() as patches:
        for kind in ("map", "filter"):
            for owner in (Dataset, DatasetDict):
                patches.enter_context(patched(owner, kind, functools.partial(guard, kind)))
            for owner in (IterableDataset, IterableDatasetDict):
                patches.enter_context(patched(owner, kind, let_through))
        yield
