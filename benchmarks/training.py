"""From raw files to a training loop: stories C, D and A.

python -m benchmarks.training [sentences] [cubes] [model]
"""

import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import memguard
from benchmarks import data
from benchmarks.kernel import Kernel

SENTENCES, LIMIT_C = 5_000_000, 2 * 10**9
CUBE, CUBES, LIMIT_D = (20, 64, 40), 20_000, 10**9  # 205 KB each
RACED_CUBES = 5000

STORY_C = """
import memguard, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-multilingual-cased")
def encode(batch):
    return tokenizer(batch["text"], padding="max_length", truncation=True, max_length=128)
"""
SPOT_CHECK = (
    "all(encoded[n]['input_ids'] == encode(encoded[n])['input_ids'] for n in range(0, len(encoded), 9973))"
)
STORY_D = """
cubes = memguard.load("cubes.npy", names=["cube"])
loader = memguard.loader(cubes, 64, shuffle=True, seed=0)
epochs = [[n for batch in loader for n in batch["cube"][:, -1, -1, -1].int().tolist()] for _ in range(2)]
"""


def sentences(folder):
    with (folder / "sentences.txt").open("w") as file:
        for chunk in data.many_texts(SENTENCES).chunks:
            file.write("\n".join(chunk.to_pylist()) + "\n")
    with Kernel(folder, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
        kernel.must_run(STORY_C)
        _, meter = kernel.metered(
            f"encoded = memguard.map('sentences.txt', encode, batched=True, memory_limit={LIMIT_C})"
        )
        rows, right = kernel.value(f"(len(encoded), {SPOT_CHECK})")
    print(f"C  {rows:,} sentences in {meter.seconds:.0f} s, {meter.peak / 1e6:,.0f} MB in all")
    return rows == SENTENCES and right and meter.peak < LIMIT_C


def cubes(folder):
    array = np.lib.format.open_memmap(folder / "cubes.npy", "w+", np.float32, (CUBES, *CUBE))
    for number in range(CUBES):
        array[number] = number
    del array
    with Kernel(folder, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
        kernel.must_run("import memguard, torch")
        _, meter = kernel.metered(STORY_D)
        right = kernel.value(
            f"epochs[0] != epochs[1] and all(sorted(e) == list(range({CUBES})) for e in epochs)"
        )
    size = (folder / "cubes.npy").stat().st_size
    print(
        f"D  {size / 1e9:.1f} GB converted and read twice in {meter.seconds:.0f} s, {meter.peak / 1e6:,.0f} MB in all"
    )
    shutil.rmtree(folder / "store")
    return race(folder) >= 0.5 and right and meter.peak < LIMIT_D


def race(folder):
    import torch
    from datasets import Dataset
    from torch.utils.data import DataLoader, TensorDataset

    tensor = torch.rand(RACED_CUBES, *CUBE)
    nested = Dataset.from_dict({"n": range(RACED_CUBES)}).map(
        lambda row: {"cube": tensor[row["n"]].numpy()},
        cache_file_name=str(folder / "nested.arrow"),
        new_fingerprint="nested",
        writer_batch_size=100,
    )
    loaders = {
        "TensorDataset in RAM": DataLoader(
            TensorDataset(tensor, torch.arange(RACED_CUBES)), 64, shuffle=True
        ),
        "memguard.loader": memguard.loader(nested, 64, shuffle=True),
        "torch format": DataLoader(nested.select(range(64)).with_format("torch"), 64, shuffle=True),
    }
    rates = {name: [] for name in loaders}
    for _ in range(5):
        for name, loader in loaders.items():
            began = time.perf_counter()
            for _ in loader:
                pass
            rates[name].append(len(loader.dataset) / (time.perf_counter() - began))
    in_ram, ours, _ = map(statistics.median, rates.values())
    for name, found in rates.items():
        print(
            f"D  {name}: {statistics.median(found):,.0f} rows/s, {statistics.median(found) / in_ram:.3f} of RAM's"
        )
    return ours / in_ram


def train_story_a(folder, steps=12):
    """Returns each step's loss. The text side has no small download, so labels are character codes."""
    import soundfile
    import transformers

    paths = data.audio_files(folder, np.random.default_rng(0).uniform(0.2, 0.6, 16))
    (folder / "list.csv").write_text(
        "".join(f"{path},{'one, two' if n % 2 else 'three'}\n" for n, path in enumerate(paths))
    )
    extractor = transformers.SpeechT5FeatureExtractor()

    def preprocess(row):
        audio = extractor(audio=soundfile.read(row["path"], dtype="float32")[0], sampling_rate=data.RATE)
        return {**{name: values[0] for name, values in audio.items()}, "labels": list(row["text"].encode())}

    rows = memguard.load(folder / "list.csv", names=["path", "text"], types={"path": "string"})
    features = memguard.map(rows, preprocess, remove_columns=rows.column_names)
    layers = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = transformers.SpeechT5Config(
        vocab_size=128,
        hidden_size=16,
        conv_dim=(8,) * 7,
        num_conv_pos_embedding_groups=2,
        apply_spec_augment=False,
        **layers,
    )
    transformers.set_seed(0)
    settings = {
        "max_steps": steps,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.01,
        "logging_steps": 1,
    }
    trainer = transformers.Trainer(
        transformers.SpeechT5ForSpeechToText(config),
        transformers.TrainingArguments(
            str(folder / "model"),
            use_cpu=True,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        ),
        train_dataset=features,
        data_collator=memguard.collator(extractor),
    )
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def model(folder):
    losses = train_story_a(folder)
    print(f"A  loss {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps")
    return losses[-1] < losses[0]


def main(names):
    passed = []
    for story in (sentences, cubes, model):
        if story.__name__ in names or not names:
            with tempfile.TemporaryDirectory() as folder:
                passed.append(story(Path(folder)))
    return not (passed and all(passed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
