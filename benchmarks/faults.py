"""Seeded runs with random kills of workers and of the kernel, each resumed to the end.

python -m benchmarks.faults [RUNS]     the kills
python -m benchmarks.faults --scale    the kernel's own memory, from 1 million to 10 million rows
"""

import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import datasets
import numpy as np
import psutil
import pyarrow as pa
import tqdm

import memguard
from benchmarks import data
from benchmarks.kernel import Kernel
from benchmarks.meter import Meter, descendants

ROWS = 600
LIMIT = 350_000_000
STOPPED = 4  # an exit code
AT_ONCE = 4  # the functions mostly sleep


def per_row(row, index):
    time.sleep(0.006)
    return {"v": None if index < 50 else row["n"] * 0.5, "index": index}


def packing(batch, indices):
    time.sleep(0.006 * len(indices))
    return {"n": batch["n"][::3], "total": [sum(batch["n"])] * len(batch["n"][::3])}


def hungry(batch, indices):
    """Rows that no scan can tell apart need far more than the others."""
    time.sleep(0.004 * len(indices))
    block = np.ones(sum(4_000_000 if 300 <= n < 330 else 20_000 for n in batch["n"]))
    return {"v": [n + block[0] for n in batch["n"]]}


def odd(row, index):
    time.sleep(0.006)
    return row["n"] % 2


CALLS = [
    ("map", per_row, {}),
    ("map", packing, {"batched": True, "batch_size": 25}),
    ("map", hungry, {"batched": True, "batch_size": 20}),
    ("filter", odd, {}),
]


def kernel_process(dataset, call, limit, expected):
    """A fork stands in for the kernel: a real one would take 4 s to start, each time it is killed."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        kind, function, arguments = call
        sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        result = getattr(memguard, kind)(
            dataset, function, with_indices=True, memory_limit=limit, **arguments
        )
        code = 0 if result.features == expected.features and result[:] == expected[:] else 2
        code = 3 if code == 0 and memguard.last_run().resumed_rows else code
    except BaseException as error:
        code = STOPPED if "ended its process with SIGKILL" in str(error) else code
        print("  raised:", repr(error), flush=True)
    finally:
        os._exit(code)


def is_running(pid):
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def attempt(pid, generator, tally):
    """Kill at random until the kernel ends. Returns its exit code, or None if it was killed."""
    while True:
        deadline = time.monotonic() + generator.expovariate(1 / 1.0)
        while time.monotonic() < deadline:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(ended[1])
            time.sleep(0.02)
        with suppress(psutil.Error):
            workers = [child for child in descendants(pid) if psutil.Process(child).name() != "sh"]
            if generator.random() < 0.25:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                tally["kernel kills"] += 1
                return None
            if workers:
                psutil.Process(generator.choice(workers)).kill()
                tally["worker kills"] += 1


def one_run(seed, folder, dataset, expected):
    generator, code, tally, worst = random.Random(seed), None, Counter(), 0.0
    os.environ["MEMGUARD_CACHE_DIR"] = str(folder / f"store-{seed}")
    while code in (None, STOPPED):
        pid = kernel_process(dataset, CALLS[seed % len(CALLS)], LIMIT, expected)
        with Meter(pid, rest=3) as meter:
            code = attempt(pid, generator, tally)
        worst = max(worst, meter.peak / LIMIT)
        tally["stopped to blame a row that was killed again and again"] += code == STOPPED
        deadline = time.monotonic() + 2
        while any(map(is_running, meter.seen)) and time.monotonic() < deadline:
            time.sleep(0.02)
        tally["orphans"] += sum(map(is_running, meter.seen))
    tally["equal to plain"] += code in (0, 3)
    tally["finished on reused chunks"] += code == 3
    return tally, worst


def kills(runs, folder):
    # tqdm's own lock is shared by all forks, so one that is killed holding it would stop the rest.
    tqdm.std.tqdm.set_lock(threading.RLock())
    datasets.disable_progress_bars()
    dataset = data.on_disk(folder / "data", lambda: {"n": list(range(ROWS))}).shuffle(seed=0).sort("n")
    expected = [getattr(dataset, kind)(f, with_indices=True, **arguments) for kind, f, arguments in CALLS]
    tally, worst = Counter(), 0.0
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
        for run in [
            pool.submit(one_run, seed, folder, dataset, expected[seed % len(CALLS)]) for seed in range(runs)
        ]:
            tally.update(run.result()[0])
            worst = max(worst, run.result()[1])
    print(f"{runs} runs: {dict(tally)}; highest peak: {worst:.0%} of the limit")
    return tally["equal to plain"] == runs and not tally["orphans"] and worst <= 1.1


def scale(folder):
    own = {}
    for rows in (1_000_000, 10_000_000):
        data.on_disk(
            folder / str(rows),
            lambda rows=rows: {"text": data.many_texts(rows), "n": pa.array(np.arange(rows))},
        )
        with Kernel(folder, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
            kernel.must_run(f"%load_ext memguard\nimport datasets\ndata = datasets.load_from_disk('{rows}')")
            cell = "%%memguard\nout = data.map(lambda b: {'upper': [t.upper() for t in b['text']]}, batched=True)"
            meter = kernel.metered(cell)[1]
        own[rows] = meter.own_peak - meter.own_baseline
        print(
            f"{rows:,} rows: the kernel grew by {own[rows] / 1e6:.1f} MB, the tree by {meter.extra / 1e6:.0f} MB"
        )
    return own[10_000_000] < own[1_000_000] + 10_000_000


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        argument = sys.argv[1] if len(sys.argv) > 1 else "100"
        sys.exit(
            0 if (scale(Path(name)) if argument == "--scale" else kills(int(argument), Path(name))) else 1
        )
