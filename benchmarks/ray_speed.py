"""The speed workloads on Ray: Ray Data's map_batches, memguard's Ray engine, and its local workers.

python -m benchmarks.cluster -m benchmarks.ray_speed [NAME ...]    side by side
python -m benchmarks.cluster -m benchmarks.ray_speed --costs       what each chunk costs the notebook

The cluster's start is left out. Ray Data keeps its result in Ray's object store, and writes no Dataset.
"""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa

import memguard
from benchmarks import data
from benchmarks.cluster import Cluster
from benchmarks.speed import CPUS, GRID_SHARE, equal, load
from benchmarks.speed_workloads import WORKLOADS
from memguard.mapping.run.pace import Pace

GB = 10**9
NODES = [{"num_cpus": CPUS // 2, "memory": 4 * GB, "object_store_memory": 2 * GB}] * 2


def ray_data(workload, dataset, batch_size):
    """An actor for each CPU, which loads the function once and runs it on one thread."""
    import ray

    function, features, batched = workload.function, dataset.features, workload.arguments.get("batched")

    class Mapper:
        def __call__(self, table):
            if batched:
                made = function(table.to_pydict())
            else:
                rows = [function(features.decode_example(row)) for row in table.to_pylist()]
                made = {name: [row[name] for row in rows] for name in rows[0]}
            return {
                name: values if isinstance(values[0], str) else np.asarray(values)
                for name, values in made.items()
            }

    began, step = time.perf_counter(), -(-len(dataset) // (16 * CPUS))
    blocks = [
        dataset.data.table.slice(start, step).combine_chunks() for start in range(0, len(dataset), step)
    ]
    pool = ray.data.ActorPoolStrategy(size=CPUS)
    mapped = ray.data.from_arrow(blocks).map_batches(
        Mapper, batch_size=batch_size, batch_format="pyarrow", compute=pool, num_cpus=1
    )
    assert mapped.materialize().count() == len(dataset)
    return time.perf_counter() - began


def guarded(workload, engine):
    os.sync()
    began = time.perf_counter()
    result = memguard.map(
        workload.dataset, workload.function, **workload.arguments, load_from_cache_file=False, engine=engine
    )
    return time.perf_counter() - began, result


def side_by_side(names, folder):
    import ray

    ray.data.DataContext.get_current().enable_progress_bars = False
    print("| Workload | Ray Data, tuned | memguard on Ray | memguard, local |\n|---|---|---|---|")
    for name in names:
        workload = load(name)
        sample = workload.dataset.select(range(len(workload.dataset) // GRID_SHARE))
        size = min(workload.sizes, key=lambda size: ray_data(workload, sample, size))
        theirs = ray_data(workload, workload.dataset, size)
        (remote, one), (local, other) = guarded(workload, "ray"), guarded(workload, "auto")
        if not equal(one, other):
            sys.exit(f"{name}: the result on Ray differs from the local one")
        print(f"| {name} | {theirs:.1f} s (batch_size={size}) | {remote:.1f} s | {local:.1f} s |", flush=True)
        shutil.rmtree(folder / "store")


def costs(folder):
    """The notebook's own CPU time, fitted to its chunks and to the bytes that it sent and received."""
    runs = []
    for rows, width, rows_a_chunk in (
        (4000, 10, 100),
        (4000, 10, 5),
        (2000, 100_000, 100),
        (20_000, 100_000, 100),
    ):
        Pace.task_rows = lambda *_, rows=rows_a_chunk: rows
        piece = pa.array([bytes(width)] * 100)
        dataset = data.on_disk(
            folder / f"{rows}-{width}",
            lambda piece=piece, rows=rows: {"blob": pa.chunked_array([piece] * (rows // 100))},
        )
        began = time.process_time()
        arguments = {"batched": True, "batch_size": 5, "engine": "ray", "load_from_cache_file": False}
        memguard.map(
            dataset, lambda batch: {"blob": [blob[1:] + b"x" for blob in batch["blob"]]}, **arguments
        )
        runs.append((1, rows / rows_a_chunk, 2 * rows * width / GB, time.process_time() - began))
        print(
            f"{runs[-1][1]:.0f} chunks, {runs[-1][2]:.1f} GB moved: {runs[-1][3]:.2f} s of CPU; "
            f"the notebook and its probe grew by {memguard.last_run().extra_ram / 1e6:.0f} MB"
        )
    _, per_chunk, per_gb = np.linalg.lstsq(np.array(runs)[:, :3], np.array(runs)[:, 3], rcond=None)[0]
    print(f"{1000 * per_chunk:.1f} ms a chunk, and {per_gb:.2f} s a GB")


def main(arguments):
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name, Cluster(NODES):
        import ray

        ray.init(address=os.environ["RAY_ADDRESS"], logging_level="error", log_to_driver=False)
        os.environ["MEMGUARD_CACHE_DIR"] = f"{name}/store"
        costs(Path(name)) if arguments == ["--costs"] else side_by_side(
            arguments or list(WORKLOADS), Path(name)
        )


if __name__ == "__main__":
    main(sys.argv[1:])
