"""`%memguard on` in a real kernel, which is metered from outside and killed at 115% of its limit.

python -m benchmarks.any_cell [--python PATH] [--cost] [LIBRARY ...]

Each stop's arrows and figures are checked against the cell and the meter. The cell's variables are then deleted, and
70% of the room must be usable again.

Cells whose library that Python lacks are left out. A kernel serves cell after cell, until it dies.
"""

import argparse
import ast
import os
import re
import signal
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from benchmarks.any_cell_cases import FITTING, ROOM, SETUP, TOO_BIG
from benchmarks.kernel import Kernel
from benchmarks.meter import Meter

FATAL = 1.15
DELETE = "for _name in set(globals()) - _before - {'_before'}: del globals()[_name]"
FORGET = f"""{DELETE}
%reset -f out
import gc; gc.collect(); from memguard.core.process.native import trim_heap; trim_heap()"""
GO_ON = f"{DELETE}\nprint(earlier + 1, len(b'a' * {int(0.7 * ROOM)}))"
SAVED, TOLD, UNTOLD = "stopped with a MemoryError", "died, and the next kernel said why", "FAILED"
SURVIVING = 0.98
SIZE = r"([\d.,]+ (?:bytes|[KMGT]B)|nothing)"
SCALES = {"bytes": 1, "KB": 10**3, "MB": 10**6, "GB": 10**9, "TB": 10**12}
TOLERANCE = 0.1 * ROOM  # the meter polls, and showing the error takes memory too


@contextmanager
def killing_past(pid, meter, most):
    """As a container would."""

    def watch():
        while not ended.wait(0.002):
            if meter.peak > most:
                return os.kill(pid, signal.SIGKILL)

    ended = threading.Event()
    (killer := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        ended.set()
        killer.join()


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
        """Its execution, and its meter."""
        self.kernel.must_run(FORGET)
        with Meter(self.kernel.pid) as meter:
            self.kernel.must_run(f"%memguard on --memory-limit {meter.baseline + ROOM}")
            with killing_past(self.kernel.pid, meter, FATAL * (meter.baseline + ROOM)):
                return self.kernel.run(cell), meter

    def restart(self):
        self.kernel.__exit__()
        return self.start()


def wrong_arrows(cell, text):
    """In each of these cells it is the last statement that takes the memory."""
    arrows = [
        (int(number), code.strip()) for number, code in re.findall(r"^-*> (\d+) (.*)", text, re.MULTILINE)
    ]
    if cell.startswith("%%"):
        if not arrows and "<timed exec>" in text:
            return []  # IPython 7 shows no source for any error under %%time
        return [] if arrows and cell[2:].split()[0] in arrows[0][1] else [f"arrows {arrows}"]
    sources = (cell, *SETUP.values())
    lines = {(number, line.strip()) for each in sources for number, line in enumerate(each.splitlines(), 1)}
    is_right = arrows and set(arrows) <= lines and arrows[0][0] >= ast.parse(cell).body[-1].lineno
    return [] if is_right else [f"arrows {arrows}"]


def wrong_figures(text, meter, held_after):
    """Each figure has a pattern, and the least and the most that the meter allows."""
    limit, left = meter.baseline + ROOM, max(ROOM - meter.extra, 0)
    truths = (
        (f"a limit of {SIZE}", limit, limit, 0),
        (f"had taken {SIZE}", meter.extra, meter.extra, TOLERANCE),
        (f"with {SIZE} left", left, left, TOLERANCE),
        (f"{SIZE} (?:(?:that )?was free|is free(?! now))", left, ROOM, TOLERANCE),
        (f"{SIZE} is free now", max(limit - held_after, 0), max(limit - held_after, 0), TOLERANCE),
        (f"asked for {SIZE} at once", left, float("inf"), TOLERANCE),
    )
    wrong = [] if re.search(f"{SIZE} is free", text) else ["no figure"]
    for pattern, least, most, tolerance in truths:
        for found in re.finditer(pattern, text):
            number, unit = found[1].replace("nothing", "0 bytes").replace(",", "").split()
            rounding = SCALES[unit] * (0.05 if "." in number else 0.5) + 1
            if (
                not least - tolerance - rounding
                <= float(number) * SCALES[unit]
                <= most + tolerance + rounding
            ):
                wrong.append(f"{found[0]!r}, against {least / 1e6:.0f} MB")
    return wrong


def too_big(notebook, cell):
    execution, meter = notebook.run(cell)
    share, held_after = meter.extra / ROOM, 0
    if not execution.died:
        with Meter(notebook.kernel.pid) as idle:
            held_after = idle.baseline
    if execution.died or (after := notebook.kernel.run(GO_ON)).died:
        return (
            TOLD if "An earlier kernel in this folder died" in notebook.restart() else UNTOLD,
            share,
            execution.text,
        )
    faults = wrong_arrows(cell, execution.text) + wrong_figures(execution.text, meter, held_after)
    if execution.error not in ("MemoryError", "DoesNotFit"):
        faults.append(f"it ended in {execution.error}")
    if after.error or "42" not in after.text:
        faults.append(f"it could not go on: {after.text[-400:]}")
    return UNTOLD if faults else SAVED, share, f"{execution.text[-700:]}\n{faults}"


def fitting(notebook, cell):
    execution, meter = notebook.run(cell)
    if execution.died:
        notebook.restart()
    return UNTOLD if execution.died or execution.error else "ran", meter.extra / ROOM, execution.text[-900:]


def survival(notebook, wanted):
    holds = True
    for title, cells, attempt in (("too big", TOO_BIG, too_big), ("fit", FITTING, fitting)):
        endings, shares = Counter(), []
        for cell in (
            cell for name in notebook.libraries if not wanted or name in wanted for cell in cells[name]
        ):
            ending, share, details = attempt(notebook, cell)
            endings[ending] += 1
            shares.append(share)
            print(f"{share:5.0%} {ending}: {cell[:80]!r}", details if ending == UNTOLD else "", flush=True)
        near = sum(share >= 0.68 for share in shares)
        print(f"{title}: {len(shares)} cells, {dict(endings)}; {near} took 68% of the room or more\n")
        holds &= not endings[UNTOLD] and endings[TOLD] <= (1 - SURVIVING) * len(shares)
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
