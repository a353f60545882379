"""`%memguard on` and the guard on a cell's memory, in real kernels."""

import os
import signal
import stat
import subprocess
import sys

import numpy as np
import psutil
import pytest
from datasets import Dataset

from benchmarks.any_cell import DELETE
from benchmarks.kernel import Kernel
from benchmarks.meter import Meter, descendants
from memguard.cells.building import watching_builders
from tests.cells.explained import PATIENT
from tests.helpers import MB, assert_same, is_running, wait_until

SETUP = """%load_ext memguard
import os, resource, sys, threading, time, numpy as np, memguard, datasets
from datasets import Dataset
from memguard.core.machine.memory import tree_use
kept = np.ones(3_000_000)"""
# Slowly enough for a monitor that has to wait for a CPU to see it grow.
GROW = """def grow():
    clips = []
    for _ in range(3000):
        clips.append(time.sleep(0.001) or np.ones(100_000))
"""


def switch_on(kernel):
    kernel.limit = kernel.value("tree_use()") + 300 * MB
    assert "is on" in kernel.must_run(f"%memguard on --memory-limit {kernel.limit}").text
    return kernel


def guarded_kernel(folder, **environment):
    kernel = Kernel(folder, IPYTHONDIR=str(folder / "ipython"), **environment)
    kernel.loading = kernel.must_run(SETUP).text
    kernel.must_run(PATIENT)
    return switch_on(kernel)


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("always_on")
    with guarded_kernel(folder, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
        kernel.must_run("_before = set(globals())")
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.must_run(f"%memguard on\n{DELETE}")
    return switch_on(shared_kernel)


@pytest.fixture
def doomed_kernel(tmp_path):
    with guarded_kernel(tmp_path) as kernel:
        yield kernel


def test_cells_that_pass_the_limit_are_stopped_at_their_line_and_give_the_memory_back(kernel):
    stopped = {
        GROW + "grow()": ("----> 4", "still growing", "clips in grow (list"),
        "a = 1\nb = np.zeros((20_000, 20_000))": ("----> 2", "asked for 3.2 GB", "%memguard off"),
        "c = list(map(str, range(3 * 10**7)))": ("----> 1", "kept (ndarray, 24 MB)"),
        "import asyncio\nawait asyncio.sleep(0)\ngrow()": ("still growing",),
        f"%%memguard --memory-limit {kernel.limit - 150 * MB}\nd = np.ones(30_000_000)": (
            "----> 2",
            "is free",
        ),
        "e = Dataset.from_list([{'v': kept[:500_000]}] * 500)": ("was handed 500 rows", "memguard.load"),
    }
    for cell, words in stopped.items():
        with Meter(kernel.pid) as meter:
            execution = kernel.run(cell)
        assert execution.error in ("MemoryError", "DoesNotFit"), execution.text
        assert all(word in execution.text for word in words), execution.text
        assert meter.peak < 1.15 * kernel.limit
        assert kernel.value("(len(np.ones(25_000_000)), len(kept))") == (25_000_000, 3_000_000)


def test_a_cell_that_is_fine_runs_and_says_what_it_would_without_the_guard(kernel):
    quiet = [
        "stop = threading.Event()\nfor _ in range(100): threading.Thread(target=stop.wait).start()\nstop.set()",
        "np.memmap('file', 'u1', 'w+', shape=10**9); np.memmap('file', 'u1', 'c');",
        "assert get_ipython().getoutput('ulimit -d') == ['unlimited']",
        "assert not os.system('test $(ulimit -d) = unlimited')",
        "import pickle; assert pickle.loads(pickle.dumps(os.system)) is os.system",
        "assert not os.waitpid(os.posix_spawnp('sh', ['sh', '-c', 'test $(ulimit -d) = unlimited'], {}), 0)[1]",
        "many = [np.ones(10**5) for _ in range(280)]; last = np.ones(10**5)",
        "del many",
        "usual = vars(Dataset)['from_pandas'].__func__.__wrapped__; Dataset.from_pandas = classmethod(len)",
        "assert vars(Dataset)['from_pandas'].__func__.__wrapped__ is len",
        "Dataset.from_pandas = classmethod(usual)",
        "%%capture\nprint(len(np.ones(26_000_000)))",
        "try:\n    np.ones(10**9)\nexcept MemoryError:\n    pass",
    ]
    assert [kernel.must_run(cell).text for cell in quiet] == [""] * len(quiet)
    mapped = kernel.must_run("out = Dataset.from_dict({'n': [1]}).map(lambda row: {'v': os.getpid()})")
    assert (mapped.text.strip().count("\n"), kernel.value("out[0]['v'] != os.getpid()")) == (0, True)
    assert "MemoryError: my pool" in kernel.run("raise MemoryError('my pool')").text
    failing = "def f():\n    return {}['key']\nf()"
    guarded = kernel.run(failing)
    kernel.must_run("%memguard off")
    assert (guarded.error, guarded.text.count("\n")) == ("KeyError", kernel.run(failing).text.count("\n"))


def test_off_restores_everything_and_on_refuses_an_output(kernel):
    state = (
        "repr([resource.getrlimit(resource.RLIMIT_DATA), sys.meta_path, threading.Thread.start, Dataset.map, "
    )
    state += "vars(Dataset)['from_dict'], vars(get_ipython()).get('showtraceback'), os.system])"
    during = kernel.value(state)
    kernel.must_run("%memguard off")
    before = kernel.value(state)
    assert "--output holds one result" in kernel.run("%memguard on --output here").text
    for cell in ("%memguard on", "%memguard on", "%reload_ext memguard", "%memguard on", "%memguard off"):
        kernel.must_run(cell)
    assert during != kernel.value(state) == before
    assert (descendants(kernel.pid), kernel.value("len(np.ones(50_000_000))")) == ([], 50_000_000)


def is_monitor_of(kernel, process):
    words = process.info["cmdline"] or []
    return str(kernel.pid) in words and any("monitor.main" in word for word in words)


def test_the_next_kernel_tells_once_how_this_one_died(doomed_kernel, tmp_path, store):
    kernel = doomed_kernel
    kernel.must_run("secret = 'swordfish' * 10**6")
    kernel.start(
        "a = np.ones(10_000_000)\nb = np.ones(15_000_000)\n"
        "time.sleep(0.3); print('up', flush=True); time.sleep(60)"
    )
    kernel.finish(until=lambda execution: "up" in execution.text)
    wait_until(lambda: any(path.stat().st_size for path in (store / "kernels").rglob("rise")))
    monitor = next(each.pid for each in psutil.process_iter(["cmdline"]) if is_monitor_of(kernel, each))
    files = [path for path in (store / "kernels").rglob("*") if path.is_file()]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}
    assert not any(b"swordfish" in path.read_bytes() for path in files)
    with guarded_kernel(tmp_path) as beside:
        assert beside.loading == ""  # the first is still alive
        os.kill(kernel.pid, signal.SIGKILL)
        wait_until(lambda: not is_running(monitor) and not is_running(kernel.pid))
        told = beside.must_run("%reload_ext memguard\n%memguard on").text
        said = ("died in a cell", "on line 3", "time.sleep(0.3); print('up'", "rose from", "kept (ndarray")
        assert all(words in told for words in said), told
    with guarded_kernel(tmp_path) as after_a_clean_restart:
        assert after_a_clean_restart.loading == ""


def test_a_modest_cell_is_not_blamed_for_another_programs_memory(kernel):
    kernel.must_run("from memguard.core.machine.memory import Allowance\nspare = Allowance.spare")
    kernel.must_run("Allowance.spare = lambda self: -500 * 10**6")
    try:
        kernel.must_run("block = b'a' * 50 * 10**6; time.sleep(0.2)")
        greedy = kernel.run("blocks = [time.sleep(0.001) or b'a' * 10**6 for _ in range(250)]")
        assert greedy.error == "MemoryError"
    finally:
        kernel.must_run("Allowance.spare = spare")


def test_a_script_is_guarded_and_keeps_its_arguments_and_exit_code(tmp_path):
    script = tmp_path / "job.py"
    script.write_text(
        f"import sys, time, numpy as np\n{GROW}print(sys.argv[1:], __name__)\n"
        "sys.exit(7) if sys.argv[2:] else grow()"
    )

    def run(*arguments):
        command = [sys.executable, "-m", "memguard", "--memory-limit", "600", "MB", str(script), *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    fine, stopped = run("--", "--engine"), run()
    assert (fine.returncode, fine.stdout, fine.stderr) == (7, "['--', '--engine'] __main__\n", "")
    assert (stopped.returncode, "memguard stopped it" in stopped.stderr) == (1, True)
    assert 'job.py", line 5, in grow' in stopped.stderr


@pytest.mark.parametrize("late", [1, 1.5, None], ids=["alike", "a late float", "a late None"])
def test_from_generator_writes_in_time_and_gives_the_same_dataset(tmp_path, late):
    def rows():
        for n in range(1200):
            yield {"v": np.full(1000, n), "label": late if 900 < n < 1000 else 1}

    with watching_builders(lambda: 2 * MB):
        ours = Dataset.from_generator(rows, cache_dir=str(tmp_path / "ours"))
    assert_same(ours, Dataset.from_generator(rows, cache_dir=str(tmp_path / "plain")))
    sizes = [len(batch) for batch in ours.data.to_batches()]
    assert (
        max(sizes) == 1000 if late == 1.5 else max(sizes) < 100
    )  # a wider type needs all of the first write
