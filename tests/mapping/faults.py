"""Functions that fail on chosen rows, each in its own way."""

import ctypes
import os
import threading
import time
from pathlib import Path

import numpy as np

import memguard
from tests.helpers import MB

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


def slow_down_near(limit):
    """Pauses once the process should have been stopped, so that a busy machine has seconds in which to do that."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    if (resident - shared) * _PAGE_BYTES > limit - 25 * MB:
        time.sleep(0.4)


def fill(megabytes, limit):
    block = np.empty(megabytes * MB, np.uint8)
    for start in range(0, len(block), 5 * MB):
        block[start : start + 5 * MB] = 1
        slow_down_near(limit)


def grow_for_ever():
    blocks = []
    while True:
        blocks.append(np.ones(250_000))


def deadlock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire()


FAULTS = {
    "exception": (lambda: 1 / 0, ZeroDivisionError, "row 37"),
    "779 GiB": (lambda: np.ones((480000, 435681), np.float32), MemoryError, "row 37.*779"),
    "endless growth": (grow_for_ever, memguard.MemGuardError, "row 37.*SIGKILL.*peak.*limit"),
    "segfault": (lambda: ctypes.string_at(0), memguard.MemGuardError, "row 37.*SIGSEGV.*peak.*limit"),
    "exit": (lambda: os._exit(3), memguard.MemGuardError, "row 37.*exit code 3"),
}


def failing_on(bad_rows, fault, batched):
    def function(rows):
        if set(rows["n"] if batched else [rows["n"]]) & bad_rows:
            fault()
        return {"v": rows["n"]}

    return function


def message(error):
    return " ".join([str(error), *getattr(error, "__notes__", ())])
