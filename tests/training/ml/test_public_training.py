"""The public arguments of version 0.1.0 that need torch. tests/test_public_surface.py has the rest."""

import torch
import transformers
from datasets import Dataset

import memguard

ROWS = Dataset.from_dict({"n": list(range(8)), "ids": [[1] * length for length in (1, 8, 2, 7, 3, 6, 4, 5)]})


def order(loader):
    return [n for batch in loader for n in batch["n"].tolist()]


def test_collator_with_every_argument():
    extractor = transformers.Wav2Vec2FeatureExtractor(padding_value=-1.0, return_attention_mask=True)
    collate = memguard.collator(preprocessor=extractor, pad_values={"extra": 7}, pad_to_multiple_of=3)
    batch = collate(
        [
            {"input_values": [0.5], "extra": [1, 1], "label": 0},
            {"input_values": [1.0, 1.0], "extra": [1], "label": 1},
        ]
    )
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_values": [[0.5, -1, -1], [1, 1, -1]],
        "attention_mask": [[1, 0, 0], [1, 1, 0]],
        "extra": [[1, 1, 7], [1, 7, 7]],
        "labels": [0, 1],
    }


def test_loader_with_every_argument():
    loader = memguard.loader(
        dataset=ROWS,
        batch_size=3,
        shuffle=False,
        group_by_length="ids",
        columns=["n"],
        collate_fn=lambda rows: [{name: int(value) for name, value in row.items()} for row in rows],
        drop_last=True,
    )
    assert isinstance(loader, torch.utils.data.DataLoader)
    assert list(loader) == [[{"n": n} for n in batch] for batch in ([1, 3, 5], [7, 6, 4])]
    assert order(memguard.loader(ROWS, 2, group_by_length=True)) == [1, 3, 5, 7, 6, 4, 2, 0]


def test_a_seed_fixes_each_epoch_and_set_epoch_picks_one_up():
    loader, again = (memguard.loader(ROWS, 2, True, seed=5) for _ in range(2))
    first, second = order(loader), order(loader)
    again.sampler.set_epoch(1)
    assert sorted(first) == list(range(8))
    assert order(again) == second != first


def test_load_takes_the_format_pt(tmp_path):
    torch.save(torch.arange(3), tmp_path / "saved")
    assert memguard.load(tmp_path / "saved", format="pt")[:] == {"value": [0, 1, 2]}
