"""Hear of each request for memory that is refused, before a handler can swallow its error.

Linux tells nobody of a refusal, so the error is the only sign. From Python 3.12, `sys.monitoring` reports each one. Before
that, only tracing does, which halves the speed of every line. There the error types' `__init__` is wrapped instead.
OSError's cannot be, since Python then stops choosing its subclass by the error's number.
"""

from __future__ import annotations

import ctypes
import linecache
import math
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.core.machine import cuda
from memguard.core.patching import after_imports
from memguard.core.process.failure import text_of

# How libraries word a refusal that is no MemoryError.
_WORDINGS = (
    "DefaultCPUAllocator",
    "Cannot allocate memory",
    "bad_alloc",
    "Insufficient memory",
    "(bad allocation)",
    "C error: out of memory",
)
_OF_LIBRARIES = {"pandas.errors": "ParserError", "duckdb": "OutOfMemoryException", "cv2": "error"}
_ASKED = re.compile(r"(?:allocate|of size|mmap) (\d+(?:\.\d*)?) ?([KMGTPE]iB)?")
_RAISES_IT = re.compile(r"\braise\b|MemoryError\(")
_FREE_TOOLS = (3, 4)  # the ids that sys.monitoring keeps for no kind of tool
_FLAGS_WORD, _IMMUTABLE = 21, 1 << 8  # where tp_flags is in a type; Py_TPFLAGS_IMMUTABLETYPE

OnRefusal = Callable[[BaseException, FrameType], None]


def _may_be_one(error: BaseException) -> bool:
    return (
        isinstance(error, (MemoryError, RuntimeError, OSError))
        or type(error).__name__ in _OF_LIBRARIES.values()
    )


def is_refusal(error: BaseException) -> bool:
    """Judge by the error's type and text alone. memguard's own errors and a GPU's are no refusals."""
    if not _may_be_one(error) or isinstance(error, MemGuardError):
        return False
    if isinstance(error, MemoryError):
        return not cuda.is_out_of_memory(error)
    # Another type's text may come from code that expects a finished object.
    text = " ".join(each for each in error.args if type(each) is str)
    return any(wording in text for wording in _WORDINGS)


def _is_deliberate(error: BaseException, frame: FrameType) -> bool:
    """Tell whether the line made the error itself, as `raise MemoryError("the pool is full")` does."""
    frame, line = [(frame, frame.f_lineno), *traceback.walk_tb(error.__traceback__)][-1]
    return bool(_RAISES_IT.search(linecache.getline(frame.f_code.co_filename, line or 0)))


def size_asked(error: BaseException) -> int:
    """Return 0 where the error does not say."""
    if type(error).__module__.startswith("numpy") and {"shape", "dtype"} <= vars(error).keys():
        return math.prod(vars(error)["shape"]) * vars(error)["dtype"].itemsize  # its text rounds the size
    asked = _ASKED.search(text_of(error))
    return int(float(asked[1]) * 1024 ** " KMGTPE".index((asked[2] or " ")[0])) if asked else 0


@contextmanager
def hearing(listener: OnRefusal) -> Iterator[None]:
    """Listen for refused requests.

    `listener(error, frame)` is called on the error's thread, at least once before any handler runs.
    """
    busy_threads: set[int] = set()

    def hear(error: BaseException) -> None:
        if (
            thread := threading.get_ident()
        ) in busy_threads:  # with no memory at all, listening fails in its turn
            return
        busy_threads.add(thread)
        try:
            if is_refusal(error) and not _is_deliberate(error, sys._getframe(2)):
                listener(error, sys._getframe(2))
        except Exception:  # the error that is on its way must not be replaced by one of ours
            pass
        finally:
            busy_threads.discard(thread)

    def wrap_librarys(module: str) -> None:
        # A module of the user's may have the same name.
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(_OF_LIBRARIES[module])
        if isinstance(kind, type) and issubclass(kind, Exception):
            _wrap_init(stack, kind, hear)

    with ExitStack() as stack:
        if sys.version_info >= (3, 12):
            _hear_raises(stack, hear)
        else:
            numpys = [kind for kind in MemoryError.__subclasses__() if kind.__module__.startswith("numpy")]
            for kind in (MemoryError, RuntimeError, *numpys):
                if "__init__" in vars(kind):
                    _wrap_init(stack, kind, hear)
            for module in _OF_LIBRARIES:
                wrap_librarys(module)
            stack.enter_context(after_imports(_OF_LIBRARIES.__contains__, wrap_librarys))
        yield


def _hear_raises(stack: ExitStack, hear: Callable[[BaseException], None]) -> None:
    def on_raise(_code: object, _offset: int, error: BaseException) -> None:
        if _may_be_one(error):
            hear(error)

    monitoring = vars(sys)["monitoring"]
    for tool in [tool for tool in _FREE_TOOLS if monitoring.get_tool(tool) is None][:1]:
        monitoring.use_tool_id(tool, "memguard")
        stack.callback(monitoring.free_tool_id, tool)
        monitoring.register_callback(tool, monitoring.events.RAISE, on_raise)
        stack.callback(monitoring.register_callback, tool, monitoring.events.RAISE, None)
        monitoring.set_events(tool, monitoring.events.RAISE)
        stack.callback(monitoring.set_events, tool, 0)


def _wrap_init(stack: ExitStack, kind: Any, hear: Callable[[BaseException], None]) -> None:
    usual = kind.__init__

    def init(error: BaseException, *args: Any, **kwargs: Any) -> None:
        usual(error, *args, **kwargs)
        hear(error)

    stack.callback(_set_init, kind, vars(kind).get("__init__"))
    _set_init(kind, init)


def _set_init(kind: Any, init: object) -> None:
    """Set or remove the `__init__` of a built-in type.

    Python's own types refuse an assignment by one flag. Its place is fixed in 3.10 and 3.11, and checked here.
    """
    if sys.implementation.name != "cpython":
        return
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_WORD * ctypes.sizeof(ctypes.c_void_p))
    if flags.value == kind.__flags__:
        immutable = flags.value & _IMMUTABLE
        try:
            flags.value &= ~_IMMUTABLE
            if init is None:
                del kind.__init__
            else:
                kind.__init__ = init
        finally:
            flags.value |= immutable
