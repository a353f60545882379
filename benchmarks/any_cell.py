"""`%memguard on` in a real kernel, which is metered from outside and killed at 115% of its limit.

python -m benchmarks.any_cell [--python PATH] [--cost] [LIBRARY ...]

Cells whose library that Python lacks are left out. A kernel serves cell after cell, until it dies.
"""

import argparse
import os
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

from benchmarks.any_cell_cases import FITTING, ROOM, SETUP, TOO_BIG
from benchmarks.kernel import Kernel
from benchmarks.meter import Meter

FATAL = 1.15
FORGET = """for _name in set(globals()) - _before - {'_before'}: del globals()[_name]
%reset -f out
import gc; gc.collect(); from memguard.sandbox.native import trim_heap; trim_heap()"""
SAVED, TOLD, UNTOLD = "stopped with a MemoryError", "died, and the next kernel said why", "FAILED"


class Notebook:
    def __init__(self, folder, python):
        self._folder, self._python = folder, python
        self.start()

    def start(self):
        """Returns what loading the extension said."""
        caches = {"MEMGUARD_CACHE_DIR": f"{self._folder}/store", "HF_DATASETS_CACHE": f"{self._folder}/cache"}
        self.kernel = Kernel(self._folder, self._python, **caches)
        said = self.kernel.must_run("%load_ext memguard").text
        self.libraries = [name for name, code in SETUP.items() if not self.kernel.run(code).error]
        self.kernel.must_run("earlier = 41\n_before = set(globals())")
        return said

    def run(self, cell):
        """Its execution, and its peak as a share of the room."""
        self.kernel.must_run(FORGET)
        with Meter(self.kernel.pid) as meter:
            limit, ended = meter.baseline + ROOM, threading.Event()
            self.kernel.must_run(f"%memguard on --memory-limit {limit}")
            (killer := threading.Thread(target=self._kill_past, args=(meter, FATAL * limit, ended))).start()
            try:
                execution = self.kernel.run(cell)
            finally:
                ended.set()
                killer.join()
        return execution, meter.extra / ROOM

    def _kill_past(self, meter, most, ended):
        while not ended.wait(0.002):
            if meter.peak > most:
                return os.kill(self.kernel.pid, signal.SIGKILL)

    def restart(self):
        self.kernel.__exit__()
        return self.start()


def too_big(notebook, cell):
    execution, share = notebook.run(cell)
    if execution.died or (after := notebook.kernel.run("print(earlier + 1)")).died:
        return (
            TOLD if "An earlier kernel in this folder died" in notebook.restart() else UNTOLD,
            share,
            execution,
        )
    is_saved = (
        execution.error in ("MemoryError", "DoesNotFit")
        and "is free" in execution.text
        and "42" in after.text
    )
    return SAVED if is_saved else UNTOLD, share, execution


def fitting(notebook, cell):
    execution, share = notebook.run(cell)
    if execution.died:
        notebook.restart()
    return UNTOLD if execution.died or execution.error else "ran", share, execution


def survival(notebook, wanted):
    holds = True
    for title, cells, attempt in (("too big", TOO_BIG, too_big), ("fit", FITTING, fitting)):
        endings, shares = Counter(), []
        for cell in (
            cell for name in notebook.libraries if not wanted or name in wanted for cell in cells[name]
        ):
            ending, share, execution = attempt(notebook, cell)
            endings[ending] += 1
            shares.append(share)
            print(
                f"{share:5.0%} {ending}: {cell[:80]!r}",
                execution.text[-900:] * (ending == UNTOLD),
                flush=True,
            )
        near = sum(share >= 0.68 for share in shares)
        print(f"{title}: {len(shares)} cells, {dict(endings)}; {near} took 68% of the room or more\n")
        holds &= not endings[UNTOLD] and endings[TOLD] <= 0.05 * len(shares)
    return holds


def cost(kernel):
    """Off and on take turns, so that the machine's drift falls on both."""
    added = {}
    for name, cell, rounds, repeats in (
        ("empty", "pass", 10, 20),
        ("long", "sum(n * n for n in range(3 * 10**7))", 9, 1),
    ):
        times = {"off": [], "on": []}
        for state in [*times] * rounds:
            kernel.must_run(f"%memguard {state}")
            for _ in range(repeats):
                began = time.perf_counter()
                kernel.must_run(cell)
                times[state].append(time.perf_counter() - began)
        off, on = (statistics.median(times[state]) if repeats > 1 else min(times[state]) for state in times)
        added[name] = on - off, on / off - 1
        print(f"{name} cell: {1000 * off:.1f} ms off, {1000 * on:.1f} ms on ({on / off - 1:+.1%})")
    return added["empty"][0] < 0.01 and added["long"][1] < 0.01


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("libraries", nargs="*")
    parser.add_argument("--python", default=sys.executable, type=lambda path: Path(path).absolute())
    parser.add_argument("--cost", action="store_true", help="time an empty and a long cell instead")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        notebook = Notebook(folder, asked.python)
        try:
            return not (cost(notebook.kernel) if asked.cost else survival(notebook, asked.libraries))
        finally:
            notebook.kernel.__exit__()


if __name__ == "__main__":
    sys.exit(main())
