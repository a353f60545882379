"""Two crashing cells, rescued in a real kernel and metered from outside.

python -m benchmarks.stories [PYTHON]    PYTHON: another environment with memguard installed
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.kernel import Kernel

SETUP = """
%load_ext memguard
import glob, memguard, numpy as np, soundfile, transformers
from datasets import Dataset, DatasetDict, load_from_disk
paths = sorted(glob.glob("clips/*.wav"))
"""

STORY_A = """
extractor = transformers.SpeechT5FeatureExtractor()
clips = Dataset.from_dict({"path": paths})

def preprocess(batch):
    audio = [list(soundfile.read(path, dtype="float32")[0]) for path in batch["path"]]
    longest = max(map(len, audio))
    padded = [np.pad(clip, (0, longest - len(clip))) for clip in audio]
    print("padded to", longest)
    return extractor(audio=padded, sampling_rate=16000, padding="longest", return_tensors="pt",
                     return_attention_mask=True)
"""
CELL_A = (
    "result = clips.map(preprocess, batched=True, batch_size=None, keep_in_memory=True, "
    "load_from_cache_file=False)"
)

STORY_B = """
extractor = transformers.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
tokenizer = transformers.WhisperTokenizer.from_pretrained("openai/whisper-tiny")
rows = Dataset.from_dict({"path": paths, "sentence": [f"this is clip {n}" for n in range(len(paths))]})
cut = len(rows) * 4 // 5
DatasetDict(train=rows.select(range(cut)), test=rows.select(range(cut, len(rows)))).save_to_disk("voices")
voices = load_from_disk("voices")

def prepare(row):
    audio, rate = soundfile.read(row["path"], dtype="float32")
    row["input_features"] = extractor(audio, sampling_rate=rate).input_features[0]
    row["labels"] = tokenizer(row["sentence"]).input_ids
    return row

_ = prepare(dict(voices["train"][0]))  # after this, a plain fork would hang
"""
CELL_B = 'voices.map(prepare, remove_columns=voices.column_names["train"], num_proc=None)'
# Plain map would otherwise answer with the file that memguard has just cached.
PLAIN_B = f"import datasets; datasets.disable_caching()\nplain = {CELL_B}"
SAME = "all(ours[s].features == plain[s].features and ours[s].data.table.equals(plain[s].data.table) for s in plain)"


def story_a(folder, python, limit="2GB", with_plain=True):
    with Kernel(folder, python, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
        kernel.must_run(SETUP + STORY_A)
        execution, ours = kernel.metered(f"%%memguard --memory-limit {limit}\n{CELL_A}")
        rows = kernel.value("len(result)")
        plain = kernel.metered(CELL_A)[1] if with_plain else None
    return execution, ours, plain, rows


def story_b(folder, python):
    with Kernel(folder, python, MEMGUARD_CACHE_DIR=str(folder / "store")) as kernel:
        kernel.must_run(SETUP + STORY_B)
        execution, ours = kernel.metered(f"%%memguard\nours = {CELL_B}")
        plain = kernel.metered(PLAIN_B)[1]
        return execution, ours, plain, kernel.value(SAME)


def main(python=sys.executable):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        data.audio_files(folder / "clips", np.random.default_rng(0).uniform(2, 10, 1000))
        execution, ours, plain, rows = story_a(folder, python)
        print(execution.text.split("\npadded to")[0])
        print(f"A  plain: {plain.extra / 1e6:,.0f} MB extra, {plain.seconds:.0f} s")
        print(
            f"A  memguard: {ours.extra / 1e6:,.0f} MB extra, {ours.peak / 1e6:,.0f} MB in all, {ours.seconds:.0f} s"
        )
        passed = plain.extra > 6e9 and ours.peak < 2e9 and rows == 1000
        execution, ours, plain, same = story_b(folder, python)
        print(execution.text)
        print(f"B  plain: {plain.extra / 1e6:,.0f} MB extra, {plain.seconds:.0f} s")
        print(f"B  memguard: {ours.extra / 1e6:,.0f} MB extra, {ours.seconds:.0f} s; equal to plain: {same}")
    return 0 if passed and same and ours.extra < plain.extra / 3 else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
