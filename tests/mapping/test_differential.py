"""Generated calls must give what a serial Dataset.map or filter gives."""

import io
import tempfile
import wave
from importlib.util import find_spec

import datasets
import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pytest
from datasets import Audio, ClassLabel, Dataset, DatasetDict, Features, Image, NamedSplit, Value
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import memguard
from memguard.mapping.plan import planner
from tests.helpers import assert_same, saved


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


# From datasets 4, audio needs torch, which the environment for the newest Python leaves out.
MEDIA = ["image", "audio"] if datasets.__version__.startswith("3.") or find_spec("torchcodec") else ["image"]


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


@st.composite
def inputs(draw):
    media = draw(st.sampled_from([None, None, None, *MEDIA]))
    dataset = source(draw(st.integers(1, 40)), media)
    if draw(st.booleans()):
        dataset = saved(dataset, tempfile.mkdtemp(dir=FOLDER[0]))
    view = draw(st.sampled_from(["whole", "shuffled", "picked", "sliced"]))
    if view == "shuffled":
        dataset = dataset.shuffle(seed=3)
    elif view != "whole":
        dataset = dataset.select(range(len(dataset) // 3, len(dataset), 2 if view == "picked" else 1))
    style = draw(
        st.sampled_from(
            [None, None, "transform"] + ([] if media else ["numpy", "pandas", "arrow", "columns"])
        )
    )
    if style == "transform":
        dataset = dataset.with_transform(shout)
    elif style is not None:
        dataset = (
            dataset.with_format("numpy", columns=["n"]) if style == "columns" else dataset.with_format(style)
        )
    if draw(st.integers(0, 3)) == 0:
        return DatasetDict(train=dataset, test=dataset.select(range(len(dataset) // 2)))
    return dataset


def shared_arguments(draw, batched):
    arguments = {
        "batched": batched,
        "with_indices": draw(st.booleans()),
        "with_rank": draw(st.booleans()),
        "batch_size": draw(st.sampled_from([1, 3, 7, 1000, None])),
        "writer_batch_size": draw(st.sampled_from([2, 5, 1000])),
        "keep_in_memory": draw(st.booleans()),
        "load_from_cache_file": False,
    }
    if draw(st.booleans()):
        arguments["fn_kwargs"] = {"k": 1}
    return arguments


FOLDER = [None]
EXAMPLES = 10 if datasets.__version__.startswith("3.") else 20  # each takes about a second, so none is shrunk


@pytest.fixture(autouse=True)
def _many_small_writes(small_chunks, monkeypatch, tmp_path):
    FOLDER[0] = tmp_path
    monkeypatch.setattr(planner.Planner, "efficient_batch_size", lambda self: min(4, self._call.batch_size))


def agree(kind, data, function, arguments, **options):
    try:
        plain = getattr(data, kind)(function, **arguments)
    except Exception as error:
        with pytest.raises(type(error)):
            getattr(memguard, kind)(data, function, **arguments, **options)
    else:
        assert_same(getattr(memguard, kind)(data, function, **arguments, **options), plain)


@settings(max_examples=3 * EXAMPLES, phases=[Phase.generate])
@given(st.data())
def test_map(drawn):
    data, shape = (
        drawn.draw(inputs()),
        drawn.draw(st.sampled_from(["row", "row", "batch", "batch", "resizing"])),
    )
    first = data["train"] if isinstance(data, DatasetDict) else data
    arguments = shared_arguments(drawn.draw, batched=shape != "row")
    functions = {"row": ROW_FUNCTIONS, "batch": BATCH_FUNCTIONS, "resizing": RESIZING_FUNCTIONS}[shape]
    function = drawn.draw(st.sampled_from(functions))
    removed = [first.column_names] if shape == "resizing" else [None, "text", ["n", "label"]]
    arguments["remove_columns"] = drawn.draw(st.sampled_from(removed))
    if shape != "row":
        # With no batch_size, datasets fails on it while sizing its progress bar.
        arguments["drop_last_batch"] = drawn.draw(st.booleans()) and arguments["batch_size"] is not None
        arguments["try_original_type"] = drawn.draw(st.booleans())
    if isinstance(data, DatasetDict):
        arguments["with_split"] = drawn.draw(st.booleans())
    if drawn.draw(st.integers(0, 4)) == 0 and function is not in_place:
        inner = function
        arguments["input_columns"] = ["n", "text"]

        def function(n, text, *extra, **keywords):
            return inner({"n": n}, *extra, **keywords)

    agree("map", data, function, arguments, probe=drawn.draw(st.integers(0, 3)) > 0)


@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(st.data())
def test_filter(drawn):
    batched, modulus = drawn.draw(st.booleans()), drawn.draw(st.sampled_from([1, 3, 1000]))
    function = per_row(lambda n, extra, _: (n + 1) % modulus == 0 or extra[:1] == (4,))
    if batched:
        function = drawn.draw(
            st.sampled_from(
                [
                    per_batch(lambda ns, *_: [(n + 1) % modulus == 0 for n in ns]),
                    per_batch(lambda ns, *_: np.array(ns) >= np.median(ns)),
                ]
            )
        )
    agree("filter", drawn.draw(inputs()), function, shared_arguments(drawn.draw, batched))


@pytest.mark.parametrize("batched", [False, True])
def test_decoded_media_is_read_and_written_as_map_does(batched):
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

    for media, function in (("image", pictures), ("audio", sounds)):
        if media not in MEDIA:
            continue
        dataset = source(21, media)
        arguments = {"batched": batched, "batch_size": 5}
        assert_same(memguard.map(dataset, function, **arguments), dataset.map(function, **arguments))
