"""A cell for each state of the panels. The tests read them, and `screenshots.py` photographs them."""

from pathlib import Path

STAND_IN = Path(__file__).parents[1] / "stand_in"
SETUP = """%load_ext memguard
import os, random, sys, time, warnings, memguard, numpy as np
from datasets import Dataset, DatasetDict
warnings.simplefilter("ignore")
data = Dataset.from_dict({"n": range(3500), "text": ["1.5" if n != 1234 else "n/a" for n in range(3500)]})
dd = DatasetDict(train=data)
def keep(row): return row["n"] % 10 != 0
def parse(row): return {"value": float(row["text"])}
def double(row): return {"value": 2 * row["n"]}
def spectrum(batch):
    waves = np.sin(np.outer(batch["n"], np.arange(40_000)))
    return {"top": waves.max(1)}
def noisy(row):
    time.sleep(0.01)
    return {"v": random.random()}
def slow(row):
    time.sleep(0.3)
    return row
def late_file(row):
    global file
    if row["n"] == 3000:
        file = open("pid")
        time.sleep(2)
        while os.getpid() == KERNEL and os.path.exists("hold"):
            time.sleep(0.05)
    return row
file, KERNEL = None, os.getpid()
open("pid", "w").write(str(os.getpid()));"""
# Which jobs are small, and whether a fix is proven in time, must not follow the machine's speed.
PATIENT = """from unittest.mock import patch
from memguard.mapping.run.first_rows import FirstRows
patch.object(FirstRows, "_time_limit", lambda self, pool: 0 if self._context.call.function in (slow, late_file) else 60).start()
patch("memguard.mapping.planning._SHORTEST_PROOF", 60).start();"""
ON_A_GPU = f"""sys.path.append({str(STAND_IN)!r})
import stand_in_cuda, torch
weights = stand_in_cuda.install(2, setattr).load(1000)
def embed(batch):
    torch.cuda.stand_in.take(50 * len(batch["n"]))
    return {{"v": [int(weights[0])] * len(batch["n"])}}
out = memguard.map(data, embed, batched=True)"""
RESCUE = "out = data.map(spectrum, batched=True, batch_size=None)"
STATES = {
    "chain": '%%memguard\nout = dd.filter(keep).map(double, desc="twice").map(double)',
    "skip": "%%memguard --on-error skip\nout = dd.filter(keep).map(parse).map(double)\n[len(run.skipped) for run in memguard.runs()[-3:]]",
    "raises": "%%memguard\nout = data.filter(keep).map(parse)",
    "rescue": f"%%memguard --memory-limit 1GB\n{RESCUE}",
    "profile": f"%%memguard profile --memory-limit 1GB\n{RESCUE}",
    "stopped": "%%memguard --memory-limit 1GB\nwaves = spectrum(data[:])",
    "help": "%memguard --help",
    "finding": '%%memguard\nout = data.map(lambda batch: {"v": batch["n"] * 2}, batched=True)',
    "interrupted": "%%memguard\nout = data.map(noisy)",
    "fallback": "%%memguard\nout = data.map(late_file)",
    "gpu": ON_A_GPU,
    "restarted": "%%memguard\nout = data.map(slow)",
}
NUMBER = {name: number for number, name in enumerate(STATES, 1)}
