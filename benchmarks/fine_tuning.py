"""Three whole fine-tuning notebooks in a real kernel, with %memguard on and without, on a quiet machine and a busy one.

python -m benchmarks.fine_tuning [--rounds N] [NAME ...]
"""

import argparse
import itertools
import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.kernel import Kernel
from benchmarks.meter import LOADS, other_programs

DATA = "from benchmarks import data, sft\nimport numpy as np\nfrom datasets import Audio, Dataset, Image"
SETTINGS = "'out', use_cpu=True, report_to=[], save_strategy='no', per_device_train_batch_size=8"
NOTEBOOKS = {
    "text": [
        "import transformers as hf\nname = 'sentence-transformers/all-MiniLM-L6-v2'\n"
        "tokenizer = hf.AutoTokenizer.from_pretrained(name)",
        "texts = data.many_texts(10_000).to_pylist()\n"
        "rows = Dataset.from_dict({'text': texts, 'label': [len(text) % 2 for text in texts]})\n"
        "splits = rows.train_test_split(test_size=64, seed=0)",
        "splits = splits.map(lambda batch: tokenizer(batch['text'], truncation=True), batched=True)",
        "model = hf.AutoModelForSequenceClassification.from_pretrained(name)\n"
        f"trainer = hf.Trainer(model, hf.TrainingArguments({SETTINGS}, max_steps=12),\n"
        "    train_dataset=splits['train'], eval_dataset=splits['test'], processing_class=tokenizer)",
        "trainer.train()",
        "trainer.evaluate()\ntrainer.save_model('model')",
    ],
    "chat": [
        "import transformers as hf\nfrom peft import LoraConfig\nfrom trl import SFTConfig, SFTTrainer\n"
        "tokenizer = hf.AutoTokenizer.from_pretrained('distilbert/distilgpt2')\n"
        "tokenizer.chat_template, tokenizer.pad_token = sft.TEMPLATE, tokenizer.eos_token",
        "splits = Dataset.from_dict(sft.chats(2000)).train_test_split(test_size=16, seed=0)",
        "model = hf.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')",
        f"trainer = SFTTrainer(model, SFTConfig({SETTINGS}, bf16=False, max_steps=1, max_length=48),\n"
        "    train_dataset=splits['train'], eval_dataset=splits['test'], processing_class=tokenizer,\n"
        "    peft_config=LoraConfig(task_type='CAUSAL_LM'))",
        "trainer.train()",
        "trainer.save_model('model')",
    ],
    "images": [
        "import torch, transformers as hf",
        "paths = data.image_files('photos', [(400, 300)] * 100) * 8\n"
        "photos = Dataset.from_dict({'image': paths, 'label': [0, 1] * 400}).cast_column('image', Image())",
        "def prepare(row):\n"
        "    return {'pixels': np.asarray(row['image'].resize((64, 64)), np.float32).transpose(2, 0, 1) / 255}\n"
        "photos = photos.map(prepare, remove_columns='image').with_format('torch')",
        "model = hf.AutoModel.from_pretrained('facebook/dinov2-small').eval()\n"
        "head = torch.nn.Linear(384, 2)\n"
        "optimizer = torch.optim.AdamW([*model.parameters(), *head.parameters()], 1e-5)",
        "for batch in torch.utils.data.DataLoader(photos.select(range(48)), batch_size=8):\n"
        "    logits = head(model(batch['pixels']).pooler_output)\n"
        "    torch.nn.functional.cross_entropy(logits, batch['label']).backward()\n"
        "    optimizer.step()\n    optimizer.zero_grad()",
        "torch.save(head.state_dict(), 'head.pt')",
    ],
}


def seconds_by_cell(cells, load, *, is_guarded):
    """The first figure is for switching memguard on, with the imports that every notebook here makes."""
    first = f"{DATA}\n%load_ext memguard\n%memguard on" if is_guarded else DATA
    with tempfile.TemporaryDirectory() as folder:
        environment = {"MEMGUARD_CACHE_DIR": folder, "PYTHONPATH": str(Path(__file__).parents[1])}
        # Or on a busy machine torch's threads spin for each other, and the same steps take from 10 to 30 s.
        environment["OMP_WAIT_POLICY"] = "PASSIVE"
        with Kernel(folder, **environment) as kernel, other_programs(load):
            times = [time.perf_counter()]
            for cell in (first, *cells):
                kernel.must_run(cell)
                times.append(time.perf_counter())
    return [after - before for before, after in itertools.pairwise(times)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--load", choices=LOADS, action="append")
    given, met = parser.parse_args(), []
    print("| Notebook | Machine | Off | On | Difference |\n" + "|---" * 5 + "|")
    for name in given.names or NOTEBOOKS:
        for load in given.load or LOADS:
            totals = {False: [], True: []}
            for is_guarded in (False, True) * given.rounds:
                cells = seconds_by_cell(NOTEBOOKS[name], load, is_guarded=is_guarded)
                print(name, load, is_guarded, *(f"{each:.1f}" for each in cells), file=sys.stderr)
                totals[is_guarded].append(sum(cells))
            off, on = map(statistics.median, totals.values())
            print(f"| {name} | {load} | {off:.1f} s | {on:.1f} s | {on / off - 1:+.0%} |", flush=True)
            met.append(on - off <= max(0.05 * off, 1))
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
