"""The calls around which the cap is lifted. It counts reserved memory, which these never fill."""

from __future__ import annotations

import functools
import mmap
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from memguard.patching import replaced

# A module, an owner in it, and a function.
_RESERVING = (
    # Native libraries set up their threads' buffers as they load.
    ("importlib.machinery", "ExtensionFileLoader", "create_module"),
    ("importlib.machinery", "ExtensionFileLoader", "exec_module"),
    ("ctypes", "CDLL", "__init__"),
    ("threading", "Thread", "start"),
    # A child would keep the cap.
    ("subprocess", "Popen", "_execute_child"),
    ("_posixsubprocess", "", "fork_exec"),
    # A private map of a file counts in full. safetensors and torch.load(mmap=True) both end here.
    ("torch", "UntypedStorage", "from_file"),
    # Rust aborts on a refusal.
    ("polars", "LazyFrame", "collect"),
)
MODULES = frozenset(module for module, _, _ in _RESERVING)

_EVENTS = frozenset({"os.system", "os.posix_spawn", "os.exec", "mmap.__new__"})
_PRIVATE = (mmap.ACCESS_COPY, mmap.ACCESS_DEFAULT)
_listeners: list[Callable[[], None]] = []

Lift = Callable[[], AbstractContextManager[None]]


@functools.cache
def _hear_events() -> None:
    """For functions that people import by name and pickle, and so cannot be wrapped. It idles with no listener."""

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if (
            _listeners
            and event in _EVENTS
            and (event != "mmap.__new__" or (args[0] != -1 and args[2] in _PRIVATE))
        ):
            _listeners[-1]()

    sys.addaudithook(hear)


@contextmanager
def lifting(lift: Lift, briefly: Callable[[], None], before_cuda: Callable[[], None]) -> Iterator[None]:
    """On every thread, since the cap is the whole process's."""

    def lifted(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with lift():
            return original(*args, **kwargs)

    def start_cuda(original: Any) -> Any:
        before_cuda()
        return original()

    with ExitStack() as patches:
        _hear_events()
        _listeners.append(briefly)
        patches.callback(_listeners.remove, briefly)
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
    patches.enter_context(replaced(owner, name, staticmethod(wrapper) if is_static else wrapper))
