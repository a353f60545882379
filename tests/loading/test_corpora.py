"""Speech corpora as they are published, and media_folder=."""

import pytest
from datasets import Audio, Image

from memguard import MemGuardError
from tests.loading.conftest import delimited, stored

pytestmark = pytest.mark.filterwarnings("error:memguard")

SPOKEN = [
    ['"It opens here', "and goes on, and on", 'until it closes."'],
    ['"Stop," she said', '"All of it."', 'a 12" record'],
    ['"Never closed', "NA", "007"],
    ["one, two", "three, four", "five, six"],
]


@pytest.fixture
def touch(tmp_path):
    def touch(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        return [{"bytes": None, "path": str(tmp_path / name)} for name in names]

    return touch


def common_voice(sentences, ending=".mp3"):
    rows = [f"u{n}\tcv_{n}{ending}\t{sentence}\t{n}\t\t\n" for n, sentence in enumerate(sentences)]
    return "client_id\tpath\tsentence\tup_votes\tage\tsegment\n" + "".join(rows)


@pytest.mark.parametrize("ending", [".mp3", ""])
@pytest.mark.parametrize("sentences", SPOKEN)
def test_common_voice(load, touch, sentences, ending):
    audio = touch(*(f"clips/cv_{n}.mp3" for n in range(3)))
    loaded = load("validated.tsv", common_voice(sentences, ending), sampling_rate=16_000)
    assert loaded.features["audio"] == Audio(sampling_rate=16_000)
    assert stored(loaded) == {
        "client_id": ["u0", "u1", "u2"],
        "path": [f"cv_{n}{ending}" for n in range(3)],
        "sentence": sentences,
        "up_votes": [0, 1, 2],
        "age": [""] * 3,
        "segment": [""] * 3,
        "audio": audio,
    }


@pytest.mark.parametrize("options", [{}, {"header": False}])
@pytest.mark.parametrize("texts", SPOKEN)
def test_ljspeech(load, touch, texts, options):
    ids = ["XY001-0001", "XY001-0002", "XY002-0001"]
    audio = touch(*(f"wavs/{name}.wav" for name in ids))
    content = "".join(f"{name}|{text}|{text.lower()}\n" for name, text in zip(ids, texts))
    assert stored(load("metadata.csv", content, **options)) == {
        "id": ids,
        "text": texts,
        "normalized_text": [text.lower() for text in texts],
        "audio": audio,
    }


def test_other_tables_of_ids(load, touch):
    audio = touch("wavs/1.wav", "wavs/2.WAV")
    assert stored(load("a.csv", "1|yes\n2|no\n")) == {"id": ["1", "2"], "text": ["yes", "no"], "audio": audio}
    speakers = "1|ann|It is late.\n2|bob|So it is.\n"
    with pytest.raises(MemGuardError, match="names="):
        load("a.csv", speakers)
    assert stored(load("a.csv", speakers, names=["id", "speaker", "text"]))["audio"] == audio
    with pytest.raises(MemGuardError, match=r"(?s)1 missing audio file.*'0'"):
        load("a.csv", "0|gone\n1|yes\n2|no\n")
    assert stored(load("a.csv", "id,n\n1,5\n2,6\n")) == {"id": [1, 2], "n": [5, 6]}
    touch("wavs/1.flac")
    with pytest.raises(MemGuardError, match=r"1\.wav' or .*1\.flac"):
        load("a.csv", "1|yes\n2|no\n")


def test_quotes_that_a_writer_added_are_removed_and_doubt_is_announced(load, touch):
    names = [f"cv_{n}.mp3" for n in range(3)]
    touch(*(f"clips/{name}" for name in names))
    for texts in (SPOKEN[1], ["a\tb", "two\nlines", "c"]):
        table = delimited([("path", "sentence"), *zip(names, texts)], "\t")
        assert stored(load("a.tsv", table))["sentence"] == texts
    assert stored(load("a.tsv", common_voice(['"a\tb"'])))["sentence"] == ["a\tb"]
    for texts in (['"Well, yes."', "no"], ['"Open', '"a ""b"""']):
        with pytest.warns(UserWarning, match="were kept.*quotes=True"):
            assert stored(load("a.tsv", common_voice(texts)))["sentence"] == texts
    with pytest.warns(UserWarning, match="were kept"):
        assert stored(load("a.txt", 'cv_0.mp3|"Yes."\ncv_1.mp3|no\n'))["text"] == ['"Yes."', "no"]
    with pytest.warns(UserWarning, match="were removed.*quotes=False"):
        assert stored(load("a.txt", 'cv_0.mp3\t"so, yes"\ncv_1.mp3\tno\n'))["text"] == ["so, yes", "no"]


def test_media_folder(load, touch, tmp_path):
    images = touch("pics/1.jpg", "pics/2.png")
    touch("1.jpg")
    for folder in ("pics", tmp_path / "pics"):
        for names in (["1", "2"], ["1.jpg", "2.png"]):
            loaded = load("a.csv", f"label,id\n1,{names[0]}\n1,{names[1]}\n", media_folder=folder)
            assert stored(loaded) == {"label": [1, 1], "id": names, "image": images}
    marked = {"media_folder": "pics", "types": {"id": Image()}}
    assert stored(load("a.jsonl", '{"id": "2"}', **marked)) == {"id": images[1:]}
    with pytest.raises(MemGuardError, match=r"both name files.*types="):
        load("a.csv", "label,id\n1,2\n2,1\n", media_folder="pics")
    assert stored(load("a.csv", "label,id\n1,2\n", **marked)) == {"label": [1], "id": images[1:]}


@pytest.mark.parametrize(
    ("content", "folder", "words"),
    [
        ("id,n\n1,5\n", "nowhere", "there is no folder"),
        ("id,n\n7,5\n", "pics", "none of the columns"),
        ("id,n\n1,5\n7,6\n", "pics", "1 missing image file"),
        ("id,n\n1.jpg,5\n", None, "media_folder="),
        ("id,n\n1,5\n", "both", "whole path"),
        ("id,n\n1,5\n", 3, "media_folder is 3"),
    ],
)
def test_a_wrong_media_folder(load, touch, tmp_path, monkeypatch, content, folder, words):
    touch("pics/1.jpg", "both/1.jpg", "pics/both/1.jpg")
    monkeypatch.chdir(tmp_path / "pics")
    with pytest.raises(MemGuardError, match=words):
        load("a.csv", content, media_folder=folder)
