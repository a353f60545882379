"""What maps really call counts as pure, also when its first use imports or compiles more."""

import copy

import numpy as np
import pytest
import soundfile
import torch

import memguard
from tests.helpers import assert_same, notes, numbers, sentences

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


@pytest.mark.parametrize("num_proc", [None, 2])
def test_a_fast_tokenizer_ends_with_the_truncation_and_padding_that_plain_map_leaves(bert, num_proc):
    found = []
    for run in (memguard.map, type(sentences(1)).map):

        def encode(row, tokenizer):
            if row["n"] > 44:
                return {"ids": [0]}
            return {
                "ids": tokenizer(
                    row["text"], truncation=True, padding="max_length", max_length=8 + row["n"]
                ).input_ids
            }

        tokenizer = copy.deepcopy(bert)
        run(
            sentences(60), encode, fn_kwargs={"tokenizer": tokenizer}, writer_batch_size=10, num_proc=num_proc
        )
        found.append((tokenizer.backend_tokenizer.truncation, tokenizer.backend_tokenizer.padding))
    assert found[0] == found[1]
    assert "came out the same" in notes()[-1]


def test_a_global_torch_hook_sees_each_row_once():
    model, shapes = torch.nn.Linear(1, 1).requires_grad_(False), []
    with torch.nn.modules.module.register_module_forward_hook(
        lambda module, given, made: shapes.append(made.shape)
    ):
        memguard.map(
            sentences(30), lambda row: {"v": model(torch.ones(row["n"] + 1, 1)).sum()}, writer_batch_size=5
        )
    assert shapes == [(n + 1, 1) for n in range(30)]
