"""The preflight's forecasts of RAM against real runs on the CPU, and what a preflight of a 7B model costs.

    python -m benchmarks.preflight [WORD ...]

Each job has a kernel of its own, which first forecasts the cell and then runs it under a meter outside the kernel.
"""

import statistics
import sys
import tempfile

import transformers

from benchmarks.kernel import Kernel
from benchmarks.meter import Meter
from benchmarks.preflight_jobs import JOBS, SETUP, save_models

MEDIAN_ERROR, MOST_SECONDS, MOST_RAM = 0.15, 15, 1.5e9
CPU_SECONDS = "sum(__import__('os').times()[:4])"
SEVEN_BILLION = """%%memguard preflight --gpu L4
import peft, torch, transformers as tf, trl
model = tf.AutoModelForCausalLM.from_pretrained(f"{FOLDER}/7b", dtype=torch.bfloat16, device_map="auto")
tokenizer = tf.PreTrainedTokenizerFast.from_pretrained(f"{FOLDER}/tokenizer")
args, lora = trl.SFTConfig("out", per_device_train_batch_size=4), peft.LoraConfig(r=16)
trl.SFTTrainer(model, args, train_dataset=rows, processing_class=tokenizer, peft_config=lora).train()
"""


def ram_error(name, folder):
    with Kernel(folder) as kernel:
        kernel.must_run(
            f"%load_ext memguard\nimport memguard\nFOLDER, DEVICE, SCALE = {folder!r}, 'cpu', 1\n{SETUP}"
        )
        shown = kernel.must_run(f"%%memguard preflight\n{JOBS[name]}").text
        forecast = kernel.value("memguard.last_report().to_dict()['as_written']['extra_ram']")
        if forecast is None:
            raise RuntimeError(shown)
        truth = kernel.metered(JOBS[name])[1].extra
    error = forecast["expected"] / truth - 1
    print(
        f"{name}: {truth / 1e6:,.0f} MB, forecast {error:+.0%}, top of the range {forecast['high'] / truth - 1:+.0%}"
    )
    return error, truth <= forecast["high"]


def is_cheap(folder):
    """The kernel has imported none of the libraries, and the folder has only a config."""
    transformers.LlamaConfig().save_pretrained(f"{folder}/7b")
    rows = "datasets.Dataset.from_dict({'text': ['w1 ' * (50 + n % 1000) for n in range(2000)]})"
    with Kernel(folder) as kernel:
        kernel.must_run(f"%load_ext memguard\nimport datasets\nFOLDER, rows = {folder!r}, {rows}")
        before = kernel.value(CPU_SECONDS)
        with Meter(kernel.pid, rest=20) as meter:
            execution = kernel.must_run(SEVEN_BILLION)
        cpu = kernel.value(CPU_SECONDS) - before
    print(f"{execution.text}7b: {meter.seconds:.1f} s, {cpu:.1f} CPU s, {meter.extra / 1e6:,.0f} MB")
    return "Fits" in execution.text and meter.seconds < MOST_SECONDS and meter.extra < MOST_RAM


def main(words):
    with tempfile.TemporaryDirectory() as folder:
        save_models(folder)
        results = [ram_error(name, folder) for name in JOBS if name in words or not words]
        is_met = is_cheap(folder) if "7b" in words or not words else True
    if results:
        median = statistics.median(abs(error) for error, _ in results)
        covered = sum(is_covered for _, is_covered in results)
        print(
            f"median error {median:.0%}; the truth is within the range's top in {covered} of {len(results)}"
        )
        is_met &= median <= MEDIAN_ERROR and covered == len(results)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
