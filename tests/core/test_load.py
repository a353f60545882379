"""memguard.load, on objects and on files as people save them."""

import gc
import gzip
import json
import tracemalloc
import warnings
import wave
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
from datasets import Audio, ClassLabel, Dataset, Image, Value
from hypothesis import given, settings
from hypothesis import strategies as st

import memguard
from memguard import MemGuardError
from memguard.data import lines, objects
from memguard.running.store import Store
from tests.helpers import MB, column

TABLE = [
    ["id", "code", "score", "text"],
    ["1", "007", "0.5", "NA"],
    ["2", "12", "", 'Café, "naïve"'],
    ["3", "9", "2", "2024-01-02"],
]
EXPECTED = {
    "id": [1, 2, 3],
    "code": ["007", "12", "9"],
    "score": [0.5, None, 2.0],
    "text": ["NA", 'Café, "naïve"', "2024-01-02"],
}
pytestmark = pytest.mark.filterwarnings("ignore:memguard")


def delimited(rows, mark=","):
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if set(text) & {mark, '"', "\n"} else text

    return "".join(mark.join(map(cell, row)) + "\n" for row in rows)


CSV = delimited(TABLE)


@pytest.fixture
def load(tmp_path):
    def load(name, content, **arguments):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return memguard.load(tmp_path / name, **arguments)

    return load


def stored(dataset):
    assert dataset.cache_files
    return dataset.data.table.to_pydict()


SAVED = {
    "clean": CSV,
    "a byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16": CSV.encode("utf-16"),
    "UTF-16 with no mark": CSV.encode("utf-16-be"),
    "Windows-1252": CSV.encode("cp1252"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "semicolons": delimited(TABLE, ";"),
    "semicolons and decimal commas": delimited(TABLE, ";").replace("0.5", "0,5"),
    "a space after each comma": CSV.replace(",", ", ").replace(",  ", ", "),
    "tabs": delimited(TABLE, "\t"),
    "Excel's hint": "sep=|\n" + delimited(TABLE, "|"),
    "blank rows": "\n" + CSV.replace("\n", "\n\n,,,\n"),
    "a title": "Survey of words\nExported on 5 May, 2026\n\n" + CSV,
    "a padded title": "Survey of words,,,\n,,,\n" + CSV,
    "empty columns": CSV.replace("\n", ",,\n"),
    "the header again": CSV.replace("\n2,", "\nid,code,score,text\n2,"),
    "unquoted commas in the text": CSV.replace('"Café, ""naïve"""', 'Café, "naïve"'),
    "gzip": gzip.compress(CSV.encode()),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(load, form):
    assert stored(load("table.csv", SAVED[form])) == EXPECTED


def test_each_guess_is_announced_and_a_clean_file_has_none(load):
    for form, words in (
        ("a title", "taken for a title"),
        ("Windows-1252", "Café"),
        ("the header again", "comes again"),
    ):
        with pytest.warns(UserWarning, match=words):
            load("table.csv", SAVED[form])
    with pytest.warns(UserWarning, match="stays text because of 'NA'"):
        assert stored(load("gaps.csv", "a,b\n1,x\n2,y\nNA,z\n"))["a"] == ["1", "2", "NA"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load("table.csv", "id,text\n1,a\n")


@pytest.mark.parametrize(
    ("name", "content", "words", "cure", "expected"),
    [
        (
            "a.txt",
            "привет мир\n".encode("cp1251"),
            "line 1.*encoding=",
            {"encoding": "cp1251"},
            {"text": ["привет мир"]},
        ),
        ("a.txt", "było\n".encode("cp1250"), "encoding=", {"encoding": "cp1250"}, {"text": ["było"]}),
        (
            "a.csv",
            "1,a\n2,b\n",
            "header=False",
            {"header": False},
            {"column_0": [1, 2], "column_1": ["a", "b"]},
        ),
        (
            "a.csv",
            "a,a\nx,y\n",
            "named 'a'.*names=",
            {"names": ["p", "q"], "header": True},
            {"p": ["x"], "q": ["y"]},
        ),
        (
            "a.csv",
            "a;b;c,d\nx;y;z,w\n",
            "delimiter=",
            {"delimiter": ";"},
            {"a": ["x"], "b": ["y"], "c,d": ["z,w"]},
        ),
        ("a.csv", "a;b\nx;1,234\n", "types=", {"types": {"b": float}}, {"a": ["x"], "b": [1.234]}),
        (
            "a.tsv",
            'a\tb\nx\t"so\ny\tno"\n',
            "line 2.*quotes=False",
            {"quotes": False},
            {"a": ["x", "y"], "b": ['"so', 'no"']},
        ),
        (
            "a.csv",
            'a,b\nx,"open\ny,z\n',
            "line 2.*quotes=False",
            {"quotes": False},
            {"a": ["x", "y"], "b": ['"open', "z"]},
        ),
        ("a.jsonl", '{"a": 1}\n{"a": "x"}\n', "row 1.*types=", {"types": {"a": "string"}}, {"a": ["1", "x"]}),
        (
            "a.csv",
            "Who,,What\na,b,c\n1,2,3\n",
            "skip_lines=1",
            {"skip_lines": 1},
            {"a": [1], "b": [2], "c": [3]},
        ),
        ("a.dat", "words\n", "format=", {"format": "text"}, {"text": ["words"]}),
    ],
)
def test_an_ambiguous_file_names_the_argument_that_settles_it(load, name, content, words, cure, expected):
    with pytest.raises(MemGuardError, match=words):
        load(name, content)
    assert stored(load(name, content, **cure)) == expected


@pytest.mark.parametrize(
    ("name", "content", "arguments", "words"),
    [
        ("a.csv", "a,b\n1,2\n3,4\n5\n", {}, "line 4: it has 1 cells, not 2"),
        ("a.csv", "a,b\n1,2\n3,4\n5,6,7\n", {}, "line 4: it has 3 cells"),
        ("a.csv", b"PK\x03\x04...", {}, "workbook"),
        ("a.csv", "", {}, "empty"),
        ("a.csv", CSV, {"types": {"text": "int64"}}, "'text' cannot be"),
        ("a.csv", CSV, {"types": {"nope": "int64"}}, "the columns are"),
        ("a.csv", CSV, {"types": {"id": "whole"}}, "is no type"),
        ("a.csv", CSV, {"encoding": "rot13"}, "encoding is"),
        ("a.csv", CSV, {"sampling_rate": 8000}, "none of the columns"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-9], {}, "unfinished gzip"),
        ("a.txt", "é".encode() + b"\n\xe9t\xe9\n", {}, "line 2: it is not UTF-8"),
        ("a.jsonl", '{"a": 1}\n\n{"a": \n', {}, "line 3: it is not one JSON value"),
        ("a.jsonl", '{"a": 1, "a": 2}\n', {}, "same key twice"),
        ("a.parquet", "PAR1 and no more", {}, "not a whole Parquet file"),
        ("a.npy", "words", {}, "no whole .npy"),
    ],
)
def test_a_bad_file_gets_its_cause_and_leaves_nothing(load, store, name, content, arguments, words):
    with pytest.raises(MemGuardError, match=words):
        load(name, content, **arguments)
    assert not list(store.rglob("*.arrow"))


def test_a_line_past_the_limit_is_refused_without_being_held(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 100_000)
    (tmp_path / "one.jsonl.gz").write_bytes(gzip.compress(b"{}\n" + b"x" * 100 * MB, 1))
    tracemalloc.start()
    with pytest.raises(MemGuardError, match="line 2: it is longer than the limit of 100,000"):
        memguard.load(tmp_path / "one.jsonl.gz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10 * MB


@settings(max_examples=60)
@given(
    st.lists(st.tuples(*[st.text('ab ,;"\né0', max_size=6).map("x{}".format)] * 2), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16"]),
)
def test_any_properly_quoted_table_comes_back_whole(tmp_path, rows, mark, encoding):
    (tmp_path / "a.csv").write_bytes(delimited([("one", "two"), *rows], mark).encode(encoding))
    found = stored(memguard.load(tmp_path / "a.csv", delimiter=mark, header=True, quotes=True))
    assert list(zip(found["one"], found["two"])) == rows


def test_text_has_a_row_a_line(load):
    content = '\ufeffNA\r\n\r\n007\r\n  "a", b\rc\u2028d \r\n'
    assert stored(load("a.txt", content)) == {"text": ["NA", "007", '  "a", b\rc\u2028d ']}
    assert len(load("a.txt", content, keep_blank_lines=True)) == 4
    assert stored(load("a.csv", "text\nso, then\nwell, yes\n")) == {"text": ["so, then", "well, yes"]}


def test_json_lines_keep_their_types_and_late_columns(load, monkeypatch):
    monkeypatch.setattr(objects, "_MOST_ROWS", 1)
    rows = [
        {"day": "2024-01-02", "n": 1, "tags": [], "meta": {"a": 1}},
        {"n": 1.5, "tags": ["x"], "meta": {"b": "2"}, "late": True},
    ]
    expected = {
        "day": ["2024-01-02", None],
        "n": [1, 1.5],
        "tags": [[], ["x"]],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": "2"}],
        "late": [None, True],
    }
    assert stored(load("a.jsonl", "\n\n".join(map(json.dumps, rows)).encode("utf-16"))) == expected
    assert stored(load("a.json", json.dumps(rows, indent=2))) == expected
    with pytest.raises(MemGuardError, match="'n' is int64 at first, but string from about row 1"):
        memguard.load([{"n": 1}, {"n": "2"}])


def test_globs_folders_and_parquet(tmp_path):
    for number in (2, 10):
        (tmp_path / f"part-{number}.csv").write_text(f"id,code\n{number},{number:02}\n")
    expected = {"id": [2, 10], "code": ["02", "10"]}
    assert stored(memguard.load(f"{tmp_path}/part-*.csv")) == expected
    assert stored(memguard.load([tmp_path / "part-2.csv", tmp_path / "part-10.csv"])) == expected
    (tmp_path / "part-11.csv").write_text("id,other\n1,x\n")
    with pytest.raises(MemGuardError, match="has the columns"):
        memguard.load(tmp_path, format="csv")
    with pytest.raises(MemGuardError, match="No file matches"):
        memguard.load(f"{tmp_path}/*.tsv")
    labelled = Dataset.from_dict({"label": ["no", "yes"]}).class_encode_column("label")
    labelled.to_parquet(tmp_path / "a.parquet")
    ours = memguard.load(tmp_path / "a.parquet")
    assert (ours.features, stored(ours)) == (labelled.features, {"label": [0, 1]})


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


@pytest.fixture
def clips(tmp_path):
    paths = [tmp_path / "wavs" / f"{name}.wav" for name in "abc"]
    paths[0].parent.mkdir()
    for path in paths:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(bytes(1600))
    return [{"bytes": None, "path": str(path)} for path in paths]


MANIFEST = 'wavs/a.wav,NA\nwavs/b.wav,well, he said,"no", then left\nwavs/c.wav,007\n'
TRANSCRIPTS = ["NA", 'well, he said,"no", then left', "007"]


@pytest.mark.parametrize(
    "content",
    [
        MANIFEST,
        MANIFEST.replace("wavs/", "wavs\\").replace("\n", "\r\n\r\n").encode("utf-16"),
        "Recordings of May\n\n" + MANIFEST,
        MANIFEST.replace(".wav,", ".wav;"),
        MANIFEST.replace(".wav,", ".wav|"),
        delimited([(f"wavs/{name}.wav", text) for name, text in zip("abc", TRANSCRIPTS)]),
    ],
)
@pytest.mark.parametrize("name", ["list.csv", "list.txt"])
def test_a_manifest_with_no_header_is_lazy_audio(load, clips, name, content):
    loaded = load(name, content, sampling_rate=16_000)
    assert stored(loaded) == {"audio": clips, "text": TRANSCRIPTS}
    assert loaded.features["audio"] == Audio(sampling_rate=16_000)


def test_manifests_with_a_header_a_leading_quote_or_more_columns(load, clips):
    assert stored(load("a.csv", "path,sentence\n" + MANIFEST)) == {
        "path": [f"wavs/{name}.wav" for name in "abc"],
        "sentence": TRANSCRIPTS,
        "audio": clips,
    }
    assert stored(load("a.csv", 'wavs/a.wav,"Stop," she said\nwavs/b.wav,1\n'))["text"] == [
        '"Stop," she said',
        "1",
    ]
    with pytest.raises(MemGuardError, match="names="):
        load("a.csv", "wavs/a.wav,1.5,yes\nwavs/b.wav,2,no\n")


def test_missing_audio_is_listed(load, clips):
    content = MANIFEST + "".join(f"wavs/gone{n}.wav,x\n" for n in range(25))
    with pytest.raises(
        MemGuardError, match=r"(?s)25 missing audio files.*gone0\.wav.*gone19\.wav.*and 5 more"
    ):
        load("list.csv", content)
    assert len(load("list.csv", content, types={"audio": "string"})) == 28


def test_folders_of_media(tmp_path, clips):
    (tmp_path / "wavs" / "._a.wav").write_bytes(b"")
    assert stored(memguard.load(tmp_path / "wavs")) == {"audio": clips}
    for name in ("train/dog/1.png", "train/cat/2.JPG", "test/dog/3.png"):
        (path := tmp_path / "pets" / name).parent.mkdir(parents=True)
        PIL.Image.new("RGB", (4, 2)).save(path)
    pets = memguard.load(tmp_path / "pets")
    assert pets.features == {
        "image": Image(),
        "label": ClassLabel(names=["cat", "dog"]),
        "split": Value("string"),
    }
    assert [(row["image"].size, row["label"], row["split"]) for row in pets] == [
        ((4, 2), 1, "test"),
        ((4, 2), 0, "train"),
        ((4, 2), 1, "train"),
    ]
    with pytest.raises(MemGuardError, match="both audio and images"):
        memguard.load(tmp_path)


def test_map_takes_the_same_sources_and_resumes_only_on_the_same_rows(tmp_path):
    def upper(row):
        return {"text": row["text"].upper()}

    resumed = []
    for content in ("a\nb\n", "a\r\nb", "a\nc\n"):
        (tmp_path / "a.txt").write_text(content)
        assert column(memguard.map(tmp_path / "a.txt", upper), "text") == content.upper().split()
        resumed.append(memguard.last_run().resumed_rows)
    assert resumed == [0, 2, 0]
    assert "memguard.load(source).map(upper" in memguard.profile(["a"], upper).plan.code


def test_the_same_rows_are_stored_once_and_clean_spares_them_while_they_live(store):
    first, second = memguard.load(["a"]), memguard.load({"text": ["a"]})
    Store(store).clean()
    assert list(store.rglob("*.arrow")) == [Path(first.cache_files[0]["filename"])]
    del first, second
    gc.collect()
    Store(store).clean()
    assert not list(store.rglob("*.arrow"))


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tsv", "Go.\tVa !\nHi.\tSalut !\n", "header=False"),
        ("a.csv", "p;n\n1.250;x\n980;y\n1500;z\n", "group thousands"),
        ("a.csv", 'id,text\n1,"open\n2,b\n\n3,c"\n4,d\n', "each look like a row"),
        ("a.csv", "review\nGood, really\nBad, sadly\n", 'format="text"'),
        ("a.csv", "wavs/a.wav,hi,1.5\nwavs/b.wav,bye,2.5\nwavs/c.wav,ok\n", "names="),
        ("a.csv", "wavs/a.wav, hi, spk1\nwavs/b.wav, bye, spk2\n", "names="),
        ("a.json", '{"text": {"0": "a"}, "label": {"0": 1}}', "one object"),
        ("a.json", '{\n "data": [1]\n}', "one object"),
        ("a.jsonl", '{"m": {"a": [1.5]}}\n{"m": {"a": [true]}}\n', "mixes True or False"),
    ],
)
def test_what_would_be_misread_is_refused(load, clips, name, content, words):
    with pytest.raises(MemGuardError, match=words):
        load(name, content)


def test_doubtful_headers_joins_and_labels_are_announced(load, clips, tmp_path):
    with pytest.warns(UserWarning, match="taken for the header"):
        load("train.csv", "great movie,pos\nbad film,neg\n")
    with pytest.warns(UserWarning, match="past the last column"):
        load("list.txt", "wavs/a.wav|hello|0\n", names=["audio", "text"])
    (tmp_path / "test.csv").write_text("great movie,pos\n")
    with pytest.warns(UserWarning, match="splits were joined"):
        memguard.load(f"{tmp_path}/t*.csv", header=False)
    for name in ("cat/1.png", "dog/2.png", "preview.png"):
        (tmp_path / "pets" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "pets" / name).touch()
    with pytest.warns(UserWarning, match="label is None"):
        assert stored(memguard.load(tmp_path / "pets"))["label"] == [0, 1, None]


def test_columns_typed_as_audio_resolve_beside_their_file(load, clips):
    types = {"types": {"audio": Audio(sampling_rate=8000)}}
    assert stored(load("a.csv", MANIFEST, **types))["audio"] == clips
    assert stored(load("a.jsonl", '{"audio": "wavs/a.wav"}', **types))["audio"] == clips[:1]
    assert stored(load("a.csv", "path,seconds\nwavs/a.wav,1.5\n"))["seconds"] == [1.5]


def test_gaps_stay_gaps(load):
    words = pd.Series([pd.NA, "a"], dtype="string")
    assert stored(memguard.load(words)) == stored(memguard.load({"text": words})) == {"text": [None, "a"]}
    assert stored(memguard.load(pd.Series([np.ones(1), np.ones(2)], name="v"))) == {"v": [[1], [1, 1]]}
    assert stored(memguard.load(np.ma.array([1, -999], mask=[0, 1]))) == {"value": [1, None]}
    assert stored(load("a.csv", 'text\na\n""\n\nb\n')) == {"text": ["a", "", "b"]}
    with pytest.raises(MemGuardError, match="'bin' cannot be stored"):
        memguard.load(pd.DataFrame({"bin": pd.cut([1, 5], 2)}))


def test_parquet_files_whose_labels_differ_are_not_joined(tmp_path):
    for name, labels in (("a", ["cat", "dog"]), ("b", ["dog", "fox"])):
        Dataset.from_dict({"label": labels}).class_encode_column("label").to_parquet(
            tmp_path / f"{name}.parquet"
        )
    with pytest.raises(MemGuardError, match="in one file but"):
        memguard.load(f"{tmp_path}/*.parquet")
