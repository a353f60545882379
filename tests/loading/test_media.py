"""Manifests, and folders of audio and images."""

import PIL.Image
import pytest
from datasets import Audio, ClassLabel, Image, Value

import memguard
from memguard import MemGuardError
from tests.loading.conftest import delimited, stored

pytestmark = pytest.mark.filterwarnings("ignore:memguard")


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
