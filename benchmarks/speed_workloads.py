"""Calls for the speed benchmark, each about a minute as written on two cores."""

import re
from dataclasses import dataclass

import numpy as np

from benchmarks import data, workloads


@dataclass
class Workload:
    dataset: object
    function: object
    arguments: dict
    sizes: tuple  # for the rival's grid: batch_size, or a per-row map's writer_batch_size
    best_size: int  # the grid's last winner, with a process for each core; --quick takes it on trust


def whisper(folder):
    dataset, features = workloads.whisper(folder, 600)
    return Workload(repeated(dataset, 2800, folder), features, {}, (10, 50, 200), 10)


def mbert(folder):
    bert = workloads.tokenizer("google-bert/bert-base-multilingual-cased")

    def tokenize(batch):
        return bert(batch["text"], padding="max_length", truncation=True, max_length=128)

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(600_000)})
    return Workload(dataset, tokenize, {"batched": True}, (100, 1000, 4000), 100)


def minilm(folder):
    dataset = workloads.text_data(folder, data.heavy_tail(1500, 30, 0.9, 400))
    return Workload(dataset, workloads.mini_lm(), {"batched": True}, (1, 2, 8, 32), 1)


def images(folder):
    def resize(row):
        pixels = np.asarray(row["image"].convert("RGB").resize((224, 224)))
        return {"pixel_values": pixels.transpose(2, 0, 1)}

    dataset = workloads.image_data(folder, np.random.default_rng(3).integers(300, 900, (1000, 2)))
    return Workload(
        repeated(dataset, 12_000, folder), resize, {"remove_columns": "image"}, (20, 100, 1000), 20
    )


def photos(folder):
    def shrink(batch):
        return {"pixels": [np.asarray(image.resize((64, 64))) for image in batch["image"]]}

    dataset = workloads.image_data(
        folder, np.random.default_rng(4).integers((700, 500), (1100, 800), (500, 2))
    )
    arguments = {"batched": True, "batch_size": "auto", "remove_columns": "image"}
    return Workload(repeated(dataset, 6000, folder), shrink, arguments, (2, 8, 32, 128), 2)


def mfcc(folder):
    import librosa

    def features(row):
        audio, rate = librosa.load(row["path"], sr=22_050)
        return {"mfcc": librosa.feature.mfcc(y=audio, sr=rate, n_mfcc=40).T}

    dataset = workloads.clip_paths(folder, np.random.default_rng(5).uniform(2, 8, 300))
    return Workload(repeated(dataset, 4000, folder), features, {}, (20, 100, 1000), 100)


def clean_up(folder):
    spaces = re.compile(r"\s+")

    def clean(row):
        return {"text": spaces.sub(" ", row["text"]).strip().lower()}

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(1_500_000)})
    return Workload(dataset, clean, {}, (100, 1000, 10_000), 100)


def repeated(dataset, rows, folder):
    """More rows over the same files."""
    table = dataset.data.table.take(np.arange(rows) % len(dataset))
    return data.on_disk(folder / f"rows-{rows}", lambda: table, dataset.features)


WORKLOADS = {call.__name__: call for call in (whisper, mbert, minilm, images, photos, mfcc, clean_up)}
