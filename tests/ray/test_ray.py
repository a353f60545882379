"""On a real cluster: a head with no CPU, and two worker nodes that cannot see the notebook's files."""

import os
import sys
import threading
import time

import numpy as np
import pytest
import ray
from datasets import DatasetDict

import memguard
from memguard import MemGuardError, api
from memguard.mapping.ray import wire
from memguard.mapping.summary.display import Display
from tests.helpers import MB, afresh, assert_same, column, numbers, saved, sentences


def on_ray(data, function, **arguments):
    return memguard.map(data, function, engine="ray", **arguments)


def watch(monkeypatch, on_progress):
    display = Display()
    display.progress, display.notices = on_progress, []
    display.notice = display.notices.append
    monkeypatch.setattr(api, "default_display", lambda: display)
    return display


def test_the_result_is_maps_and_only_each_chunks_rows_travel(store, small_chunks, monkeypatch):
    data = saved(sentences(900), store / "data")
    data = DatasetDict(plain=data, shuffled=data.shuffle(seed=0))
    sent, pack_rows = [], wire.pack_rows
    monkeypatch.setattr(wire, "pack_rows", lambda *given: sent.append(pack_rows(*given)) or sent[-1])
    table = np.arange(10**6)

    def function(batch, indices):
        return {"at": table[indices], "longest": [max(map(len, batch["text"]))] * len(indices)}

    arguments = {"with_indices": True, "batched": True, "batch_size": 70}
    assert_same(on_ray(data, function, **arguments), afresh(data.map, function, **arguments))
    assert max(len(rows.stream) for rows in sent) < data["plain"].data.nbytes / 5
    assert "on Ray, 2 workers" in repr(memguard.last_run().report)


def test_a_filter_of_shuffled_rows_is_filters(store, small_chunks):
    data = saved(numbers(500), store / "data").shuffle(seed=1)

    def keep(row, index):
        return (row["n"] + index) % 3 == 0

    ours = memguard.filter(data, keep, with_indices=True, batch_size=40, engine="ray")
    assert_same(ours, afresh(data.filter, keep, with_indices=True))


def test_late_types_bad_rows_and_prints_are_handled_as_they_are_locally(small_chunks, blind_probes, capsys):
    def function(row):
        if row["n"] == 70:
            print("from a node")
            raise ValueError("a bad row")
        return {"v": row["n"] if row["n"] < 60 else row["n"] + 0.5}

    ours = on_ray(numbers(100), function, writer_batch_size=20, on_error="skip")
    assert column(ours, "v") == [n if n < 60 else n + 0.5 for n in range(100) if n != 70]
    assert [skipped.row for skipped in memguard.last_run().skipped] == [70]
    assert "from a node" in capsys.readouterr().out


def test_the_forecast_is_rays_request_and_a_gpu_function_has_a_worker_a_device(small_chunks, monkeypatch):
    class Loaded:
        def __setstate__(self, _):
            os.environ["LOADS"] = str(int(os.getenv("LOADS", 0)) + 1)

        def __getstate__(self):
            return {"sent": True}

    model, free = Loaded(), []

    def function(row):
        time.sleep(0.02)
        return {
            "loads": model and os.getenv("LOADS"),
            "threads": os.environ["OMP_NUM_THREADS"],
            "device": os.getenv("CUDA_VISIBLE_DEVICES", ""),
        }

    watch(monkeypatch, lambda progress: progress.workers == 2 and free.append(ray.available_resources()))
    ours = on_ray(numbers(400), function, writer_batch_size=10, gpu_memory_limit="1GB")
    assert set(ours["loads"]) == {"1"}
    assert (set(ours["threads"]), set(ours["device"])) == ({"1"}, {"0"})
    held = {
        name: total - free[len(free) // 2].get(name, 0) for name, total in ray.cluster_resources().items()
    }
    assert (held["CPU"], held["GPU"]) == (2, 2)
    assert f"1 CPU, 1 GPU and {held['memory'] / 2 / MB:.0f} MB each" in repr(memguard.last_run().report)


@pytest.mark.parametrize("independent", [True, False])
def test_a_worker_out_of_memory_is_retried_smaller_or_with_more(blind_probes, independent):
    def function(batch):
        held = np.ones(1 + 15 * MB * sum(n >= 64 for n in batch["n"]), np.uint8)
        time.sleep(0.05)
        return {"v": [n + (int(held[0]) if independent else sum(batch["n"])) for n in batch["n"]]}

    ours = on_ray(numbers(96), function, batched=True, batch_size=32)
    assert_same(ours, numbers(96).map(function, batched=True, batch_size=32))
    assert any("made smaller" in change for change in memguard.last_run().report.changes) == independent


@pytest.mark.parametrize("engines", [("auto", "ray"), ("ray", "auto")])
def test_a_job_resumes_on_the_other_engine(engines, small_chunks, monkeypatch):
    def function(row):
        time.sleep(0.02)
        return {"v": row["n"] * 2}

    def interrupt(progress):
        if progress.written and not stopped:
            stopped.append(True)
            raise KeyboardInterrupt

    data, stopped = numbers(300), []
    monkeypatch.setattr(
        "memguard.mapping.plan.planner._MOST_WAITING_WORKERS", 2
    )  # or it ends before the stop
    watch(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        memguard.map(data, function, writer_batch_size=10, engine=engines[0])
    ours = memguard.map(data, function, writer_batch_size=10, engine=engines[1])
    assert column(ours, "v") == list(range(0, 600, 2))
    assert 0 < memguard.last_run().resumed_rows < 300


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_path_that_a_worker_cannot_open_is_named(store, on_error):
    (store / "a file.txt").write_text("words")
    data = numbers(4, path=[str(store / "a file.txt")] * 4)
    with pytest.raises(MemGuardError, match=r"cannot open '.*a file\.txt', which exists here"):
        on_ray(data, lambda row: {"size": os.stat(row["path"]).st_size}, on_error=on_error)


def test_state_and_what_cannot_be_sent_are_refused_with_the_reason(blind_probes, store, monkeypatch):
    seen, lock = set(), threading.Lock()
    with pytest.raises(MemGuardError, match=r"(keeps state in|changes) seen"):
        on_ray(numbers(50), lambda row: {"new": row["n"] not in seen and not seen.add(row["n"])})
    with pytest.raises(MemGuardError, match=r"(keeps state in|changes) seen"):
        on_ray(numbers(50), lambda row: {"count": len(seen) if row["n"] < 40 else seen.add(row["n"]) or 0})
    with pytest.raises(MemGuardError, match=r"cannot be sent to Ray.*lock"):
        on_ray(numbers(50), lambda row: {"locked": lock.locked()})
    (store / "only_here.py").write_text("def double(row):\n    return {'v': row['n'] * 2}\n")
    monkeypatch.syspath_prepend(store)
    with pytest.raises(MemGuardError, match=r"could not load the function.*only_here"):
        on_ray(numbers(50), __import__("only_here").double)
    assert not seen
    del sys.modules["only_here"]


def test_a_node_killed_mid_run_loses_nothing(cluster, small_chunks, monkeypatch):
    """Last, since the cluster is smaller afterwards."""

    def function(row):
        time.sleep(0.02)
        return {"v": row["n"] * 2}

    def kill_a_node(progress):
        if progress.workers == 2 and progress.done > 100 and not killed:
            killed.append(cluster.kill_node(1))

    killed = []
    display = watch(monkeypatch, kill_a_node)
    ours = on_ray(numbers(500), function, writer_batch_size=20)
    assert column(ours, "v") == list(range(0, 1000, 2))
    assert [node["Alive"] for node in ray.nodes()].count(False) == 1
    assert any("was lost on the Ray node" in notice for notice in display.notices)
