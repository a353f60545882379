"""Patch libraries for the rest of a throwaway process's life."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from memguard.core.patching import after_imports

_hooks = ExitStack()  # never closed


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function gets the original, and then the arguments of each call."""

    def install(handler: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        setattr(owner, name, wrapper)

    return install


def returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


def when_imported(patches: Mapping[str, Callable[[Any], None]]) -> None:
    """Gives each module to its function, now or as soon as it has been imported."""
    _hooks.enter_context(after_imports(patches.__contains__, lambda name: patches[name](sys.modules[name])))
    for name in [name for name in patches if name in sys.modules]:
        patches[name](sys.modules[name])
