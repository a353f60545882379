"""From bytes to text: Unicode is read, and any other encoding has to be named."""

import re

import pytest

from memguard import MemGuardError
from tests.loading.conftest import stored

pytestmark = pytest.mark.filterwarnings("error:memguard")

WESTERN = ["é", "ÉÉ", "£5 €6", "Größe;Maß;ÄÖÜ", "Il a déjà été reçu à côté de Genève"]
ANY = [*WESTERN, "a", "{[<#$%>]}", "Ã©", "é±§¶", "привет", "你好世界", "😀😀", "# coding: cp1252 é"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_utf8_and_marked_files_are_read_silently_however_short_or_odd(load, encoding):
    for text in ANY:
        assert stored(load("a.txt", text.encode(encoding))) == {"text": [text]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("word", ["你好", "😀", "مرحبا ", "é"])
def test_a_block_may_end_inside_any_character(load, encoding, word):
    for shift in range(4):
        text = "x" * shift + word * 9000
        assert stored(load("a.txt", text.encode(encoding))) == {"text": [text]}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_with_no_mark_is_read_with_a_warning(load, encoding):
    for rows in (["a"], ["1,2"] * 3000, ["XXXX \x1b[0m"], ["Café 😀", "привет"] * 500):
        with pytest.warns(UserWarning, match=f"read as {encoding.upper()}.*encoding="):
            assert stored(load("a.txt", "\n".join([*rows, ""]).encode(encoding))) == {"text": rows}


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Déjà reçu", "cp1252"),
        ("£79.99", "cp1252"),
        ("Było miło", "cp1250"),
        ("Večer", "cp1250"),
        ("Első idő", "cp1250"),
        ("Завтра утром", "cp1251"),
        ("Καλό καιρό", "cp1253"),
        ("Yağmur ve güneş", "cp1254"),
        ("בוקר טוב", "cp1255"),
        ("الطقس جميل", "cp1256"),
        ("Ačiū", "cp1257"),
        ("Đi chơi", "cp1258"),
        ("สวัสดี", "cp874"),
        ("今日は晴れ", "cp932"),
        ("今天天气很好", "cp936"),
        ("안녕하세요", "cp949"),
        ("今天天氣很好", "cp950"),
        ("Größe", "mac_roman"),
        ("Déjà reçu", "cp850"),
    ],
)
def test_a_code_page_is_refused_and_the_error_shows_which_one_reads_rightly(load, text, encoding):
    content = ("id;text\r\n" + "".join(f"{n};{text}\r\n" for n in range(20))).encode(encoding)
    with pytest.raises(
        MemGuardError, match=rf'not utf-8(?s:.*)encoding="{encoding}".*: {re.escape(repr(text))}'
    ):
        load("a.csv", content)
    assert stored(load("a.csv", content, encoding=encoding))["text"] == [text] * 20


@pytest.mark.parametrize(
    ("name", "form"), [("a.txt", "{}"), ("a.csv", "text\n{}"), ("a.json", '["{}"]'), ("a.jsonl", '"{}"\n')]
)
def test_no_reader_garbles_a_code_page_or_damaged_utf8(load, name, form):
    for content in (
        form.format("Было").encode("koi8-r"),
        form.format("Café ?").encode().replace(b"?", b"\xff"),
    ):
        with pytest.raises(MemGuardError, match=r"not utf-8(?s:.*)encoding="):
            load(name, content)


def test_the_first_accent_may_come_late(load):
    text = ("word " * 200 + "\n") * 3000 + "Café\n"
    assert load("a.txt", text.encode())[-1] == {"text": "Café"}
    with pytest.raises(MemGuardError, match=r"line (2,99\d|3,00\d): (?s:.*)'Café'"):
        load("a.txt", text.encode("cp1252"))
