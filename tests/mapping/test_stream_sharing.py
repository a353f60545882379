"""A function that could notice rows being read ahead gets each row before the next is read."""

import dbm.dumb
import functools
import itertools
import os
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from datasets import ClassLabel, Features, IterableDataset, Value, interleave_datasets, load_dataset

import memguard
from memguard.mapping.stream.sharing import in_step
from tests.helpers import column, exists, numbers
from tests.mapping.test_streams import ROWS, assert_rows, generated, small_segments, typed  # noqa: F401

pytestmark = pytest.mark.usefixtures("without_torch")


def a_dict_that_the_stream_sets():
    current = {}
    return generated(lambda n: current.update(file=n // 7) or {"n": n}), lambda row: {"v": current["file"]}


def a_name_that_the_stream_rebinds():
    current = 0

    def make(n):
        nonlocal current
        current = n // 7
        return {"n": n}

    return generated(make), lambda row: {"v": current}


def a_set_that_the_function_fills():
    seen = set()
    return generated(lambda n: {"n": n, "seen": len(seen)}), lambda row: {"v": seen.add(row["n"] % 9) or 1}


def filling(current):
    return generated(lambda n: current.update(n=n) or {"n": n})


def a_list_inside_another_object():
    settings = SimpleNamespace(parts={"seen": (seen := [])})
    return generated(lambda n: {"n": len(settings.parts["seen"])}), lambda row: {
        "v": seen.append(1) or row["n"]
    }


def a_default_argument():
    return filling(current := {}), lambda row, *, state=current: {"v": state["n"]}


def a_partial():
    return filling(current := {}), functools.partial(lambda state, row: {"v": state["n"]}, current)


def an_argument_of_an_earlier_step():
    current = {}
    stream = typed().map(lambda row, state: state.update(row) or row, fn_kwargs={"state": current})
    return stream, lambda row: {"v": current["n"]}


class Pipeline:
    def rows(self):
        for self.n in range(ROWS):
            yield {"n": self.n}

    def function(self, row):
        return {"v": self.n}


def two_methods():
    return IterableDataset.from_generator((both := Pipeline()).rows), both.function


def an_attribute_of_a_function():
    def status():
        pass

    def make(n):
        status.n = n
        return {"n": n}

    return generated(make), lambda row: {"v": status.n}


def a_view_of_a_buffer():
    view = (buffer := np.zeros(3, int))[:1]
    return generated(lambda n: buffer.fill(n) or {"n": n}), lambda row: {"v": int(view[0])}


def a_counter_s_method():
    following = itertools.count().__next__
    return generated(lambda n: {"n": following()}), lambda row: {"v": following() // 2}


def the_global_generator():
    return generated(lambda n: np.random.seed(n) or {"n": n}), lambda row: {"v": np.random.randint(100)}


def a_method_of_the_global_generator():
    draw = random.randrange
    return generated(lambda n: random.seed(n) or {"n": n}), lambda row: {"v": draw(100)}


def the_environment():
    stream = generated(lambda n: os.environ.update(CURRENT_ROW=str(n)) or {"n": n})
    return stream, lambda row: {"v": int(os.getenv("CURRENT_ROW"))}


def a_file_for_each_row():
    def rows():
        for _ in range(ROWS):
            Path("row.txt").touch()
            yield {"path": "row.txt"}
            os.remove("row.txt")

    return IterableDataset.from_generator(rows), lambda row: {"v": exists(row["path"])}


def a_file_that_is_printed_to():
    def make(n):
        with open("row.txt", "w") as file:
            print(n, file=file)
        return {"n": n}

    return generated(make), lambda row: {"v": int(Path("row.txt").read_text())}


def one_file_for_all_rows():
    stream = generated(lambda n: {"size": Path("row.txt").write_text(str(n))})
    return stream, lambda row: {"v": int(Path("row.txt").read_text())}


def a_file_that_a_library_rewrites():
    def make(n):
        with dbm.dumb.open("row", "n") as table:
            table["n"] = str(n)
        return {"n": n}

    return generated(make), lambda row: {"v": int(Path("row.dat").read_text())}


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        *itertools.product(
            [a_dict_that_the_stream_sets, a_name_that_the_stream_rebinds, a_set_that_the_function_fills],
            ["map", "filter"],
        ),
        (a_list_inside_another_object, "map"),
        (a_default_argument, "map"),
        (a_partial, "map"),
        (an_argument_of_an_earlier_step, "map"),
        (two_methods, "map"),
        (an_attribute_of_a_function, "map"),
        (a_view_of_a_buffer, "map"),
        (a_counter_s_method, "map"),
        (the_global_generator, "map"),
        (a_method_of_the_global_generator, "map"),
        (the_environment, "map"),
        (a_file_for_each_row, "map"),
        (a_file_that_is_printed_to, "map"),
        (one_file_for_all_rows, "map"),
        (a_file_that_a_library_rewrites, "map"),
    ],
)
def test_a_function_that_shares_something_with_its_stream_runs_in_step(
    make, kind, capsys, monkeypatch, tmp_path
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CURRENT_ROW", "0")

    def call(run):
        stream, function = make()
        return run(stream, function if kind == "map" else lambda row: function(row)["v"] % 2)

    assert_rows(call(getattr(memguard, kind)), call(getattr(IterableDataset, kind)))
    said = capsys.readouterr().err
    assert "as a step of the stream" in said
    assert "probed rows" not in said
    assert "num_proc" not in said


def test_code_and_constants_in_common_leave_the_function_to_the_workers():
    label, spaces, ones, twos = ClassLabel(names=["no"]), re.compile(" "), np.ones(2), np.ones(2) * 2

    def words(text, most=3, *, lower=True):
        return len(spaces.split(text.lower() if lower else text)[:most])

    def make(n):
        return {"n": words("a b") + int(ones[0]) + random.randrange(1), "label": 0}

    def function(row):
        return {"v": words(label.int2str(row["label"])) + twos[0] + random.Random(row["n"]).random()}

    assert in_step(generated(make, features=Features(n=Value("int64"), label=label)), function, None) is None


@pytest.mark.parametrize("kind", ["csv", "json", "parquet"])
def test_a_stream_of_the_library_s_own_is_read_ahead(kind, tmp_path):
    getattr(numbers(3), f"to_{kind}")(file := str(tmp_path / f"rows.{kind}"))
    stream = load_dataset(kind, data_files=file, split="train", streaming=True, cache_dir=str(tmp_path))
    mixed = interleave_datasets([stream.shuffle(seed=0).rename_column("n", "m").take(2), stream.skip(1)])
    for each in (stream, mixed, numbers(3).to_iterable_dataset().filter(lambda row: row["n"]).batch(2)):
        assert in_step(each, lambda row: {"v": row["n"]}, None) is None


def test_draws_that_only_a_library_makes_for_the_function_get_a_warning():
    frame = pytest.importorskip("pandas").Series(range(9))
    with pytest.warns(UserWarning, match="reading the stream changes numpy.random"):
        memguard.map(generated(lambda n: {"n": np.random.rand()}), lambda row: {"v": frame.sample().item()})


@pytest.fixture
def broken(tmp_path):
    (path := tmp_path / "broken").mkdir()
    return str(path)


def stop_and_mend(stream, function, broken):
    with pytest.raises(KeyError):
        memguard.map(stream, function)
    os.rmdir(broken)


def sharing_a_table(broken, effect):
    table = {"by": 2}

    def function(row):
        if row["n"] == 140 and exists(broken):
            raise KeyError("not yet")
        return {"v": effect(row["n"] * table["by"])}

    return generated(lambda n: {"n": n, "by": table["by"]}, rows=150), function


def test_a_function_in_step_is_called_for_every_row_again_if_it_has_effects(broken, monkeypatch):
    monkeypatch.setenv("CALLS", ".")
    stream, function = sharing_a_table(
        broken, lambda n: os.environ.update(CALLS=os.environ["CALLS"] + ".") or n
    )
    stop_and_mend(stream, function, broken)
    memguard.map(stream, function)
    assert len(os.environ["CALLS"]) == 1 + 140 + 150


def test_a_function_in_step_draws_the_same_numbers_after_a_stop(broken):
    stream, function = sharing_a_table(broken, lambda n: random.random())
    random.seed(0)
    stop_and_mend(stream, function, broken)
    random.seed(0)
    ours = memguard.map(stream, function)
    random.seed(0)
    assert_rows(ours, stream.map(function))


def test_a_function_in_step_without_effects_resumes_by_the_stream_s_state(broken, capsys):
    stream, function = sharing_a_table(broken, abs)
    stop_and_mend(stream, function, broken)
    assert column(memguard.map(stream, function), "v") == list(range(0, 300, 2))
    assert "from the stream's own state" in capsys.readouterr().err
