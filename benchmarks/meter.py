"""Meter a process tree from outside it. It shares no code with memguard's own meter."""

import glob
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

_SHARE = re.compile(r"^Pss_(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)
_RESIDENT = re.compile(r"^Rss(?:Anon|Shmem):\s+(\d+)", re.MULTILINE)


LOADS = ("quiet", "busy")


@contextmanager
def other_programs(load):
    """On a busy machine, one program spins for each core."""
    count = len(os.sched_getaffinity(0)) if load == "busy" else 0
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def _sum(pid, name, pattern):
    with suppress(OSError):
        return 1024 * sum(map(int, pattern.findall(Path(f"/proc/{pid}/{name}").read_text())))
    return 0


def descendants(pid):
    found = [pid]
    for parent in found:
        for listing in glob.glob(f"/proc/{parent}/task/*/children"):
            with suppress(OSError):
                found += map(int, Path(listing).read_text().split())
    return found[1:]


class Meter:
    """Peak of Pss_Anon + Pss_Shmem over the tree, and of the root's own resident memory."""

    def __init__(self, pid, rest=0):
        """`rest` makes it idle that many times as long as it reads, so as not to slow what it times."""
        self._pid, self._rest = pid, rest
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self.seen = set()

    def _read(self):
        """A fork or an exit halfway through a reading would count shared pages twice."""
        while True:
            children = descendants(self._pid)
            alive = [pid for pid in children if _sum(pid, "status", _RESIDENT)]
            self.seen.update(children)
            if not children:  # with nothing shared, the cheap figure is the exact one
                return _sum(self._pid, "status", _RESIDENT), children
            total = sum(
                _sum(pid, "smaps_rollup", _SHARE) for pid in (self._pid, *alive) if not self._is_vfork(pid)
            )
            if alive == [pid for pid in descendants(self._pid) if _sum(pid, "status", _RESIDENT)]:
                return total, children

    def _is_vfork(self, pid):
        """Until it calls exec, such a child shows its parent's whole memory as its own."""
        with suppress(OSError):
            parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1]
            return pid != self._pid and "kernel_clone" in Path(f"/proc/{parent}/wchan").read_text()
        return False

    def _watch(self):
        while not self._stop.is_set():
            began = time.thread_time()
            total, children = self._read()
            time.sleep(min(self._rest * (time.thread_time() - began), 0.1))
            self.peak = max(self.peak, total)
            for _ in range(1 if children else 10):
                own = _sum(self._pid, "status", _RESIDENT)
                self.own_peak = max(self.own_peak, own)
                self.peak = max(self.peak, own)
                time.sleep(0.004 if children else 0.003)

    def __enter__(self):
        self.baseline = self.peak = self._read()[0]
        self.own_baseline = self.own_peak = _sum(self._pid, "status", _RESIDENT)
        self._began = time.perf_counter()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.seconds = time.perf_counter() - self._began
        self._stop.set()
        self._thread.join()

    @property
    def extra(self):
        return self.peak - self.baseline
