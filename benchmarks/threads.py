"""A container that sees 64 cores and may use a few: Whisper features as written, and under memguard.

python -m benchmarks.threads     needs Linux and a C compiler

Asking for 64 threads is not enough to reproduce it: OpenMP stops spinning once it sees fewer CPUs than
threads. So a preloaded library reports 64 CPUs, and RUNPOD_CPU_COUNT gives the quota, as a pod does.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import data, stories
from benchmarks.kernel import Kernel

SIXTY_FOUR_CPUS = """
#include <stddef.h>
#include <string.h>
static int all(size_t size, void *set) { memset(set, 0, size); memset(set, 255, size < 8 ? size : 8); return 0; }
int sched_getaffinity(int pid, size_t size, void *set) { return all(size, set); }
int pthread_getaffinity_np(unsigned long thread, size_t size, void *set) { return all(size, set); }
"""
CLIPS = 10


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        library = folder / "cpus.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=SIXTY_FOUR_CPUS.encode(), check=True
        )
        data.audio_files(folder / "clips", np.linspace(2, 10, CLIPS))
        quota = str(len(os.sched_getaffinity(0)))
        with Kernel(
            folder, LD_PRELOAD=str(library), RUNPOD_CPU_COUNT=quota, MEMGUARD_CACHE_DIR=f"{folder}/store"
        ) as kernel:
            kernel.must_run(stories.SETUP + stories.STORY_B + "import torch; torch.set_num_threads(64)")
            execution, ours = kernel.metered(f"%%memguard\nours = {stories.CELL_B}")
            print(execution.text, flush=True)
            plain = kernel.metered(stories.PLAIN_B)[1]
            # The run was too short to be profiled.
            kernel.must_run(f"%%memguard profile\nours = {stories.CELL_B}")
            fix = kernel.value("{f.rule: f.fix for f in memguard.last_report().findings}")[
                "thread-oversubscription"
            ]
            fixed = kernel.metered(fix)[1]
    print(f"{CLIPS} clips: as written {plain.seconds:.1f} s; under memguard {ours.seconds:.1f} s;")
    print(
        f"plain map with the finding's fix {fixed.seconds:.1f} s ({plain.seconds / fixed.seconds:.0f} times as fast)"
    )
    return 0 if plain.seconds > 5 * fixed.seconds and plain.seconds > ours.seconds else 1


if __name__ == "__main__":
    sys.exit(main())
