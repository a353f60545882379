"""Raise MemoryError for a refusal that Pillow takes for a broken file.

A codec that gets no memory says "broken data stream", or with LOAD_TRUNCATED_IMAGES leaves the image black. A loop that
skips or deletes bad files would then lose good ones. Only the C library's errno tells the two apart.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import os
import sys
from contextlib import AbstractContextManager
from typing import Any

from memguard.core.guard import refusals
from memguard.core.monitor import proc
from memguard.core.patching import wrapped

_CODEC_CALLS = (
    ("PIL.ImageFile", "ImageFile", "__init__"),
    ("PIL.ImageFile", "ImageFile", "load"),
    ("PIL.AvifImagePlugin", "AvifImageFile", "load"),
    ("PIL.TiffImagePlugin", "TiffImageFile", "load"),
    ("PIL.WebPImagePlugin", "WebPImageFile", "load"),
    ("PIL.Image", "Image", "save"),
)
_LARGEST_HEAP_STEP = 64 * 2**20  # malloc maps a larger block by itself


def raising_memory_errors() -> AbstractContextManager[None]:
    return wrapped(_CODEC_CALLS, _checked)


def _checked(owner: Any, name: str) -> Any:
    original = getattr(owner, name)

    @functools.wraps(original)
    def checked(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        number = _errno_location()()
        number[0] = 0
        try:
            result = original(*args, **kwargs)
        except Exception as error:
            if number[0] != errno.ENOMEM or refusals.is_refusal(error) or _is_heap_blocked():
                raise
        else:
            if number[0] != errno.ENOMEM or not _hides_errors() or _is_heap_blocked():
                return result
        refusals.refuse("Pillow's codec was refused the memory for this image.")

    return checked


@functools.cache
def _errno_location() -> Any:
    """Return the function that gives this thread's errno. `ctypes.get_errno` knows only the calls made by ctypes."""
    return ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int))(("__errno_location", ctypes.CDLL(None)))


def _hides_errors() -> bool:
    return bool(getattr(sys.modules.get("PIL.ImageFile"), "LOAD_TRUNCATED_IMAGES", False))


def _is_heap_blocked() -> bool:
    """Tell whether the heap has grown up to a mapping, such as CUDA's. malloc then sets ENOMEM even as it succeeds."""
    _, _, after = proc.read(os.getpid(), "maps").rpartition(b"[heap]\n")
    sbrk = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_ssize_t)(("sbrk", ctypes.CDLL(None)))
    return bool(0 <= int(after.partition(b"-")[0], 16) - sbrk(0) < _LARGEST_HEAP_STEP)
