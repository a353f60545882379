"""Keep a storage client's retries from drawing on the user's `random`.

Clients such as gcsfs draw their pauses from it. In the middle of a map that would shift a seeded sequence,
and look like the function's own state, so that the run could not be resumed.
"""

from __future__ import annotations

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

from memguard.core.libraries import is_library
from memguard.core.patching import replaced

_generator = random.Random()
_is_ours = ContextVar(
    "is_ours", default=False
)  # it follows a call into fsspec's event loop, which the user shares


class _RandomModule:
    """This is `random` as a client sees it: a generator of our own in our transfers, and the real one in all else."""

    def __getattr__(self, name: str) -> Any:
        return getattr(_generator if _is_ours.get() and hasattr(_generator, name) else random, name)


class OwnRandom:
    """This stands in for `random` in the packages behind a filesystem, while any transfer is under way."""

    def __init__(self, filesystem: object) -> None:
        self._packages = _packages_behind(filesystem)
        self._lock, self._transfers, self._patches = threading.Lock(), 0, ExitStack()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            self._transfers += 1
            for name, module in sys.modules.copy().items():
                if name.partition(".")[0] in self._packages and _globals(module).get("random") is random:
                    self._patches.enter_context(replaced(module, "random", _RandomModule()))
        outer = _is_ours.set(True)
        try:
            yield
        finally:
            _is_ours.reset(outer)
            with self._lock:
                self._transfers -= 1
                if not self._transfers:
                    self._patches.close()


def _packages_behind(filesystem: object) -> set[str]:
    """Return the installed packages that define a filesystem, and those that its modules import."""
    names = [kind.__module__ for kind in type(filesystem).__mro__ if is_library(kind.__module__)]
    own = {name.partition(".")[0] for name in names}
    for name in names:  # it grows on the way
        if name.partition(".")[0] in own:
            for value in _globals(sys.modules.get(name)).copy().values():
                source = _module_of(value)
                # The top of a package leads to all of it, and so to libraries that no transfer needs.
                if source not in (*names, *own) and is_library(source):
                    names.append(source)
    return {name.partition(".")[0] for name in names} - sys.stdlib_module_names


def _globals(module: object) -> dict[str, Any]:
    return getattr(module, "__dict__", {})


def _module_of(value: Any) -> str:
    """Name the module that a global is, or comes from. Any other object may run code when it is asked."""
    if issubclass(type(value), ModuleType):
        return value.__name__
    return str(value.__module__) if issubclass(type(value), type | FunctionType) else ""
