"""The traps of mapping in chunks, one by one."""

import functools
import re

import numpy as np
import pytest
from datasets import Dataset, Features, Value

import memguard
from memguard.mapping.plan import planner
from tests.helpers import assert_same, column, limit, numbers, saved, sentences


@pytest.fixture
def small_writes(monkeypatch, small_chunks):
    monkeypatch.setattr(planner.Planner, "efficient_batch_size", lambda self: min(5, self._call.batch_size))


def pack(batch):
    words = [word for text in batch["text"] for word in text.split()]
    return {"block": [words[start : start + 50] for start in range(0, len(words) - 49, 50)]}


@pytest.mark.parametrize("arguments", [{}, {"batch_size": 7}, {"batch_size": 7, "num_proc": 2}])
def test_packing_keeps_the_batches_of_plain_map(arguments, small_chunks):
    data, common = sentences(90), {"batched": True, "remove_columns": ["n", "text"]}
    assert_same(memguard.map(data, pack, **common, **arguments), data.map(pack, **common, **arguments))


def test_indices_are_global_and_positional_arguments_bind_as_in_datasets(small_chunks):
    data = numbers(50).shuffle(seed=1)
    ours = memguard.map(
        data, lambda n, indices, rank: {"i": indices, "r": [rank] * len(n)}, True, True, "n", True, 8
    )
    assert column(ours, "i") == list(range(50))
    assert column(ours, "r") == [None] * 50


LATE_TYPES = {
    "none then text": lambda n: None if n < 12 else "text",
    "empty then integers": lambda n: [] if n < 12 else [n],
    "int then float": lambda n: n if n < 12 else n + 0.5,
    "float then int": lambda n: n + 0.5 if n < 3 else n,
    "a field is none early": lambda n: {"a": None if n < 12 else 1.5, "b": n},
    "a later key": lambda n: {"a": n} if n < 12 else {"a": n, "b": "x"},
    "text then int": lambda n: "x" if n < 12 else n,
}


@pytest.mark.parametrize("value", LATE_TYPES.values(), ids=LATE_TYPES)
@pytest.mark.parametrize("probe", [True, False])
def test_small_writes_infer_the_types_of_one_large_write(small_writes, value, probe):
    def function(row):
        return {"v": value(row["n"])}

    try:
        plain = numbers(30).map(function)
    except (TypeError, ValueError):  # datasets 3 has no Json type
        with pytest.raises((TypeError, ValueError, memguard.MemGuardError)):
            memguard.map(numbers(30), function, probe=probe)
    else:
        assert_same(memguard.map(numbers(30), function, probe=probe), plain)


@pytest.mark.parametrize("name", ["none then text", "empty then integers", "int then float"])
def test_types_that_break_a_serial_map_are_promoted_and_reported(name, small_chunks):
    def function(row):
        return {"v": LATE_TYPES[name](row["n"])}

    assert_same(memguard.map(numbers(30), function, writer_batch_size=5), numbers(30).map(function))
    assert any("column 'v' became" in change for change in memguard.last_run().report.changes)


@pytest.mark.parametrize(
    "value",
    [
        lambda n: np.full(2, 0.1, np.float32 if n < 5 else np.float64),
        lambda n: n if n < 5 else float(n),
        lambda n: "x" if n < 5 else n,
    ],
    ids=["rounded to float32", "whole floats stay int", "ints become text"],
)
def test_later_writes_are_cast_to_the_first_as_in_a_serial_map(value, small_chunks):
    def function(row):
        return {"v": value(row["n"])}

    assert_same(
        memguard.map(numbers(30), function, writer_batch_size=5),
        numbers(30).map(function, writer_batch_size=5),
    )


def test_digit_strings_are_not_squeezed_into_the_old_type_by_a_small_write(small_writes):
    def function(row):
        return {"n": "abc" if row["n"] == 17 else f"00{row['n']}"}

    ours = memguard.map(numbers(30), function)
    assert_same(ours, numbers(30).map(function))
    assert ours[7]["n"] == "007"


def test_narrowed_token_columns_widen_when_a_later_id_overflows(small_writes):
    def function(row):
        return {"input_ids": [2**40 if row["n"] == 17 else 1]}

    assert_same(memguard.map(numbers(30), function), numbers(30).map(function))


@pytest.mark.parametrize("on_disk", [False, True])
def test_declared_features_and_disable_nullable_are_passed_on(on_disk, tmp_path):
    arguments = {"features": Features(n=Value("int16"), v=Value("float32")), "disable_nullable": True}
    function = lambda row: {"v": row["n"]}  # noqa: E731
    data = saved(numbers(20), tmp_path / "data") if on_disk else numbers(20)
    ours, plain = (
        memguard.map(data, function, writer_batch_size=3, **arguments),
        data.map(function, **arguments),
    )
    assert_same(ours, plain)
    assert ours.data.schema == plain.data.schema


@pytest.mark.parametrize("row", [0, 13, 14, 29])
def test_none_for_only_some_rows_stops_the_run(blind_probes, row, small_chunks):
    with pytest.raises(memguard.MemGuardError, match="returned None for row"):
        memguard.map(numbers(30), lambda r: None if r["n"] == row else {"v": 1}, writer_batch_size=7)


def test_none_for_one_whole_chunk_stops_the_run(blind_probes, small_chunks):
    with pytest.raises(memguard.MemGuardError, match="returned None for rows 10 to 19"):
        memguard.map(numbers(30), lambda b: None if b["n"][0] == 10 else b, batched=True, batch_size=10)


def test_a_column_that_only_later_rows_have_stops_the_run(blind_probes, small_chunks):
    with pytest.raises(memguard.MemGuardError, match="'extra' for only one of"):
        memguard.map(numbers(30), lambda row: {"extra": 1} if row["n"] == 20 else {})


def test_a_filter_with_too_few_answers_stops_the_run():
    with pytest.raises(memguard.MemGuardError, match="silently drop"):
        memguard.filter(numbers(30), lambda batch: [True] * (len(batch["n"]) - 1), batched=True)


def test_a_named_cache_file_is_written_and_then_reused_as_datasets_does(tmp_path):
    file = str(tmp_path / "new" / "result.arrow")
    first = memguard.map(numbers(20), lambda row: {"v": 1}, cache_file_name=file, writer_batch_size=3)
    assert first.cache_files == [{"filename": file}]
    assert_same(Dataset.from_file(file), first, may_share_files=True)
    assert_same(
        memguard.map(numbers(20), lambda row: {"v": 2}, cache_file_name=file), first, may_share_files=True
    )
    kept = memguard.filter(
        numbers(20), lambda row: row["n"] > 16, cache_file_name=str(tmp_path / "kept.arrow")
    )
    assert column(kept, "n") == [17, 18, 19]


def test_the_result_is_an_ordinary_dataset(tmp_path):
    result = memguard.map(
        numbers(20), lambda row: {"v": row["n"]}, writer_batch_size=3, new_fingerprint="mine"
    )
    assert result._fingerprint == "mine"
    further = result.shuffle(seed=0).map(lambda row: {"w": row["v"] + 1}, num_proc=2).sort("n")
    assert column(saved(further, tmp_path / "saved"), "w") == list(range(1, 21))


def heavy(make_output):
    """About 2 MB of working memory a row."""

    def function(batch):
        np.ones((len(batch["n"]), 250_000)).sum()
        return make_output(batch)

    return function


def lengths(batch):
    return {"v": [len(text) for text in batch["text"]]}


def padded(batch, side=1):
    longest = max(map(len, batch["text"]))
    return {"v": [([7] * len(text) + [0] * (longest - len(text)))[::side] for text in batch["text"]]}


def centred(batch):
    return {"v": (np.array(batch["n"]) - np.mean(batch["n"])).tolist()}


@pytest.mark.usefixtures("untimed_probes")
class TestPromiseThree:
    def test_independent_rows_are_regrouped_when_they_do_not_fit(self):
        ours = memguard.map(
            sentences(400), heavy(lengths), batched=True, batch_size=400, memory_limit=limit(300)
        )
        assert_same(ours, sentences(400).map(lengths, batched=True))
        report = memguard.last_run().report
        assert report.verdict == "too_big"
        checked = rf"batch_size is {report.plan.batch_size}, not 400; \d+ rows came out the same"
        assert any(re.match(checked, change) for change in report.changes)

    def test_a_named_size_that_fits_is_kept_and_a_better_one_is_shown(self):
        report = memguard.profile(sentences(900), heavy(lengths), batched=True, batch_size=450)
        assert report.plan.batch_size == 450
        assert "would take about" in repr(report).split("\n")[1]

    def test_the_default_size_is_kept_too_where_it_fits(self):
        assert memguard.profile(sentences(2000), heavy(lengths), batched=True).plan.batch_size == 1000

    @pytest.mark.parametrize("side", [1, -1], ids=["right", "left"])
    def test_padding_is_made_smaller_with_a_warning(self, side):
        function = functools.partial(padded, side=side)
        with pytest.warns(UserWarning, match="padded to the longest of"):
            ours = memguard.map(sentences(400), heavy(function), batched=True, memory_limit=limit(300))
        size = memguard.last_run().report.plan.batch_size
        assert_same(ours, sentences(400).map(function, batched=True, batch_size=size))

    def test_padding_that_fits_is_kept(self):
        assert memguard.profile(sentences(2000), heavy(padded), batched=True).plan.batch_size == 1000

    @pytest.mark.parametrize(
        "output",
        [
            centred,
            lambda batch: {"v": [batch["n"].count(n) for n in batch["n"]]},
            lambda batch: {"v": [1.0 + 1e-7 * len(batch["n"])] * len(batch["n"])},
        ],
        ids=["mean", "repeats", "slight"],
    )
    def test_other_dependence_stops_and_names_a_size_that_fits(self, output):
        room = limit(300)
        with pytest.raises(memguard.MemGuardError, match=r"batch_size=\d+ does") as stopped:
            memguard.map(sentences(400), heavy(output), batched=True, memory_limit=room)
        size = stopped.value.report.plan.batch_size
        ours = memguard.map(sentences(400), heavy(output), batched=True, batch_size=size, memory_limit=room)
        assert_same(ours, sentences(400).map(output, batched=True, batch_size=size))

    def test_auto_regroups_outright_and_says_so(self):
        memguard.map(sentences(400), heavy(centred), batched=True, batch_size="auto", memory_limit=limit(300))
        assert any("may depend on its batch" in change for change in memguard.last_run().report.changes)

    @pytest.mark.parametrize("rows_needed", [2, 30])
    def test_an_error_only_in_regrouped_batches_is_not_a_failure(self, rows_needed, no_small_jobs):
        def function(batch):
            assert len(batch["n"]) >= rows_needed
            return lengths(batch)

        ours = memguard.map(sentences(90), function, batched=True, batch_size=30)
        assert memguard.last_run().report.verdict == "fits"
        assert_same(ours, sentences(90).map(function, batched=True, batch_size=30))


@pytest.mark.parametrize("arguments", [{}, {"probe": False}, {"engine": "kernel"}], ids=str)
def test_a_returned_list_that_later_rows_fill_comes_out_as_in_plain_map(monkeypatch, arguments):
    monkeypatch.setattr("memguard.mapping.run.pace._LONGEST_TASK_SECONDS", 0)
    groups = {}

    def members(row):
        groups.setdefault(row["n"] // 5, []).append(row["n"])
        return {"members": groups[row["n"] // 5]}

    ours = memguard.map(numbers(10), members, **arguments)
    assert (ours[6]["members"], memguard.last_run().report.changes) == ([5, 6, 7, 8, 9], ())


@pytest.mark.parametrize("delay", [0, 10**7], ids=["in order", "the first rows end last"])
@pytest.mark.parametrize("lacking", [{0}, {3}, {13}, {10, 20}, {0, 13, 23}], ids=str)
def test_a_removed_column_that_most_rows_return_is_not_lost_or_filled(small_writes, lacking, delay):
    def function(row):
        sum(range(delay * (row["n"] == 0)))
        return {"m": 1} if row["n"] in lacking else {"m": 2, "text": "new"}

    with pytest.raises(memguard.MemGuardError, match="returned 'text' for only one of"):
        memguard.map(sentences(30), function, remove_columns="text", writer_batch_size=10)


def test_a_removed_column_that_a_few_rows_return_goes_as_in_plain_map(small_writes):
    def function(row):
        return {**row, "m": 1} if row["n"] in (5, 13) else {"m": 2}

    data, common = sentences(30), {"remove_columns": "text", "writer_batch_size": 10}
    assert_same(memguard.map(data, function, **common), data.map(function, **common))


def test_a_larger_first_write_mends_the_types_of_a_finished_map(tmp_path):
    def function(row):
        return {"x": 1 if row["n"] < 1000 else 2.0}

    data = saved(numbers(1100), tmp_path / "data")
    kinds = [memguard.map(data, function, writer_batch_size=size).features["x"] for size in (1000, 2000)]
    assert kinds == [Value("int64"), Value("float64")]


@pytest.mark.parametrize(
    "function",
    [
        lambda row: setattr(row, "data", {"n": row["n"] + 100}) or {},
        lambda row: {"m": len(vars(row)["data"])},
    ],
)
def test_a_rows_own_attributes_are_as_in_plain_map(function):
    assert_same(memguard.map(numbers(4), function), numbers(4).map(function))
