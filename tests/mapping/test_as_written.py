"""Shards, ranks, types, search indexes and errors are those of plain datasets."""

import datetime
import os
from decimal import Decimal

import datasets
import numpy as np
import pytest
from datasets import Dataset
from datasets.arrow_dataset import DatasetTransformationNotAllowedError
from datasets.search import BaseIndex

import memguard
from memguard.mapping.plan import planner
from memguard.mapping.run import assemble
from tests.helpers import afresh, assert_same, column, limit, numbers, saved

needs_json = pytest.mark.skipif(not hasattr(datasets, "Json"), reason="older releases refuse mixed values")


def describe(batch, indices, rank):
    return {
        "first": [indices[0]] * len(indices),
        "size": [len(indices)] * len(indices),
        "rank": [rank] * len(indices),
    }


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_proc": 3, "batch_size": 4},
        {"num_proc": 3, "batch_size": 4, "drop_last_batch": True},
        {"num_proc": 2, "batch_size": None},
        {"num_proc": 1, "batch_size": 9},
        {"num_proc": 2, "batch_size": 4, "probe": False},
    ],
)
def test_a_named_num_proc_gives_datasets_batches_and_ranks(arguments, small_chunks):
    common = {"with_indices": True, "with_rank": True, "batched": True, **arguments}
    ours = memguard.map(numbers(29), describe, **common)
    common.pop("probe", None)
    assert_same(ours, numbers(29).map(describe, **common))


def test_a_filter_gets_real_ranks():
    ours = memguard.filter(numbers(30), lambda row, rank: rank == 1, with_rank=True, num_proc=4)
    assert column(ours, "n") == list(range(8, 16))


def test_a_shard_with_no_whole_batch_is_not_left_unmapped():
    ours = memguard.map(
        numbers(9), lambda b: {"v": b["n"]}, batched=True, batch_size=5, drop_last_batch=True, num_proc=2
    )
    assert column(ours, "v") == list(range(5))
    assert any("no whole batch" in change for change in memguard.last_run().report.changes)


@pytest.mark.parametrize("probe", [True, False])
def test_a_shard_of_nulls_takes_the_type_of_the_next(probe, small_chunks):
    def function(row):
        return {"v": None if row["n"] < 10 else "text"}

    assert_same(
        memguard.map(numbers(20), function, num_proc=2, probe=probe), numbers(20).map(function, num_proc=2)
    )


@pytest.mark.parametrize(
    "order", [lambda data: data, lambda data: data.shuffle(seed=0)], ids=["plain", "shuffled"]
)
@pytest.mark.parametrize("probe", [True, False])
def test_a_filter_skips_the_failing_rows_alone(order, probe, small_chunks):
    data = order(numbers(60))
    ours = memguard.filter(
        data, lambda row: 1 / (row["n"] % 25) and row["n"] % 2, on_error="skip", probe=probe
    )
    assert column(ours, "n") == [n for n in data["n"] if n % 25 and n % 2]


TYPES = {
    "decimals": lambda n: Decimal(n * n) / 4,
    "decimals in a list": lambda n: [Decimal(n * n) / 8],
    "decimal then int": lambda n: Decimal("100.5") if n < 12 else n,
    "text then bytes": lambda n: "a" if n < 12 else b"b",
    "float then bool": lambda n: 0.5 if n < 12 else True,
    "none then dates": lambda n: None if n < 12 else datetime.date(2020, 1, n),
    "float32 then float": lambda n: np.float32(0.5) if n < 12 else 0.1,
}


@pytest.mark.parametrize("value", TYPES.values(), ids=TYPES)
@pytest.mark.parametrize("probe", [True, False])
def test_types_are_those_of_one_write(value, probe, monkeypatch, small_chunks):
    monkeypatch.setattr(planner.Planner, "efficient_batch_size", lambda self: 4)

    def function(row):
        return {"v": value(row["n"])}

    assert_same(memguard.map(numbers(30), function, probe=probe), numbers(30).map(function))


@needs_json
@pytest.mark.parametrize(
    ("value", "arguments"),
    [
        (lambda n: float("nan") if n < 12 else "text", {}),
        (lambda n: "text" if n < 12 else n, {"writer_batch_size": 10}),
        (lambda n: {"a": 1} if n < 15 else {"b": 2}, {"num_proc": 2}),
    ],
    ids=["NaN then text", "text then ints", "other keys in each shard"],
)
def test_mixed_values_become_what_they_do_in_plain_map(value, arguments, monkeypatch, small_chunks):
    if not arguments:
        monkeypatch.setattr(planner.Planner, "efficient_batch_size", lambda self: 4)

    def function(row):
        return {"v": value(row["n"])}

    assert_same(memguard.map(numbers(30), function, **arguments), numbers(30).map(function, **arguments))


@pytest.mark.parametrize(("usual", "odd"), [(1, 2.0), (1, 0.5), ([], ["rare"]), (None, "text")])
def test_a_skipped_row_that_is_tried_again_has_its_say_in_the_types(usual, odd, tmp_path):
    def function(row):
        assert row["n"] != 15 or (tmp_path / "mended").exists()
        return {"v": odd if row["n"] == 15 else usual}

    data = saved(numbers(30), tmp_path / "data")
    memguard.map(data, function, on_error="skip")
    (tmp_path / "mended").touch()
    assert_same(memguard.map(data, function, on_error="skip"), afresh(data.map, function))


def lazy(row):
    row["v"] = row["n"]
    return row


def only_changes_its_row(row):
    row["v"] = row["n"]
    return {}


@pytest.mark.parametrize(
    "other",
    [lambda row: {"v": -1}, lambda row: {**row, "v": -1}, only_changes_its_row],
    ids=["new", "all", "none"],
)
@pytest.mark.parametrize("remove", [None, "m"])
def test_some_rows_may_return_the_lazy_row_and_others_a_dict(other, remove, monkeypatch, small_chunks):
    monkeypatch.setattr(planner.Planner, "efficient_batch_size", lambda self: 4)

    def function(row):
        return other(row) if row["n"] % 3 == 1 or 12 <= row["n"] < 20 else lazy(row)

    data = numbers(30, m=["x"] * 30)
    assert_same(
        memguard.map(data, function, remove_columns=remove), data.map(function, remove_columns=remove)
    )


def test_a_search_index_forbids_what_it_forbids_in_datasets():
    data = numbers(20)
    data._indexes["near"] = BaseIndex()
    assert_same(
        memguard.map(data, lambda b: b, batched=True, batch_size=5), data.map(lambda b: b, batched=True)
    )
    calls = [
        ("filter", lambda row: True, {}),
        ("map", lambda row: row, {"num_proc": 2}),
        (
            "map",
            lambda batch: {"n": batch["n"][: 9 - batch["n"][0] // 3]},
            {"batched": True, "batch_size": 5},
        ),
    ]
    for kind, function, arguments in calls:
        with pytest.raises(DatasetTransformationNotAllowedError):
            getattr(data, kind)(function, **arguments)
        with pytest.raises(DatasetTransformationNotAllowedError):
            getattr(memguard, kind)(data, function, **arguments)


class NoRoom(MemoryError):
    pass


class Mute(Exception):
    def __str__(self):
        raise NotImplementedError


@pytest.mark.parametrize(
    "error",
    [
        ValueError("offset overflow in my parser"),
        OverflowError("offset overflow in my parser"),
        RuntimeError("DefaultCPUAllocator, said the log"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("Cannot re-initialize CUDA in forked subprocess"),
        OSError(9, "my own bad descriptor"),
        NoRoom("at the inn"),
        Mute(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_the_users_exception_keeps_its_type_whatever_its_text(error):
    kind, arguments = type(error), error.args

    def function(row):
        raise kind(*arguments)

    with pytest.raises(kind) as raised:
        memguard.map(numbers(5), function)
    assert type(raised.value) is kind


def test_a_crashed_worker_is_a_runtime_error_too(pure_faults):
    with pytest.raises(RuntimeError) as raised:
        memguard.map(numbers(5), lambda row: os._exit(1))
    assert isinstance(raised.value, memguard.MemGuardError)


@pytest.mark.parametrize("hollow", [None, float("nan"), []], ids=["null", "NaN", "empty"])
@pytest.mark.parametrize("shuffled", [False, True])
def test_the_check_of_batches_finds_one_hollow_row(hollow, shuffled, untimed_probes):
    values = [[1.0] if hollow == [] else 1.0] * 3000
    values[1777] = hollow
    data = Dataset.from_dict({"x": values})

    def fill(batch):
        return {"v": [0 if x in (1.0, [1.0]) else len(batch["x"]) for x in batch["x"]]}

    report = memguard.profile(data.shuffle(seed=0) if shuffled else data, fill, batched=True)
    assert "batch-dependent" in [finding.rule for finding in report.findings]


def test_a_small_result_stays_in_ram_where_plain_map_keeps_it_and_a_large_one_says_that_it_does_not(store):
    assert memguard.map(numbers(20), lambda row: {"v": 1}).cache_files == []
    assert not list(store.rglob("*.arrow"))
    large = memguard.map(numbers(300), lambda row: {"v": np.ones(25_000)}, memory_limit=limit(300))
    assert large.cache_files
    assert "the result is on disk, not in RAM." in memguard.last_run().report.changes


@pytest.mark.parametrize("kind", ["map", "filter"])
def test_many_small_chunks_are_joined_into_few_files(kind, tmp_path, monkeypatch, small_chunks):
    monkeypatch.setattr(assemble, "MOST_FILES", 4)
    data, function = (
        saved(numbers(100), tmp_path / "data"),
        {"map": dict, "filter": lambda row: row["n"] % 3}[kind],
    )
    for _ in range(2):
        ours = getattr(memguard, kind)(data, function, batch_size=5, writer_batch_size=5)
        assert_same(ours, getattr(data, kind)(function))
        assert len(ours.cache_files) <= 5
    assert memguard.last_run().resumed_rows == 100


def test_an_output_folder_holds_class_labels_and_the_rows_that_were_returned(tmp_path, small_chunks):
    from datasets import load_from_disk

    data, cache = (
        numbers(30, label=["a", "b", "c"] * 10).class_encode_column("label"),
        str(tmp_path / "c.arrow"),
    )

    def function(row):
        return {"v": 1 / (row["n"] != 27 or (tmp_path / "mended").exists())}

    arguments = {"cache_file_name": cache, "writer_batch_size": 5}
    with pytest.raises(ZeroDivisionError):
        memguard.map(data, function, output=tmp_path / "out", **arguments)
    (tmp_path / "mended").touch()
    plain = data.map(function, **arguments)
    memguard.map(data, function, output=tmp_path / "out", **arguments)
    assert_same(load_from_disk(str(tmp_path / "out")), plain)
