"""The collator and the loader, with real torch and transformers."""

import copy
import os
import pickle
import shutil
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from datasets import Array2D, Dataset, Features, concatenate_datasets
from hypothesis import given, settings
from hypothesis import strategies as st

import memguard
from benchmarks import data
from benchmarks.training import train_story_a
from memguard import MemGuardError
from tests.helpers import numbers, sentences


def as_lists(batch):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("multiple", [None, 8])
def test_tokens_are_padded_as_transformers_own_collator_pads_them(bert, side, multiple):
    bert = copy.deepcopy(bert)
    bert.padding_side, bert.pad_token = side, "[MASK]"
    for texts in (["a", "a longer text", "some more"], ["a b", "c d"]):
        rows = [dict(bert(text, return_special_tokens_mask=True)) for text in texts]
        rows = [{**row, "labels": list(range(len(row["input_ids"])))} for row in rows]
        theirs = transformers.DataCollatorForTokenClassification(bert, pad_to_multiple_of=multiple)(rows)
        ours = pickle.loads(pickle.dumps(memguard.collator(bert, pad_to_multiple_of=multiple)))(rows)
        assert as_lists(ours) == as_lists(theirs)
        assert {value.dtype for value in ours.values()} == {torch.int64}


def test_audio_masks_labels_and_other_columns():
    rows = [
        {"input_values": [0.5], "labels": [3, 4], "frames": np.ones((2, 1)), "path": "a"},
        {"input_values": torch.ones(2), "labels": [], "frames": np.ones((2, 2)), "path": "b"},
    ]
    extractor = transformers.Wav2Vec2FeatureExtractor(padding_value=-1.0, return_attention_mask=True)
    assert as_lists(memguard.collator(extractor, pad_values={"frames": 7})(rows)) == {
        "input_values": [[0.5, -1], [1, 1]],
        "attention_mask": [[1, 0], [1, 1]],
        "labels": [[3, 4], [-100, -100]],
        "frames": [[[1, 7], [1, 7]], [[1, 1], [1, 1]]],
        "path": ["a", "b"],
    }
    assert "attention_mask" not in memguard.collator(transformers.Wav2Vec2FeatureExtractor())(rows)
    assert as_lists(memguard.collator()([{"label": 1}, {"label": 0}])) == {"labels": [1, 0]}


def test_what_cannot_be_padded_is_named():
    gpt2 = transformers.AutoTokenizer.from_pretrained("openai-community/gpt2")
    for collate, rows, words in (
        (memguard.collator(gpt2), [{"input_ids": [1]}, {"input_ids": [1, 2]}], "no pad token"),
        (memguard.collator(), [{"a": 1}, {"a": None}], "None for 'a'"),
        (memguard.collator(), [{"a": [1]}, {"a": [[1]]}], "different numbers of axes"),
        (memguard.collator(), [{"a": 1}, {"b": 1}], "same keys"),
    ):
        with pytest.raises(MemGuardError, match=words):
            collate(rows)
    with pytest.raises(MemGuardError, match="is a str"):
        memguard.collator("bert-base-uncased")


def test_story_a_trains_a_tiny_real_model(tmp_path):
    losses = train_story_a(tmp_path)
    assert losses[-1] < losses[0]


def lists(depth):
    return st.integers(-5, 5) if not depth else st.lists(lists(depth - 1), max_size=3)


@settings(max_examples=80)
@given(st.integers(0, 3).flatmap(lambda depth: st.lists(lists(depth), min_size=2, max_size=6)), st.booleans())
def test_rows_read_from_buffers_are_the_datasets_own(values, shuffled):
    whole = Dataset.from_dict({"v": values})
    dataset = concatenate_datasets([whole.select(range(1, len(whole))), whole])
    dataset = dataset.shuffle(seed=0) if shuffled else dataset

    def plain(value):
        return list(map(plain, value)) if isinstance(value, list) else value.tolist()

    batches = memguard.loader(dataset, 4, collate_fn=lambda rows: [plain(row["v"]) for row in rows])
    assert [value for batch in batches for value in batch] == list(dataset["v"])


def test_batches_are_the_torch_formats(tmp_path):
    cubes = np.random.default_rng(0).normal(size=(10, 3, 2))
    dataset = memguard.map(
        numbers(10), lambda row: {"cube": cubes[row["n"]], "word": "a", "odd": row["n"] % 2 == 1}
    )
    fixed = Dataset.from_dict({"cube": cubes}, Features(cube=Array2D((3, 2), "float64")))
    for source in (dataset, fixed, dataset.with_format("torch", columns=["cube"])):
        theirs = source if source.format["type"] else source.with_format("torch")
        ours = memguard.loader(source, 4, num_workers=1)
        assert type(ours) is torch.utils.data.DataLoader
        assert (len(ours), len(ours.dataset), ours.batch_size) == (3, 10, 4)
        for one, other in zip(ours, torch.utils.data.DataLoader(theirs, 4), strict=True):
            assert as_lists(one) == as_lists(other)
            assert one["cube"].dtype == other["cube"].dtype
    transformed = dataset.with_transform(lambda batch: {"twice": [2 * n for n in batch["n"]]})
    assert as_lists(next(iter(memguard.loader(transformed, 3)))) == {"twice": [0, 2, 4]}


def epoch(loader):
    return [n for batch in loader for n in batch["n"].tolist()]


@pytest.mark.parametrize("workers", [0, 2])
def test_each_epoch_is_a_true_seeded_shuffle(workers):
    loader = memguard.loader(numbers(1000), 32, shuffle=True, seed=5, num_workers=workers)
    first, second = epoch(loader), epoch(loader)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert first != second
    assert abs(np.corrcoef(first, range(1000))[0, 1]) < 0.1
    again = memguard.loader(numbers(1000), 32, shuffle=True, seed=5)
    again.sampler.set_epoch(1)
    assert epoch(again) == second
    by_torch = [
        torch.manual_seed(seed) and epoch(memguard.loader(numbers(50), 8, True)) for seed in (1, 1, 2)
    ]
    assert by_torch[0] == by_torch[1] != by_torch[2]


def test_grouping_by_length_pads_less_and_loses_no_row(bert):
    dataset = sentences(1003).map(lambda row: bert(row["text"])).shuffle(seed=0)
    cells = []
    for grouped in (False, True):
        loader = memguard.loader(
            dataset, 16, True, seed=0, group_by_length=grouped, collate_fn=memguard.collator(bert)
        )
        assert sorted(epoch(loader)) == list(range(1003))
        cells.append([batch["input_ids"].numel() for batch in loader])
    assert sum(cells[1]) < 0.7 * sum(cells[0])
    assert cells[1][:20] != sorted(cells[1][:20], reverse=True)


def test_it_warns_before_workers_exhaust_shared_memory(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 10**6))
    dataset = memguard.load(np.zeros((40, 500, 200), np.float32))
    with pytest.warns(UserWarning, match="2 workers would hold about 64 MB .* /dev/shm"):
        memguard.loader(dataset, 32, num_workers=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        memguard.loader(dataset, 8, num_workers=2)
        memguard.loader(dataset, 32)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"batch_size": 0}, "batch_size is 0"),
        ({"columns": ["x"]}, "no column 'x'"),
        ({"sampler": [0], "shuffle": True}, "sampler"),
    ],
)
def test_bad_arguments(arguments, words):
    with pytest.raises(MemGuardError, match=words):
        memguard.loader(numbers(3), **{"batch_size": 2, **arguments})


def test_a_manifest_is_decoded_at_the_target_rate(tmp_path):
    data.audio_files(tmp_path, [0.5, 1])
    (tmp_path / "list.csv").write_text("0.wav,one\n1.wav,two, three\n")
    batch = next(iter(memguard.loader(memguard.load(tmp_path / "list.csv", sampling_rate=8000), 2)))
    assert (batch["audio"].shape, batch["text"]) == ((2, 8000), ["one", "two, three"])
    assert not batch["audio"][0, 4000:].any()


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_pt_files_are_mapped_and_never_run(tmp_path):
    def load(value, **arguments):
        torch.save(value, tmp_path / "a.pt")
        return memguard.load(tmp_path / "a.pt", **arguments).data.table.to_pydict()

    cubes, labels = torch.arange(8.0).reshape(2, 2, 2), torch.tensor([0, 1])
    expected = {"x": cubes.tolist(), "y": [0, 1]}
    assert load({"x": cubes, "y": labels}) == load((cubes, labels), names=["x", "y"]) == expected
    assert load([torch.ones(1), torch.ones(2)]) == {"value": [[1], [1, 1]]}
    with pytest.warns(UserWarning, match="bfloat16"):
        assert load(cubes.bfloat16()) == {"value": cubes.tolist()}
    with pytest.raises(MemGuardError, match="columns or rows"):
        load([cubes, cubes])
    with pytest.raises(MemGuardError, match="could run code"):
        load(RunsCode(str(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


def test_choices_are_padded_along_their_tokens(bert):
    bert = copy.deepcopy(bert)
    bert.padding_side = "left"
    rows = [{"input_ids": [[5], [6]], "prompt_input_ids": [7], "targets": [0.5]}]
    assert as_lists(memguard.collator(bert, pad_to_multiple_of=3)(rows)) == {
        "input_ids": [[[0, 0, 5], [0, 0, 6]]],
        "prompt_input_ids": [[0, 0, 7]],
        "targets": [[0.5]],
    }


def test_another_collator_gets_tensors_even_beside_nulls():
    dataset = Dataset.from_dict({"x": [[1, 2], [3, 4], None], "mask": [[True, False]] * 3}).select([0, 1])
    batch = next(iter(memguard.loader(dataset, 2, collate_fn=torch.utils.data.default_collate)))
    assert as_lists(batch) == {"x": [[1, 2], [3, 4]], "mask": [[True, False]] * 2}


def test_a_column_of_lengths_or_a_batch_sampler_sets_the_order():
    dataset = numbers(4, length=[2, 9, 1, 5])
    assert epoch(memguard.loader(dataset, 2, group_by_length="length")) == [1, 3, 0, 2]
    assert epoch(memguard.loader(dataset, 2, batch_sampler=[[3], [0, 1]])) == [3, 0, 1]
