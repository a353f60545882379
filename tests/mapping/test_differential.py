"""Generated calls must give what a serial Dataset.map or filter gives."""

import io
import itertools
import random
import wave

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
from datasets import Audio, ClassLabel, Dataset, DatasetDict, Features, Image, NamedSplit, Value

import memguard
from memguard.mapping.plan import planner
from tests.helpers import afresh, assert_same, saved


def png(n):
    file = io.BytesIO()
    PIL.Image.new("RGB", (3 + n % 5, 4), (n % 256, 0, 9)).save(file, "PNG")
    return {"bytes": file.getvalue(), "path": None}


def wav(n):
    file = io.BytesIO()
    with wave.open(file, "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(np.full(400 + 40 * (n % 7), n * 50, np.int16).tobytes())
    return {"bytes": file.getvalue(), "path": None}


# From datasets 4, audio needs torch, so ml/test_audio.py has those cases.
IS_OLD = datasets.__version__.startswith("3.")
MEDIA = ["image", "audio"] if IS_OLD else ["image"]


def source(count, media):
    columns = {
        "n": list(range(count)),
        "text": ["ab " * (n * 5 % 9) for n in range(count)],
        "label": [n % 3 for n in range(count)],
    }
    features = {"n": Value("int64"), "text": Value("string"), "label": ClassLabel(names=["x", "y", "z"])}
    if media:
        columns[media] = [(png if media == "image" else wav)(n) for n in range(count)]
        features[media] = Image() if media == "image" else Audio(sampling_rate=16000)
    dataset = Dataset.from_dict(columns, Features(features), split=NamedSplit("train"))
    dataset.info.description = "generated"
    return dataset


def ints(values):
    values = values.to_pylist() if hasattr(values, "to_pylist") else values
    return [int(value) for value in np.asarray(values).reshape(-1)]


def shout(batch):
    return {**batch, "n": [n + 100 for n in batch["n"]]}


def in_place(row, *extra):
    row["twice"] = ints(row["n"])[0] * 2
    return row


def per_row(output):
    return lambda row, *extra, **keywords: output(ints(row["n"])[0], extra, keywords)


def per_batch(output):
    return lambda batch, *extra, **keywords: output(ints(batch["n"]), extra, keywords)


ROW_FUNCTIONS = [
    in_place,
    per_row(lambda n, extra, keywords: {"seen": repr((n, extra, keywords))}),
    per_row(lambda n, *_: {"n": n + 0.5}),
    per_row(lambda n, *_: {"label": (n + 1) % 3, "input_ids": list(range(n % 4 + 1))}),
    per_row(lambda n, *_: {"grid": np.full((2, n % 3 + 1), n, np.float32), "info": {"a": n, "b": [str(n)]}}),
    per_row(lambda n, *_: {"picture": PIL.Image.new("L", (2, 2), n % 256)}),
    per_row(lambda n, *_: pa.table({"m": [n]})),
    per_row(lambda *_: None),
    per_row(lambda *_: {}),
]
BATCH_FUNCTIONS = [
    per_batch(lambda ns, extra, keywords: {"seen": [repr((ns, extra, keywords))] * len(ns)}),
    per_batch(lambda ns, *_: {"n": np.array(ns) * 2, "attention_mask": [[1] * (n % 3 + 1) for n in ns]}),
    per_batch(
        lambda ns, *_: {"padded": [[n] * (n % 4) + [0] * (max(m % 4 for m in ns) - n % 4 + 1) for n in ns]}
    ),
    per_batch(lambda ns, *_: {"centred": pd.Series(ns) - np.mean(ns)}),
    per_batch(lambda ns, *_: pd.DataFrame({"m": ns, "s": [str(n) for n in ns]})),
    per_batch(lambda ns, *_: pa.table({"m": pa.array([n for n in ns if n % 2], pa.int32())})),
    per_batch(lambda *_: None),
]
RESIZING_FUNCTIONS = [
    per_batch(lambda ns, *_: {"copy": [n for n in ns for _ in range(n % 3)]}),
    per_batch(lambda ns, *_: {"total": [sum(ns)]}),
    per_batch(lambda ns, *_: {"late": [n for n in ns if n > 20]}),
    per_batch(lambda *_: {"nothing": []}),
]
SHAPED_FUNCTIONS = [
    *(("row", function) for function in ROW_FUNCTIONS),
    *(("batch", function) for function in BATCH_FUNCTIONS),
    *(("resizing", function) for function in RESIZING_FUNCTIONS),
]


class Draw(random.Random):
    def flip(self, chance=0.5):
        return self.random() < chance


def inputs(draw, media, folder):
    dataset = source(draw.choice([1, 2, *range(3, 41, 3)]), media)
    if draw.flip():
        dataset = saved(dataset, folder / "input")
    view = draw.choice(["whole", "shuffled", "picked", "sliced"])
    if view == "shuffled":
        dataset = dataset.shuffle(seed=3)
    elif view != "whole":
        dataset = dataset.select(range(len(dataset) // 3, len(dataset), 2 if view == "picked" else 1))
    style = draw.choice(
        [None, None, "transform"] + ([] if media else ["numpy", "pandas", "arrow", "columns"])
    )
    if style == "transform":
        dataset = dataset.with_transform(shout)
    elif style is not None:
        dataset = (
            dataset.with_format("numpy", columns=["n"]) if style == "columns" else dataset.with_format(style)
        )
    if draw.flip(1 / 4):
        return DatasetDict(train=dataset, test=dataset.select(range(len(dataset) // 2)))
    return dataset


def shared_arguments(draw, batched):
    arguments = {
        "batched": batched,
        "with_indices": draw.flip(),
        "with_rank": draw.flip(),
        "batch_size": draw.choice([1, 3, 7, 1000, None]),
        "writer_batch_size": draw.choice([2, 5, 1000]),
        "keep_in_memory": draw.flip(),
        "load_from_cache_file": False,
    }
    if draw.flip():
        arguments["fn_kwargs"] = {"k": 1}
    return arguments


@pytest.fixture(autouse=True)
def many_small_writes(small_chunks, monkeypatch):
    monkeypatch.setattr(planner.Planner, "efficient_batch_size", lambda self: min(4, self._call.batch_size))


def agree(kind, data, function, arguments, **options):
    print(data, arguments, options)
    try:
        plain = afresh(getattr(data, kind), function, **arguments)
    except Exception as error:
        with pytest.raises(type(error)):
            getattr(memguard, kind)(data, function, **arguments, **options)
    else:
        ours = getattr(memguard, kind)(data, function, **arguments, **options)
        assert_same(ours, plain, may_share_files=True)  # a function that returns nothing leaves the input


def check_map(seed, media, folder):
    data = inputs(draw := Draw(seed), media, folder)
    shape, function = SHAPED_FUNCTIONS[seed % len(SHAPED_FUNCTIONS)]
    first = data["train"] if isinstance(data, DatasetDict) else data
    arguments = shared_arguments(draw, batched=shape != "row")
    removed = [first.column_names] if shape == "resizing" else [None, "text", ["n", "label"]]
    arguments["remove_columns"] = draw.choice(removed)
    if shape != "row":
        # With no batch_size, datasets fails on it while sizing its progress bar.
        arguments["drop_last_batch"] = draw.flip() and arguments["batch_size"] is not None
        arguments["try_original_type"] = draw.flip()
    if isinstance(data, DatasetDict):
        arguments["with_split"] = draw.flip()
    if draw.flip(1 / 5) and function is not in_place:
        inner = function
        arguments["input_columns"] = ["n", "text"]

        def function(n, text, *extra, **keywords):
            return inner({"n": n}, *extra, **keywords)

    agree("map", data, function, arguments, probe=draw.flip(3 / 4))


def check_filter(seed, media, folder):
    draw = Draw(seed)
    batched, modulus = draw.flip(), draw.choice([1, 3, 1000])
    function = per_row(lambda n, extra, _: (n + 1) % modulus == 0 or extra[:1] == (4,))
    if batched:
        function = draw.choice(
            [
                per_batch(lambda ns, *_: [(n + 1) % modulus == 0 for n in ns]),
                per_batch(lambda ns, *_: np.array(ns) >= np.median(ns)),
            ]
        )
    agree("filter", inputs(draw, media, folder), function, shared_arguments(draw, batched))


def check_decoding(media, batched):
    def flip(image):
        return image.transpose(PIL.Image.ROTATE_90)

    def pictures(rows):
        return {"image": [flip(image) for image in rows["image"]] if batched else flip(rows["image"])}

    def sounds(rows):
        return {
            "samples": [len(clip["array"]) for clip in rows["audio"]]
            if batched
            else len(rows["audio"]["array"])
        }

    dataset, function = source(21, media), pictures if media == "image" else sounds
    arguments = {"batched": batched, "batch_size": 5}
    assert_same(memguard.map(dataset, function, **arguments), dataset.map(function, **arguments))


def cases(count):
    """Returns seeds, each with the kind of its input's media."""
    return list(zip(range(count), itertools.cycle([None] * 5 + (MEDIA * 2)[:2])))


@pytest.mark.parametrize(("seed", "media"), cases(30 if IS_OLD else 48))
def test_map(seed, media, tmp_path):
    check_map(seed, media, tmp_path)


@pytest.mark.parametrize(("seed", "media"), cases(10 if IS_OLD else 16))
def test_filter(seed, media, tmp_path):
    check_filter(seed, media, tmp_path)


@pytest.mark.parametrize("media", MEDIA)
@pytest.mark.parametrize("batched", [False, True])
def test_decoded_media_is_read_and_written_as_map_does(media, batched):
    check_decoding(media, batched)
