"""Patch libraries for a while, also as they are imported, and mark the threads that are inside a call of ours."""

from __future__ import annotations

import functools
import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any

_thread = threading.local()


@contextmanager
def guarded_call() -> Iterator[None]:
    """Mark this thread as inside a call of ours, so that a magic lets nested maps through."""
    outer = inside_guarded_call()
    _thread.inside, _thread.calls = True, guarded_calls_made() + 1
    try:
        yield
    finally:
        _thread.inside = outer


def inside_guarded_call() -> bool:
    return getattr(_thread, "inside", False)


def guarded_calls_made() -> int:
    return getattr(_thread, "calls", 0)


@contextmanager
def patched(owner: Any, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """Patch a function for a while. `handler(original, *args, **kwargs)` gets the calls made on this thread."""
    member, thread = vars(owner)[name], threading.get_ident()
    is_wrapped = isinstance(member, classmethod | staticmethod)
    wrapper, handlers = _wrapper_of(member.__func__ if is_wrapped else member, name)
    outer = handlers.get(thread)
    handlers[thread] = handler
    try:
        with replaced(owner, name, type(member)(wrapper) if is_wrapped else wrapper):
            yield
    finally:
        handlers[thread] = outer  # someone may have kept the wrapper


@functools.lru_cache(maxsize=1024)
def _wrapper_of(original: Any, _name: str) -> tuple[Any, dict[int, Callable[..., Any] | None]]:
    """Return the same wrapper each time, or one that a cell has kept could not be pickled by its name in the next."""
    handlers: dict[int, Callable[..., Any] | None] = {}

    @functools.wraps(original)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        if handler := handlers.get(threading.get_ident()):
            return handler(original, *args, **kwargs)
        return original(*args, **kwargs)

    return intercepted, handlers


@contextmanager
def replaced(owner: Any, name: str, new: Any) -> Iterator[None]:
    """Set an attribute for a while. If the user has put something else there meanwhile, that stays."""
    old = vars(owner).get(name)
    setattr(owner, name, new)
    try:
        yield
    finally:
        if vars(owner).get(name) is new:
            delattr(owner, name) if old is None else setattr(owner, name, old)


class _Finder:
    def __init__(self, is_wanted: Callable[[str], bool], on_import: Callable[[str], None]) -> None:
        self._is_wanted, self._on_import, self._thread = is_wanted, on_import, threading.get_ident()
        self._is_asking = False

    def find_spec(self, name: str, _path: Any = None, _target: Any = None) -> ModuleSpec | None:
        if self._is_asking or threading.get_ident() != self._thread or not self._is_wanted(name):
            return None
        if name in sys.modules:  # a reload
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is not None and isinstance(loader := spec.loader, SourceFileLoader):
            usual = loader.exec_module  # another finder of ours may have set it

            def exec_module(module: Any) -> None:
                vars(loader).pop("exec_module", None)
                usual(module)
                if self in sys.meta_path:
                    self._on_import(name)

            vars(loader)["exec_module"] = exec_module
        return spec


@contextmanager
def after_imports(is_wanted: Callable[[str], bool], on_import: Callable[[str], None]) -> Iterator[None]:
    sys.meta_path.insert(0, finder := _Finder(is_wanted, on_import))
    try:
        yield
    finally:
        with suppress(ValueError):
            sys.meta_path.remove(finder)


@contextmanager
def wrapped(
    functions: Sequence[tuple[str, str, str]], wrapper_of: Callable[[Any, str], Any]
) -> Iterator[None]:
    """Replace each function with `wrapper_of(owner, name)` for a while, even if its module is imported meanwhile.

    A function is named by its module, its class or "", and its own name.
    """

    def wrap(module: str) -> None:
        for _, owner_name, name in (entry for entry in functions if entry[0] == module):
            found = sys.modules.get(module)
            owner = getattr(found, "__dict__", {}).get(owner_name) if owner_name else found
            if owner is not None and hasattr(owner, name):
                patches.enter_context(replaced(owner, name, wrapper_of(owner, name)))

    modules = dict.fromkeys(module for module, _, _ in functions)
    with ExitStack() as patches:
        for module in modules:
            wrap(module)
        patches.enter_context(after_imports(modules.__contains__, wrap))
        yield
