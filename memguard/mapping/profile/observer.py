"""Record what reaches tokenizers, extractors and models inside a probe.

Each call is written to a file before it is made, since the probe may not survive it.
"""

from __future__ import annotations

import pickle
import sys
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Audio, Dataset

from memguard.core import clock
from memguard.core.arrow import headers
from memguard.core.patching import patched, replaced
from memguard.core.process.cursor import START
from memguard.core.source import preprocessors, quote
from memguard.core.source.origins import RATE_NAMES
from memguard.forecast.sampling import Sample
from memguard.mapping.call.invoke import Function
from memguard.mapping.profile.measurements import Clips, Observations, Returned, Seen
from memguard.mapping.profile.symptoms import describe_result

_MOST_CALLS = 24  # in one request; each record reads the stack and writes to disk
_MOST_RESULTS = 12
_MOST_CLIPS = 64  # described in one call; channels read as a batch make thousands
_PADDING_SHARE = 1 / 20  # of a clip; a shorter silent tail may be the recording's own
_SETTINGS = (
    "feature_size",
    "sampling_rate",
    "n_samples",
    "do_normalize",
    "model_max_length",
    "is_fast",
    "truncation_side",
)
_STAND_IN_CODE = {"text": "tokenizer(text)", "audio": "extractor(audio)", "image": "processor(images)"}


def with_records(observed: Observations, file: Path) -> Observations:
    """Adds the calls in `file`. One that returned is there twice, and its second record replaces the first."""
    found: dict[object, Seen | Returned] = {}
    with suppress(OSError, EOFError, pickle.UnpicklingError), file.open("rb") as records:
        while True:
            label, seen = pickle.load(records)
            found[label] = seen
    calls = tuple(each for each in found.values() if isinstance(each, Seen))
    return replace(
        observed, calls=calls, returned=tuple(r for r in found.values() if isinstance(r, Returned))
    )


class Observer:
    """Watches the calls that one sample causes, and appends each to `file` as a `Seen`."""

    def __init__(
        self, file: Path, dataset: Dataset, sample: Sample, cursor: memoryview, batched: bool
    ) -> None:
        self._file, self._dataset, self._sample = file, dataset, sample
        self._cursor, self._batched = cursor, batched
        self._calls = self._results = 0
        self._saw_gradients = False
        self._watching_results = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(preprocessors.watching_preprocessors(self._on_call))
            results = stack.enter_context(self._watching_results)
            results.enter_context(patched(Function, "__call__", self._on_function))
            results.enter_context(replaced(Function, "direct", None))  # which would go around that
            if torch := sys.modules.get("torch"):
                stack.callback(torch.nn.modules.module.register_module_forward_hook(self._on_forward).remove)
            yield

    def _write(self, label: object, seen: Seen | Returned) -> None:
        # The first rows' worker may outlive the folder, once their records are no longer wanted.
        with suppress(FileNotFoundError), self._file.open("ab") as records:
            pickle.dump((label, seen), records)

    def _on_function(self, original: Any, function: Function, inputs: Any, rows: Any) -> Any:
        result = original(function, inputs, rows)
        self._results += 1
        if self._results == _MOST_RESULTS:
            self._watching_results.close()  # or each later row would pay for the watch
        if isinstance(result, Mapping):
            with suppress(Exception):  # a result too odd to describe is for datasets to refuse
                count = len(rows) if self._batched else None
                self._write(uuid.uuid4(), describe_result(result, self._sample.split, count))
        return result

    def _on_call(
        self, kind: str, owner: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
    ) -> Any:
        self._calls += 1
        if self._calls > _MOST_CALLS:
            return call(*args, **kwargs)
        place, code, spot = quote.calling_code(preprocessors.is_preprocessor)
        settings = {name: getattr(owner, name, None) for name in _SETTINGS}
        settings["ignores_pad_to_max_length"] = preprocessors.ignores_pad_to_max_length()
        arguments = {name: value for name, value in kwargs.items() if type(value) in (bool, int, str)}
        label, row = uuid.uuid4(), self._cursor[START]
        seen = Seen(
            kind,
            type(owner).__name__,
            place,
            code or _STAND_IN_CODE[kind],
            self._sample.split,
            row,
            arguments,
            settings,
            spot=spot,
        )
        if kind == "text" and not args[1:] and kwargs.get("text_pair") is None:
            texts = preprocessors.input_of(args, kwargs)
            texts = texts if isinstance(texts, list) else [texts]
            if texts and all(isinstance(text, str) for text in texts):
                seen = replace(seen, characters=sum(map(len, texts)) / len(texts))
        if kind == "audio":
            with suppress(Exception):  # input too odd to describe is for the extractor to refuse
                seen = replace(seen, clips=describe_clips(preprocessors.input_of(args, kwargs)))
                seen = replace(
                    seen,
                    source_rates=source_rates(self._dataset, self._sample.rows if self._batched else [row]),
                )
        self._write(label, seen)
        began = clock.now()
        result = call(*args, **kwargs)
        seen = replace(seen, seconds=clock.now() - began)
        with suppress(Exception):
            masks = [np.asarray(mask) for mask in result["attention_mask"]]
            masks = masks if masks[0].ndim else [np.asarray(result["attention_mask"])]
            seen = replace(seen, width=max(map(len, masks)), padding=1 - float(np.concatenate(masks).mean()))
        self._write(label, seen)
        return result

    def _on_forward(self, module: Any, _inputs: Any, output: Any) -> None:
        if not self._saw_gradients and getattr(output, "grad_fn", None) is not None:
            self._saw_gradients = True
            place, code, _ = quote.calling_code(
                lambda value: isinstance(value, sys.modules["torch"].nn.Module)
            )
            self._write(
                "model",
                Seen("model", type(module).__name__, place, code, self._sample.split, self._cursor[START]),
            )


def describe_clips(audio: Any) -> Clips:
    is_batch = np.ndim(audio[0]) > 0
    clips = [np.asarray(clip) for clip in audio[:_MOST_CLIPS]] if is_batch else [np.asarray(audio)]
    alike = all(clip.shape == clips[0].shape for clip in clips)
    shape = (len(audio), *(clips[0].shape if is_batch and alike else ()))
    # An array of channels has short rows, and its first few say little about its values.
    values = [np.asarray(audio)] if hasattr(audio, "shape") else clips
    silent_tails = {len(clip) - len(np.trim_zeros(clip, "b")) for clip in clips if clip.ndim == 1}
    return Clips(
        shape=shape,
        lengths=tuple(map(len, clips)),
        is_batch=is_batch,
        is_array=hasattr(audio, "shape"),
        dtype=str(clips[0].dtype),
        peak=max(float(np.abs(np.nan_to_num(part.astype(np.float32))).max(initial=0)) for part in values),
        has_nan=any(not np.isfinite(part).all() for part in values),
        padded_by_hand=alike and len(silent_tails) > 1 and max(silent_tails) > _PADDING_SHARE * len(clips[0]),
    )


def source_rates(dataset: Dataset, rows: Sequence[int]) -> dict[int | None, int]:
    """Returns the rate at which each clip reaches the function, by its length, from headers or a rate column."""
    table = dataset.with_format("arrow")[list(rows[:_MOST_CLIPS])]
    rates: dict[int | None, int] = {}
    for name, feature in dataset.features.items():
        if headers.media_reader(feature, table[name]) is not None:
            target = feature.sampling_rate if isinstance(feature, Audio) and feature.decode else None
            for scalar in table[name]:
                with suppress(Exception):
                    header = headers.audio_header(headers.source_of(scalar))
                    rates[round(header.frames * (target or header.rate) / header.rate)] = (
                        target or header.rate
                    )
    if not rates:
        flat = table.flatten()
        columns = [flat[name] for name in flat.column_names if name.rpartition(".")[2] in RATE_NAMES]
        samples = [column for column in flat.columns if "list" in str(column.type)]
        for rate, *values in zip(*columns[:1], *samples) if columns else ():
            rates.update({len(value): rate.as_py() for value in values if value.is_valid})
    return rates
