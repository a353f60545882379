"""The calls around which the cap is lifted. It counts reserved memory, which these never fill."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

# A module, an owner in it, and a function.
_RESERVING = (
    # Native libraries set up their threads' buffers as they load.
    ("importlib.machinery", "ExtensionFileLoader", "create_module"),
    ("importlib.machinery", "ExtensionFileLoader", "exec_module"),
    ("ctypes", "CDLL", "__init__"),
    ("threading", "Thread", "start"),
    # A child would keep the cap.
    ("subprocess", "Popen", "_execute_child"),
    ("multiprocessing.util", "", "spawnv_passfds"),
    ("multiprocess.util", "", "spawnv_passfds"),
    ("os", "", "system"),
    # A private map of a file counts in full. safetensors and torch.load(mmap=True) both end in the second.
    ("numpy", "memmap", "__new__"),
    ("torch", "UntypedStorage", "from_file"),
    # Rust aborts on a refusal.
    ("polars", "LazyFrame", "collect"),
)
MODULES = frozenset(module for module, _, _ in _RESERVING)

Lift = Callable[[], AbstractContextManager[None]]


@contextmanager
def lifting(lift: Lift, before_cuda: Callable[[], None]) -> Iterator[None]:
    """On every thread, since the cap is the whole process's."""

    def lifted(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with lift():
            return original(*args, **kwargs)

    def start_cuda(original: Any) -> Any:
        before_cuda()
        return original()

    with ExitStack() as patches:
        for module, owner, name in _RESERVING:
            found = getattr(sys.modules.get(module), owner, None) if owner else sys.modules.get(module)
            if hasattr(found, name):
                _wrap(patches, found, name, lifted)
        if hasattr(cuda := sys.modules.get("torch.cuda"), "_lazy_init"):
            _wrap(patches, cuda, "_lazy_init", start_cuda)
        yield


def _wrap(patches: ExitStack, owner: Any, name: str, handler: Callable[..., Any]) -> None:
    original, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return handler(original, *args, **kwargs)

    is_static = isinstance(owner, type) and (own is None or isinstance(own, staticmethod))
    setattr(owner, name, staticmethod(wrapper) if is_static else wrapper)
    patches.callback(delattr, owner, name) if own is None else patches.callback(setattr, owner, name, own)
