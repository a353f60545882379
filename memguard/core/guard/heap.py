"""Give freed memory back, so that the cap means what it says.

malloc keeps a freed stretch of its heap mapped while anything above it lives. The cap cannot stop that stretch from being
filled again, and Python turns to it as soon as the cap refuses anything else. So each large one is taken out of use.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os

from memguard.core.monitor import proc
from memguard.core.process.native import trim_heap

# Above 32 MiB, a request that finds no free stretch is mapped and unmapped, and leaves malloc's settings as they were.
_SMALLEST = 33 * 2**20
_NO_ACCESS, _MAP_FIXED = 0, 0x10


class _Usage(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()
    )


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """None with another C library or allocator, or before glibc 2.33."""
    address, size = ctypes.c_void_p, ctypes.c_size_t
    try:
        libc = ctypes.CDLL("libc.so.6")
        libc.mallinfo2.restype = _Usage
    except (OSError, AttributeError):
        return None
    if ctypes.cast(libc.malloc, address).value != ctypes.cast(ctypes.CDLL(None).malloc, address).value:
        return None
    libc.malloc.restype = libc.sbrk.restype = libc.mmap.restype = address
    libc.malloc.argtypes, libc.free.argtypes, libc.sbrk.argtypes = [size], [address], [ctypes.c_ssize_t]
    libc.mmap.argtypes = [address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    return libc


def give_back() -> None:
    """Call it with no cap in force. It costs only addresses, of which a process has terabytes."""
    trim_heap()
    if (libc := _glibc()) is None:
        return
    usage = libc.mallinfo2()
    size = left = usage.fordblks - usage.keepcost  # free, but for the top of the heap
    if size < _SMALLEST:
        return
    end = libc.sbrk(0) or 0
    start = proc.heap_start(os.getpid())
    while start and (size := min(size, left)) >= _SMALLEST:
        block = libc.malloc(size) or 0
        if start <= block <= end - size:
            # The block is ours and is never freed. Only its whole pages go, so malloc's own records stay.
            first = -(-block // mmap.PAGESIZE) * mmap.PAGESIZE
            length = (block + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
            libc.mmap(first, length, _NO_ACCESS, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
            left -= size
        else:
            libc.free(block)
            size = 0 if size == _SMALLEST else max(size // 2, _SMALLEST)
