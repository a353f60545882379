"""Write the fixtures beside this file. They come from version 0.2.0 (commit 461b63a): never write them again.

    PYTHONPATH=CHECKOUT python write.py

It writes to ROOT, since a pickled result names its files by their whole path.
"""

import json
import os
import pickle
import shutil
import signal
import time
from pathlib import Path

import numpy as np
from datasets import Dataset, DatasetDict, load_from_disk
from memguard.guards.memory.guard import MemoryGuard
from memguard.running import fast_path

import memguard

ROOT = Path("/tmp/memguard-0.2.0")


def length(row):
    return {"length": len(row["text"])}


def die_while_memory_rises():
    if (pid := os.fork()) == 0:
        guard, blocks = MemoryGuard(None, {}), []
        guard.begin("cell [3]")
        for _ in range(4):
            blocks.append(np.ones(10**8))
            time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(pid, 0)


def write():
    os.environ["MEMGUARD_CACHE_DIR"] = str(ROOT / "store")
    fast_path.WORTH_BORROWING = 0  # or the input would have to be 50 MB
    Dataset.from_dict({"text": ["word " * n for n in range(6)]}).save_to_disk(str(ROOT / "input"))
    data = load_from_disk(str(ROOT / "input"))

    (ROOT / "result.pickle").write_bytes(pickle.dumps(memguard.map(data, length)))
    (ROOT / "report.json").write_text(json.dumps(memguard.last_report().to_dict(), indent=2) + "\n")
    memguard.map(DatasetDict(train=data, test=data.select([4, 5])), length, output=ROOT / "output")
    die_while_memory_rises()
    (kernels,) = ROOT.glob("store/kernels/*")
    next(kernels.iterdir()).rename(ROOT / "logbook")

    for path in list(ROOT.rglob("*.lease")):
        path.unlink()
    for path in [*ROOT.rglob("owners"), kernels.parent]:
        shutil.rmtree(path)


if __name__ == "__main__":
    write()
