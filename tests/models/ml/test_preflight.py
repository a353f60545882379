import json
import linecache
import os
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import memguard
from memguard.core.process.pool import Pool
from memguard.core.source.text import remember
from memguard.models.editing import Editor
from memguard.models.job import of_cell
from memguard.models.preflight import check_fit
from memguard.models.traced.trainers import is_accumulation_neutral
from tests.models.ml.conftest import SMALL, WORDS, pad

MB = 10**6
WORKSPACE = 8_519_680
LOAD = 'model = AutoModelForCausalLM.from_pretrained("llama", device_map="auto")\n'
TRAIN = (
    LOAD
    + 'args = TrainingArguments("out", per_device_train_batch_size=16)\nTrainer(model, args, pad, rows).train()\n'
)
FORWARD = LOAD + 'model(torch.ones(1, 8, dtype=torch.long, device="cuda"))\n'


def test_a_loop_holds_what_arithmetic_says_and_changes_nothing():
    layer, calls = torch.nn.Linear(2048, 2048, bias=False), []
    weight, states = layer.weight.detach().clone(), (random.getstate(), torch.get_rng_state())

    def train():
        optimizer = torch.optim.AdamW(layer.cuda().parameters(), fused=True)
        for _ in range(10**9):
            calls.append(random.random())
            layer(torch.randn(2, 2048, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    report = memguard.preflight(train, gpu="T4")
    assert report.torch_peak.allocated == pytest.approx(4 * weight.nbytes + 2 * WORKSPACE, rel=0.001)
    assert report.torch_peak.reserved < report.as_written.gpu.expected < report.as_written.gpu.high
    assert (report.verdict, memguard.last_report()) == ("fits", report)
    assert json.loads(json.dumps(report.to_dict()))["torch_peak"]["allocated"] == report.torch_peak.allocated
    assert (calls, random.getstate(), layer.weight.grad) == ([], states[0], None)
    assert torch.equal(layer.weight, weight) and torch.equal(torch.get_rng_state(), states[1])


def test_a_trainer_gets_its_worst_batch_and_leaves_no_trace(forecast, names):
    before = set(names)
    report = forecast(TRAIN.replace('"out"', '"out", report_to="wandb", push_to_hub=True, fp16=True'))
    assert "on a batch of 16 x 500" in repr(report) and "is padding" in repr(report)
    assert (report.verdict, set(names), os.listdir()) == ("fits", before, ["llama"])


def test_a_loop_that_makes_its_own_batches_is_followed_to_its_longest(forecast):
    loop = "for start in range(0, 200, 4):\n    model(**{k: v.cuda() for k, v in pad(list(rows)[start:start + 4]).items()})"
    assert "on a batch of 4 x 500" in repr(forecast(LOAD + loop))


@pytest.mark.parametrize(
    ("cell", "kept"),
    [
        ("outs = [model(x).logits.detach() for _ in range(1000)]", 1000 * 64 * WORDS * 4),
        (
            "outs = []\nfor _ in range(1000): outs.append(model(x).logits.detach())\ntorch.cat(outs)",
            2000 * 64 * WORDS * 4,
        ),
        (
            "model.half().generate(x.repeat(512, 1)[:, :1], max_new_tokens=2000)",
            512 * 2000 * 5 * 128 * 2,
        ),
    ],
    ids=["a list", "joined", "a cache"],
)
def test_growth_is_carried_to_the_end(forecast, cell, kept):
    report = forecast(f"{LOAD}x = torch.ones(1, 64, dtype=torch.long).cuda()\n{cell}")
    assert report.torch_peak.allocated == pytest.approx(kept, rel=0.05)


def test_what_a_loop_keeps_follows_all_its_batches_and_not_the_first(forecast):
    cell = """outs = []
for length in list(range(8, 208)) * 5:
    outs.append(model(torch.ones(1, length, dtype=torch.long).cuda()).logits.detach())"""
    kept = 5 * sum(range(8, 208)) * WORDS * 4
    assert forecast(LOAD + cell).torch_peak.allocated == pytest.approx(kept, rel=0.35)


@pytest.mark.parametrize(("turns", "is_cut"), [(100, True), (1, False)])
def test_an_error_after_a_loop_that_was_cut_short_is_not_simply_blamed_on_the_cell(forecast, turns, is_cut):
    cell = f"""x = torch.ones(1, 8, dtype=torch.long).cuda()
torch.cat([model(x).logits.detach()[:, 0, :2] for _ in range({turns})]).view(100, 2)"""
    text = repr(forecast(LOAD + cell))
    assert "raised RuntimeError" in text
    assert ("cut an earlier loop short" in text) == is_cut


def test_gathered_logits_are_found_and_the_fix_runs_with_the_same_metric(forecast, names):
    cell = f"""{LOAD}def metrics(found):
    return {{"top": float(np.argmax(found.predictions, axis=-1).mean())}}
result = Trainer(model, TrainingArguments("out"), pad, None, rows, compute_metrics=metrics).evaluate()
"""
    names["np"] = np
    report = forecast(cell, limit=2000 * MB, search=True)
    assert report.torch_peak.allocated == pytest.approx(2 * 200 * 500 * WORDS * 4, rel=0.05)
    assert (report.verdict, [each.rule for each in report.findings]) == ("too_big", ["gathered-logits"])
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained("llama")).save_pretrained("llama")
    names["rows"], results = names["rows"].select(range(4)), []
    for text in (cell, report.rewrite):
        exec(text, names)
        results.append(names["result"]["eval_top"])
    assert results[0] == results[1]


def test_the_largest_batch_fits_and_the_fix_keeps_the_whole_step(forecast):
    report = forecast(TRAIN, limit=1200 * MB, search=True)
    size = report.plan.batch_size
    assert report.verdict == "too_big" and report.tuned.gpu.high <= 1200 * MB
    verdicts = [
        forecast(TRAIN.replace("=16", f"={rows}"), limit=1200 * MB).verdict for rows in (size, size + 1)
    ]
    assert verdicts[0] == "fits" != verdicts[1]
    assert (
        "per_device_train_batch_size=8" in report.rewrite
        and "gradient_accumulation_steps=2" in report.rewrite
    )
    assert "Would do: RTX 3060, T4" in repr(report)


@pytest.mark.parametrize(
    "kind", ["LlamaForCausalLM", "Qwen2ForCausalLM", "GPT2LMHeadModel", "LlamaForTokenClassification"]
)
def test_accumulation_is_called_neutral_only_where_it_is(kind, tmp_path):
    make, updates = getattr(transformers, kind), []
    quiet = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop", "classifier_dropout"), 0.0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = make.config_class(**sizes, **quiet, num_key_value_heads=2, vocab_size=9, num_labels=9)
    rows = [{"input_ids": [1 + n] * (3 + n) + [2]} for n in range(4)]
    for batch in (4, 1):
        torch.manual_seed(0)
        model = make(config)
        settings = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 4 // batch}
        args = transformers.TrainingArguments(
            tmp_path,
            max_steps=1,
            optim="sgd",
            learning_rate=1,
            max_grad_norm=0,
            save_strategy="no",
            **settings,
        )
        (trainer := transformers.Trainer(model, args, pad, rows)).train()
        updates.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    assert torch.allclose(*updates, atol=1e-5) == is_accumulation_neutral(trainer) == ("Token" not in kind)


def test_only_an_older_card_holds_every_score_of_grouped_attention(forecast):
    cell = (
        f"{LOAD}with torch.inference_mode(): model.half().model(torch.ones(1, 2048, dtype=torch.long).cuda())"
    )
    older, newer = (forecast(cell, gpu).torch_peak.allocated for gpu in ("T4", "L4"))
    assert newer < 4 * 2048**2 * 4 < older / 2


def test_qlora_with_sft_needs_no_bitsandbytes(forecast, names, bert):
    import peft
    import trl

    transformers.LlamaConfig(**SMALL, vocab_size=len(bert)).save_pretrained("llama")
    names.update(peft=peft, trl=trl, tokenizer=bert)
    cell = """four_bits = tf.BitsAndBytesConfig(load_in_4bit=True)
model = AutoModelForCausalLM.from_pretrained("llama", quantization_config=four_bits)
assert model.model.layers[0].mlp.up_proj.weight.nbytes == 256 * 512 // 2
args = trl.SFTConfig("out", optim="paged_adamw_8bit")
trl.SFTTrainer(model, args, None, rows, processing_class=tokenizer, peft_config=peft.LoraConfig()).train()
"""
    report = forecast(cell)
    assert report.verdict == "fits" and "Triton" in repr(report), report
    assert report.torch_peak.allocated < 8 * 500 * len(bert) * 4  # it never holds all the logits


@pytest.mark.parametrize(
    ("cell", "verdict", "has_figure", "reason"),
    [
        (FORWARD + "torch.save(model.state_dict(), 'made')", "fits", True, "line 3 writes to made"),
        (FORWARD + "open('made', 'w')\nmodel.generate()", "unknown", True, "line 3 writes to made"),
        (FORWARD + "import pyarrow\npyarrow.OSFile('made', 'w')", "unknown", True, "made"),
        (FORWARD + "model(nothing)", "unknown", True, "line 3 raised NameError"),
        (LOAD + "model(nothing)", "unknown", False, "line 2 raised NameError"),
        (
            FORWARD.replace("\n", "\nmodel.lm_head.forward = torch.nonzero\n", 1),
            "unknown",
            False,
            "`nonzero`",
        ),
        (LOAD.replace('"auto"', '"cuda:1"'), "unknown", False, "one GPU"),
        ("x = 1", "unknown", False, "runs no torch model"),
    ],
    ids=["saves", "writes early", "native writer", "fails last", "fails", "values", "two GPUs", "no model"],
)
def test_what_ends_a_trace_is_named_and_never_happens(forecast, cell, verdict, has_figure, reason):
    report = forecast(cell)
    assert (report.verdict, report.torch_peak is not None, Path("made").exists()) == (
        verdict,
        has_figure,
        False,
    )
    assert reason in (repr(report) if has_figure else report.as_written.unmeasured["gpu"])


def test_with_no_card_the_forecast_is_for_the_ram(forecast, names):
    report = forecast(TRAIN, gpu=None)
    assert (report.torch_peak, report.as_written.gpu) == (None, None)
    assert report.as_written.extra_ram.expected > 3 * 16 * 500 * WORDS * 4
    assert "Name a card" in repr(forecast(FORWARD, gpu=None))
    fit = check_fit(TRAIN, names, gpu="L4", gpu_memory_limit=1200 * MB, seconds=200, finds_batch=False)
    assert (fit.fits, fit.device, fit.batch_size, fit.is_accumulation_neutral) == (False, "GPU", 16, True)


def test_a_trainer_of_an_earlier_cell_is_traced_alike_in_a_new_interpreter(forecast, names, monkeypatch):
    """That is how it goes on a machine with a GPU."""
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained("llama"))
    names["trainer"] = transformers.Trainer(model, transformers.TrainingArguments("out"), pad, names["rows"])
    forked = forecast("trainer.train()")
    monkeypatch.setenv("MEMGUARD_START_METHOD", "spawn")
    assert forecast("trainer.train()").torch_peak == forked.torch_peak, forked
    assert forked.torch_peak.allocated > 3 * 8 * 500 * WORDS * 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3,), "Pass a function"),
        ((lambda rows: 0,), "no arguments"),
        ((dict, "T5"), "not a card"),
        ((dict, None, "x"), "size"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(memguard.MemGuardError, match=message):
        memguard.preflight(*arguments)


@pytest.mark.parametrize(
    "earlier",
    [
        'device = "cuda" if torch.cuda.is_available() else "cpu"',
        'has = torch.cuda.is_available()\nif has:\n    device = torch.device("cuda")\nelse:\n    device = "cpu"',
    ],
    ids=["at once", "by a flag"],
)
def test_what_an_earlier_cell_left_on_the_cpu_for_want_of_a_gpu_is_counted(forecast, names, earlier):
    remember("<earlier>", earlier)
    exec(earlier + "\nlayer = torch.nn.Linear(4096, 4096, bias=False).to(device)", names)
    try:
        report = forecast("rows = torch.ones(10**4, 4096).to(device)\nlayer(rows[:1])")
    finally:
        del linecache.cache["<earlier>"]
    assert report.torch_peak.allocated == pytest.approx((10**4 + 4096) * 4096 * 4 + WORKSPACE, rel=0.001)
    assert str(names["device"]) == "cpu"


def test_a_model_that_was_loaded_earlier_fetches_no_kernels(forecast, names):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2")
    names["model"] = transformers.AutoModelForCausalLM.from_pretrained("gpt2")
    report = forecast("model.cuda().train()\nmodel(torch.ones(1, 8, dtype=torch.long).cuda())")
    assert report.verdict == "fits", report


@pytest.mark.parametrize(
    ("body", "edited"),
    [("f(rows[i : i + 64])", "f(rows[i : i + 8])"), ("f(rows[i : i + 64], i // 64)", None)],
)
def test_a_batch_that_is_sliced_by_a_number_is_made_smaller(body, edited):
    text = Editor(of_cell(f"for i in tqdm(range(0, n, 64)): {body}", {})).batch_size(64, 8)
    assert text == (edited and f"for i in tqdm(range(0, n, 8)): {edited}")


def test_the_argmax_is_moved_out_of_a_lambda():
    cell = "Trainer(model, compute_metrics=lambda p: score(p.predictions.argmax(-1), p.label_ids)).train()"
    text, has_moved = Editor(of_cell(cell, {})).argmax_first()
    assert has_moved and "score(p.predictions, p.label_ids)" in text


def test_an_import_that_the_kernel_finishes_moves_no_random_state(forecast, monkeypatch):
    ready, state = Pool.ready, random.getstate()

    def ready_after_an_import(pool):
        monkeypatch.setitem(sys.modules, f"drawing_{len(sys.modules)}_{random.getrandbits(24)}", random)
        return ready(pool)

    monkeypatch.setattr(Pool, "ready", ready_after_an_import)
    forecast("x = 1")
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("open('made', 'w')", "unknown"),
        ("import pyarrow; pyarrow.OSFile('made', 'w')", "unknown"),
        ("x = 1", "fits"),
    ],
    ids=["writes", "writes natively", "plain"],
)
def test_a_module_of_the_users_never_runs_in_the_kernel(forecast, monkeypatch, text, verdict):
    Path("users_own.py").write_text(text)
    monkeypatch.syspath_prepend(Path.cwd())
    report = forecast("import users_own\n" + FORWARD)
    assert (report.verdict, "users_own" in sys.modules, Path("made").exists()) == (verdict, False, False), (
        report
    )
    assert verdict == "fits" or "made" in repr(report)


def test_a_loop_that_saves_each_epoch_is_traced_to_its_end_and_saves_nothing(forecast):
    cell = """layer = torch.nn.Linear(2048, 2048).cuda()
optimizer = torch.optim.AdamW(layer.parameters())
for epoch in range(20):
    for batch in torch.utils.data.DataLoader(torch.ones(40, 2048), 4):
        layer(batch.cuda()).sum().backward()
        optimizer.step()
    torch.save(layer.state_dict(), "made")
"""
    saving, plain = forecast(cell), forecast(cell.rpartition("    torch.save")[0])
    assert (saving.verdict, saving.torch_peak) == ("fits", plain.torch_peak), saving
    assert "torch.save was left out" in repr(saving)
    loading = forecast(cell + 'layer.load_state_dict(torch.load("made"))')
    assert (loading.verdict, loading.torch_peak) == ("unknown", plain.torch_peak)
    assert "line 8 reads made, which a preflight does not save" in repr(loading)
    assert not Path("made").exists()
