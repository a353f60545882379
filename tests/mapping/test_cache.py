"""A result stands alone, and lives in the cache of `datasets` by that library's rules."""

import importlib
import itertools
import pickle
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa
import pytest
from datasets import Dataset, concatenate_datasets, load_from_disk

import memguard
from memguard.cells.building import watching_builders
from memguard.core.arrow.files import read_batches, write
from memguard.core.arrow.joining import Join
from tests.helpers import MB, afresh, assert_same, column, limit, numbers, saved, sentences


def double(row):
    return {"v": 2 * row["n"]}


def is_even(row):
    return row["n"] % 2 == 0


def files(dataset):
    return [Path(entry["filename"]) for entry in dataset.cache_files]


@pytest.fixture
def data(tmp_path):
    return saved(sentences(60), tmp_path / "data")


@pytest.mark.parametrize(("kind", "function"), [("map", double), ("filter", is_even)])
@pytest.mark.parametrize("num_proc", [None, 2])
def test_plain_datasets_finds_our_result_and_we_find_its(data, kind, function, num_proc, small_chunks):
    ours = getattr(memguard, kind)(data, function, num_proc=num_proc, writer_batch_size=7)
    written = {file: file.stat().st_mtime_ns for file in files(ours)}
    plain = getattr(data, kind)(function, num_proc=num_proc, writer_batch_size=7)
    assert_same(ours, plain, may_share_files=True)
    assert_same(ours, afresh(getattr(data, kind), function))
    assert {file: file.stat().st_mtime_ns for file in files(plain)} == written
    assert ours._fingerprint == plain._fingerprint

    plain = getattr(data, kind)(function, num_proc=num_proc, writer_batch_size=9)
    assert files(getattr(memguard, kind)(data, function, num_proc=num_proc, writer_batch_size=9)) == files(
        plain
    )


def test_cleanup_cache_files_reaches_it_and_the_next_call_runs_again(data, store):
    (file,) = files(memguard.map(data, double, writer_batch_size=7))
    assert (data.cleanup_cache_files(), file.exists()) == (1, False)
    assert list(store.rglob("*.arrow")) == []
    assert column(memguard.map(data, double, writer_batch_size=7), "v") == list(range(0, 120, 2))
    assert memguard.last_run().resumed_rows == 0


def test_a_random_result_and_its_split_come_back_the_same(data):
    def noisy(row):
        return {"v": np.random.random()}

    first, again = (memguard.map(data, noisy) for _ in range(2))
    assert column(first, "v") == column(again, "v") == column(data.map(noisy), "v")
    assert_same(
        first.train_test_split(0.5, seed=1), again.train_test_split(0.5, seed=1), may_share_files=True
    )


def test_a_function_with_effects_is_not_called_where_plain_map_would_use_its_cache(data, tmp_path):
    def logged(row):
        with open(tmp_path / "log", "a") as log:
            log.write("x")
        return row

    data.map(logged)
    memguard.map(data, logged)
    assert len((tmp_path / "log").read_text()) == 60
    memguard.map(data, logged, load_from_cache_file=False)
    assert len((tmp_path / "log").read_text()) == 120


def test_nothing_is_cached_while_caching_is_off(data, tmp_path):
    datasets.disable_caching()
    try:
        memguard.map(data, double)
    finally:
        datasets.enable_caching()
    assert list((tmp_path / "data").glob("cache-*")) == []


def test_an_edited_helper_gives_a_fresh_result_and_leaves_the_old_one_whole(data, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "scaling.py").write_text("def scale(n): return n * 2")
    scaling = importlib.import_module("scaling")

    def function(row):
        return {"v": scaling.scale(row["n"])}

    try:
        old = memguard.map(data, function)
        (tmp_path / "scaling.py").write_text("def scale(n): return n * 100")
        importlib.reload(scaling)
        assert column(memguard.map(data, function), "v") == list(range(0, 6000, 100))
    finally:
        del sys.modules["scaling"]
    assert column(pickle.loads(pickle.dumps(old)), "v") == list(range(0, 120, 2))


def test_a_result_with_rows_left_out_never_stands_under_the_name_of_the_call(data):
    def invert(row):
        return {"v": 1 / (row["n"] - 5)}

    assert len(memguard.map(data, invert, on_error="skip")) == 59
    with pytest.raises(ZeroDivisionError):
        data.map(invert)


def test_a_result_with_less_padding_never_stands_under_the_name_of_the_call(tmp_path, untimed_probes):
    data = saved(numbers(400), tmp_path / "data")

    def pad(batch):
        np.ones((len(batch["n"]), 125_000)).sum()
        longest = max(batch["n"]) // 40 + 1
        return {"v": [[1] * (n // 40 + 1) + [0] * (longest - n // 40 - 1) for n in batch["n"]]}

    with pytest.warns(UserWarning, match="padded"):
        memguard.map(data, pad, batched=True, memory_limit=limit(250))
    assert {len(v) for v in column(data.map(pad, batched=True), "v")} == {10}


@pytest.mark.parametrize("output", [False, True])
def test_a_result_outlives_its_input_and_the_store(data, tmp_path, store, output, small_chunks):
    options = {"output": tmp_path / "out"} if output else {"cache_file_name": str(tmp_path / "out.arrow")}
    ours, plain = memguard.map(data, double, writer_batch_size=7, **options), sentences(60).map(double)
    sent = pickle.dumps(ours)
    assert len(sent) < 5000
    shutil.rmtree(tmp_path / "data")
    shutil.rmtree(store, ignore_errors=True)
    sentences(60).select(range(59, -1, -1)).save_to_disk(str(tmp_path / "data"))
    assert_same(pickle.loads(sent), plain)
    assert_same(pickle.loads(pickle.dumps(ours.select(range(5, 30)))), plain.select(range(5, 30)))
    assert_same(concatenate_datasets([ours, plain]), concatenate_datasets([plain, plain]))


def test_an_output_holds_its_images(tmp_path):
    image = pytest.importorskip("PIL.Image")
    image.new("L", (3, 2), 7).save(tmp_path / "a.png")
    data = numbers(3, image=[str(tmp_path / "a.png")] * 3).cast_column("image", datasets.Image())
    memguard.map(data, lambda n: {"v": n}, input_columns="n", output=tmp_path / "out")
    (tmp_path / "a.png").unlink()
    assert [row["image"].size for row in load_from_disk(str(tmp_path / "out"))] == [(3, 2)] * 3


def test_from_generator_keeps_the_write_points_of_plain_datasets(tmp_path):
    def rows():
        document = {"pages": 0}
        for _ in range(100):
            yield {"blob": bytes(1_000_000), "document": document}
        document["pages"] = 100

    with watching_builders(lambda: 2000 * MB):
        ours = Dataset.from_generator(rows, cache_dir=str(tmp_path))
    assert column(ours, "document") == [{"pages": 100}] * 100


@pytest.mark.parametrize("named", [False, True])
def test_running_a_notebook_again_repeats_no_effect_that_plain_datasets_has_cached(tmp_path, named):
    def paid(row):
        with open(tmp_path / "calls", "a") as calls:
            return {"paid": calls.write("x")}

    for _ in range(2):
        data = saved(sentences(20), tmp_path / "data")
        first = memguard.map(data, double, cache_file_name=str(tmp_path / "first.arrow") if named else None)
        memguard.map(first, paid)
        memguard.map(data, paid)
    assert len((tmp_path / "calls").read_text()) == 40


def test_no_other_file_of_a_like_name_is_deleted(data):
    sharded = memguard.map(data, double, num_proc=2)
    memguard.map(data, double, load_from_cache_file=False)
    assert_same(pickle.loads(pickle.dumps(sharded)), sharded, may_share_files=True)


@pytest.mark.parametrize("widens", [False, True], ids=["one type", "a late row widens the type"])
@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_result_that_is_joined_during_the_run_is_plains(
    tmp_path, monkeypatch, small_chunks, widens, num_proc
):
    monkeypatch.setattr("memguard.mapping.run.saving._WORTH_JOINING_AHEAD", 0)
    monkeypatch.setattr("memguard.core.process.pool._TICK_SECONDS", 0)
    ahead, finish = [], Join.finish
    monkeypatch.setattr(
        Join, "finish", lambda join, *given: ahead.append(len(join._begun)) or finish(join, *given)
    )
    data = saved(numbers(200), tmp_path / "data")

    def function(row):
        return {"v": row["n"] + 0.5 if widens and row["n"] == 150 else row["n"]}

    ours = memguard.map(data, function, writer_batch_size=10, num_proc=num_proc)
    assert column(ours, "v") == [function({"n": n})["v"] for n in range(200)]
    assert len(ours.cache_files) == (num_proc or 1)
    assert widens or ahead[0]
    assert not list(tmp_path.rglob("tmp-*"))


def test_a_join_can_stop_and_go_on_at_any_record_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("memguard.core.arrow.files.BATCH_BYTES", 1)
    monkeypatch.setattr(
        "memguard.core.arrow.joining.time", SimpleNamespace(monotonic=itertools.count().__next__)
    )
    tables = [pa.table({"word": pa.array([str(n)] * 3).dictionary_encode(), "n": [n] * 3}) for n in range(6)]
    sources = [write(tables[at : at + 2], tables[0].schema, tmp_path) for at in (0, 2, 4)]
    for steps in range(12):
        join = Join(tables[0].schema, tmp_path)
        for _ in range(steps):
            join.copy(sources[:2], seconds=1.5)
        join.finish(sources, tmp_path / "whole")
        whole = pa.concat_tables(read_batches(tmp_path / "whole"))
        assert whole.to_pydict() == pa.concat_tables(tables).to_pydict()
