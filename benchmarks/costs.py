"""What memguard costs where plain map is already quick, or where cores are not the limit.

python -m benchmarks.costs [NAME ...]
"""

import contextlib
import io
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict

import memguard
from benchmarks.kernel import Kernel

REPEATS = 9  # of a call that takes under a second


def timed(work, *args, **kwargs):
    began = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        work(*args, **kwargs)
    return time.perf_counter() - began


def side_by_side(data, function, **arguments):
    """The median seconds of plain map and of memguard, in turn."""
    pairs = [
        (timed(data.map, function, **arguments), timed(memguard.map, data, function, **arguments))
        for _ in range(REPEATS)
    ]
    return tuple(map(statistics.median, zip(*pairs)))


def saved(data):
    folder = tempfile.mkdtemp(dir=".")
    data.save_to_disk(folder)
    return datasets.load_from_disk(folder)


def numbers(rows, columns=1):
    return Dataset(pa.table({f"c{k}": np.arange(rows) for k in range(columns)}))


def double(row):
    return {"v": 2 * row["c0"]}


def small_map():
    plain, ours = side_by_side(numbers(200), double)
    return f"{plain:.3f} s", f"{ours:.3f} s", ours - plain < 0.1


def small_maps_in_a_kernel():
    """A fork's cost grows with the kernel, so this one holds a trainer's libraries and a model of 500 MB."""
    cell = "out = data\nfor k in range(8): out = out.map(lambda row, k=k: {f'v{k}': row['c0'] + k})"
    with Kernel(Path.cwd()) as kernel:
        kernel.must_run(
            "%load_ext memguard\nimport datasets\ndata = datasets.Dataset.from_dict({'c0': range(200)})"
        )
        kernel.must_run(
            "from transformers import GPT2Config, GPT2LMHeadModel, Trainer\nmodel = GPT2LMHeadModel(GPT2Config())"
        )
        pairs = [
            (timed(kernel.must_run, cell) / 8, timed(kernel.must_run, f"%%memguard\n{cell}") / 8)
            for _ in range(REPEATS)
        ]
    plain, ours = map(statistics.median, zip(*pairs))
    return f"{plain:.3f} s", f"{ours:.3f} s", ours - plain < 0.1


def finished_map():
    data = saved(numbers(100_000))
    timed(memguard.map, data, double)
    timed(data.map, double)
    plain, ours = side_by_side(data, double)
    return f"{plain:.3f} s", f"{ours:.3f} s", ours - plain < 0.05


def cached_by_datasets():
    data = saved(numbers(200_000))
    first, ours = timed(data.map, double), timed(memguard.map, data, double)
    reused = memguard.last_run().resumed_rows
    return f"{first:.2f} s to fill it", f"{ours:.2f} s, {reused:,} rows reused", reused == len(data)


def growth(small, large):
    """Several parts of a per-row map make up its first write, which is the costly way to find types."""
    figures = []
    for data in (saved(small), saved(large)):
        arguments = {"load_from_cache_file": False}
        plain = timed(data.map, double, **arguments)
        figures.append((plain, timed(memguard.map, data, double, **arguments), memguard.last_run().extra_ram))
    plain, ours, ram = zip(*figures)
    shown = f"{ours[0]:.2f} s, then {ours[1]:.2f} s ({ram[0] / 1e6:.0f} MB, then {ram[1] / 1e6:.0f} MB)"
    return f"{plain[0]:.2f} s, then {plain[1]:.2f} s", shown, ours[1] < 11 * ours[0]


def tenfold_columns():
    return growth(numbers(300, 60), numbers(300, 600))


def tenfold_splits():
    return growth(*(DatasetDict({f"s{k}": numbers(3000 + k) for k in range(splits)}) for splits in (5, 50)))


def slow_last_rows():
    data = Dataset.from_dict({"text": ["x" * 50] * 950 + ["x" * 5000] * 50})

    def function(row):
        time.sleep(len(row["text"]) * 4e-5)

    plain, ours = timed(data.map, function, num_proc=2), timed(memguard.map, data, function, num_proc=2)
    forecast = memguard.last_run().report.as_written.seconds
    shown = f"{plain:.1f} s (forecast {forecast.low:.1f} to {forecast.high:.1f} s)"
    return shown, f"{ours:.1f} s", forecast.low <= plain <= forecast.high and ours < 0.8 * plain


def slow_rows_of_the_same_size():
    data = numbers(10_000)

    def function(row):
        time.sleep(0.02 if row["c0"] >= 9500 else 0.0002)
        return double(row)

    plain, ours = timed(data.map, function, num_proc=2), timed(memguard.map, data, function, num_proc=2)
    return f"{plain:.1f} s", f"{ours:.1f} s", ours < 0.8 * plain


def few_slow_rows():
    data = numbers(32)

    def function(row):
        time.sleep(0.5)
        return double(row)

    plain, ours = timed(data.map, function, num_proc=8), timed(memguard.map, data, function, num_proc=8)
    return f"{plain:.1f} s", f"{ours:.1f} s", ours <= plain


def waiting_function():
    data = numbers(1000)

    def function(row):
        time.sleep(0.02)
        return double(row)

    plain, ours = timed(data.map, function), timed(memguard.map, data, function)
    return f"{plain:.1f} s", f"{ours:.1f} s, {plain / ours:.1f} times as fast", plain / ours >= 6


CASES = (
    small_map,
    small_maps_in_a_kernel,
    finished_map,
    cached_by_datasets,
    tenfold_columns,
    tenfold_splits,
    slow_last_rows,
    slow_rows_of_the_same_size,
    few_slow_rows,
    waiting_function,
)


def main(names):
    datasets.disable_progress_bars()
    print("| Case | Plain `map` | memguard | Target |\n|---|---|---|---|")
    results = []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["MEMGUARD_CACHE_DIR"] = str(Path(folder, "store"))
        for case in (case for case in CASES if not names or case.__name__ in names):
            plain, ours, met = case()
            print(f"| {case.__name__} | {plain} | {ours} | {'met' if met else '**missed**'} |", flush=True)
            results.append(met)
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
