"""Lists, frames, generators and arrays; and what becomes of a loaded Dataset."""

import gc
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from datasets import ClassLabel, Value

import memguard
from memguard import MemGuardError
from memguard.core.store.store import Store
from tests.helpers import MB, column
from tests.loading.conftest import stored

pytestmark = pytest.mark.filterwarnings("ignore:memguard")


def test_objects():
    words = ["NA", "007"]
    for source in (
        words,
        tuple(words),
        pd.Series(words, [7, 3], name="s"),
        np.array(words),
        {"text": words},
        lambda: iter(words),
    ):
        loaded = memguard.load(source)
        assert (stored(loaded), loaded.features["text"]) == ({"text": words}, Value("string"))
    frame = pd.DataFrame(
        {"a": ["x", np.nan] * 20, 5: pd.Categorical(["p", "q"] * 20), "v": [[1], [2, 3]] * 20}
    )
    assert stored(memguard.load(frame.iloc[::-1])) == {
        "a": [None, "x"] * 20,
        "5": ["q", "p"] * 20,
        "v": [[2, 3], [1]] * 20,
    }
    assert stored(memguard.load([("a", 1)], names=["word", "n"])) == {"word": ["a"], "n": [1]}
    labels = memguard.load({"label": ["b", "a"]}, types={"label": ClassLabel(names=["a", "b"])})
    assert column(labels, "label") == [1, 0]
    assert memguard.load([{"image": PIL.Image.new("RGB", (3, 2))}])[0]["image"].size == (3, 2)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (["a", float("nan")], "text in row 0 .* but a number in row 1"),
        ([1.5, True], "True or False in row 1"),
        ({"a": [1], "b": [1, 2]}, "differ in length"),
        ({"a": "text"}, "is a str"),
        ([("a", 1)], "names="),
        ([{"a": 1}, "b"], "Row 1 is 'b'"),
        ([object()], "cannot be stored"),
        ([], "empty"),
        ({"a", "b"}, "is a set"),
        ("https://example.invalid/a.csv", "is a URL"),
    ],
)
def test_bad_objects(source, words):
    with pytest.raises(MemGuardError, match=words):
        memguard.load(source)


def test_a_generator_is_not_held_and_may_reuse_its_buffer():
    def cubes():
        row = {"cube": np.zeros((100, 100, 25), np.float32)}
        for number in range(100):
            row["cube"][:] = number
            yield row

    tracemalloc.start()
    loaded = memguard.load(cubes)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * MB
    assert [loaded.data.table["cube"][row][9][9][9].as_py() for row in (0, 1, 99)] == [0, 1, 99]


def test_npy_is_mapped_and_never_unpickled(tmp_path):
    cubes = np.asfortranarray(np.arange(48, dtype=">f4").reshape(2, 2, 3, 4))
    np.save(tmp_path / "cubes.npy", cubes)
    loaded = memguard.load(tmp_path / "cubes.npy", names=["cube"])
    assert np.array_equal(loaded.with_format("numpy")[:]["cube"], cubes)
    assert column(memguard.map(loaded, lambda row: {"sum": np.sum(row["cube"])}), "sum") == [276, 852]
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(MemGuardError, match="Python objects"):
        memguard.load(tmp_path / "objects.npy")


def test_map_takes_the_same_sources_and_resumes_only_on_the_same_rows(tmp_path):
    def upper(row):
        return {"text": row["text"].upper()}

    resumed = []
    for content in ("a\nb\n", "a\r\nb", "a\nc\n"):
        (tmp_path / "a.txt").write_text(content)
        assert column(memguard.map(tmp_path / "a.txt", upper), "text") == content.upper().split()
        resumed.append(memguard.last_run().resumed_rows)
    assert resumed == [0, 2, 0]
    assert 'memguard.load(["a"]).map(upper' in memguard.profile(["a"], upper).plan.code


def test_the_same_rows_are_stored_once_and_clean_spares_them_while_they_live(store):
    first, second = memguard.load(["a"]), memguard.load({"text": ["a"]})
    Store(store).clean()
    assert list(store.rglob("*.arrow")) == [Path(first.cache_files[0]["filename"])]
    del first, second
    gc.collect()
    Store(store).clean()
    assert not list(store.rglob("*.arrow"))


def test_gaps_stay_gaps(load):
    words = pd.Series([pd.NA, "a"], dtype="string")
    assert stored(memguard.load(words)) == stored(memguard.load({"text": words})) == {"text": [None, "a"]}
    assert stored(memguard.load(pd.Series([np.ones(1), np.ones(2)], name="v"))) == {"v": [[1], [1, 1]]}
    assert stored(memguard.load(np.ma.array([1, -999], mask=[0, 1]))) == {"value": [1, None]}
    assert stored(load("a.csv", 'text\na\n""\n\nb\n')) == {"text": ["a", "", "b"]}
    with pytest.raises(MemGuardError, match="'bin' cannot be stored"):
        memguard.load(pd.DataFrame({"bin": pd.cut([1, 5], 2)}))


def test_arrays_inside_lists_and_dicts_keep_their_values_and_dtype():
    frames = [
        np.arange(12, dtype="u1").reshape(2, 3, 2),
        np.arange(6, dtype="u1").reshape(2, 3, 1).T,
        np.zeros((2, 0, 3), "u1"),
    ]
    lists = [frame.tolist() for frame in frames]
    rows = [
        {"video": frames, "clip": {"parts": [{"at": 1, "frame": frames[0]}]}},
        {"video": None, "clip": None},
        {"video": (None, frames[1]), "clip": {"parts": [{"at": 2}, None]}},
        {"video": np.stack(frames[:1]), "clip": {"parts": []}},
    ]
    loaded = memguard.load(rows)
    assert stored(loaded) == {
        "video": [lists, None, [None, lists[1]], lists[:1]],
        "clip": [
            {"parts": [{"at": 1, "frame": lists[0]}]},
            None,
            {"parts": [{"at": 2, "frame": None}, None]},
            {"parts": []},
        ],
    }
    assert loaded.features["video"] == memguard.load(rows[3:]).features["video"]
    assert stored(memguard.load([[np.ones(1), [2.5]]])) == {"value": [[[1], [2.5]]]}


def test_a_list_of_frames_makes_no_object_for_each_pixel():
    frames = [np.zeros((200, 200, 3), "u1")] * 8
    tracemalloc.start()
    memguard.load([{"video": frames}])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * MB
