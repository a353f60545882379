"""The faster ways through a task give what Dataset.map gives."""

import copy
import functools
import gc

import numpy as np
import pyarrow as pa
import pytest
from datasets import Sequence, Value
from datasets.arrow_writer import OptimizedTypedSequence
from hypothesis import given, settings
from hypothesis import strategies as st

import memguard
from memguard.core import clock
from memguard.core.arrow import lazy_rows
from memguard.core.arrow.convert import to_arrow
from memguard.mapping.call.fast import FastCaller
from memguard.mapping.function import listed
from memguard.mapping.run import fast_path
from tests.fake_clock import FakeClock
from tests.helpers import assert_same, column, numbers, sentences

ITEMS = st.sampled_from([0, 1, -7, 300, 2**31, 2**40, 0.5, 2.0, True, None, "3"])
DTYPES = st.sampled_from(["int8", "int32", "int64", "float32", "float64"])


def outcome(convert):
    try:
        array = convert()
    except Exception:
        return "raises"
    return array.type, array.to_pylist()


@settings(max_examples=300)
@given(
    st.lists(st.lists(ITEMS | st.integers(0, 99) | st.integers(0, 99), max_size=4), min_size=1, max_size=3),
    DTYPES,
)
def test_lists_become_what_datasets_writer_makes_of_them(rows, dtype):
    feature = Sequence(Value(dtype))
    assert outcome(lambda: to_arrow(rows, feature)) == outcome(
        lambda: pa.array(OptimizedTypedSequence(rows, type=feature))
    )


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=3),
    DTYPES,
    DTYPES,
    st.booleans(),
)
def test_arrays_become_what_datasets_writer_makes_of_them(shapes, made, stored, stacked):
    rows = [(np.arange(a * b).reshape(b, a).T * 20.5).astype(made) for a, b in shapes]
    rows, feature = np.stack(rows[:1] * 2) if stacked else rows, Sequence(Sequence(Value(stored)))
    assert outcome(lambda: to_arrow(rows, feature)) == outcome(
        lambda: pa.array(OptimizedTypedSequence(rows, type=feature))
    )


def grows_a_list(row):
    row["items"].append(row["n"])
    return {}


def deletes_a_column(row):
    del row["text"]
    return row


def copies_its_row(row):
    return {**copy.deepcopy(row), "text": row["text"].upper()}


def changes_only_late_rows(row):
    return {"text": "late"} if row["n"] > 30 and row["n"] % 2 else {}


@pytest.mark.parametrize("function", [grows_a_list, deletes_a_column, copies_its_row, changes_only_late_rows])
def test_what_a_function_does_to_its_own_row_counts(small_chunks, function):
    data = sentences(50).add_column("items", [[1]] * 50)
    assert_same(memguard.map(data, function, writer_batch_size=7), data.map(function, writer_batch_size=7))


@pytest.fixture
def uncached_names():
    caches = (lazy_rows.usable, lazy_rows._row_class)
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize(
    "missing",
    [None, "LazyRow", "LazyBatch", "PythonFormatter", "OptimizedTypedSequence", "cast_array_to_feature"],
)
def test_the_fast_path_turns_off_if_datasets_lacks_a_name(
    pure_faults, uncached_names, monkeypatch, tmp_path, missing
):
    find, table = lazy_rows._find, FastCaller.table

    def noted(*arguments):
        (tmp_path / "flag").mkdir(exist_ok=True)
        return table(*arguments)

    def function(row):
        return {"v": row["text"].upper()}

    # datasets itself still needs the name, so it is hidden from memguard alone.
    monkeypatch.setattr(
        lazy_rows, "_find", lambda module, name: find(module, name + "Gone" * (name == missing))
    )
    monkeypatch.setattr(FastCaller, "table", noted)
    data = sentences(50)
    assert_same(memguard.map(data, function, writer_batch_size=7), data.map(function, writer_batch_size=7))
    assert (tmp_path / "flag").exists() == (missing is None)


def padded_model(batch):
    """Its cost follows the batch's longest row, and its result does not."""
    lengths = [len(text) for text in batch["text"]]
    np.ones((len(lengths), max(lengths), 100))
    clock.spend(1e-4 * len(lengths) * max(lengths))
    return {"length": lengths}


def test_rows_are_batched_by_length_and_put_back_in_order(monkeypatch, no_small_jobs):
    monkeypatch.setenv("RUNPOD_CPU_COUNT", "1")  # two workers could lose each other's steps of the clock
    fake = FakeClock(monkeypatch)
    lengths = np.random.default_rng(0).lognormal(4, 1, 400).astype(int)
    data = numbers(400, text=["x" * length for length in lengths])

    def function(batch, indices):
        assert indices == batch["n"]
        return padded_model(batch)

    ours = memguard.map(data, function, batched=True, batch_size="auto", with_indices=True)
    assert (column(ours, "n"), column(ours, "length")) == (list(range(400)), lengths.tolist())
    assert any("batched by the length of 'text'" in change for change in memguard.last_run().report.changes)
    assert fake.spent < 0.5 * 1e-4 * 400 * lengths.max()  # probes included

    began = fake.spent
    memguard.map(data, padded_model, batched=True, batch_size=50)
    as_written = 1e-4 * 50 * lengths.reshape(-1, 50).max(axis=1).sum()
    assert fake.spent - began > 0.99 * as_written


@given(st.lists(st.integers(0, 5000), min_size=1, max_size=200), st.integers(1, 64))
def test_grouped_batches_cover_each_row_once_within_the_budget(sizes, batch_size):
    sizes = np.array(sizes, np.float32)
    batches = fast_path.by_length(sizes, batch_size)
    assert sorted(np.concatenate(batches)) == list(range(len(sizes)))
    budget = 1.001 * batch_size * np.maximum(sizes, 1).mean()
    assert all(len(b) <= batch_size and (len(b) == 1 or len(b) * sizes[b].max() <= budget) for b in batches)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_function_may_fill_the_same_buffer_for_each_batch(shape):
    @functools.cache
    def scratch(rows):
        return np.zeros((rows, *shape))

    def function(batch):
        scratch(len(batch["n"])).T[...] = batch["n"]
        return {"v": scratch(len(batch["n"]))}

    arguments = {"batched": True, "batch_size": 10}
    assert_same(memguard.map(numbers(400), function, **arguments), numbers(400).map(function, **arguments))


@pytest.mark.parametrize("makes_cycles", [False, True])
def test_the_cycle_collector_pauses_only_for_a_function_that_leaves_it_nothing(
    makes_cycles, capsys, no_small_jobs, monkeypatch
):
    monkeypatch.setattr(listed, "_LISTED", listed._LISTED | {"gc"})

    def function(batch):
        garbage = []
        garbage.append(garbage if makes_cycles else None)
        print(gc.isenabled())
        return batch

    memguard.map(numbers(400), function, batched=True, batch_size=10)
    assert set(capsys.readouterr().out.split()) == ({"True"} if makes_cycles else {"True", "False"})
