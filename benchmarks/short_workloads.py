"""Calls of about ten seconds, on which the quick forecast before a run was tuned."""

import hashlib
import json
import zlib

import numpy as np
from datasets import Audio, Dataset

from benchmarks import data
from benchmarks.workloads import clip_paths, image_data, text_data, tokenizer


def summary_pairs(folder):
    t5 = tokenizer("google-t5/t5-small")

    def encode(batch):
        inputs = t5(["summarize: " + text for text in batch["text"]], max_length=512, truncation=True)
        inputs["labels"] = t5(text_target=[text[:200] for text in batch["text"]])["input_ids"]
        return inputs

    dataset = text_data(folder, data.heavy_tail(12_000, 200, 0.6, 1500, seed=21))
    return dataset, encode, {"batched": True, "batch_size": 4000, "remove_columns": "text"}


def shuffled_reviews(folder):
    roberta = tokenizer("FacebookAI/roberta-base")

    def encode(batch):
        return roberta(batch["text"], padding="max_length", truncation=True, max_length=256)

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(40_000, median=50, most=300)})
    return dataset.shuffle(seed=22), encode, {"batched": True, "batch_size": 8000}


def word_labels(folder):
    bert = tokenizer("distilbert/distilbert-base-uncased")

    def align(batch):
        found = bert([text.split() for text in batch["text"]], is_split_into_words=True, truncation=True)
        rows = range(len(batch["text"]))
        found["labels"] = [[-100 if word is None else word % 9 for word in found.word_ids(n)] for n in rows]
        return found

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(45_000, median=25)})
    return dataset, align, {"batched": True, "batch_size": 15_000}


def spectrograms(folder):
    from scipy import signal

    def spectrogram(row):
        power = signal.spectrogram(row["audio"]["array"], nperseg=400, noverlap=240)[2]
        return {"log_power": np.log(power + 1e-9).T}

    def clips():
        return {"audio": data.audio_files(folder / "clips", data.heavy_tail(1100, 3, 0.4, 12, seed=23))}

    dataset = data.on_disk(folder / "data", clips, {"audio": Audio()})
    return dataset, spectrogram, {"remove_columns": "audio"}


def resampled_clips(folder):
    import soundfile
    from scipy import signal

    def resample(batch):
        clips = [soundfile.read(path, dtype="float32")[0] for path in batch["path"]]
        return {"speech": [signal.resample_poly(clip, 3, 2) for clip in clips]}

    dataset = clip_paths(folder, np.random.default_rng(24).uniform(2, 6, 1500))
    return dataset, resample, {"batched": True, "batch_size": 500}


def normalised_crops(folder):
    def crop(row):
        pixels = np.asarray(row["image"].resize((192, 192)).crop((16, 16, 176, 176)), np.float32)
        return {"pixel_values": (pixels / 127.5 - 1).transpose(2, 0, 1)}

    sizes = np.random.default_rng(25).integers(250, 600, (1600, 2))
    return image_data(folder, sizes), crop, {"remove_columns": "image"}


def colour_histograms(folder):
    def histograms(batch):
        return {"histogram": [image.convert("HSV").histogram() for image in batch["image"]]}

    sizes = np.random.default_rng(26).integers(200, 520, (1500, 2))
    return image_data(folder, sizes), histograms, {"batched": True, "batch_size": 750}


def bags_of_words(folder):
    def count(batch):
        counts = np.zeros((len(batch["text"]), 8192), np.float32)
        for row, text in enumerate(batch["text"]):
            np.add.at(counts[row], [zlib.crc32(word.encode()) % 8192 for word in text.split()], 1)
        return {"projected": np.log1p(counts).reshape(len(counts), 64, -1).sum(axis=2)}

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(60_000, median=30)})
    return dataset, count, {"batched": True, "batch_size": 6000, "num_proc": 2}


def parsed_logs_in_memory(folder):
    def parse(batch):
        events = [json.loads(line) for line in batch["line"]]
        return {"user": [each["user"] for each in events], "words": [each["text"].split() for each in events]}

    texts = data.many_texts(500_000).to_pylist()
    lines = [json.dumps({"user": n % 977, "text": text}) for n, text in enumerate(texts)]
    return Dataset.from_dict({"line": lines}), parse, {"batched": True, "batch_size": 100_000}


def shingles_seen(folder):
    seen = set()

    def novelty(row):
        words = row["text"].split()
        hashes = {hashlib.md5(" ".join(words[n : n + 5]).encode()).digest() for n in range(len(words))}
        new = len(hashes - seen)
        seen.update(hashes)
        return {"novelty": new / len(hashes)}

    return text_data(folder, data.heavy_tail(30_000, 80, 0.5, 400, seed=27)), novelty, {}


WORKLOADS = {
    call.__name__: call
    for call in (
        summary_pairs,
        shuffled_reviews,
        word_labels,
        spectrograms,
        resampled_clips,
        normalised_crops,
        colour_histograms,
        bags_of_words,
        parsed_logs_in_memory,
        shingles_seen,
    )
}
