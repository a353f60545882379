"""Route `map` and `filter` through memguard for the length of one cell."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from memguard.call import inside_guarded_call

Handler = Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def replaced(owner: type | Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """`handler(original, *args, **kwargs)` gets the calls that the cell's own code makes."""
    original, thread, active = vars(owner)[name], threading.get_ident(), True

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        # cast, class_encode_column and others are built on map.
        by_datasets = sys._getframe(1).f_globals.get("__name__", "").startswith("datasets.")
        if not active or by_datasets or inside_guarded_call() or threading.get_ident() != thread:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    setattr(owner, name, intercepted)
    try:
        yield
    finally:
        active = False  # for a bound method that the cell has kept
        setattr(owner, name, original)


@contextmanager
def intercepting(on_call: Handler, on_streaming: Callable[[], None]) -> Iterator[None]:
    def guard(kind: str, _original: Any, data: Any, /, *args: Any, **kwargs: Any) -> Any:
        return on_call(kind, data, args, kwargs)

    def let_through(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        on_streaming()
        return original(*args, **kwargs)

    with ExitStack() as patches:
        for kind in ("map", "filter"):
            for owner in (Dataset, DatasetDict):
                patches.enter_context(replaced(owner, kind, functools.partial(guard, kind)))
            for owner in (IterableDataset, IterableDatasetDict):
                patches.enter_context(replaced(owner, kind, let_through))
        yield
