"""From bytes to text: what is certain is silent, and each guess warns."""

import tracemalloc

import pytest

from memguard import MemGuardError
from memguard.loading.reading import Reading
from memguard.loading.text_file import TextFile
from tests.helpers import MB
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
def test_a_sample_may_end_inside_any_character(load, encoding, word):
    for shift in range(4):
        text = "x" * shift + word * 9000
        assert stored(load("a.txt", text.encode(encoding))) == {"text": [text]}


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_text_with_no_mark_is_read_with_a_warning(load, encoding):
    for rows in (["a"], ["1,2"] * 3000, ["XXXX \x1b[0m"], ["Café 😀", "привет"] * 500):
        with pytest.warns(UserWarning, match=f"read as {encoding.upper()}.*encoding="):
            assert stored(load("a.txt", "\n".join([*rows, ""]).encode(encoding))) == {"text": rows}


@pytest.mark.parametrize("text", WESTERN)
def test_windows_1252_is_read_with_a_warning(load, text):
    with pytest.warns(UserWarning, match="Windows-1252, so line 2 has"):
        assert stored(load("a.txt", f"a\n{text}\n".encode("cp1252"))) == {"text": ["a", text]}


@pytest.mark.parametrize("cell", ["£{}.99", "{} €", "{}°C", "{} m²", "“{}”", "{}\xa0000", "CAFÉ CRÈME {}"])
def test_a_western_table_of_figures_is_not_taken_for_noise(load, cell):
    cells = [cell.format(n) for n in range(80)]
    content = "n;text\n" + "".join(f"-{n}.5;{text}\n" for n, text in enumerate(cells))
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert stored(load("a.csv", content.encode("cp1252")))["text"] == cells


@pytest.mark.parametrize("beside", ["", "https://example.com/a/long/path/to/some/page " * 4])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Завтра утром мы поедем за город", "cp1251"),
        ("Це дуже цікава книжка", "cp1251"),
        ("Σήμερα έχει πολύ καλό καιρό", "cp1253"),
        ("الطقس جميل اليوم في المدينة", "cp1256"),
        ("今天天气很好我们去公园", "gbk"),
        ("Zażółć gęślą jaźń, było miło", "cp1250"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(load, text, encoding, beside):
    content = ("id;url;text\r\n" + "".join(f"{n};{beside};{text}\r\n" for n in range(20))).encode(encoding)
    with pytest.raises(MemGuardError, match=r"does not look like Windows-1252.*encoding="):
        load("a.csv", content)
    assert stored(load("a.csv", content, encoding=encoding))["text"] == [text] * 20


def test_a_word_too_short_to_judge_shows_in_the_warning(load):
    with pytest.warns(UserWarning, match=r"by³o.*encoding="):
        load("a.txt", "było".encode("cp1250"))


def test_the_first_accent_may_come_late(load):
    text = ("word " * 200 + "\n") * 3000 + "Café\n"
    assert load("a.txt", text.encode())[-1] == {"text": "Café"}
    with pytest.warns(UserWarning, match="line 3,001 has 'Café'"):
        assert load("a.txt", text.encode("cp1252"))[-1] == {"text": "Café"}


def test_the_guess_holds_little_of_a_large_file(tmp_path):
    (tmp_path / "a.txt").write_bytes((b"word " * 200 + b"\n") * 30_000 + b"Caf\xe9\n")
    tracemalloc.start()
    encoding = TextFile(tmp_path / "a.txt", Reading()).encoding
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert encoding == "cp1252"
    assert peak < 10 * MB
