"""Cells that run out of memory, in a real kernel: does each get its true cause, and a cell that works?

    python -m benchmarks.explain [FILE ...] [--only WORD ...] [--show]

The opening of explain_cases.txt, the default file, says how to write a case. explain_unseen.txt has cases that
were written without sight of the rules.
"""

import argparse
import re
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.kernel import Kernel
from memguard.cells.explain.rules import ORDER

MB = 10**6
KINDS = ("data", "model", "gpu")
CASES = Path(__file__).with_name("explain_cases.txt")
UNSEEN = CASES.with_name("explain_unseen.txt")
STAND_INS = Path(__file__).parents[1] / "tests" / "stand_in"
DATA = """import gc, json, os, pickle, numpy as np, pandas as pd
with __import__("contextlib").suppress(ImportError):
    import scipy.sparse, scipy.spatial.distance, sklearn.metrics.pairwise, sklearn.neighbors, sklearn.preprocessing"""
MODELS = """import gc, os, numpy as np, torch, torch.nn as nn, torch.nn.functional as F, transformers
from datasets import Dataset
from torch.utils.data import DataLoader, TensorDataset
from transformers import BertConfig, BertForMaskedLM, BertForSequenceClassification, BertModel
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
transformers.logging.set_verbosity_error()
torch.set_num_threads(1)
torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))]).step()"""
GPU = f"""import sys; sys.path.append({str(STAND_INS)!r})
import stand_in_tensors; stand_in_tensors.install(); device = "cuda" """
# Reading the frames is timed apart from the proof, and a fault that explaining would hide is collected.
_HARNESS = """%load_ext memguard
import logging as _logging, time as _time, memguard as _memguard
from memguard.cells.explain.explainer import Explainer as _Explainer
from memguard.core.machine.memory import tree_use as _tree_use
from memguard.report.report import keep as _keep
_seconds, _faults = [], []
def _timed(self, *arguments, read=_Explainer._read):
    began = _time.monotonic()
    try:
        return read(self, *arguments)
    finally:
        _seconds.append(_time.monotonic() - began)
_Explainer._read = _timed
_handler = _logging.Handler()
_handler.emit = lambda record: "Traceback" in record.getMessage() and _faults.append(record.getMessage())
_logging.getLogger("memguard").addHandler(_handler)
_logging.getLogger("memguard").setLevel("DEBUG")
_logging.getLogger("memguard").propagate = False
gc.collect(); gc.freeze()
_kept = {}; _kept.update(globals())"""
_RESET = """%memguard off
%memguard free
for _name in set(globals()) - set(_kept): del globals()[_name]
globals().update({name: value for name, value in _kept.items() if name[0] != "_"})
_keep(None); _seconds.clear(); _faults.clear()
__import__("linecache").cache.clear()
%memguard free"""
_FOUND = """[(found.rule, report.rewrite, found.proven)
for report in [_memguard.last_report()] if report for found in report.findings], max(_seconds, default=0), _faults"""


@dataclass
class Case:
    title: str
    cause: str = "none"
    near: str = ""  # the rules that it resembles, and must not get
    kind: str = "data"  # or "model", or "gpu"
    room: int = 200
    before: list = field(default_factory=list)
    cell: str = ""
    check: str = ""


@dataclass
class Outcome:
    error: str | None
    shown: str
    rule: str = "none"
    rewrite: str | None = None
    is_proven: bool = False
    seconds: float = 0
    faults: list = field(default_factory=list)
    paste_failure: str = ""


def read_cases(path=CASES):
    cases = []
    for text in re.split(r"^=== ", Path(path).read_text(), flags=re.MULTILINE)[1:]:
        head, *sections = re.split(r"^--- ", text, flags=re.MULTILINE)
        title, *settings = head.strip().split("\n")
        given = dict(setting.split(": ", 1) for setting in settings)
        case = Case(title, **{name: int(value) if name == "room" else value for name, value in given.items()})
        for name, _, code in (section.strip().partition("\n") for section in sections):
            if name == "before":
                case.before.append(code)
            else:
                setattr(case, name, code)
        cases.append(case)
    return cases


def start_kernel(kind, folder):
    kernel = Kernel(folder, MEMGUARD_CACHE_DIR=f"{folder}/store", HF_DATASETS_DISABLE_PROGRESS_BARS="1")
    for cell in {"data": [DATA], "model": [MODELS], "gpu": [MODELS, GPU]}[kind]:
        kernel.must_run(cell)
    kernel.must_run(_HARNESS)
    return kernel


def prepare(kernel, case):
    """The limit is the room above what the kernel holds before the case's own cells. On a GPU it is the card's size."""
    kernel.must_run(_RESET)
    limit = kernel.value("_tree_use()") + (2000 if case.kind == "gpu" else case.room) * MB
    kernel.must_run(f"%memguard on --memory-limit {limit}")
    if case.kind == "gpu":
        kernel.must_run(f"card = stand_in_tensors.new_card({case.room})")
    for cell in case.before:
        kernel.run(cell) if "# It fails" in cell else kernel.must_run(cell)


def attempt(kernel, case):
    prepare(kernel, case)
    execution = kernel.run(case.cell)
    if execution.died:
        raise RuntimeError(f"The kernel died in {case.title!r}.")
    reports, seconds, faults = kernel.value(f"({_FOUND})")
    cards = [each["data"]["text/plain"] for each in execution.of_type("display_data")]
    shown = next((card for card in cards if card.startswith("memguard:")), execution.text[-1500:])
    outcome = Outcome(
        execution.error, shown, *(reports[0] if reports else ()), seconds=seconds, faults=faults
    )
    for cell in (outcome.rewrite, case.check) if outcome.rewrite else ():
        if (pasted := kernel.run(cell)).error:
            outcome.paste_failure = pasted.text[-1200:]
            break
    return outcome


def verdict_of(case, outcome):
    if outcome.error not in ("MemoryError", "DoesNotFit", "OutOfMemoryError"):
        return "no error" if outcome.error is None else outcome.error
    if outcome.rule == case.cause:
        return "true"
    if outcome.rule == "none":
        return "missed"
    return "FALSE" if case.cause in (*ORDER, "none") else "to judge"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="*", default=[CASES])
    parser.add_argument("--only", nargs="+", default=[""], help="words of the title, the cause or the kind")
    parser.add_argument("--show", action="store_true", help="print every card")
    given = parser.parse_args()
    cases = [case for file in given.files for case in read_cases(file)]
    cases = [
        c
        for c in cases
        if any(word in (c.cause, c.kind) or (word not in KINDS and word in c.title) for word in given.only)
    ]
    results = []
    for kind in dict.fromkeys(case.kind for case in cases):
        with tempfile.TemporaryDirectory() as folder, start_kernel(kind, folder) as kernel:
            for case in (case for case in cases if case.kind == kind):
                outcome = attempt(kernel, case)
                results.append((case, outcome, verdict := verdict_of(case, outcome)))
                fix = "proven" if outcome.is_proven else "untested" if outcome.rewrite else "-"
                fix = "PASTE FAILS" if outcome.paste_failure else fix
                print(
                    f"{verdict:9}{fix:12}{outcome.seconds:4.1f} s  {kind:6}{outcome.rule:23}{case.title}",
                    flush=True,
                )
                if given.show or verdict != "true" or outcome.paste_failure or outcome.faults:
                    print(
                        f"Expected: {case.cause}",
                        outcome.shown,
                        outcome.paste_failure,
                        *outcome.faults,
                        sep="\n",
                    )
    return summarize(results)


def summarize(results):
    caused = [(outcome, verdict) for case, outcome, verdict in results if case.cause != "none"]
    verdicts = [verdict for _, _, verdict in results]
    rewrites = [outcome for outcome, _ in caused if outcome.rewrite]
    true = sum(verdict == "true" for _, verdict in caused)
    failures = sum(bool(outcome.paste_failure) for _, outcome, _ in results)
    models = sum(case.kind != "data" and case.cause != "none" for case, _, _ in results)
    proven = sum(each.is_proven for each in rewrites)
    print(f"\n{len(caused)} cells have a cause, {models} of them with models.")
    print(f"No rule fits {len(results) - len(caused)} more.")
    print(f"True cause: {true}. Missed: {verdicts.count('missed')}. False: {verdicts.count('FALSE')}.")
    print(f"To judge by reading: {verdicts.count('to judge')}.")
    print(f"Rewrites: {len(rewrites)}, of which {proven} proven. Failed when pasted: {failures}.")
    print(f"Longest reading of the frames: {max(outcome.seconds for _, outcome, _ in results):.1f} s.")
    is_met = true >= 0.9 * len(caused) and len(rewrites) >= 0.7 * len(caused)
    return int(not is_met or bool(failures) or "FALSE" in verdicts)


if __name__ == "__main__":
    sys.exit(main())
