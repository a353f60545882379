"""Set up the C heap and native thread pools. Each setting is skipped where it does not exist."""

from __future__ import annotations

import ctypes
import functools
import os
import signal
import sys
from typing import Any

import pyarrow
import threadpoolctl

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_M_MXFAST, _M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = 1, -1, -3
_PR_SET_PDEATHSIG = 1
_OMP_PAUSE_SOFT = 1
_FROM_MALLOC = 32 * 1024  # too large for the pools of Python and of malloc, and too small to be mapped


@functools.cache
def _libc(name: str) -> Any:
    return getattr(ctypes.CDLL(None), name, None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Return freed memory to the OS: growth into old holes would be invisible."""
    pyarrow.default_memory_pool().release_unused()
    if trim := _libc("malloc_trim"):
        trim(0)


def pin_heap() -> None:
    """Make malloc free large blocks at once, so that a small batch scales to a large one."""
    if mallopt := _libc("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
        mallopt(_M_TRIM_THRESHOLD, 128 * 1024)
        bytearray(100 * 1024)  # only such a free trims the top of a thread's own arena; malloc_trim does not


def unpin_heap() -> None:
    """Gives malloc the thresholds that it reaches by itself, once it has freed a large block."""
    if mallopt := _libc("mallopt"):
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 64 * 2**20)


def release_arena_top() -> None:
    """Give back the free top of this thread's own arena, in which a fork's growth would be invisible.

    Once a request has been refused, even the main thread has such an arena. Only a child may call this, since it fixes
    malloc's thresholds.
    """
    if (sbrk := _libc("sbrk")) is not None:
        sbrk.restype, sbrk.argtypes = ctypes.c_void_p, [ctypes.c_ssize_t]
        block = ctypes.create_string_buffer(_FROM_MALLOC)
        if ctypes.addressof(block) > sbrk(0):
            pin_heap()
            unpin_heap()


def keep_heap() -> None:
    """Makes malloc reuse a row's buffers, instead of returning and faulting them in again for each row."""
    unpin_heap()
    if mallopt := _libc("mallopt"):
        mallopt(_M_MXFAST, 0)  # or a tokenizer's many small strings are all merged again after each batch


def die_with_parent() -> None:
    if prctl := _libc("prctl"):
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


@functools.lru_cache(maxsize=1)
def _pools(modules: int) -> Any:
    """Return the native thread pools.

    Finding the pools reads every loaded library, so it is done again only after an import.
    """
    return threadpoolctl.ThreadpoolController()


def pause_openmp() -> None:
    """End OpenMP's idle threads. A fork inherits none of them, and would wait for them for ever."""
    for pool in _pools(len(sys.modules)).select(user_api="openmp").lib_controllers:
        if pause := getattr(pool.dynlib, "omp_pause_resource_all", None):
            pause(_OMP_PAUSE_SOFT)


def end_openblas_threads() -> None:
    """End OpenBLAS's idle threads.

    Setting OpenBLAS's width starts a thread for every CPU, and each spins for a tenth of a second.

    This is what OpenBLAS itself calls before a fork, so they start again if they are needed.
    """
    for pool in _pools(len(sys.modules)).select(internal_api="openblas").lib_controllers:
        end = getattr(pool.dynlib, "blas_thread_shutdown_", None)
        if end and pool.threading_layer == "pthreads" and sys.platform == "linux":
            end()


def current_threads() -> int:
    """Return the width of the widest native pool in this process."""
    widths = [pool["num_threads"] or 1 for pool in _pools(len(sys.modules)).info()]
    if torch := sys.modules.get("torch"):
        widths.append(torch.get_num_threads())
    return max(widths, default=1)


def set_threads(count: int) -> None:
    """Set the width of every native thread pool.

    Only a child may call this, since the variables reach libraries that it has yet to import.
    """
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
    _pools(len(sys.modules)).limit(limits=count)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)
    if opencv := sys.modules.get("cv2"):
        opencv.setNumThreads(0)  # its pool does not survive a fork at any width
