import pytest
import torch
import transformers
from datasets import Dataset

from memguard.models import preflight
from memguard.models.job import of_cell
from memguard.models.target import read_target

SMALL = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
WORDS = 8000


def pad(rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


@pytest.fixture
def names(tmp_path, monkeypatch):
    """A notebook's variables, in a folder that has a model's config and none of its weights."""
    monkeypatch.chdir(tmp_path)
    transformers.LlamaConfig(**SMALL, vocab_size=WORDS, num_key_value_heads=2).save_pretrained("llama")
    rows = Dataset.from_dict({"input_ids": [[5] * (500 if n == 150 else 20 + n % 9) for n in range(200)]})
    libraries = {
        name: getattr(transformers, name) for name in ("AutoModelForCausalLM", "Trainer", "TrainingArguments")
    }
    return {"__name__": "__main__", "torch": torch, "tf": transformers, "rows": rows, "pad": pad, **libraries}


@pytest.fixture
def forecast(names, monkeypatch):
    """Only a test that asks for a `search` pays for the further traces."""

    def run(cell, gpu="L4", limit=None, *, search=False):
        with monkeypatch.context() as patch:
            if not search:
                patch.setattr(preflight, "SEARCH_SECONDS", 0)
                patch.setattr(preflight, "CURE_SECONDS", 0)
            return preflight.preflight(of_cell(cell, names), read_target(gpu, limit, None))

    return run
