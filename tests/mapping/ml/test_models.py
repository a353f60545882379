"""Real tokenizers, extractors and models."""

import sys

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset, DatasetDict

import memguard
from benchmarks import data, stories
from memguard.mapping.function.digest import capture
from memguard.mapping.function.variables import Look
from tests.helpers import afresh, assert_same, saved

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


def texts(count):
    return Dataset.from_dict({"text": data.texts(data.heavy_tail(count, 12, 0.7, 80))})


def test_workers_run_after_the_kernel_has_used_torch_and_a_parallel_tokenizer(bert, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    model = transformers.AutoModel.from_pretrained(MINI_LM)

    @torch.no_grad()
    def embed(batch):
        return {
            "vector": model(**bert(batch["text"], padding=True, return_tensors="pt")).last_hidden_state[:, 0]
        }

    plain = texts(96).map(embed, batched=True, batch_size=32)
    ours = memguard.map(texts(96), embed, batched=True, batch_size="auto")
    report = memguard.last_run().report
    assert ours.features == plain.features
    np.testing.assert_allclose(list(ours["vector"]), list(plain["vector"]), atol=1e-4)
    said = [text.replace("put back in order", "") for text in (*report.to_dict()["notes"], *report.changes)]
    assert [text for text in said if "in order" in text or "depend" in text] == []


def test_using_a_tokenizer_between_runs_does_not_start_afresh_but_changing_it_does(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    dataset = saved(texts(50), tmp_path / "data")

    def tokenize(batch):
        return tokenizer(batch["text"], truncation=True, max_length=16, padding="max_length")

    def reused():
        assert_same(memguard.map(dataset, tokenize, batched=True), texts(50).map(tokenize, batched=True))
        return memguard.last_run().resumed_rows

    assert reused() == 0
    tokenizer(["other", "settings " * 600], padding=True)
    assert reused() == 50
    tokenizer.add_tokens(["photosynthesis"])
    assert reused() == 0


def test_the_key_follows_a_models_weights():
    model = torch.nn.Linear(4, 4).to(torch.bfloat16)

    def key():
        return capture({"f": lambda row: model(row)}, Look(thorough=True)).key()

    before = key()
    model(torch.ones(4, dtype=torch.bfloat16))
    assert key() == before
    model.weight.data[0, 0] += 1
    assert key() != before


def test_dropout_draws_from_torchs_generator_as_in_a_serial_map():
    dropout = torch.nn.Dropout()

    def augment(row):
        return {"v": dropout(torch.ones(8))}

    torch.manual_seed(0)
    plain, after = texts(30).map(augment), torch.rand(1)
    torch.manual_seed(0)
    assert_same(memguard.map(texts(30), augment), plain)
    assert torch.rand(1) == after


def test_story_a_finishes_under_a_limit_that_it_would_break(tmp_path):
    data.audio_files(tmp_path / "clips", np.random.default_rng(0).uniform(2, 10, 200))
    execution, ours, _, rows = stories.story_a(tmp_path, sys.executable, limit="1.2GB", with_plain=False)
    assert rows == 200
    assert ours.peak < 1.2e9
    assert all(
        words in execution.text for words in ("Too big as written", "padded to the longest of", "on disk")
    )


def test_story_b_returns_what_map_returns(tmp_path):
    data.audio_files(tmp_path / "clips", np.random.default_rng(0).uniform(2, 10, 30))
    assert stories.story_b(tmp_path, sys.executable)[-1]


@pytest.mark.parametrize("batch_matters", [False, True])
def test_a_models_new_split_is_mapped_beside_a_cached_one(tmp_path, batch_matters):
    model = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)

    def score(batch):
        lengths = torch.tensor([[float(len(text))] for text in batch["text"]])
        return {"score": model(lengths - lengths.min() * batch_matters)[:, 0]}

    splits = saved(DatasetDict(cached=texts(3000), new=texts(1001)), tmp_path / "data")
    DatasetDict(cached=splits["cached"]).map(score, batched=True)
    ours = memguard.map(splits, score, batched=True)
    assert memguard.last_run().resumed_rows == 3000
    assert_same(ours, afresh(splits.map, score, batched=True))
