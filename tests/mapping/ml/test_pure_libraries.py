"""What maps really call counts as pure, also when its first use imports or compiles more."""

import numpy as np
import pytest
import soundfile

import memguard
from tests.helpers import assert_same, notes, numbers

pytestmark = pytest.mark.usefixtures("small_chunks")


def with_librosa(folder):
    librosa = pytest.importorskip("librosa")
    soundfile.write(path := folder / "a.wav", np.sin(np.arange(4000)), 8000)
    return lambda row: {"v": len(librosa.load(path, sr=16_000)[0]) + row["n"]}


def with_opencv(folder):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(path := str(folder / "a.png"), np.eye(8, dtype="u1"))
    return lambda row: {"v": int(cv2.resize(cv2.imread(path), (row["n"] + 1, 4)).sum())}


def with_scikit_learn(folder):
    from sklearn.feature_extraction.text import TfidfVectorizer

    vectorizer = TfidfVectorizer().fit(["one two", "two three"])
    return lambda row: {"v": vectorizer.transform(["two " * row["n"]]).toarray()[0]}


@pytest.mark.parametrize("make", [with_librosa, with_opencv, with_scikit_learn])
def test_it_is_tuned_and_gives_plain_rows(make, tmp_path):
    function = make(tmp_path)
    ours = memguard.map(numbers(24), function, writer_batch_size=4)
    assert not [note for note in notes() if "Runs as written" in note]
    assert_same(ours, numbers(24).map(function))
