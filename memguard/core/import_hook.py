"""Hear when a library that we patch is imported in the middle of a cell."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from typing import Any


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
