"""Each faulty cell is profiled, and its rewrite is then run at full size in plain datasets.

python -m benchmarks.advice [--show] [WORD ...]    the cells whose names hold any of the words
"""

import argparse
import contextlib
import io
import multiprocessing
import os
import sys
import tempfile
import uuid
from dataclasses import astuple, dataclass
from pathlib import Path

import datasets
import numpy as np
from IPython.core.interactiveshell import InteractiveShell

import memguard
from benchmarks import workloads
from benchmarks.advice_cells import CASES, COMMON
from benchmarks.meter import Meter
from memguard.core.machine.memory import tree_use
from memguard.core.process.native import trim_heap

bert = workloads.tokenizer("google-bert/bert-base-uncased")
folder = Path("files")


@dataclass(frozen=True)
class Outcome:
    report: str
    rewrite: str | None
    fault: str = ""


def on_disk(dataset):
    dataset.save_to_disk(name := uuid.uuid4().hex)
    return datasets.load_from_disk(name)


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate).astype("float32")


def pitch(features):
    return int(np.array(features)[:, 20].argmax())


def attempt(case):
    """In the working folder, which it fills."""
    folder.mkdir()
    shell = InteractiveShell.instance()

    def run(cell):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            shell.run_cell(cell, store_history=True).raise_error()

    for cell in ["%load_ext memguard", COMMON, *case.setup.split("---\n")]:
        run(cell)
    trim_heap()
    run(f"%%memguard profile --memory-limit {tree_use() + case.room * 10**6}\n{case.cell}")
    report = memguard.last_report()
    if report.rewrite is None:
        return Outcome(repr(report), None)
    try:
        with Meter(os.getpid()) as meter:
            run(report.rewrite)
        fault = "" if eval(case.check, shell.user_ns) else "the result is wrong"
        fault = fault or f"it took {meter.extra / 1e6:.0f} MB" * (meter.extra > case.room * 10**6)
    except Exception as error:
        fault = f"it raised {error!r}"
    return Outcome(repr(report), report.rewrite, fault)


def in_a_new_notebook(case):
    def work(answers):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
            os.chdir(home)
            os.environ.update(MEMGUARD_CACHE_DIR=f"{home}/store", IPYTHONDIR=f"{home}/ipython")
            datasets.config.HF_DATASETS_CACHE = Path(home, "cache")
            answers.send(astuple(attempt(case)))  # the shell has taken over __main__

    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=work, args=(theirs,))
    process.start()
    theirs.close()
    try:
        return Outcome(*ours.recv())
    finally:
        process.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--show", action="store_true", help="print each report")
    asked = parser.parse_args()
    datasets.disable_progress_bars()
    sys.modules["benchmarks.advice"] = sys.modules[__name__]
    exec(COMMON, {})  # so that no notebook has to import it all again
    outcomes = []
    for case in (case for case in CASES if not asked.words or any(word in case.name for word in asked.words)):
        outcomes.append(outcome := in_a_new_notebook(case))
        print(
            f"{case.name}: {'no rewrite' if outcome.rewrite is None else outcome.fault or 'right'}",
            flush=True,
        )
        if asked.show or outcome.fault:
            print(outcome.report, end="\n\n", flush=True)
    rewritten = [outcome for outcome in outcomes if outcome.rewrite is not None]
    right = sum(not outcome.fault for outcome in rewritten)
    print(f"{len(rewritten)} of {len(outcomes)} cells got a rewrite, and {right} of those were right.")
    return len(rewritten) < 0.8 * len(outcomes) or right < len(rewritten)


if __name__ == "__main__":
    sys.exit(main())
