"""memguard against map as written, and against the best map on a grid of settings.

python -m benchmarks.speed [NAME ...]            the eight workloads, side by side
python -m benchmarks.speed --no-grid [NAME ...]  the same, against the grid's last winner
python -m benchmarks.speed --quick [NAME ...]    one round on a quarter of the rows, against that winner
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
from contextlib import nullcontext
from functools import partial
from multiprocessing import Pipe, get_context

import datasets
import numpy as np
import pyarrow as pa

import memguard
from benchmarks import sft
from benchmarks.forecast import FOLDER
from benchmarks.meter import Meter
from benchmarks.speed_workloads import WORKLOADS, repeated
from memguard.core.process.native import keep_heap, set_threads
from memguard.mapping.planning import Planning

CPUS = len(os.sched_getaffinity(0))
SCRATCH = FOLDER / "speed-results"
GRID_SHARE = 10  # the grid runs on a tenth of the rows, and its finalists then on all
HEADINGS = (
    "Workload",
    "Best hand-tuned",
    "memguard",
    "Gain",
    "Rival / function alone",
    "First forecast",
    "Corrected",
    "Audit",
)
QUICK_SHARE = 4  # --quick runs a quarter of the rows, and so does the metered round
CACHED = set()  # memguard's latest result, which lies beside its input
ROUNDS = int(os.environ.get("MEMGUARD_BENCH_ROUNDS", 3))  # of the best finalist and memguard, in turn


def in_fork(work, metered=False, read=lambda value: value):
    """Seconds, extra RAM and the value of `work()`, in a process that no other contender has used.

    The value is `read` there after the clock has stopped.
    The meter takes up to a quarter of a core beside processes that hold torch, so a timed run has none.
    """
    os.sync()  # or it would pay for the last one's writes
    ours, theirs = Pipe()
    if (pid := os.fork()) == 0:
        try:
            theirs.recv()
            began = time.perf_counter()
            value = work()
            theirs.send(time.perf_counter() - began)
            theirs.send_bytes(pickle.dumps(read(value)))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    theirs.close()
    meter = Meter(os.getpid(), rest=30)  # with this process, which shares its pages
    with meter if metered else nullcontext():
        ours.send("go")
        seconds = ours.recv()
    value = pickle.loads(ours.recv_bytes())
    os.waitpid(pid, 0)
    return seconds, meter.extra if metered else None, value


def plain(workload, dataset, name, threads=None, metered=False, **settings):
    for old in SCRATCH.glob(f"{name}*.arrow"):  # datasets would follow their count of shards, not num_proc
        old.unlink()

    def work():
        if threads is not None:
            set_threads(threads)
        file = str(SCRATCH / f"{name}.arrow")
        arguments = {**workload.arguments, **settings, "cache_file_name": file, "load_from_cache_file": False}
        return dataset.map(workload.function, **arguments)

    return in_fork(work, metered)


def forget_results():
    """Just before a run, as the rival's are: a virtual machine writes far faster into pages that were just freed."""
    shutil.rmtree(SCRATCH / "store", ignore_errors=True)
    while CACHED:
        os.unlink(CACHED.pop())


def guarded(workload, dataset, metered=False):
    """Its value is the result, both forecasts of the run's seconds, and each worker's seconds in the audit."""

    forget_results()

    def work():
        real, audits, first = Planning.conclude, [], []
        Planning.conclude = lambda planning, context, stored_work: (
            audits.append(context.audit_seconds / context.pace.workers),
            first.append(planning.draft.assessment.tuned.seconds.expected),
            real(planning, context, stored_work),
        )
        result = memguard.map(dataset, workload.function, **workload.arguments, load_from_cache_file=False)
        return result, first[0], memguard.last_run().report.tuned.seconds.expected, sum(audits)

    seconds, ram, value = in_fork(work, metered)
    CACHED.update(file["filename"] for file in value[0].cache_files)
    return seconds, ram, value


def size_argument(workload):
    return "batch_size" if workload.arguments.get("batched") else "writer_batch_size"


def grid(workload, sample):
    """For each way to share the CPUs, the size that is quickest on the sample."""
    size = size_argument(workload)
    shapes = [(None, CPUS), (CPUS, 1)] + [(CPUS // 2, 2)] * (CPUS > 2)
    return [
        min(
            ({"num_proc": processes, "threads": threads, size: rows} for rows in workload.sizes),
            key=lambda settings: plain(workload, sample, "grid", **settings)[0],
        )
        for processes, threads in shapes
    ]


def floor(workload, sample, settings):
    """The CPU time of decoding and of the function, with a copy on each core, divided by the cores."""
    decodes = any(isinstance(kind, datasets.Audio | datasets.Image) for kind in sample.features.values())
    fork = get_context("fork")
    times = fork.SimpleQueue()

    def work():
        set_threads(1)
        keep_heap()
        size, spent, start = settings.get("batch_size"), 0.0, time.process_time()
        for rows in sample.iter(size) if size else sample:
            began = time.process_time()
            workload.function(rows)
            spent += time.process_time() - began
        times.put(time.process_time() - start if decodes else spent)

    copies = [fork.Process(target=work) for _ in range(CPUS)]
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


def contest(name, quick, no_grid):
    workload = load(name)
    quarter = repeated(workload.dataset, len(workload.dataset) // QUICK_SHARE, FOLDER / f"speed-{name}")
    dataset = quarter if quick else workload.dataset
    sample = dataset.select(range(len(dataset) // GRID_SHARE))
    if no_grid:
        settings = {"num_proc": CPUS, "threads": 1, size_argument(workload): workload.best_size}
    else:
        finalists = grid(workload, sample)
        settings = min(finalists, key=lambda chosen: plain(workload, dataset, "rival", **chosen)[0])
    rounds = []
    for _ in range(1 if quick else ROUNDS):
        rival, _, expected = plain(workload, dataset, "rival", **settings)
        ours, _, (result, *accounts) = guarded(workload, dataset)
        if not in_fork(partial(equal, result, expected))[2]:
            sys.exit(f"{name}: memguard's result differs from map's")
        rounds.append((rival, ours, floor(workload, sample, settings), *accounts))
    rival_ram = plain(workload, quarter, "rival", metered=True, **settings)[1]
    return show(name, settings, rounds, rival_ram, guarded(workload, quarter, metered=True)[1])


def trainer_contest(quick, no_grid):
    run = sft.notebook(FOLDER / "speed-sft", sft.ROWS // (QUICK_SHARE if quick else 1))
    choices = [CPUS] if no_grid else [None, CPUS]
    num_proc = min(choices, key=lambda n: no_grid or in_fork(partial(run, guarded=False, num_proc=n))[0])
    rounds = []
    for _ in range(1 if quick else ROUNDS):
        rival, _, expected = in_fork(partial(run, guarded=False, num_proc=num_proc), read=sft.rows_of)
        forget_results()
        ours, _, result = in_fork(partial(run, guarded=True), read=sft.rows_of)
        if not result.equals(expected):
            sys.exit("sft: memguard's result differs from map's")
        rounds.append((rival, ours))
    rival_ram = in_fork(partial(run, guarded=False, num_proc=num_proc), metered=True)[1]
    ram = in_fork(partial(run, guarded=True), metered=True)[1]
    return show("sft", {"dataset_num_proc": num_proc}, rounds, rival_ram, ram)


def show(name, settings, rounds, rival_ram, ram):
    """Prints the table's row. Returns the gain, the RAM above 1.5 times the rival's, and the audit's share."""
    rival, seconds, *accounts = map(statistics.median, zip(*rounds))
    gains = sorted(figures[0] / figures[1] for figures in rounds)
    gain = statistics.median(gains)
    chosen = ", ".join(f"{key}={value}" for key, value in settings.items())
    cells = [
        name,
        f"{rival:.1f} s, {rival_ram / 1e6:,.0f} MB ({chosen})",
        f"{seconds:.1f} s, {ram / 1e6:,.0f} MB",
        f"{gain:.2f}" + f" ({gains[0]:.2f} to {gains[-1]:.2f})" * (len(gains) > 1),
    ]
    audit = 0.0
    if accounts:
        least, *forecasts, audit = accounts
        cells += [
            f"{rival / least:.2f}",
            *(f"{each / seconds - 1:+.0%}" for each in forecasts),
            f"{audit / seconds:.1%}",
        ]
    print(f"| {' | '.join(cells + [''] * (len(HEADINGS) - len(cells)))} |", flush=True)
    return gain, ram - 1.5 * rival_ram, audit / seconds


def load(name):
    folder = FOLDER / f"speed-{name}"
    if not folder.exists():
        folder.mkdir(parents=True)
        in_fork(lambda: WORKLOADS[name](folder) and None)
    return WORKLOADS[name](folder)


def tenfold(names):
    growth = []
    for name in names:
        workload = load(name)
        larger = repeated(workload.dataset, 10 * len(workload.dataset), FOLDER / f"speed-{name}")
        runs = [guarded(workload, dataset, metered=True)[:2] for dataset in (workload.dataset, larger)]
        once, tenfold = (f"{seconds:.1f} s and {ram / 1e6:,.0f} MB" for seconds, ram in runs)
        print(f"{name}: {once}; with ten times the rows, {tenfold}")
        growth.append(runs[1][0] / runs[0][0])
    return max(growth) <= 11


def side_by_side(names, flags):
    """Each in a process of its own, so that none forks with another's libraries loaded."""
    print(f"| {' | '.join(HEADINGS)} |")
    print("|---" * len(HEADINGS) + "|", flush=True)
    results = []
    for name in names:
        command = [sys.executable, "-m", "benchmarks.speed", "--contest", name, *flags]
        *shown, figures = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, check=True
        ).stdout.splitlines()
        print(shown[-1], flush=True)
        results.append(tuple(map(float, figures.split())))
    gains, more_ram, audits = zip(*results)
    print(f"Geometric mean of the gains: {statistics.geometric_mean(gains):.2f}")
    is_fast = statistics.geometric_mean(gains) >= 1.5 and min(gains) >= 0.97
    return is_fast and max(more_ram) <= 100e6 and max(audits) < 0.03


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*")
    for flag in ("--quick", "--no-grid", "--tenfold", "--contest"):
        parser.add_argument(flag, action="store_true")
    given = parser.parse_args()
    datasets.disable_progress_bars()
    os.environ["MEMGUARD_CACHE_DIR"] = str(SCRATCH / "store")
    SCRATCH.mkdir(parents=True, exist_ok=True)
    try:
        if given.contest:
            name, how = given.names[0], (given.quick, given.quick or given.no_grid)
            return print(*(trainer_contest(*how) if name == "sft" else contest(name, *how)))
        if given.tenfold:
            return not tenfold(given.names or ["clean_up", "minilm"])
        return not side_by_side(
            given.names or [*WORKLOADS, "sft"], ["--quick"] * given.quick + ["--no-grid"] * given.no_grid
        )
    finally:
        forget_results()
        shutil.rmtree(SCRATCH, ignore_errors=True)


if __name__ == "__main__":
    sys.exit(main())
