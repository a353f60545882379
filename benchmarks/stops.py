"""Seeded stops at random moments, in a real kernel that is metered from outside. None may do harm in silence.

python -m benchmarks.stops [--python PATH] [--stops 300] [--seed 0] [KIND ...]

A filler leaves the work a random part of what it needs. Only runs whose work was stopped are counted. The kernel is killed
at 115% of its limit, except in an import, which may pass the limit in order to finish.
"""

import argparse
import random
import re
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.any_cell import FATAL, FORGET, killing_past
from benchmarks.kernel import Kernel
from benchmarks.meter import Meter
from benchmarks.stop_cases import KINDS

MB = 10**6
ROOM, MARGIN, IMPORT_ALLOWANCE = 400 * MB, 40 * MB, 500 * MB
SETUP = "%load_ext memguard\nimport importlib.util, pickle, subprocess, sys, time, numpy as np, pandas as pd"
HANG_SECONDS = 60


class Trials:
    def __init__(self, folder, python):
        self._folder, self._python, self.kernel = folder, python, None
        self.restart()

    def restart(self):
        self.close()
        self.kernel = Kernel(self._folder, self._python, MEMGUARD_CACHE_DIR=f"{self._folder}/store")
        self.kernel.must_run(f"{SETUP}\n_before = set(globals())")

    def close(self):
        if self.kernel is not None:
            self.kernel.__exit__()

    def has(self, case):
        return self.kernel.value(f"bool(importlib.util.find_spec({case.library!r}))")

    def run(self, kind, case, draws):
        """Its ending, its peak as a share of the limit, and what it showed."""
        prepare = case.prepare if kind == "imports" else f"import {case.library}\n{case.prepare}"
        self.kernel.must_run(f"%memguard off\n{FORGET}")
        self.kernel.must_run(f"import random; random.seed({draws.random()})\n{prepare}")
        filler = ROOM - MARGIN - int(draws.random() * case.megabytes * MB)
        with Meter(self.kernel.pid) as meter:
            limit = meter.baseline + ROOM
            self.kernel.must_run(f"%memguard on --memory-limit {limit}")
            with killing_past(
                self.kernel.pid, meter, limit + IMPORT_ALLOWANCE if kind == "imports" else FATAL * limit
            ):
                # A last line, since a stop that has waited for the work to end needs one to stop at.
                self.kernel.start(f"filler = np.ones({filler}, 'u1')\n{case.work}\nended = True")
                execution = self.kernel.finish(HANG_SECONDS)
        return self._judge(execution, case), meter.peak / limit, execution.text

    def _judge(self, execution, case):
        if execution.died:
            self.restart()
            return "HARM: the kernel died"
        if execution.error not in (None, "MemoryError"):
            return f"HARM: it ended in {execution.error}"
        said = "".join(error["evalue"] for error in execution.of_type("error"))
        after = self.kernel.run(f"filler = None\n%memguard on\nsaid = {said!r}\n{case.check}")
        if after.died:
            self.restart()
        if after.died or after.error:
            return f"HARM: {after.text[-600:] or 'the next cell killed the kernel'}"
        if not said or re.search(r"> 1 filler", execution.text):
            return "not stopped"
        return (
            "named what was half done"
            if re.search("half done|incomplete", said)
            else "left nothing half done"
        )


def stops_in(trials, kind, wanted, draws):
    cases, endings, highest = [case for case in KINDS[kind] if trials.has(case)], Counter(), 0
    while endings.total() - endings["not stopped"] < wanted:
        if kind == "imports":
            trials.restart()  # a module is imported only once
        for case in draws.sample(cases, len(cases)):
            if endings.total() - endings["not stopped"] < wanted:
                ending, share, text = trials.run(kind, case, draws)
                endings[ending.partition(":")[0]] += 1
                highest = max(highest, share)
                if ending.startswith("HARM"):
                    print(f"{case.work!r} at {share:.0%}\n{text[-900:]}\n{ending}\n", flush=True)
    print(f"{kind}: {dict(endings)}; the highest peak was {highest:.0%} of the limit", flush=True)
    return endings["HARM"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--python", default=sys.executable, type=lambda path: Path(path).absolute())
    parser.add_argument("--stops", default=300, type=int)
    parser.add_argument("--seed", default=0, type=int)
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(folder, asked.python)
        try:
            kinds = [kind for kind in asked.kinds or KINDS if any(map(trials.has, KINDS[kind]))]
            each = -(-asked.stops // len(kinds))
            return bool(
                sum(stops_in(trials, kind, each, random.Random(f"{asked.seed} {kind}")) for kind in kinds)
            )
        finally:
            trials.close()


if __name__ == "__main__":
    sys.exit(main())
