"""Cells with no map."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import transformers
from IPython.core.error import UsageError

import memguard
from benchmarks import data
from benchmarks.kernel import Kernel
from memguard.cells import sizing
from tests.helpers import column, limit
from tests.notebook.test_magics import shell  # noqa: F401

pytestmark = pytest.mark.usefixtures("shell")


@pytest.fixture
def guarded(shell, bert, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sizing, "_SECONDS", 100)  # only memory then ends a search
    shell.user_ns.update(bert=bert, torch=torch, np=np, transformers=transformers)

    def run(body, room=300, command=""):
        return shell.run_cell_magic("memguard", f"{command} --memory-limit {limit(room)}", body)

    run.names, run.plain = shell.user_ns, shell.run_cell
    return run


def replacement(stopped):
    return str(stopped.value).split("\n\n")[1]


def test_a_huge_list_stops_the_cell_and_its_replacement_gives_the_same_rows(guarded, bert):
    texts = guarded.names["sentences"] = data.many_texts(30_000).to_pylist()
    with pytest.raises(UsageError, match=r"on line 3 was handed 30,000 texts at once.*needs about"):
        guarded(
            "before = 1\nencoded = bert(sentences, padding='max_length', max_length=128, truncation=True)"
        )
    assert ("before" in guarded.names, "encoded" in guarded.names) == (True, False)
    assert guarded.plain(memguard.last_report().rewrite).success
    expected = bert(texts[-5:], padding="max_length", max_length=128, truncation=True).input_ids
    assert column(guarded.names["encoded"].select(range(29_995, 30_000)), "input_ids") == expected


def test_a_list_that_has_no_name_in_the_notebook_gets_a_cell_that_runs(guarded, bert):
    guarded.plain(
        "class Articles:\n    def __init__(self, tokenizer, count):\n        lines = ['river stone ' * 60] * count\n"
        "        self.ids = tokenizer(lines, padding='max_length', max_length=128)['input_ids']"
    )
    guarded.names["count"] = 50_000
    with pytest.raises(UsageError, match="50,000 texts"):
        guarded("articles = Articles(bert, count)")
    guarded.names["count"] = 20
    assert guarded.plain(memguard.last_report().rewrite).success
    assert (
        guarded.names["articles"].ids[19]
        == bert("river stone " * 60, padding="max_length", max_length=128).input_ids
    )


def test_small_calls_pass_through_untouched_and_nothing_stays_patched(guarded, bert, capsys):
    before = (type(bert).__call__, torch.load)
    assert guarded("bert(['one', 'two three'], padding=True)") == bert(["one", "two three"], padding=True)
    assert len(capsys.readouterr().out.splitlines()) == 1  # that it called no map
    assert (type(bert).__call__, torch.load) == before


def test_a_large_call_that_fits_is_sized_once_and_made(guarded, capsys):
    guarded.names["sentences"] = data.many_texts(6000).to_pylist()
    assert guarded("[len(bert(sentences).input_ids) for _ in range(3)]", room=500) == [6000] * 3
    assert capsys.readouterr().out.count("was handed 6,000 texts") == 1


def test_an_extractor_inside_a_processor_is_sized(guarded):
    guarded.names["processor"] = transformers.WhisperProcessor.from_pretrained("openai/whisper-tiny")
    guarded.names["clips"] = [data.clip(1, 0)] * 3000
    with pytest.raises(UsageError, match="3,000 clips") as stopped:
        guarded("processor(clips, sampling_rate=16000)")
    guarded.names["clips"] = guarded.names["clips"][:3]
    assert guarded.plain(replacement(stopped)).success
    assert np.shape(guarded.names["result"][0]["input_features"]) == (80, 3000)


def test_stereo_audio_is_stopped_before_it_becomes_thousands_of_clips(guarded):
    guarded.names["stereo"] = np.stack([data.clip(3, 0)] * 2, axis=1)
    with pytest.raises(UsageError, match=r"shaped \(48000, 2\)") as stopped:
        guarded("whisper = transformers.WhisperFeatureExtractor()\nwhisper(stereo, sampling_rate=16000)")
    assert guarded(replacement(stopped)).input_features.shape == (1, 80, 3000)


def test_a_huge_torch_file_is_not_loaded_and_mmap_works(guarded, tmp_path):
    path = guarded.names["path"] = tmp_path / "it's big.pt"
    torch.save(torch.arange(40_000_000), path)
    with pytest.raises(UsageError, match="needs about 320 MB"):
        guarded("cubes = torch.load(path, weights_only=True)", room=200)
    guarded(memguard.last_report().rewrite, room=200)
    assert guarded.names["cubes"][-1] == 39_999_999
    assert guarded("torch.load(path)", room=2000, command="profile") is None
    assert guarded("len(torch.load(path))", room=2000) == 40_000_000


def test_a_loop_that_hands_over_the_whole_list_gets_a_slice_a_turn(guarded, bert):
    texts = guarded.names["sentences"] = data.many_texts(30_000).to_pylist()
    with pytest.raises(UsageError, match="hands it the whole list on each turn"):
        guarded(
            "ids = []\nfor at in range(0, len(sentences), 3000):\n"
            "    ids += bert(sentences, padding='max_length', max_length=128, truncation=True).input_ids[:1]"
        )
    assert guarded.plain(memguard.last_report().rewrite).success
    firsts = bert(texts[::3000], padding="max_length", max_length=128, truncation=True)
    assert guarded.names["ids"] == firsts.input_ids


def test_removed_arguments_are_named(guarded, capsys):
    with pytest.raises(TypeError) if transformers.__version__.startswith("4.") else nullcontext():
        guarded("bert(['a'], pad_to_max_length=True, max_length=8)")
    assert "removed-argument: pad_to_max_length is ignored" in capsys.readouterr().out
    if not transformers.__version__.startswith("4."):
        with pytest.raises(AttributeError):
            guarded("bert.batch_encode_plus(['a'])")
        assert "batch_encode_plus was removed" in capsys.readouterr().out


def test_a_library_that_the_cell_itself_imports_is_sized_too(tmp_path):
    cell = "from transformers import AutoTokenizer\nAutoTokenizer.from_pretrained('google-bert/bert-base-uncased')"
    with Kernel(tmp_path) as kernel:
        kernel.must_run("%load_ext memguard\n%memguard on --memory-limit 2GB")
        assert (
            "was handed 900,000 texts" in kernel.run(f"{cell}(['a b'] * 900_000, padding='max_length')").text
        )


def test_a_checkpoint_from_a_gpu_is_loaded_and_torch_load_stays_itself(guarded, tmp_path, monkeypatch):
    def to_device(storage, tag):
        return torch.UntypedStorage(storage.nbytes(), device="meta") if tag == "cuda:0" else None

    monkeypatch.setattr(torch.serialization, "_package_registry", [(1, lambda _: "cuda:0", to_device)])
    torch.save([torch.empty(20 * 10**6, dtype=torch.uint8) for _ in range(10)], tmp_path / "model.pt")
    guarded.names["path"] = tmp_path / "model.pt"
    assert guarded("len(torch.load(path)), torch.load", room=150) == (10, torch.load)
