"""Calls for the forecast benchmark. Each returns its data, its function and `map`'s arguments."""

import numpy as np
import pyarrow as pa
from datasets import Audio, Dataset, Image

from benchmarks import data

WORKLOADS = {}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def tokenizer(name="google-bert/bert-base-uncased"):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def text_data(folder, word_counts):
    return data.on_disk(folder / "data", lambda: {"text": data.texts(word_counts)})


def clip_paths(folder, durations, ending="wav"):
    return data.on_disk(
        folder / "data", lambda: {"path": data.audio_files(folder / "clips", durations, ending)}
    )


def image_data(folder, sizes):
    return data.on_disk(
        folder / "data", lambda: {"image": data.image_files(folder / "images", sizes)}, {"image": Image()}
    )


def pad_to_longest(folder, word_counts):
    bert = tokenizer()
    return (
        text_data(folder, word_counts),
        lambda batch: bert(batch["text"], padding="longest"),
        {"batched": True},
    )


@workload
def padded_heavy_tail(folder):
    return pad_to_longest(folder, data.heavy_tail(20_000, 50, 1.0, 4000))


@workload
def padded_one_outlier(folder):
    counts = data.heavy_tail(60_000, 20, 0.4, 80)
    counts[41_234] = 7000
    return pad_to_longest(folder, counts)


@workload
def tokenize_whole_dataset(folder):
    bert = tokenizer("google-bert/bert-base-multilingual-cased")
    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(120_000)})

    def tokenize(batch):
        return bert(batch["text"], padding="max_length", truncation=True, max_length=128)

    return dataset, tokenize, {"batched": True, "batch_size": None}


@workload
def tokenize_in_memory(folder):
    bert = tokenizer()
    dataset = Dataset(pa.table({"text": data.many_texts(100_000)}), fingerprint="texts")
    return (
        dataset,
        lambda batch: bert(batch["text"], padding="max_length", truncation=True),
        {"batched": True},
    )


def whisper(folder, clips):
    import soundfile
    from transformers import WhisperFeatureExtractor

    extractor = WhisperFeatureExtractor()

    def features(row):
        audio, rate = soundfile.read(row["path"], dtype="float32")
        return {"input_features": extractor(audio, sampling_rate=rate).input_features[0]}

    return clip_paths(folder, np.random.default_rng(0).uniform(1, 6, clips)), features


@workload
def whisper_writer_buffer(folder):
    return *whisper(folder, 1300), {}


@workload
def whisper_two_workers(folder):
    import torch

    torch.set_num_threads(1)  # as one must, with num_proc
    return *whisper(folder, 900), {"num_proc": 2, "writer_batch_size": 200}


@workload
def hand_padded_audio(folder):
    import soundfile
    from transformers import SpeechT5FeatureExtractor

    extractor = SpeechT5FeatureExtractor()

    def preprocess(batch):
        audio = [list(soundfile.read(path, dtype="float32")[0]) for path in batch["path"]]
        longest = max(map(len, audio))
        padded = [np.pad(clip, (0, longest - len(clip))) for clip in audio]
        return extractor(audio=padded, sampling_rate=16000, padding="longest", return_tensors="pt")

    dataset = clip_paths(folder, np.random.default_rng(1).uniform(2, 10, 700))
    return dataset, preprocess, {"batched": True, "batch_size": None, "keep_in_memory": True}


@workload
def one_long_silent_flac(folder):
    import soundfile

    def make():
        paths = data.audio_files(folder / "clips", np.random.default_rng(2).uniform(2, 8, 600), "flac")
        soundfile.write(
            paths[417], np.zeros(16_000 * 1200, np.int16), 16_000
        )  # smaller on disk than the rest
        return {"audio": paths}

    def loudness(row):
        frames = np.lib.stride_tricks.sliding_window_view(row["audio"]["array"], 512)[::128]
        return {"spectrum": np.abs(np.fft.rfft(frames * np.hanning(512))).mean(axis=0)}

    return data.on_disk(folder / "data", make, {"audio": Audio()}), loudness, {"remove_columns": "audio"}


@workload
def image_batches(folder):
    def pixels(batch):
        images = [np.asarray(image.resize((224, 224)), np.float32) / 255 for image in batch["image"]]
        return {"pixel_values": np.stack(images).transpose(0, 3, 1, 2)}

    sizes = np.random.default_rng(3).integers(300, 900, (1600, 2))
    return image_data(folder, sizes), pixels, {"batched": True, "batch_size": 500, "remove_columns": "image"}


@workload
def one_huge_image(folder):
    sizes = np.random.default_rng(4).integers(200, 500, (2500, 2))
    sizes[1777] = (8000, 6000)

    def contrast(row):
        return {"contrast": float((np.asarray(row["image"], np.float32) / 255).std())}

    return image_data(folder, sizes), contrast, {"remove_columns": "image"}


def mini_lm(max_length=256):
    import torch
    from transformers import AutoModel

    name = "sentence-transformers/all-MiniLM-L6-v2"
    words, model = tokenizer(name), AutoModel.from_pretrained(name)

    @torch.no_grad()
    def embed(batch):
        inputs = words(
            batch["text"], padding=True, truncation=True, max_length=max_length, return_tensors="pt"
        )
        hidden, mask = model(**inputs).last_hidden_state, inputs["attention_mask"][..., None]
        return {"vector": ((hidden * mask).sum(1) / mask.sum(1)).numpy()}

    return embed


@workload
def sentence_vectors(folder):
    return (
        text_data(folder, data.heavy_tail(600, 30, 0.9, 400)),
        mini_lm(),
        {"batched": True, "batch_size": 200},
    )


@workload
def square_of_length(folder):
    def self_similarity(batch):
        longest = max(len(text) for text in batch["text"])
        codes = np.array([list(text.encode()[:longest].ljust(longest)) for text in batch["text"]], np.uint8)
        return {"repeats": (codes[:, :, None] == codes[:, None, :]).sum(axis=(1, 2))}

    dataset = text_data(folder, data.heavy_tail(3000, 40, 0.6, 450))
    return dataset, self_similarity, {"batched": True, "batch_size": 250}


@workload
def square_of_batch(folder):
    def vectors():
        return {"vector": list(np.random.default_rng(5).standard_normal((24_000, 16), np.float32))}

    def nearest(batch):
        matrix = np.array(batch["vector"], np.float32)
        return {"crowding": (matrix @ matrix.T).mean(axis=1)}

    return data.on_disk(folder / "data", vectors), nearest, {"batched": True, "batch_size": None}


@workload
def leak(folder):
    history = []

    def remember(row):
        history.append(np.full(50_000, len(row["text"]), np.float64))
        return {"length": len(row["text"])}

    return text_data(folder, data.heavy_tail(4000, 20, 0.5, 100)), remember, {}


@workload
def python_lists(folder):
    def signals():
        generator = np.random.default_rng(6)
        return {
            "signal": [generator.random(size, np.float32) for size in generator.integers(5000, 40_000, 2500)]
        }

    return (
        data.on_disk(folder / "data", signals),
        lambda batch: {"energy": [sum(signal) for signal in batch["signal"]]},
        {"batched": True},
    )


@workload
def ten_million_rows(folder):
    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(10_000_000, median=6)})
    return (
        dataset,
        lambda batch: {"text": [t.upper() for t in batch["text"]]},
        {"batched": True, "batch_size": None},
    )


@workload
def sorted_by_length(folder):
    bert = tokenizer()
    dataset = text_data(folder, np.sort(data.heavy_tail(16_000, 80, 1.0, 3000)))
    return dataset, lambda batch: bert(batch["text"]), {"batched": True, "batch_size": 4000}


@workload
def large_captured_table(folder):
    table = np.random.default_rng(7).random((1_000_000, 100), np.float32)

    def look_up(batch):
        return {"vector": table[[len(text) * 997 for text in batch["text"]]]}

    return (
        data.on_disk(folder / "data", lambda: {"text": data.many_texts(300_000)}),
        look_up,
        {"batched": True},
    )


@workload
def packed_blocks(folder):
    gpt2 = tokenizer("openai-community/gpt2")

    def pack(batch):
        ids = [token for row in gpt2(batch["text"])["input_ids"] for token in row]
        blocks = [ids[start : start + 512] for start in range(0, len(ids) - 511, 512)]
        return {"input_ids": blocks, "labels": [list(block) for block in blocks]}

    dataset = text_data(folder, data.heavy_tail(30_000, 120, 0.8, 2500, seed=11))
    return dataset, pack, {"batched": True, "batch_size": 15_000, "remove_columns": "text"}


@workload
def wav2vec2_batches(folder):
    from transformers import Wav2Vec2FeatureExtractor

    extractor = Wav2Vec2FeatureExtractor(return_attention_mask=True)

    def prepare(batch):
        return extractor([clip["array"] for clip in batch["audio"]], sampling_rate=16000, padding=True)

    def clips():
        return {"audio": data.audio_files(folder / "clips", data.heavy_tail(900, 5, 0.5, 25, seed=12))}

    dataset = data.on_disk(folder / "data", clips, {"audio": Audio(sampling_rate=16000)})
    return dataset, prepare, {"batched": True, "batch_size": 300, "remove_columns": "audio"}


@workload
def image_tiles(folder):
    def tiles(row):
        pixels = np.asarray(row["image"])
        height, width = (side // 64 for side in pixels.shape[:2])
        grid = pixels[: height * 64, : width * 64].reshape(height, 64, width, 64, 3)
        return {"tiles": grid.swapaxes(1, 2).reshape(-1, 64 * 64 * 3)}

    sizes = np.random.default_rng(13).integers(200, 800, (1500, 2))
    return image_data(folder, sizes), tiles, {"remove_columns": "image"}


@workload
def word_frames(folder):
    def words(frame):
        found = frame["text"].str.split().explode().to_frame("word")
        return found.assign(letters=found["word"].str.len()).reset_index(drop=True)

    dataset = data.on_disk(folder / "data", lambda: {"text": data.many_texts(900_000, median=20)})
    return dataset.with_format("pandas"), words, {"batched": True, "batch_size": 300_000}


@workload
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
