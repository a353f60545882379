"""Finished work is kept, and reused only for the same job."""

import errno
import gc
import importlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import DatasetDict, load_from_disk

import memguard
from memguard.core.machine import disk
from memguard.core.store.store import Store
from memguard.mapping import planning
from memguard.mapping.function.digest import capture
from memguard.mapping.function.variables import Look
from memguard.mapping.plan.schedule import Budget
from memguard.mapping.run import job
from memguard.notebook.status import clean_text
from tests.helpers import MB, assert_same, column, exists, limit, numbers, saved

pytestmark = pytest.mark.usefixtures("pure_faults")


def double(row):
    return {"v": row["n"] * 2}


@pytest.fixture
def data(tmp_path):
    return saved(numbers(100), tmp_path / "data")


def resumed(*args, **kwargs):
    memguard.map(*args, **{"writer_batch_size": 10, **kwargs})
    return memguard.last_run().resumed_rows


def breaks_until(path, error):
    def function(row):
        if row["n"] == 75 and not exists(path):
            raise type(error)(*error.args)
        return double(row)

    return function


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (ValueError("x"), ValueError),
        (OSError(errno.ENOSPC, "No space left on device"), memguard.MemGuardError),
    ],
    ids=["exception", "full disk"],
)
def test_a_stopped_run_resumes_and_redoes_only_the_chunks_in_flight(
    tmp_path, error, raised, capsys, small_chunks, blind_probes
):
    function = breaks_until(str(tmp_path / "mended"), error)
    with pytest.raises(raised):
        resumed(numbers(100), function)
    (tmp_path / "mended").touch()
    assert_same(memguard.map(numbers(100), function, writer_batch_size=7), numbers(100).map(double))
    assert 60 <= memguard.last_run().resumed_rows < 100
    assert "Resumed" in capsys.readouterr().err


def test_a_write_that_the_os_refuses_is_a_full_disk_and_resumes(tmp_path, small_chunks, blind_probes):
    import resource
    import signal

    mended = str(tmp_path / "mended")

    def function(row):
        if row["n"] == 75 and not exists(mended):
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        return double(row)

    with pytest.raises(memguard.MemGuardError, match="disk is full"):
        resumed(numbers(100), function)
    Path(mended).touch()
    assert resumed(numbers(100), function) >= 60


def test_tuning_does_not_count_but_code_values_arguments_and_data_do(data):
    def scale(factor):
        return lambda row, shift=0: {"v": row["n"] * factor + shift}

    assert resumed(data, scale(2)) == 0
    assert resumed(data, scale(2), desc="x", memory_limit=limit(500)) == 100
    assert resumed(data, scale(3)) == 0
    assert resumed(data, scale(2), fn_kwargs={"shift": 1}) == 0
    assert resumed(data, scale(2), remove_columns="n") == 0
    assert resumed(data.shuffle(seed=0), scale(2)) == 0
    assert resumed(data.with_format("numpy"), scale(2)) == 0


def test_a_named_batch_size_and_its_shards_always_count(data):
    def function(batch):
        return {"v": batch["n"]}

    calls = [{"batch_size": 10}, {"batch_size": 20}, {"batch_size": 20, "num_proc": 2}, {"batch_size": 10}]
    assert [resumed(data, function, batched=True, **arguments) for arguments in calls] == [0, 0, 0, 100]


def test_what_map_would_recompute_is_recomputed(data):
    resumed(data, double)
    assert resumed(data, double, load_from_cache_file=False) == 0
    assert resumed(data, double, keep_in_memory=True) == 0
    datasets.disable_caching()
    try:
        assert resumed(data, double) == 0
    finally:
        datasets.enable_caching()
    assert [resumed(numbers(20), double), resumed(numbers(20), double)] == [0, 0]


def test_a_recomputed_result_does_not_revive_what_was_made_from_the_old_one(tmp_path):
    source = tmp_path / "value"
    for value in "ab":
        source.write_text(value)
        first = memguard.map(numbers(9), lambda row: {"v": source.read_text()})
        assert memguard.map(first, lambda row: {"w": row["v"]})[0]["w"] == value


def test_rows_skipped_earlier_are_tried_again_without_skip(data):
    def function(row):
        return {"v": 1 / (row["n"] - 55)}

    resumed(data, function, on_error="skip")
    assert (resumed(data, function, on_error="skip"), memguard.last_run().skipped[0].row) == (99, 55)
    with pytest.raises(ZeroDivisionError):
        resumed(data, function)


@pytest.mark.parametrize("damage", ["cut between batches", "missing", "bad record"])
def test_a_damaged_chunk_is_redone(data, store, damage, tmp_path, small_chunks, blind_probes):
    function = breaks_until(str(tmp_path / "mended"), ValueError("x"))
    with pytest.raises(ValueError, match="x"):
        resumed(data, function)
    (tmp_path / "mended").touch()
    gc.collect()
    whole = sum(json.loads(record.read_text())["rows"] for record in store.rglob("part-*.json"))
    file = sorted(store.rglob("part-*.arrow"))[3]
    if damage == "missing":
        file.unlink()
    elif damage == "bad record":
        file.with_suffix(".json").write_text('{"version": 1, "sta')
    else:
        schema_only = pa.ipc.open_stream(file.read_bytes()).schema.serialize()
        file.write_bytes(schema_only.to_pybytes())
    assert_same(memguard.map(data, function), data.map(double))
    assert memguard.last_run().resumed_rows == whole - 10


@pytest.mark.parametrize("style", ["import helpers_mg", "from helpers_mg import outer", "inside"])
def test_editing_an_imported_helper_starts_afresh(data, tmp_path, monkeypatch, style):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "helpers_mg.py").write_text("import deeper_mg\ndef outer(n): return deeper_mg.inner(n)\n")
    code = {
        "import helpers_mg": "import helpers_mg\ndef f(row): return {'v': helpers_mg.outer(row['n'])}",
        "from helpers_mg import outer": "from helpers_mg import outer\ndef f(row): return {'v': outer(row['n'])}",
        "inside": "def f(row):\n from helpers_mg import outer\n return {'v': outer(row['n'])}",
    }[style]
    found = []
    for factor in (2, 2, 3):
        (tmp_path / "deeper_mg.py").write_text(f"def inner(n): return n * {factor}\n")
        importlib.invalidate_caches()
        namespace = {"__name__": "cell"}
        exec(code, namespace)
        found.append((memguard.map(data, namespace["f"])[5]["v"], memguard.last_run().resumed_rows))
        for name in ("helpers_mg", "deeper_mg"):
            sys.modules.pop(name, None)
    assert found == [(10, 0), (10, 100), (15, 0)]


def test_the_key_sees_one_changed_element_without_copying_the_array():
    table = np.zeros((100, MB // 8))[:, ::2]

    def key():
        return capture({"f": lambda row: table[row]}, Look(thorough=True)).key()

    tracemalloc.start()
    before = key()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    table[77, 5] = 1
    assert key() != before
    assert peak < table.nbytes / 2


def test_a_function_that_reaches_globals_through_eval_is_never_resumed(data, tmp_path):
    def function(row):
        assert row["n"] < 75 or exists(tmp_path / "mended")
        return {"v": eval("MB")}

    with pytest.raises(AssertionError):
        resumed(data, function)
    (tmp_path / "mended").touch()
    assert resumed(data, function) == 0


SCRIPT = """
import sys, time, datasets, memguard
words = {"alpha", "beta", "gamma"}
def function(row):
    time.sleep(0.02)
    return {"v": row["n"] * len(words)}
result = memguard.map(datasets.load_from_disk(sys.argv[1]), function, writer_batch_size=10)
assert list(result["v"]) == list(range(0, 300, 3))
print(memguard.last_run().resumed_rows, flush=True)
sys.stdin.read()
assert list(datasets.Dataset.from_file(result.cache_files[0]["filename"])["v"])[0] == 0
"""


def test_two_processes_share_a_job_and_clean_spares_their_results(data, tmp_path, store):
    def start():
        command = [sys.executable, "-c", textwrap.dedent(SCRIPT), str(tmp_path / "data")]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    both = [start(), start()]
    assert all(process.stdout.readline() for process in both)
    Store(store).clean()
    assert [process.communicate() and process.returncode for process in both] == [0, 0]
    assert start().communicate("")[0] == "100\n"
    assert Store(store).clean() > 0
    assert not list(store.rglob("*.arrow"))


def test_clean_spares_a_view_of_a_live_result(store, monkeypatch):
    monkeypatch.setattr(Budget, "keeps_in_ram", lambda *_: False)
    view = memguard.map(numbers(100), double).select([3, 1])
    memguard.map(numbers(100), lambda row: {"w": 1})
    assert "in use by a live result" in clean_text(everything=True)
    assert len(Store(store).attempts()) == 1
    assert all(exists(file["filename"]) for file in view.cache_files)
    del view
    clean_text(everything=True)
    assert Store(store).attempts() == []


def test_records_are_written_in_version_one(data, store, small_chunks, blind_probes):
    """The record's fields are the documented format: changing them needs a new version."""
    with pytest.raises(ValueError, match="x"):
        resumed(data, breaks_until("/nowhere", ValueError("x")))
    record = json.loads(min(store.glob("v1/*/run-*/part-*.json")).read_text())
    assert record.pop("size") > 0
    assert record == {
        "version": 1,
        "start": 0,
        "stop": 10,
        "window": 10,
        "rows": 10,
        "features": {"n": {"dtype": "int64", "_type": "Value"}, "v": {"dtype": "int64", "_type": "Value"}},
        "returned_none": False,
        "widened": False,
        "skipped": [],
        "borrowed": 0,
    }


def test_too_little_disk_is_refused_up_front(monkeypatch, store, no_small_jobs, untimed_probes):
    monkeypatch.setattr(job, "read_disk", lambda folder: disk.Disk(str(folder), 2 * MB, False))
    with pytest.raises(memguard.MemGuardError, match=r"needs about 8\.0 MB of disk; 2\.0 MB is free"):
        memguard.map(numbers(100), lambda row: {"v": np.ones(10_000)})
    assert not list(store.rglob("*.arrow"))


def test_a_store_on_tmpfs_counts_as_ram(monkeypatch, no_small_jobs, untimed_probes):
    real = planning.read_machine
    monkeypatch.setattr(
        planning, "read_machine", lambda *given: replace(real(*given), disk=disk.Disk("", 10**12, True))
    )
    with pytest.raises(memguard.MemGuardError, match="tmpfs"):
        memguard.map(numbers(500), lambda row: {"v": np.ones(125_000)}, memory_limit=limit(300))


class TestOutput:
    def test_load_from_disk_opens_it_even_after_a_move_and_a_clean(self, data, tmp_path, small_chunks):
        both = DatasetDict(train=data.with_format("numpy"), test=data.select([]))
        ours = memguard.map(both, double, output=tmp_path / "out", writer_batch_size=30)
        assert_same(ours, both.map(double))
        del ours
        clean_text(everything=True)
        shutil.move(tmp_path / "out", tmp_path / "moved")
        assert_same(load_from_disk(str(tmp_path / "moved")), both.map(double))

    def test_a_filter_is_saved_with_its_rows(self, data, tmp_path):
        memguard.filter(data.shuffle(seed=0), lambda row: row["n"] < 5, output=tmp_path / "out")
        assert sorted(column(load_from_disk(str(tmp_path / "out")), "n")) == [0, 1, 2, 3, 4]

    def test_a_rerun_replaces_our_own_result_only_once_it_has_finished(self, data, tmp_path):
        out = tmp_path / "out"
        assert [resumed(data, double, output=out), resumed(data, double, output=out)] == [0, 100]
        (out / "notes.txt").write_text("mine")
        with pytest.raises(ValueError, match="x"):
            resumed(data, breaks_until("/nowhere", ValueError("x")), output=out)
        assert load_from_disk(str(out))[4]["v"] == 8
        resumed(data, lambda row: {"v": -1}, output=out)
        assert load_from_disk(str(out))[4]["v"] == -1
        assert (out / "notes.txt").read_text() == "mine"

    def test_unrelated_files_are_never_touched(self, data, tmp_path):
        before = {path: path.read_bytes() for path in (tmp_path / "data").iterdir()}
        for target in (tmp_path / "data", tmp_path / "data" / "state.json"):
            with pytest.raises(memguard.MemGuardError, match="new or empty folder"):
                memguard.map(data, double, output=target)
        assert before == {path: path.read_bytes() for path in (tmp_path / "data").iterdir()}

    def test_a_split_name_is_not_a_path(self, tmp_path):
        with pytest.raises(memguard.MemGuardError, match="cannot be a folder's name"):
            memguard.map(DatasetDict({"../up": numbers(3)}), double, output=tmp_path / "out")
        assert not os.path.exists(tmp_path / "up")


def test_a_kernel_goes_on_after_its_store_is_deleted_by_hand(store):
    memguard.map(numbers(9), lambda row: {"v": 1})
    shutil.rmtree(store)
    assert column(memguard.map(numbers(9), lambda row: {"v": 2}), "v") == [2] * 9
