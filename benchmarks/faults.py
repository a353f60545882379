"""Seeded runs with random kills of workers and of the kernel, each resumed to the end.

python -m benchmarks.faults [RUNS] [--first SEED]    the kills, with RUNS seeds from SEED on
python -m benchmarks.faults --scale                  the kernel's own memory, from 1 million to 10 million rows
"""

import argparse
import gc
import glob
import multiprocessing
import os
import random
import resource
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

ROWS = 300
FAILING = (7, 150, 151, 298)
LIMIT = 350_000_000
STOPPED = 4  # an exit code
AT_ONCE = 4  # the functions mostly sleep
SECONDS_BETWEEN_KILLS = 0.3  # on average
MOST_KILLS = 3  # in a run; with no bound, a busy machine's kernels die before they get any work done
SHARE_KILLED_EARLY = 0.3  # of the kernels; the rest first store a chunk, so that there is work to resume


def per_row(row, index):
    time.sleep(0.006)
    return {"v": None if index < 50 else row["n"] * 0.5, "index": index}


def packing(batch, indices):
    time.sleep(0.006 * len(indices))
    return {"n": batch["n"][::3], "total": [sum(batch["n"])] * len(batch["n"][::3])}


def hungry(batch, indices):
    """Rows that no scan can tell apart need far more than the others."""
    time.sleep(0.004 * len(indices))
    block = np.ones(sum(4_000_000 if 160 <= n < 190 else 20_000 for n in batch["n"]))
    return {"v": [n + block[0] for n in batch["n"]]}


def odd(row, index):
    time.sleep(0.006)
    return row["n"] % 2


def above_the_mean(batch, indices):
    """Its answers show where each batch began."""
    time.sleep(0.006 * len(indices))
    return [n > np.mean(batch["n"]) for n in batch["n"]]


def odd_or_failing(row, index):
    if row["n"] in FAILING:
        raise ValueError(index)
    return odd(row, index)


CALLS = [
    ("map", per_row, {}),
    ("map", packing, {"batched": True, "batch_size": 25}),
    ("map", hungry, {"batched": True, "batch_size": 20}),
    ("filter", odd, {}),
    ("filter", above_the_mean, {"batched": True, "batch_size": 25}),
    ("filter", odd_or_failing, {"on_error": "skip"}),
]


def plain(dataset, call):
    kind, function, arguments = call
    if "on_error" in arguments:
        dataset, arguments = dataset.filter(lambda row: row["n"] not in FAILING), {}
    return getattr(dataset, kind)(function, with_indices=True, **arguments)


def kernel_process(dataset, call, limit, expected):
    """A fork stands in for the kernel: a real one would take 4 s to start, each time it is killed."""
    if pid := os.fork():
        return pid
    code = 1
    try:
        gc.disable()  # a collection would copy every page of the fork, and gc.freeze() would prevent tuning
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


def is_worker(pid):
    """The monitor is not one, but like every other descendant it must not outlive the kernel."""
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return (
            is_running(pid) and process.name() != "sh" and "monitor.main" not in " ".join(process.cmdline())
        )
    return False


def attempt(pid, generator, tally, store):
    """Kill at random until the kernel ends. Returns its exit code, or None if it was killed."""
    spared = generator.random() > SHARE_KILLED_EARLY
    while True:
        deadline = time.monotonic() + generator.expovariate(1 / SECONDS_BETWEEN_KILLS)
        is_enough = tally["kernel kills"] + tally["worker kills"] >= MOST_KILLS
        while is_enough or spared or time.monotonic() < deadline:
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(ended[1])
            spared = spared and not glob.glob(f"{store}/*/*/*/part-*.json")
            time.sleep(0.02)
        with suppress(psutil.Error):
            workers = list(filter(is_worker, descendants(pid)))
            if generator.random() < 0.25:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
                tally["kernel kills"] += 1
                return None
            if workers:
                psutil.Process(generator.choice(workers)).kill()
                tally["worker kills"] += 1


def rows_for(seed, folder):
    """Each run has an input of its own, since an earlier result in its cache would leave no work to kill."""
    rows = data.on_disk(folder / f"data-{seed}", lambda: {"n": list(range(ROWS))}).shuffle(seed=0).sort("n")
    is_in_memory = seed // len(CALLS) % 3 == 2  # its results are read back into RAM
    return datasets.Dataset.from_dict(rows[:]) if is_in_memory else rows


def one_run(seed, folder, expected):
    generator, code, tally, worst = random.Random(seed), None, Counter(), 0.0
    store = os.environ["MEMGUARD_CACHE_DIR"] = str(folder / f"store-{seed}")
    call, dataset, kernels = CALLS[seed % len(CALLS)], rows_for(seed, folder), 0
    while code in (None, STOPPED):
        kernels += 1
        pid = kernel_process(dataset, call, LIMIT, expected)
        with Meter(pid, rest=3 if call[1] is hungry else 30) as meter:
            code = attempt(pid, generator, tally, store)
        worst = max(worst, meter.peak / LIMIT)
        tally["stopped to blame a row that was killed again and again"] += code == STOPPED
        deadline = time.monotonic() + 2
        while any(map(is_running, meter.seen)) and time.monotonic() < deadline:
            time.sleep(0.02)
        tally["orphans"] += sum(map(is_running, meter.seen))
    assert code != 3 or kernels > 1, "the first kernel found stored rows, so the run tested nothing"
    tally["equal to plain"] += code in (0, 3)
    tally["finished on reused chunks"] += code == 3
    tally["filters"] += call[0] == "filter"
    if code not in (0, 3) or tally["orphans"] or worst > 1.1:
        print(f"  seed {seed}: exit code {code}, {tally['orphans']} orphans, peak {worst:.0%}", flush=True)
    return tally, worst


def kills(seeds, folder):
    # tqdm's own lock is shared by all forks, so one that is killed holding it would stop the rest.
    tqdm.std.tqdm.set_lock(threading.RLock())
    datasets.disable_progress_bars()
    in_memory = datasets.Dataset.from_dict({"n": list(range(ROWS))})
    expected = [plain(in_memory, call) for call in CALLS]
    memguard.profile(in_memory, lambda row: row)  # so that no kernel has to import the rest
    tally, worst, began = Counter(), 0.0, time.monotonic()
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
        runs = [pool.submit(one_run, seed, folder, expected[seed % len(CALLS)]) for seed in seeds]
        for run in runs:
            tally.update(run.result()[0])
            worst = max(worst, run.result()[1])
    seconds, cpu = time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{len(seeds)} runs in {seconds:.0f} s, with {cpu:.0f} s of CPU time")
    print(f"{dict(tally)}; highest peak: {worst:.0%} of the limit")
    return tally["equal to plain"] == len(seeds) and not tally["orphans"] and worst <= 1.1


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
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=int, nargs="?", default=100, metavar="RUNS")
    parser.add_argument("--first", type=int, default=0, metavar="SEED")
    parser.add_argument("--scale", action="store_true")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        seeds = range(asked.first, asked.first + asked.runs)
        sys.exit(0 if (scale(Path(name)) if asked.scale else kills(seeds, Path(name))) else 1)
