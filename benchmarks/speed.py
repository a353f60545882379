"""memguard against map as written, and against the best map on a grid of settings.

python -m benchmarks.speed [NAME ...]            the five workloads, side by side
python -m benchmarks.speed --small               what memguard adds to a small job
python -m benchmarks.speed --tenfold [NAME ...]  the same call on ten times the rows
"""

import argparse
import itertools
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
import traceback
from multiprocessing import Pipe, get_context

import datasets
import numpy as np
import pyarrow as pa

import memguard
from benchmarks.forecast import FOLDER
from benchmarks.meter import Meter
from benchmarks.speed_workloads import WORKLOADS, repeated
from memguard.sandbox.native import keep_heap, set_threads

CPUS = len(os.sched_getaffinity(0))
SCRATCH = FOLDER / "speed-results"
GRID_SHARE = 10  # the grid runs on a tenth of the rows, and its finalists then on all
ROUNDS = 3  # of the best finalist and memguard, in turn


def in_fork(work):
    """Seconds, extra RAM and the value of `work()`, in a process that no other contender has used."""
    os.sync()  # or it would pay for the last one's writes
    ours, theirs = Pipe()
    if (pid := os.fork()) == 0:
        try:
            theirs.recv()
            began = time.perf_counter()
            value = work()
            theirs.send(time.perf_counter() - began)
            theirs.send_bytes(pickle.dumps(value))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    with Meter(os.getpid(), rest=30) as meter:  # with this process, which shares its pages
        ours.send("go")
        seconds = ours.recv()
    value = pickle.loads(ours.recv_bytes())
    os.waitpid(pid, 0)
    return seconds, meter.extra, value


def plain(workload, dataset, name, threads=None, **settings):
    for old in SCRATCH.glob(f"{name}*.arrow"):  # datasets would follow their count of shards, not num_proc
        old.unlink()

    def work():
        if threads is not None:
            set_threads(threads)
        file = str(SCRATCH / f"{name}.arrow")
        arguments = {**workload.arguments, **settings, "cache_file_name": file, "load_from_cache_file": False}
        return dataset.map(workload.function, **arguments)

    return in_fork(work)


def guarded(workload, dataset):
    return in_fork(
        lambda: memguard.map(dataset, workload.function, **workload.arguments, load_from_cache_file=False)
    )


def grid(workload, sample):
    """For each way to share the CPUs, the size that is quickest on the sample."""
    size = "batch_size" if workload.arguments.get("batched") else "writer_batch_size"
    shapes = [(None, CPUS), (CPUS, 1)] + [(CPUS // 2, 2)] * (CPUS > 2)
    return [
        min(
            ({"num_proc": processes, "threads": threads, size: rows} for rows in workload.sizes),
            key=lambda settings: plain(workload, sample, "grid", **settings)[0],
        )
        for processes, threads in shapes
    ]


def floor(workload, sample, settings, busy_cores=1):
    """The function's own CPU time on one thread, with its input already decoded, divided by the cores."""
    fork = get_context("fork")
    times = fork.SimpleQueue()

    def work():
        set_threads(1)
        keep_heap()
        size, spent = settings.get("batch_size"), 0.0
        for rows in sample.iter(size) if size else sample:
            began = time.process_time()
            workload.function(rows)
            spent += time.process_time() - began
        times.put(spent)

    copies = [fork.Process(target=work) for _ in range(busy_cores)]
    for copy in copies:
        copy.start()
    for copy in copies:
        copy.join()
        assert copy.exitcode == 0
    return statistics.mean(times.get() for _ in copies) * GRID_SHARE / CPUS


def numbers(column):
    array = column.combine_chunks()
    while pa.types.is_list(array.type):
        array = array.flatten()
    return array.to_numpy(zero_copy_only=False)


def equal(ours, theirs):
    """Exactly, but for floats, which other batches or threads may move by rounding."""
    if ours.features != theirs.features or len(ours) != len(theirs):
        return False
    step = max(len(ours) // 100, 1)
    for start, name in itertools.product(range(0, len(ours), step), ours.column_names):
        one, other = (side.data.table[name].slice(start, step) for side in (ours, theirs))
        if not one.equals(other):
            one, other = numbers(one), numbers(other)
            if one.dtype.kind != "f" or one.shape != other.shape or not np.allclose(one, other, atol=1e-4):
                return False
    return True


def contest(name):
    workload = load(name)
    dataset = workload.dataset
    sample = dataset.select(range(len(dataset) // GRID_SHARE))
    written = plain(workload, dataset, "written")
    settings = min(grid(workload, sample), key=lambda chosen: plain(workload, dataset, "rival", **chosen)[0])
    rounds = []
    for _ in range(ROUNDS):
        rival = plain(workload, dataset, "rival", **settings)[:2]
        *ours, result = guarded(workload, dataset)
        if not in_fork(lambda result=result: equal(result, written[2]))[2]:
            sys.exit(f"{name}: memguard's result differs from map's")
        shutil.rmtree(SCRATCH / "store")
        rounds.append((*rival, *ours, *(floor(workload, sample, settings, busy) for busy in (1, CPUS))))
    rival, rival_ram, seconds, ram, alone, together = map(statistics.median, zip(*rounds))
    gains = sorted(figures[0] / figures[2] for figures in rounds)
    cells = [f"{s:.1f} s, {r / 1e6:,.0f} MB" for s, r in (written[:2], (rival, rival_ram), (seconds, ram))]
    chosen = ", ".join(f"{key}={value}" for key, value in settings.items())
    print(
        f"| {name} | {cells[0]} | {cells[1]} ({chosen}) | {cells[2]} | "
        f"{statistics.median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f}) | {alone:.1f} s | {together:.1f} s |",
        flush=True,
    )
    return statistics.median(gains), ram - rival_ram


def load(name):
    folder = FOLDER / f"speed-{name}"
    if not folder.exists():
        folder.mkdir(parents=True)
        in_fork(lambda: WORKLOADS[name](folder) and None)
    return WORKLOADS[name](folder)


def small():
    added = []
    for name in ("clean_up", "mbert"):
        workload = load(name)
        sample = workload.dataset.select(range(1000))
        pairs = [(plain(workload, sample, "small")[0], guarded(workload, sample)[0]) for _ in range(5)]
        theirs, ours = map(statistics.median, zip(*pairs))
        print(f"{name}, 1,000 rows: map {theirs:.2f} s, memguard {ours:.2f} s")
        added.append(ours - theirs)
    return max(added) <= 1


def tenfold(names):
    growth = []
    for name in names:
        workload = load(name)
        larger = repeated(workload.dataset, 10 * len(workload.dataset), FOLDER / f"speed-{name}")
        once, tenfold = (guarded(workload, dataset)[0] for dataset in (workload.dataset, larger))
        print(f"{name}: {once:.1f} s, and {tenfold:.1f} s for ten times the rows")
        growth.append(tenfold / once)
    return max(growth) <= 11


def side_by_side(names):
    """Each in a process of its own, so that none forks with another's libraries loaded."""
    print("| Workload | As written | Best hand-tuned | memguard | Gain | Floor | Floor, all cores busy |")
    print("|---" * 7 + "|", flush=True)
    results = []
    for name in names:
        command = [sys.executable, "-m", "benchmarks.speed", "--contest", name]
        *shown, figures = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.splitlines()
        print(shown[-1], flush=True)
        results.append(tuple(map(float, figures.split())))
    gains, more_ram = zip(*results)
    print(f"Geometric mean of the gains: {statistics.geometric_mean(gains):.2f}")
    return statistics.geometric_mean(gains) >= 1.5 and min(gains) >= 1 and max(more_ram) <= 100e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    for flag in ("--small", "--tenfold", "--contest"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    datasets.disable_progress_bars()
    os.environ["MEMGUARD_CACHE_DIR"] = str(SCRATCH / "store")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    try:
        if given.contest:
            return print(*contest(given.names[0]))
        if given.small or given.tenfold:
            return not (small() if given.small else tenfold(given.names or ["clean_up", "minilm"]))
        return not side_by_side(given.names or list(WORKLOADS))
    finally:
        shutil.rmtree(SCRATCH, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
