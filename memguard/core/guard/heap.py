"""Give freed memory back, so that the cap means what it says.

malloc keeps a freed stretch of its heap mapped while anything above it lives. The cap cannot stop that stretch from being
filled again, and Python turns to it as soon as the cap refuses anything else. So they are taken out of use.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
from collections.abc import Callable

from memguard.core.monitor import proc
from memguard.core.process.native import trim_heap

_SMALLEST, _LARGE = 2**17, 2**25
_HARMLESS_SHARE = 1 / 25  # of the limit: small stretches that add up to less are left in use
_MOST_SMALL = 5000  # in a process's life, since each splits a mapping, and Linux allows 65,530 of those
_SEEDS = 2000
_NO_ACCESS, _MAP_FIXED = 0, 0x10

_small_taken = 0
_out_of_reach = 0  # free bytes that the latest search had to leave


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
    libc.malloc.restype = libc.realloc.restype = libc.mmap.restype = address
    libc.malloc.argtypes, libc.free.argtypes = [size], [address]
    libc.realloc.argtypes = [address, size]
    libc.mmap.argtypes = [address, size, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    return libc


@functools.cache
def _seeds(libc: ctypes.CDLL) -> list[int]:
    """Allocate a few blocks in this thread's arena.

    After its first refusal malloc moves a thread to another arena, and turns to the old one only when refused again.

    realloc stays in its block's own arena, so these small blocks from before any refusal are the way back into that one.
    """
    return [libc.malloc(1) for _ in range(_SEEDS)]


def prepare() -> None:
    """Call this before the cap can refuse anything."""
    if (libc := _glibc()) is not None:
        _seeds(libc)


def give_back(limit: int) -> None:
    """Call this with no cap in force. It costs only addresses, of which a process has terabytes."""
    global _out_of_reach
    trim_heap()
    if (libc := _glibc()) is None or not _mapped():
        return
    free, harmless = _free_bytes(libc), int(_HARMLESS_SHARE * limit)
    _out_of_reach = min(_out_of_reach, free)
    if free - _out_of_reach < min(harmless, _LARGE):
        return
    _take_stretches(libc, libc.malloc, free, harmless)
    if (free := _free_bytes(libc)) > harmless:
        seeds = _seeds(libc)
        _take_stretches(libc, lambda size: libc.realloc(seeds.pop(), size) if seeds else None, free, harmless)
        free = _free_bytes(libc)
    _out_of_reach = free


def _free_bytes(libc: ctypes.CDLL) -> int:
    usage = libc.mallinfo2()
    return usage.fordblks - usage.keepcost  # the top of the heap has just been trimmed


def _mapped() -> int:
    return proc.sizes(os.getpid()).get(b"VmData", 0)


def _take_stretches(
    libc: ctypes.CDLL, allocate: Callable[[int], int | None], left: int, harmless: int
) -> None:
    """Take the longest first. A block for which nothing new was mapped is one that the cap could not have refused."""
    global _small_taken
    size = left
    while (size := min(size, left)) >= _SMALLEST:
        if size < _LARGE and (left < harmless or _small_taken >= _MOST_SMALL):
            return
        before = _mapped()
        if not (block := allocate(size)):
            return
        if _mapped() <= before:
            # The block is ours and is never freed. Only its whole pages go, so malloc's own records stay.
            first = -(-block // mmap.PAGESIZE) * mmap.PAGESIZE
            length = (block + size - first) // mmap.PAGESIZE * mmap.PAGESIZE
            libc.mmap(first, length, _NO_ACCESS, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
            left -= size
            _small_taken += size < _LARGE
        else:
            # Freeing the whole block would change the size from which malloc uses mmap.
            libc.free(libc.realloc(block, 1))
            left += max(_mapped() - before, 0)  # an arena other than the first keeps what it has mapped
            size = size * 3 // 4
