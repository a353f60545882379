"""JSON documents, and chats that mix text and lists."""

import gzip
import json
import math
import tracemalloc

import datasets
import pytest

import memguard
from memguard import MemGuardError
from memguard.loading import json_files, python_objects, text_file
from tests.helpers import MB
from tests.loading.conftest import stored

pytestmark = pytest.mark.filterwarnings("error:memguard")
needs_json = pytest.mark.skipif(not hasattr(datasets, "Json"), reason="older releases refuse mixed values")

ROWS = [
    {"text": 'é😀 "]}, \\', "n": 2**63 - 1, "x": 0.1 + 0.2, "meta": {"tags": ["a"], "ok": True}},
    {"text": "NaN", "n": -1, "x": -math.inf, "meta": {"tags": [], "ok": None}},
]
ARRAY = json.dumps(ROWS, indent=2, ensure_ascii=False)
CHATS = [
    {"messages": [{"role": "user", "content": "12"}, {"role": "tool", "content": "null", "name": "f"}]},
    {"messages": None},
    {"messages": [{"role": "user", "content": [{"text": "é/", "n": None}, {"image": {"url": "u"}, "n": 1}]}]},
]


@pytest.mark.parametrize(
    "content",
    [
        ARRAY.encode("utf-8-sig"),
        ARRAY.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(ARRAY.encode()),
    ],
    ids=["marked", "UTF-16", "gzip"],
)
def test_a_document_however_it_was_saved(load, content):
    assert load("a.JSON", content).to_list() == ROWS


def test_a_document_whose_rows_are_in_an_object(load):
    with pytest.warns(UserWarning, match="the rows are those in 'data'"):
        assert load("a.JSON", f'{{"data": {ARRAY}}}').to_list() == ROWS
    assert load("a.JSON", f'{{"data": {ARRAY}}}', field="data").to_list() == ROWS


def test_a_block_may_end_anywhere(load, monkeypatch):
    for size in (1, 2, 7, 19):
        monkeypatch.setattr(text_file, "_BLOCK", size)
        assert load("a.json", json.dumps(ROWS)).to_list() == ROWS
        numbers = stored(load("a.json", "title\n[12345678901234567890.5e-3, NaN ,1e2]", skip_lines=1))
        assert str(numbers["value"]) == str([12345678901234567890.5e-3, math.nan, 100.0])
        with pytest.raises(MemGuardError, match="line 31: at character 8, it is not JSON"):
            load("a.json", "[" + '{"a": 1},\r\n' * 30 + ' {"a": oops}]')


def test_a_large_array_is_not_held_and_only_a_row_has_a_limit(tmp_path, load, monkeypatch):
    monkeypatch.setattr(json_files, "LONGEST_LINE", 100_000)
    monkeypatch.setattr(python_objects, "BATCH_BYTES", MB)
    (tmp_path / "a.json").write_text(json.dumps([{"n": n, "text": "x" * 20_000} for n in range(1500)]))
    tracemalloc.start()
    loaded = memguard.load(tmp_path / "a.json")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert loaded.data.table["n"].to_pylist() == list(range(1500))
    assert peak < 15 * MB
    with pytest.raises(MemGuardError, match="line 2: at character 1, a row starts that is longer"):
        load("b.json", '["a",\n"' + "x" * MB + '"]')


def test_an_object_holds_rows_or_is_one(load):
    squad = json.dumps({"version": "v2.0", "data": ROWS})
    with pytest.warns(UserWarning, match="those in 'data', without 'version'"):
        assert load("a.json", squad).to_list() == ROWS
    assert load("a.json", squad, field="data").to_list() == ROWS
    assert load("a.json", squad, field="").to_list() == [json.loads(squad)]
    splits = json.dumps({"info": {"a": [1]}, "train": ROWS[:1], "test": ROWS[1:]})
    with pytest.raises(MemGuardError, match=r"field=.*'train', 'test'"):
        load("a.json", splits)
    assert load("a.json", splits, field="test").to_list() == ROWS[1:]
    for content in ('{"a": 1, "b": "x\ty"}', '{\n"a": 1,\n"b": "x\ty"\n}\n'):
        assert stored(load("a.json", content)) == {"a": [1], "b": ["x\ty"]}
    assert load("a.json", "\n".join(map(json.dumps, ROWS))).to_list() == ROWS
    assert stored(load("a.json", f'[{{"id": {2**70}}}]', types={"id": "string"})) == {"id": [str(2**70)]}


@pytest.mark.parametrize(
    ("content", "field", "words"),
    [
        ('[{"a": 1},\n{"a": "te', None, "line 2: .*cut off"),
        ('[{"a": 1},\n{"a": 2}', None, "line 2: .*cut off"),
        ('{"data": [{"a": 1}]', None, "cut off"),
        ('[{"a": 1}\n{"a": 2}]', None, "line 2: at character 1, .*Expecting ','"),
        ('[{"a": 1},]', None, "character 11, it is not JSON"),
        ("[1]\n[2]\n", None, "line 2: .*more follows the array"),
        ('[{"a": 1, "a": 2}]', None, "same key twice"),
        ('{"a": [{"b": 1}], "a": [{"b": 2}]}', "a", "same key twice"),
        ('["a\0"]', None, "NUL"),
        ('["\\ud83d"]', None, "surrogate"),
        (f"[{2**70}]", None, "does not fit int64"),
        ("[]", None, "empty"),
        ('{"id": 1, "tags": ["a"]}', None, 'field=""'),
        ('{"data": [1]}', "rows", "no list named 'rows'.*'data'"),
        ("[1]", "data", "not one JSON object"),
        ("[1]", 0, "field is 0"),
    ],
)
def test_a_bad_document_gets_its_cause_and_place(load, content, field, words):
    with pytest.raises(MemGuardError, match=words):
        load("a.json", content, field=field, encoding="utf-8")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize("indent", [None, 2])
def test_records_keyed_by_id_are_rows(load, name, indent):
    keyed = {"007": ROWS[0], "q2": ROWS[1]}
    content, rows = json.dumps(keyed, indent=indent), [{"id": "007", **ROWS[0]}, {"id": "q2", **ROWS[1]}]
    with pytest.warns(UserWarning, match="its key for an id"):
        assert load(name, content).to_list() == rows
    assert load(name, content, field="*").to_list() == rows
    assert load(name, content, field="").to_list() == [keyed]


def test_a_key_never_replaces_a_records_own_id(load):
    loaded = load("a.json", '{"1": {"a": 1}, "2": {"id": 9}}', field="*")
    assert stored(loaded) == {"_id": ["1", "2"], "a": [1, None], "id": [None, 9]}


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "content",
    [
        '{"s1": {"ann": 1, "bob": 2.5}, "s2": {"ann": "x", "bob": null}}',
        '{"s1": {"ann": 1, "bob": "x"}, "s2": {"ann": 3, "bob": 4}}',
        '{"2020": {"Peru": 1, "Chad": 2}, "2021": {"Peru": 3, "Chad": 4}}',
        '{"text": {"0": "a", "1": "b"}, "label": {"0": 1, "1": 0}}',
        '{"ann": {"age": 3, "city": "Oslo"}, "bob": {"age": 4, "city": "Lima"}}',
        '{"columns": ["a"], "index": [0], "data": [[1]]}',
        '{"0": "a", "1": "b"}',
    ],
)
def test_keys_that_may_name_rows_or_columns_are_refused_with_both_ways(load, name, content):
    with pytest.raises(MemGuardError, match=r'rows or columns.*field="\*".*pandas\.read_json'):
        load(name, content)


def test_any_objects_values_are_rows_on_request(load):
    assert stored(load("a.json", '{"ann": {"q": "a"}}', field="*")) == {"id": ["ann"], "q": ["a"]}
    assert stored(load("a.json", '{"0": 5, "1": 6}', field="*")) == {"id": ["0", "1"], "value": [5, 6]}


def test_json_lines_may_hold_one_row(load, tmp_path):
    assert load("chat.jsonl", json.dumps(CHATS[0])).column_names == ["messages"]
    pair = {"translation": {"en": "yes", "de": "ja"}}
    line = json.dumps(pair) + "\n"
    assert load("part-2.jsonl", line, format="jsonl").to_list() == [pair]
    assert load("part-1.jsonl", line * 2).to_list() == [pair] * 2
    assert memguard.load(f"{tmp_path}/part-*.jsonl").to_list() == [pair] * 3


def test_an_array_named_as_json_lines(load):
    assert load("a.jsonl", ARRAY).to_list() == ROWS
    with pytest.warns(UserWarning, match='one line is an array.*format="jsonl"'):
        assert load("a.jsonl", json.dumps(ROWS) + "\n\n").to_list() == ROWS
    assert stored(load("a.jsonl", "[1, 2]\n", format="jsonl")) == {"value": [[1, 2]]}
    assert stored(load("a.jsonl", "[1, 2]\n[3]\n")) == {"value": [[1, 2], [3]]}


def test_field_is_only_for_json(load):
    with pytest.raises(MemGuardError, match="not a JSON file"):
        load("a.txt", "words", field="data")


@needs_json
@pytest.mark.parametrize("batch_rows", [1, 100])
@pytest.mark.parametrize(
    "rows", [CHATS, CHATS[::-1], [{"content": ["a"]}, {"content": "[1]"}], [{"m": [["a"]]}, {"m": ["bc"]}]]
)
def test_text_mixed_with_lists_reads_back_as_written(load, monkeypatch, rows, batch_rows):
    monkeypatch.setattr(python_objects, "_MOST_ROWS", batch_rows)
    assert list(load("a.jsonl", "\n".join(map(json.dumps, rows)))) == rows
    assert list(memguard.load(rows)) == rows


@needs_json
def test_what_json_cannot_keep_is_said(monkeypatch):
    monkeypatch.setattr(python_objects, "_MOST_ROWS", 1)
    with pytest.warns(UserWarning, match="lack 'a' may have it as None"):
        memguard.load([{"content": [{"a": None}, {"b": 1}]}, {"content": "a"}])
    with pytest.warns(UserWarning, match="last digits"):
        memguard.load([{"content": "a"}, {"content": [0.00012345678901234567]}])
    with pytest.raises(MemGuardError, match="cannot be stored"):
        memguard.load([{"content": "a"}, {"content": [b"bytes"]}])


def test_a_release_with_no_json_feature_says_so(monkeypatch):
    monkeypatch.delattr(datasets, "Json", raising=False)
    with pytest.raises(MemGuardError, match=r"messages\[...\]\['content'\] is sometimes text.*upgrade"):
        memguard.load(CHATS)


def test_a_folder_of_one_chat_a_file_warns_once_that_its_rows_are_a_guess(tmp_path):
    chats = [{"messages": [{"content": f"q{n}"}, {"content": "a"}]} for n in range(3)]
    (folder := tmp_path / "chats").mkdir()
    for n, chat in enumerate(chats):
        (folder / f"{n}.json").write_text(json.dumps(chat))
    with pytest.warns(UserWarning, match='field=""') as given:
        assert len(memguard.load(folder)) == 6
    assert len(given) == 1
    assert memguard.load(folder, field="").to_list() == chats


def test_a_hash_of_64_bits_loads_as_the_error_says(load):
    text = json.dumps(rows := [{"hash": 2**64 - 1}, {"hash": 3}, {"hash": None}])
    with pytest.raises(MemGuardError, match="uint64"):
        load("a.json", text)
    assert load("a.json", text, types={"hash": "uint64"}).to_list() == rows


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        ('{\n"a": 1\n}\n{\n"a": 2\n}', {}, "in one array"),
        (json.dumps([{"t": "\ud83d"}]), {}, "half of a character"),
        (json.dumps([{"t": "\ud83d"}]), {"types": {"t": "string"}}, "half of a character"),
    ],
)
def test_an_errors_advice_fits_the_file(load, text, options, cause):
    with pytest.raises(MemGuardError, match=cause):
        load("a.json", text, **options)
