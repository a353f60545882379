"""Text, CSV, JSON Lines and Parquet, as people save them."""

import gzip
import json
import math
import tracemalloc
import warnings

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st

import memguard
from memguard import MemGuardError
from memguard.loading import python_objects, text_file
from tests.helpers import MB
from tests.loading.conftest import delimited, stored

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


CSV = delimited(TABLE)


SAVED = {
    "clean": CSV,
    "a byte-order mark": CSV.encode("utf-8-sig"),
    "UTF-16": CSV.encode("utf-16"),
    "UTF-16 with no mark": CSV.encode("utf-16-be"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "no last newline": CSV.rstrip(),
    "semicolons": delimited(TABLE, ";"),
    "semicolons and decimal commas": delimited(TABLE, ";").replace("0.5", "0,5"),
    "a space after each comma": CSV.replace(",", ", ").replace(",  ", ", "),
    "a space after each comma, but not the header's": CSV.replace(",", ", ")
    .replace(",  ", ", ")
    .replace(", ", ",", 3),
    "spaces, and the header again": CSV.replace("\n2,", "\nid,code,score,text\n2,")
    .replace(",", ", ")
    .replace(",  ", ", "),
    "spaces, and quoted names": CSV.replace("id,code,score,text", '"id","code","score","text"')
    .replace(",", ", ")
    .replace(",  ", ", "),
    **{
        f"{gap} for a number": CSV.replace("12,,", f"12,{gap},")
        for gap in ("NaN", "NA", "n/a", "#N/A", "NULL")
    },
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


@pytest.mark.parametrize("between", [" , ", " | ", "  ;"])
def test_spaces_that_line_columns_up_are_no_part_of_a_value(load, between):
    lines = ["name|age|city", "Ann |31 |New York", "Bo  |4  |Rome  "]
    table = load("aligned.csv", "\n".join(lines).replace("|", between))
    assert stored(table) == {"name": ["Ann", "Bo"], "age": [31, 4], "city": ["New York", "Rome"]}
    assert stored(load("kept.csv", "name,age\nAnn ,31\nBo ,4\n"))["name"] == ["Ann ", "Bo "]


@pytest.mark.parametrize("word", ["inf", "Inf", "Infinity"])
def test_infinity_is_a_number_among_numbers(load, word):
    table = load("losses.csv", f"loss,steps,model\n1.5,{word},{word}\n-{word},2,{word}\n")
    assert stored(table) == {"loss": [1.5, -math.inf], "steps": [math.inf, 2.0], "model": [word, word]}


def test_each_guess_is_announced_and_a_clean_file_has_none(load):
    for form, words in (
        ("a title", "taken for a title"),
        ("UTF-16 with no mark", "starts with 'id,code"),
        ("the header again", "comes again"),
    ):
        with pytest.warns(UserWarning, match=words):
            load("table.csv", SAVED[form])
    with pytest.warns(UserWarning, match="stays text because of 'many'"):
        assert stored(load("gaps.csv", "a,b\n1,x\n2,y\nmany,z\n"))["a"] == ["1", "2", "many"]
    with pytest.warns(UserWarning, match="groups thousands"):
        load("sums.tsv", "a\tb\n1.250\tx\n980\ty\n")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load("table.csv", "id,x,y,text\n1,1.250,NA,a\n2,3.500,4,b\n")


@pytest.mark.parametrize(
    ("name", "content", "words", "cure", "expected"),
    [
        ("a.txt", "、あ\n".encode("shift_jis"), "encoding=", {"encoding": "shift_jis"}, {"text": ["、あ"]}),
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
        pytest.param("a.txt", "é\n".encode() * 9000 + b"\xe9t\xe9\n", {}, "is not utf-8", id="a stray byte"),
        ("a.txt", b"some\0words\n", {}, "line 1: it holds a NUL"),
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
    monkeypatch.setattr(text_file, "LONGEST_LINE", 100_000)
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


def test_a_word_for_a_gap_is_none_only_among_numbers(load):
    content = "n,country,code,x\n1,NA,007,NaN\nNA,NA,NA,NA\n"
    expected = {"n": [1, None], "country": ["NA", "NA"], "code": ["007", "NA"], "x": ["NaN", "NA"]}
    assert stored(load("a.csv", content, header=True)) == expected
    typed = stored(
        load("a.csv", content, header=True, types={"n": "string", "x": float, "country": "binary"})
    )
    assert (typed["n"], str(typed["x"]), typed["country"]) == (["1", "NA"], "[nan, None]", [b"NA"] * 2)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('n,text\n1, a, b\n2, "c, d"\n3, " e"\n', ["a, b", "c, d", " e"]),
        ('n, text, m\n1,   a, x\n22,  b, "y"\n', ["a", "b"]),
        ('n, "a, b", "text",\n1, x, a,\n2, y, b,\n', ["a", "b"]),
        ('n,text\n1," a"\n2," b"\n', [" a", " b"]),
        ("n,text\n1, a\n2,b\n", [" a", "b"]),
        ("n,text,m\n1, a,5\n2, b,6\n", [" a", " b"]),
        ("n\ttext\n1\t a\n2\t b\n", [" a", " b"]),
    ],
)
def test_a_space_is_dropped_only_where_it_belongs_to_the_delimiter(load, content, expected):
    assert stored(load("a.csv", content))["text"] == expected


def test_text_has_a_row_a_line(load):
    content = '\ufeffNA\r\n\r\n007\r\n  "a", b\rc\u2028d \r\n'
    assert stored(load("a.txt", content)) == {"text": ["NA", "007", '  "a", b\rc\u2028d ']}
    assert len(load("a.txt", content, keep_blank_lines=True)) == 4
    assert stored(load("a.csv", "text\nso, then\nwell, yes\n")) == {"text": ["so, then", "well, yes"]}


def test_json_lines_keep_their_types_and_late_columns(load, monkeypatch):
    monkeypatch.setattr(python_objects, "_MOST_ROWS", 1)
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


def test_parquet_files_whose_labels_differ_are_not_joined(tmp_path):
    for name, labels in (("a", ["cat", "dog"]), ("b", ["dog", "fox"])):
        Dataset.from_dict({"label": labels}).class_encode_column("label").to_parquet(
            tmp_path / f"{name}.parquet"
        )
    with pytest.raises(MemGuardError, match="in one file but"):
        memguard.load(f"{tmp_path}/*.parquet")
