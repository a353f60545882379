"""Calls written after the forecast was tuned. Never tune on these: write new ones first."""

import numpy as np
from datasets import Audio

from benchmarks import data
from benchmarks.workloads import image_data, text_data, tokenizer


def packed_blocks(folder):
    gpt2 = tokenizer("openai-community/gpt2")

    def pack(batch):
        ids = [token for row in gpt2(batch["text"])["input_ids"] for token in row]
        blocks = [ids[start : start + 512] for start in range(0, len(ids) - 511, 512)]
        return {"input_ids": blocks, "labels": [list(block) for block in blocks]}

    dataset = text_data(folder, data.heavy_tail(30_000, 120, 0.8, 2500, seed=11))
    return dataset, pack, {"batched": True, "batch_size": 15_000, "remove_columns": "text"}


def wav2vec2_batches(folder):
    from transformers import Wav2Vec2FeatureExtractor

    extractor = Wav2Vec2FeatureExtractor(return_attention_mask=True)

    def prepare(batch):
        return extractor([clip["array"] for clip in batch["audio"]], sampling_rate=16000, padding=True)

    def clips():
        return {"audio": data.audio_files(folder / "clips", data.heavy_tail(900, 5, 0.5, 25, seed=12))}

    dataset = data.on_disk(folder / "data", clips, {"audio": Audio(sampling_rate=16000)})
    return dataset, prepare, {"batched": True, "batch_size": 300, "remove_columns": "audio"}


def image_tiles(folder):
    def tiles(row):
        pixels = np.asarray(row["image"])
        height, width = (side // 64 for side in pixels.shape[:2])
        grid = pixels[: height * 64, : width * 64].reshape(height, 64, width, 64, 3)
        return {"tiles": grid.swapaxes(1, 2).reshape(-1, 64 * 64 * 3)}

    sizes = np.random.default_rng(13).integers(200, 800, (1500, 2))
    return image_data(folder, sizes), tiles, {"remove_columns": "image"}


def word_frames(folder):
    def words(frame):
        found = frame["text"].str.split().explode().to_frame("word")
        return found.assign(letters=found["word"].str.len()).reset_index(drop=True)

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(900_000, median=20)})
    return dataset.with_format("pandas"), words, {"batched": True, "batch_size": 300_000}


def sliding_windows(folder):
    bert = tokenizer("google-bert/bert-base-cased")

    def windows(batch):
        return bert(
            ["what is it about?"] * len(batch["text"]),
            batch["text"],
            truncation="only_second",
            max_length=384,
            stride=128,
            padding="max_length",
            return_overflowing_tokens=True,
            return_offsets_mapping=True,
        )

    dataset = text_data(folder, data.heavy_tail(8000, 300, 0.7, 3000, seed=14))
    return dataset, windows, {"batched": True, "num_proc": 2, "remove_columns": "text"}


WORKLOADS = {
    call.__name__: call
    for call in (packed_blocks, wav2vec2_batches, image_tiles, word_frames, sliding_windows)
}
