"""Functions that fail on chosen rows, each in its own way."""

import ctypes
import os
import threading

import numpy as np

import memguard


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
