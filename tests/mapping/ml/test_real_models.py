"""Real models on the CPU: each is forecast, may be regrouped, and is reused, whatever its first call does."""

import os

import numpy as np
import pytest
import soundfile
import torch
import transformers
from datasets import Audio, Dataset

import memguard
from benchmarks import data
from memguard.forecast.hollow import cards
from tests.helpers import column, notes, numbers, saved

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def encoder(tokenizer, change=lambda model: model.eval(), **options):
    model = change(transformers.BertModel(transformers.BertConfig(**SMALL)))

    @torch.no_grad()
    def embed(batch):
        model.eval()
        tokens = tokenizer(batch["text"], padding=True, return_tensors="pt")
        return {"v": model(**tokens, **options).last_hidden_state[:, 0].float().tolist()}

    return embed


def quantised(model):
    return torch.ao.quantization.quantize_dynamic(model.eval(), {torch.nn.Linear})


def pipeline(tokenizer):
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SMALL)).eval()
    classify = transformers.pipeline("text-classification", model, tokenizer=tokenizer, device="cpu")
    return lambda batch: {
        "v": [each["score"] for each in classify(batch["text"], batch_size=len(batch["text"]))]
    }


def sentence_transformer(tokenizer):
    import sentence_transformers

    model = sentence_transformers.SentenceTransformer(NAME, device="cpu")
    return lambda batch: {"v": model.encode(batch["text"])}


def generator(tokenizer):
    config = transformers.LlamaConfig(**SMALL, vocab_size=len(tokenizer), pad_token_id=0)
    model = transformers.LlamaForCausalLM(config).eval()

    def complete(batch):
        tokens = tokenizer(batch["text"], padding=True, padding_side="left", return_tensors="pt")
        made = model.generate(tokens.input_ids, attention_mask=tokens.attention_mask, max_new_tokens=3)
        return {"v": made[:, -3:].tolist()}

    return complete


def lazily_loaded(tokenizer):
    model = own_tokenizer = None
    for kind in (transformers.AutoModel, transformers.AutoTokenizer):
        kind.from_pretrained(NAME)  # into the cache
    # By name, transformers asks the Hub for an adapter wherever peft is installed, even with local_files_only.
    folder = os.path.dirname(transformers.utils.cached_file(NAME, "config.json"))

    @torch.no_grad()
    def embed(batch):
        nonlocal model, own_tokenizer
        if model is None:
            model = transformers.AutoModel.from_pretrained(folder)
            own_tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        tokens = own_tokenizer(batch["text"], padding=True, return_tensors="pt")
        return {"v": model(**tokens).last_hidden_state[:, 0].numpy()}

    return embed


class Own(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.layer = torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Dropout())

    @torch.no_grad()
    def forward(self, batch):
        self.eval()
        return {"v": (self.scale * self.layer(torch.tensor([[len(t) / 9] for t in batch["text"]]))).numpy()}


def compiled(tokenizer):
    model = torch.compile(torch.nn.Linear(1, 4).requires_grad_(False), backend="aot_eager", dynamic=True)
    return lambda batch: {"v": model(torch.tensor([[len(text) / 9] for text in batch["text"]])).numpy()}


KINDS = {
    "eval inside": lambda tokenizer: encoder(tokenizer, lambda model: model),
    "hidden states": lambda tokenizer: encoder(tokenizer, output_hidden_states=True),
    "float16": lambda tokenizer: encoder(tokenizer, lambda model: model.half()),
    "bfloat16": lambda tokenizer: encoder(tokenizer, lambda model: model.bfloat16()),
    "int8": lambda tokenizer: encoder(tokenizer, quantised),
    "the user's own": lambda tokenizer: Own(),
    **{make.__name__: make for make in (pipeline, sentence_transformer, generator, lazily_loaded, compiled)},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_is_forecast_regrouped_and_reused(kind, bert, tmp_path, no_small_jobs):
    torch.manual_seed(0)
    texts, function = (
        saved(Dataset.from_dict({"text": data.texts([3, 9, 5, 14] * 6)}), tmp_path / "data"),
        KINDS[kind](bert),
    )
    report = memguard.profile(texts, function, batched=True, gpu_memory_limit="15GB")
    assert (report.verdict, report.findings, report.as_written.gpu is None) == ("fits", (), False), report
    ours = memguard.map(texts, function, batched=True, batch_size="auto")
    assert not any("may depend" in change for change in memguard.last_run().report.changes)
    memguard.map(texts, function, batched=True, batch_size="auto")
    assert memguard.last_run().resumed_rows == 24, notes()
    plain = function(texts[:])["v"]
    np.testing.assert_allclose(column(ours, "v"), plain, atol=0.1 if "16" in kind or kind == "int8" else 1e-4)


@pytest.mark.parametrize(
    "kept",
    [
        "first = batch['n'][0]",
        "first = torch.tensor(batch['n'][0])",
        "own.scale.data += batch['n'][0] + 1; first = 0",
    ],
)
def test_what_a_first_call_takes_from_its_rows_is_state(kept, no_small_jobs):
    names = {"torch": torch, "first": None, "own": Own()}
    exec(
        f"def f(batch):\n  global first\n  if first is None:\n    {kept}\n  return {{'v': batch['n']}}", names
    )
    memguard.map(Dataset.from_dict({"n": [5, 6, 7]}), names["f"], batched=True, batch_size=1)
    assert names["first"] is not None
    assert names["own"].scale == (7 if "own" in kept else 1)


def test_the_estimate_has_the_cache_of_the_longest_answer_and_names_the_padded_shape():
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, vocab_size=9)).eval()

    def complete(batch):  # every token ends an answer, so the probes' rows get one each
        ids = torch.ones(len(batch["n"]), 7, dtype=torch.long)
        return {
            "v": model.generate(ids, max_new_tokens=1000, eos_token_id=list(range(9)), pad_token_id=0)[:, 0]
        }

    report = memguard.profile(numbers(5000), complete, batched=True, gpu_memory_limit="1GB")
    cache = 1000 * 1000 * 2 * SMALL["num_hidden_layers"] * SMALL["hidden_size"] * 4
    # Each step copies one layer's keys or values, which are a quarter of the cache, and the allocator keeps more.
    assert 1.25 * cache < report.as_written.gpu.expected - cards.of_size(1).context < 2 * cache
    assert (report.verdict, "shape (1000, 7)" in repr(report)) == ("too_big", True)


def test_eval_in_the_workers_reaches_the_notebooks_model(no_small_jobs):
    model = Own()
    memguard.map(Dataset.from_dict({"text": ["a"] * 9}), model, batched=True)
    assert any("sets up" in change for change in memguard.last_run().report.changes)
    assert not any(layer.training for layer in model.modules())


def test_a_streams_audio_is_still_audio_after_lazy_steps(tmp_path):
    for number, rate in enumerate((8000, 22_050)):
        soundfile.write(tmp_path / f"{number}.wav", np.sin(np.arange(rate) / 9) / 2, rate)
    clips = Dataset.from_dict({"audio": sorted(map(str, tmp_path.glob("*.wav")))})

    def measure(row):
        return {"samples": len(row["audio"]["array"])}

    for rate, lengths in ((None, [8000, 22_050]), (16_000, [16_000] * 2)):
        stream = clips.cast_column("audio", Audio(rate)).to_iterable_dataset().map(lambda row: {"id": 1})
        assert list(memguard.map(stream, measure)["samples"]) == lengths
        moved = memguard.map(stream, lambda row: {"clips": [row["audio"]]})
        assert [len(row["clips"][0]["array"]) for row in moved] == lengths
        for result in (memguard.filter(stream, measure), memguard.load(stream)):
            assert [measure(row)["samples"] for row in result] == lengths


def test_a_count_that_only_the_first_row_raises_is_no_set_up(no_small_jobs):
    norm = torch.nn.BatchNorm1d(1)

    def function(row):
        if not row["n"]:
            norm(torch.zeros(2, 1))
        return row

    memguard.map(numbers(300), function)
    assert norm.num_batches_tracked == 1
