"""Seeded synthetic text, audio and images."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from datasets import Dataset, load_from_disk

RATE = 16_000
_WORDS = """
the a of and to in is was for on with as by at from that this it are were river mountain city garden
window machine language memory signal morning evening winter summer quickly slowly bright ancient
modern carry build measure listen travel remember discover international understanding
photosynthesis neighbourhood Straße écoute biblioteca 2048 3.14 hello, world. (note) isn't
"""
WORDS = np.array(_WORDS.split())


def heavy_tail(count, median, sigma, most, seed=0):
    lengths = np.random.default_rng(seed).lognormal(np.log(median), sigma, count)
    return np.clip(lengths, 1, most).astype(int)


def texts(word_counts, seed=0):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(WORDS, count)) for count in word_counts]


def many_texts(count, median=12, sigma=0.5, most=100):
    """Millions of rows, drawn from 20,000 different ones."""
    pool = pa.array(texts(heavy_tail(20_000, median, sigma, most)))
    picks = np.random.default_rng(1).integers(0, len(pool), count)
    return pa.chunked_array(pool.take(picks[start : start + 100_000]) for start in range(0, count, 100_000))


def clip(seconds, seed):
    generator = np.random.default_rng(seed)
    time = np.arange(int(seconds * RATE), dtype=np.float32) / RATE
    tone = 0.3 * np.sin(2 * np.pi * generator.uniform(100, 400) * time)
    return (tone + 0.02 * generator.standard_normal(len(time), np.float32)).astype(np.float32)


def audio_files(folder, durations, ending="wav"):
    import soundfile

    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [str(Path(folder, f"{number}.{ending}").resolve()) for number in range(len(durations))]
    for number, (path, seconds) in enumerate(zip(paths, durations)):
        soundfile.write(path, clip(seconds, number), RATE)
    return paths


def image_files(folder, sizes):
    from PIL import Image

    Path(folder).mkdir(parents=True, exist_ok=True)
    paths = [str(Path(folder, f"{number}.jpg").resolve()) for number in range(len(sizes))]
    for number, (path, size) in enumerate(zip(paths, sizes)):
        blobs = np.random.default_rng(number).integers(0, 255, (12, 16, 3), np.uint8)
        Image.fromarray(blobs).resize(tuple(map(int, size)), Image.BILINEAR).save(path, quality=80)
    return paths


def on_disk(folder, make_columns, cast=None):
    """A memory-mapped dataset, written on first use."""
    if not Path(folder, "state.json").exists():
        dataset = Dataset(pa.table(make_columns()), fingerprint=Path(folder).name)
        dataset.save_to_disk(str(folder))
    dataset = load_from_disk(str(folder))
    for name, feature in (cast or {}).items():
        dataset = dataset.cast_column(name, feature)
    return dataset
