"""Give freed memory back, so that the cap means what it says.

malloc keeps a freed stretch of its heap mapped while anything above it lives. The cap cannot stop that stretch from being
filled again, and Python turns to it as soon as the cap refuses anything else. So they are taken out of use.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os

from memguard.core.monitor import proc
from memguard.core.process.native import trim_heap

_SMALLEST, _LARGE = 2**17, 2**25
_HARMLESS_SHARE = 1 / 25  # of the limit: small stretches that add up to less are left in use
_MOST_SMALL = 5000  # in a process's life, since each splits a mapping, and Linux allows 65,530 of those
_NO_ACCESS, _MAP_FIXED = 0, 0x10

_small_taken = 0


class _Usage(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    )


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """Return None with another C library or allocator, or before glibc 2.33."""
    address, size = ctypes.c_void_p, ctypes.c_size_t
    try:
        libc = ctypes.CDLL("libc.so.6")
        libc.mallinfo2.restype = _Usage
    except (OSError, AttributeError):
        return None
    if ctypes.cast(libc.malloc, address).value != ctypes.cast(ctypes.CDLL(None).malloc, address).value:
        return None
    libc.malloc.restype = libc.realloc.restype = libc.sbrk.restype = libc.mmap.restype = address
    libc.malloc.argtypes, libc.free.argtypes, libc.sbrk.argtypes = [size], [address], [ctypes.c_ssize_t]
    libc.realloc.argtypes = [address, size]
    libc.mmap.argtypes = [address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    return libc


def give_back(limit: int) -> None:
    """Call it with no cap in force. It costs only addresses, of which a process has terabytes."""
    global _small_taken
    trim_heap()
    if (libc := _glibc()) is None:
        return
    usage = libc.mallinfo2()
    size = left = usage.fordblks - usage.keepcost  # free, but for the top of the heap
    start, end = proc.heap_start(os.getpid()), libc.sbrk(0) or 0
    while start and (size := min(size, left)) >= _SMALLEST:
        if size < _LARGE and (left < _HARMLESS_SHARE * limit or _small_taken >= _MOST_SMALL):
            return
        block = libc.malloc(size) or 0
        if start <= block <= end - size:
            # The block is ours and is never freed. Only its whole pages go, so malloc's own records stay.
            first = -(-block // mmap.PAGESIZE) * mmap.PAGESIZE
            length = (block + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
            libc.mmap(first, length, _NO_ACCESS, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
            left -= size
            _small_taken += size < _LARGE
        else:
            # No stretch is that long. Freeing the whole block would change the size from which malloc uses mmap.
            libc.free(libc.realloc(block, 1))
            size = size * 3 // 4
