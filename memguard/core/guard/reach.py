"""Find the libraries that a cell can reach, and so what a cap on its memory may safely refuse."""

from __future__ import annotations

import enum
import functools
import gc
import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

from memguard.core.libraries import is_library, is_library_file
from memguard.core.machine import cuda, gpus
from memguard.core.source.syntax import names_in_code

# Written in Rust, which aborts the process when a request is refused.
ABORTING = frozenset(
    "polars tokenizers tiktoken orjson datafusion deltalake lance lancedb daft connectorx fastexcel rustworkx".split()
)
# These start a GPU without telling us. torch does tell.
GPU_LIBRARIES = frozenset({"jax", "tensorflow", "cupy"})
# These never use a GPU of their own accord. Any other library may.
_CPU_ONLY = frozenset(
    "numpy pandas scipy sklearn pyarrow datasets PIL matplotlib seaborn polars duckdb librosa soundfile skimage "
    "statsmodels networkx h5py nltk joblib requests tqdm psutil IPython ipykernel memguard".split()
).union(sys.stdlib_module_names)
_OTHER_DEVICES = ("/dev/kfd", "/dev/accel0", "/dev/dxg")  # AMD's cards, TPUs, and any card under WSL

_WORD = re.compile(r"[^\W\d]\w*")
_IMPORTED = re.compile(r"(?:^|[;:])\s*(?:from\s+(\w+)|import\s+([\w., ]+))", re.MULTILINE)
_HIDES_ITS_CODE = re.compile(r"%(?:run|rerun)\b|(?<![.\w])(?:eval|exec|globals)\(")
_MOST_OBJECTS, _MOST_ITEMS = 5000, 30


class Cap(enum.Enum):
    AT_THE_LIMIT = enum.auto()
    AT_THE_MACHINES = enum.auto()  # refuse only what would end the kernel in any case
    ONLY_LATE = enum.auto()  # no standing cap, since nobody has measured how CUDA's reservations meet one


class Reach:
    """A reach is the libraries that some code can get at.

    `text` is a cell's source. Without one, the code may reach all that is imported.
    """

    def __init__(self, text: str | None, namespace: Mapping[str, Any]) -> None:
        self._text, self._namespace = text, namespace
        self.called: set[str] = set()  # libraries that it was seen to use

    def cap(self) -> Cap:
        aborting = {name for name in ABORTING if name in sys.modules}
        is_on_gpu = bool(cuda.started()) or "torch.cuda" in self.called
        is_on_gpu = is_on_gpu or (any(name in sys.modules for name in GPU_LIBRARIES) and _has_a_gpu())
        if not aborting and not is_on_gpu:
            return Cap.AT_THE_LIMIT
        packages = None if self._packages is None else self._packages | self.called
        if packages is None and "transformers" in sys.modules:
            aborting.discard("tokenizers")  # transformers imports it, and its calls are exempt from the cap
        if aborting and (packages is None or not aborting.isdisjoint(packages)):
            return Cap.AT_THE_MACHINES
        return Cap.ONLY_LATE if is_on_gpu and (packages is None or packages - _CPU_ONLY) else Cap.AT_THE_LIMIT

    @functools.cached_property
    def _packages(self) -> set[str] | None:
        if self._text is None or _HIDES_ITS_CODE.search(self._text):
            return None
        names = [
            name.split()[0].partition(".")[0]
            for found in _IMPORTED.findall(self._text)
            for name in "".join(found).split(",")
            if name.strip()
        ]
        values = [self._namespace.get(word) for word in set(_WORD.findall(self._text))]
        found = _packages_of([*values, *map(sys.modules.get, names)])
        return None if found is None else found.union(name for name in names if name not in sys.modules)


@functools.cache
def _has_a_gpu() -> bool:
    return bool(gpus.read_gpus()) or any(map(os.path.exists, _OTHER_DEVICES))


def _packages_of(values: list[Any]) -> set[str] | None:
    """Walk the user's own code and objects, and stop at a library's. Return None if there are too many."""
    packages: set[str] = set()
    seen: set[int] = set()
    for value in values:
        if type(value) in (str, bytes, int, float, bool, type(None)) or id(value) in seen:
            continue
        seen.add(id(value))
        if len(seen) > _MOST_OBJECTS:
            return None
        module = _module_of(value)
        package = module.partition(".")[0]
        if is_installed := is_library(module):
            packages.add(package)
        if not is_installed or package in ("builtins", "collections", "functools", "types"):
            values += _members(value, is_installed)
    return packages


def _module_of(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, ModuleType):
        return str(vars(value).get("__name__"))
    if kind is FunctionType:
        # A decorator's wrapper has its function's name, and its own globals.
        return str(value.__module__ if is_library_file(value.__code__.co_filename) else "__main__")
    if kind is type(len) and isinstance(value.__module__, str):
        return value.__module__
    return str(getattr(value if issubclass(kind, type) else kind, "__module__", ""))


def _members(value: Any, is_installed: bool) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, ModuleType | type) or kind is FunctionType:
        if is_installed:
            return ()
        if kind is not FunctionType:
            own = [each for name, each in vars(value).items() if name != "__builtins__"]
            return [*own, *vars(type)["__mro__"].__get__(value)] if issubclass(kind, type) else own
        names = names_in_code(value.__code__)
        inner = (value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value))
        return [*map(value.__globals__.get, names), *map(sys.modules.get, names), *inner]
    for container in (list, tuple, set, frozenset):
        if issubclass(kind, container):
            return list(itertools.islice(container.__iter__(value), _MOST_ITEMS))
    if issubclass(kind, dict):
        return list(itertools.islice(dict.values(value), _MOST_ITEMS))
    return gc.get_referents(value)[:_MOST_ITEMS]
