"""In a real Jupyter kernel, watched from outside."""

import os
import re
import signal

import pytest

from benchmarks.kernel import Kernel
from benchmarks.meter import descendants
from tests.helpers import is_running, wait_until

SETUP = """
%load_ext memguard
import asyncio, ctypes, os, signal, subprocess, time, memguard, numpy as np
from unittest.mock import patch
from memguard.mapping.plan.planner import Planner
from memguard.mapping.run.pace import Pace
from datasets import Dataset
data, plain_map, precious = Dataset.from_dict({"n": list(range(1200))}), Dataset.map, 42
def slow(row):
    time.sleep(0.01)
    return {"v": row["n"] * 2}
"""
SLOW_CELL = "%%memguard\nout = data.map(slow, writer_batch_size=20)"


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        kernel.must_run(SETUP)
        yield kernel


@pytest.fixture
def kernel(shared_kernel, store):
    shared_kernel.must_run(f"patch.stopall(); os.environ['MEMGUARD_CACHE_DIR'] = {str(store)!r}")
    return shared_kernel


@pytest.fixture
def doomed_kernel(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.must_run(SETUP)
        yield kernel


def pin_the_pace(kernel):
    """On any machine, the sleeping function then stores its first chunks at once, and goes on for four seconds."""
    kernel.must_run(
        "patch.object(Planner, '_workers', return_value=3).start()\n"
        "patch.object(Pace, 'task_rows', return_value=20).start()"
    )


def has_chunks(store):
    """Not a draft, nor only the first rows', which a run may still give up."""
    return len(list(store.glob("v1/*/run-*/part-*.json"))) > 2


def finishes_by_resuming(kernel):
    execution = kernel.must_run(SLOW_CELL)
    assert "Resumed" in execution.text
    assert kernel.value(
        "(list(out['v']) == list(range(0, 2400, 2)), memguard.last_run().resumed_rows > 0)"
    ) == (True, True)
    return execution


def test_interrupt_leaves_no_process_and_the_rerun_resumes_under_a_live_panel(kernel, store):
    pin_the_pace(kernel)
    kernel.start(SLOW_CELL)
    wait_until(lambda: has_chunks(store))
    kernel.interrupt()
    assert kernel.finish().error == "KeyboardInterrupt"
    assert descendants(kernel.pid) == []
    assert kernel.value("(Dataset.map is plain_map, 'out' in globals())") == (True, False)

    execution = finishes_by_resuming(kernel)
    updates = [content["data"]["text/html"] for content in execution.of_type("update_display_data")]
    assert len({text for text in updates if " of 1,200" in text and "left" in text}) > 2
    assert any("RAM: " in text and "<polyline" in text for text in updates)
    saved = execution.of_type("update_display_data")[-1]["data"]
    assert "Done: 1,200 rows" in saved["text/html"]


def test_an_interrupt_during_a_fork_stops_the_cell(kernel):
    kernel.must_run(
        "numbers = [signal.SIGINT]\nos.register_at_fork(before=lambda: [*map(signal.raise_signal, numbers)])"
    )
    try:
        assert kernel.run(SLOW_CELL).error == "KeyboardInterrupt"
    finally:
        kernel.must_run("numbers.clear()")
    assert descendants(kernel.pid) == []


def test_a_killed_kernel_leaves_no_orphan_and_a_new_one_resumes(doomed_kernel, store, tmp_path):
    pin_the_pace(kernel := doomed_kernel)
    kernel.start(SLOW_CELL)
    wait_until(lambda: has_chunks(store))
    children = descendants(kernel.pid)
    os.kill(kernel.pid, signal.SIGKILL)
    assert children
    wait_until(lambda: not any(map(is_running, children)), seconds=5)
    with Kernel(tmp_path) as second:
        second.must_run(SETUP)
        finishes_by_resuming(second)


def test_a_program_that_a_worker_started_ends_with_the_kernel(doomed_kernel, tmp_path):
    kernel = doomed_kernel
    call = "data.map(lambda row: subprocess.run(['sh', '-c', 'sleep 99 & touch started; wait']))"
    kernel.start(f"%%memguard --engine workers\n{call}")
    wait_until((tmp_path / "started").exists)
    children = descendants(kernel.pid)
    os.kill(kernel.pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)), seconds=5)
    assert len(children) >= 3


def test_the_kernel_and_its_variables_outlive_every_fault(kernel):
    faults = {
        "np.ones((480000, 435681), np.float32)": "779",
        "[np.ones(10**5) for _ in iter(int, 1)]": "limit of 700 MB",
        "np.lib.stride_tricks.as_strided(np.ones(1), (2,), (2**45,))[1]": "SIGSEGV",
    }
    for fault, words in faults.items():
        assert words in kernel.run(f"%%memguard --memory-limit 700MB\ndata.map(lambda row: {fault})").text
        assert kernel.value("(precious, Dataset.map is plain_map)") == (42, True)
    kernel.must_run("def mine(row):\n    return {'v': 1 / (row['n'] - 777)}")
    execution = kernel.run("%%memguard\ndata.map(mine)")
    assert execution.error == "ZeroDivisionError"
    assert all(words in execution.text for words in ("row 777", "row['n'] - 777"))
    assert re.findall(r"memguard/(\S+\.py)", execution.text) in ([], ["notebook/magics.py"])


def test_async_functions_prints_and_html_in_a_kernel(kernel):
    cell = """%%memguard
async def fetch(row):
    await asyncio.sleep(0)
    if row["n"] == 5: print("from a worker")
    return {"v": row["n"]}
len(data.map(fetch))"""
    assert all(words in kernel.must_run(cell).text for words in ("from a worker", "\n1200"))
    execution = kernel.run("%%memguard\ndata.map(lambda row: row['<img src=x>'])")
    html = execution.of_type("update_display_data")[-1]["data"]["text/html"]
    assert html.count("&lt;img src=x&gt;") == html.count("img src=x") > 0


def test_the_profiles_plots_controls_and_status_reach_the_front_end(kernel):
    cell = "%%memguard profile\ndata.map(lambda b: {'v': np.ones((len(b['n']), 9999)).sum(1)}, batched=True)"
    execution = kernel.must_run(cell)
    html = execution.of_type("update_display_data")[-1]["data"]["text/html"]
    assert "data:image/png" in html
    assert (html.count('<input type="range"'), execution.of_type("comm_open")) == (3, [])
    kernel.must_run("bulky = np.ones(10**7)")
    assert "80 MB  bulky (ndarray)" in kernel.must_run("%memguard status").text
