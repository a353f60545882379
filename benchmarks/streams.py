"""A stream ten times the memory limit, through a map to a bucket, in a real kernel.

python -m benchmarks.streams
"""

import os
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bucket import serving
from benchmarks.kernel import Kernel
from benchmarks.meter import Meter

ROW_BYTES = 200_000
SET_UP = """
import itertools
import datasets
import memguard
import numpy as np

def rows(count):
    for n in range(count):
        yield {{"n": n, "signal": np.arange(n, n + {samples}, dtype=np.float32)}}

def thin(row):
    return {{"signal": row["signal"][:: {stride}] / 2}}

stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={{"count": {count}}})
"""
CHECK = """
stored = datasets.load_from_disk("s3://bucket/stream").with_format("numpy")
pairs = itertools.zip_longest(stored, stream.map(thin))
is_equal = all(a["n"] == b["n"] and np.array_equal(a["signal"], b["signal"]) for a, b in pairs)
"""


@dataclass
class Figures:
    limit: int
    read: int
    result: int
    ram: int
    disk: int
    seconds: float
    is_equal: bool


def disk_use(folder):
    total = 0
    for home, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += os.stat(os.path.join(home, name)).st_size
    return total


def measure(folder, limit, kept_share):
    """The disk is all that the kernel writes: its store, its temporary files and datasets' cache."""
    (disk := Path(folder, "disk")).mkdir()
    count, peaks, done = 10 * limit // ROW_BYTES, [0], threading.Event()
    places = dict.fromkeys(("MEMGUARD_CACHE_DIR", "TMPDIR", "HF_DATASETS_CACHE"), str(disk))

    def watch():
        while not done.wait(0.02):
            peaks.append(disk_use(disk))

    with Kernel(folder, **places) as kernel:
        kernel.must_run(SET_UP.format(samples=ROW_BYTES // 4, stride=round(1 / kept_share), count=count))
        (watcher := threading.Thread(target=watch)).start()
        with Meter(kernel.pid, rest=10) as meter:
            run = kernel.run(
                f'result = memguard.map(stream, thin, output="s3://bucket/stream", memory_limit={limit})'
            )
        done.set()
        watcher.join()
        assert not run.error and not run.died, run.text
        kernel.must_run(CHECK)
        size, is_equal = kernel.value("result.data.nbytes"), kernel.value("is_equal")
    return Figures(limit, count * ROW_BYTES, size, meter.peak, max(peaks), meter.seconds, is_equal)


def main():
    with tempfile.TemporaryDirectory() as folder, serving(folder):
        found = measure(folder, limit=500 * 10**6, kept_share=0.5)
    print(
        f"{found.read / 1e9:.1f} GB in and {found.result / 1e9:.1f} GB out, in {found.seconds:.0f} s. "
        f"RAM: {found.ram / 1e6:.0f} MB of {found.limit / 1e6:.0f} MB. "
        f"Disk: {found.disk / found.result:.2f} times the result. Equal rows: {found.is_equal}."
    )
    return not (found.is_equal and found.ram <= found.limit and found.disk <= 1.2 * found.result)


if __name__ == "__main__":
    sys.exit(main())
