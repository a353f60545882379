"""Compare `memguard.preflight` with other people's measurements on real cards.

    python -m benchmarks.preflight_records [SOURCE ...]

gpu_records.json has each run's settings and figures, and where they were published. Each run is written here as
ordinary CUDA code, with its source's loop. In grade A every setting is stated, in B some are inferred, and C cannot be
reproduced exactly. Where a source gives NVML's figure and its context, their difference stands for reserved memory.
"""

import json
import statistics
import sys
import tempfile
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import memguard
from memguard.models import preflight

RECORDS = json.loads(Path(__file__).with_name("gpu_records.json").read_text())
HEADS = {
    "causal_lm": transformers.AutoModelForCausalLM,
    "classifier": transformers.AutoModelForSequenceClassification,
    "seq2seq": transformers.AutoModelForSeq2SeqLM,
    "base": transformers.AutoModel,
}
MEDIAN_TARGETS, WORST_TARGET = {"allocated": 0.01, "reserved": 0.03}, 0.07


def load(run, folder):
    dtype, settings = getattr(torch, run["dtype"]), {"attn_implementation": run["attention"].split("_")[0]}
    if "quantization" in run:
        settings["device_map"] = {"": 0}
        settings["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant="double" in run["quantization"],
        )
    model = HEADS[RECORDS["models"][run["model"]]["head"]].from_pretrained(folder, dtype=dtype, **settings)
    if "quantization" in run:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    else:
        model.to("cuda")
    if lora := run.get("lora"):
        config = peft.LoraConfig(
            r=lora["r"],
            target_modules=lora["targets"],
            use_dora=lora.get("dora", False),
            task_type="CAUSAL_LM",
        )
        model = peft.get_peft_model(model, config)
    if run.get("checkpointing"):
        model.gradient_checkpointing_enable(
            gradient_checkpointing_kwargs={"use_reentrant": run["source"] == "hfdocs"}
        )
    return model


def batch_of(run):
    ids = torch.randint(100, (run["batch"], run["length"]), device="cuda")
    batch = {"input_ids": ids}
    if run["source"] not in ("fitcheck", "hfdocs"):
        batch["attention_mask"] = torch.ones_like(ids)
    if run["source"] in ("xmem", "peft"):
        batch["attention_mask"][-1, -3:] = 0
    if run["mode"] == "train":
        is_classifier = RECORDS["models"][run["model"]]["head"] == "classifier"
        batch["labels"] = ids[:, 0] % 2 if is_classifier else ids.clone()
    return batch


def optimizer_of(run, weights):
    if "8bit" in run["optimizer"]:
        import bitsandbytes

        optimizers = bitsandbytes.optim
        return (optimizers.PagedAdamW8bit if "paged" in run["optimizer"] else optimizers.Adam8bit)(weights)
    if run["optimizer"] == "adafactor":
        return transformers.Adafactor(weights, lr=1e-3, relative_step=False, scale_parameter=False)
    if run["optimizer"] == "sgd":
        return torch.optim.SGD(weights, lr=0.1)
    return torch.optim.AdamW(weights, foreach=run["optimizer"] == "adamw_foreach")


def train(run, folder):
    model, source = load(run, folder).train(), run["source"]
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = optimizer_of(run, weights)
    if source == "fitcheck":
        model.config.use_cache = False
    with (
        sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION) if run["attention"] == "sdpa_efficient" else nullcontext()
    ):
        for _ in range(4):
            for _ in range(run.get("accumulation", 1)):
                with torch.autocast("cuda", enabled="autocast" in run):
                    output = model(**batch_of(run))
                loss = output.loss
                if source == "hfdocs":
                    del output
                if source == "xmem":
                    optimizer.zero_grad()
                loss.backward()
            if source in ("hfdocs", "peft"):
                torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            if source != "xmem":
                optimizer.zero_grad(set_to_none=source != "hfdocs")
            if source == "fitcheck":
                del output, loss


@torch.no_grad()
def infer(run, folder):
    model = load(run, folder)
    if run["mode"] == "generate":
        model.generate(**batch_of(run), max_new_tokens=run["new_tokens"], do_sample=False)
    else:
        model(**batch_of(run))


def errors_of(run):
    """Returns the forecast over the measurement, less one, for each figure that the run has."""
    config = dict(RECORDS["models"][run["model"]]["config"])
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(config.pop("model_type"), **config).save_pretrained(folder)
        job = partial(train if run["mode"] == "train" else infer, run, folder)
        report = memguard.preflight(job, gpu=RECORDS["sources"][run["source"]]["card"])
    if report.torch_peak is None:
        raise RuntimeError(repr(report))
    forecasts = {**vars(report.torch_peak), "device": report.as_written.gpu.expected}
    return {figure: forecast / run[figure] - 1 for figure, forecast in forecasts.items() if figure in run}


def main(sources):
    preflight.SEARCH_SECONDS = preflight.CURE_SECONDS = 0  # only the figures as written are compared
    groups = defaultdict(list)
    for run in (run for run in RECORDS["runs"] if run["source"] in sources or not sources):
        errors, grade = errors_of(run), RECORDS["sources"][run["source"]]["grade"]
        settings = [
            run[name]
            for name in ("model", "mode", "batch", "length", "attention", "quantization")
            if name in run
        ]
        print(grade, *settings, *(f"{figure} {error:+.1%}" for figure, error in errors.items()), flush=True)
        for figure, error in errors.items():
            groups[grade, run["source"], run["mode"], figure].append(error)
            if grade == "A" and run["mode"] != "generate":
                groups["A", "all", "train and forward", figure].append(error)
    is_met = True
    for (grade, source, mode, figure), errors in sorted(groups.items()):
        median, worst = statistics.median(map(abs, errors)), max(map(abs, errors))
        span = f"{min(errors):+.1%} to {max(errors):+.1%}"
        print(f"{grade} {source}, {mode}, {len(errors)} runs: {figure} median {median:.2%}, {span}")
        if source == "all":
            is_met &= median < MEDIAN_TARGETS[figure] and worst <= WORST_TARGET
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
