"""What the live panel costs: the same call in a real kernel, with it and with no display.

python -m benchmarks.panel
"""

import statistics
import sys
import tempfile

from benchmarks.kernel import Kernel

SETUP = """
import time, memguard
from datasets import Dataset
from memguard import api
from memguard.mapping.summary import display
from memguard.notebook.panel import Panel
data = Dataset.from_dict({"n": list(range(10_000))})
def work(row):
    return {"v": sum(range(100_000))}
def timed(kind):
    api.default_display = kind
    began, own = time.perf_counter(), time.process_time()
    memguard.map(data, work)
    return time.perf_counter() - began, time.process_time() - own
"""


def main():
    with tempfile.TemporaryDirectory() as folder, Kernel(folder, MEMGUARD_CACHE_DIR=folder) as kernel:
        kernel.must_run(SETUP)
        rounds = [[kernel.value(f"timed({kind})") for kind in ("Panel", "display.Display")] for _ in range(5)]
    (shown, shown_cpu), (bare, bare_cpu) = (map(statistics.median, zip(*runs)) for runs in zip(*rounds))
    cost = (shown_cpu - bare_cpu) / bare
    print(
        f"With the panel {shown:.2f} s, without {bare:.2f} s; the panel's own CPU time is {cost:.1%} of the run"
    )
    return cost >= 0.03


if __name__ == "__main__":
    sys.exit(main())
