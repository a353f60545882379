"""Calls written after the forecast was tuned. Never tune on these: write new ones first."""

import collections
import re

import numpy as np
from datasets import Audio, Dataset

from benchmarks import data
from benchmarks.workloads import clip_paths, image_data, text_data, tokenizer


def sentence_pairs(folder):
    xlm = tokenizer("FacebookAI/xlm-roberta-base")

    def encode(batch):
        return xlm(batch["text"], batch["text"][::-1], truncation=True, padding="max_length", max_length=192)

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(36_000, median=28, most=150)})
    return dataset, encode, {"batched": True, "batch_size": 12_000}


def prompts_and_labels(folder):
    gpt2 = tokenizer("distilbert/distilgpt2")

    def encode(batch):
        ids = gpt2([f"### Task\n{text}\n### Answer\n{text[:80]}" for text in batch["text"]])["input_ids"]
        return {"input_ids": ids, "labels": [[-100] * (len(row) // 2) + row[len(row) // 2 :] for row in ids]}

    dataset = text_data(folder, data.heavy_tail(15_000, 100, 0.5, 600, seed=31))
    return dataset.shuffle(seed=31), encode, {"batched": True, "batch_size": 7500, "remove_columns": "text"}


def choices(folder):
    bert = tokenizer()

    def encode(batch):
        found = bert([f"{text} {end}" for text in batch["text"] for end in "abcd"], truncation=True)
        return {name: [rows[n : n + 4] for n in range(0, len(rows), 4)] for name, rows in found.items()}

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(20_000, median=22)})
    return dataset, encode, {"batched": True, "batch_size": 5000, "num_proc": 2}


def framed_audio(folder):
    def frames(row):
        windows = np.lib.stride_tricks.sliding_window_view(row["audio"]["array"], 256)[::200]
        return {"magnitude": np.abs(np.fft.rfft(windows)).astype(np.float32)}

    def clips():
        return {"audio": data.audio_files(folder / "clips", data.heavy_tail(1400, 3, 0.3, 9, seed=32))}

    return data.on_disk(folder / "data", clips, {"audio": Audio()}), frames, {"remove_columns": "audio"}


def fixed_length_clips(folder):
    import soundfile

    def cut(batch):
        clips = [np.resize(soundfile.read(path)[0], 64_000) for path in batch["path"]]
        return {"input_values": [((clip - clip.mean()) / clip.std()).astype(np.float32) for clip in clips]}

    dataset = clip_paths(folder, np.random.default_rng(33).uniform(1, 5, 2000))
    return dataset, cut, {"batched": True, "batch_size": 400}


def blurred_photos(folder):
    from PIL import ImageFilter

    def blur(row):
        return {"target": np.asarray(row["image"].filter(ImageFilter.GaussianBlur(2)).resize((256, 256)))}

    sizes = np.random.default_rng(34).integers(260, 420, (1200, 2))
    return image_data(folder, sizes), blur, {"remove_columns": "image"}


def grey_thumbnails(folder):
    def shrink(batch):
        return {"grey": [np.asarray(image.convert("L").resize((48, 48))).ravel() for image in batch["image"]]}

    sizes = np.random.default_rng(35).integers(300, 640, (2400, 2))
    return image_data(folder, sizes), shrink, {"batched": True, "batch_size": 600, "remove_columns": "image"}


def random_features(folder):
    weights = np.random.default_rng(36).standard_normal((64, 4096), np.float32)

    def vectors():
        return {"vector": list(np.random.default_rng(37).standard_normal((100_000, 64), np.float32))}

    def project(batch):
        return {
            "pooled": np.cos(np.array(batch["vector"], np.float32) @ weights).reshape(-1, 32, 128).max(axis=2)
        }

    return data.on_disk(folder / "data", vectors), project, {"batched": True, "batch_size": 10_000}


def paragraphs_in_memory(folder):
    def split(batch):
        return {"sentence": [each for text in batch["text"] for each in re.split(r"[.,] ", text.title())]}

    dataset = Dataset.from_dict({"text": data.many_texts(300_000, median=70, most=300).to_pylist()})
    return dataset, split, {"batched": True, "batch_size": 60_000, "remove_columns": "text"}


def inverted_index(folder):
    rows_by_pair = collections.defaultdict(list)

    def index(row, number):
        words = row["text"].split()
        for place, pair in enumerate(zip(words, words[1:], words[2:])):
            rows_by_pair[pair[:2]].append((number, place, pair[2]))
        return {"words": len(words)}

    return text_data(folder, data.heavy_tail(40_000, 60, 0.5, 300, seed=38)), index, {"with_indices": True}


WORKLOADS = {
    call.__name__: call
    for call in (
        sentence_pairs,
        prompts_and_labels,
        choices,
        framed_audio,
        fixed_length_clips,
        blurred_photos,
        grey_thumbnails,
        random_features,
        paragraphs_in_memory,
        inverted_index,
    )
}
