"""What an IterableDataset keeps private, and its rows as bytes."""

from __future__ import annotations

import io
import os
from typing import Any

import cloudpickle
import datasets
from datasets import Dataset, DatasetBuilder, Features, IterableDataset
from datasets.formatting import get_formatter
from datasets.table import Table


def format_of(stream: IterableDataset) -> str | None:
    return stream._formatting.format_type if stream._formatting else None


def holds_tables(stream: IterableDataset) -> bool:
    """Whether its rows come out of Arrow anyway, and so lose nothing by staying there."""
    source = stream._ex_iterable
    return bool(stream.features and source.iter_arrow and not source.is_typed and format_of(stream) is None)


def like(stream: IterableDataset, table: Table, features: Features, fingerprint: str) -> Dataset:
    """`table`, with the stream's info, split and format."""
    info = stream.info.copy()
    info.features = features
    dataset = Dataset(table, info, stream.split, fingerprint=fingerprint)
    return dataset.with_format(format) if (format := format_of(stream)) else dataset


def stacked(batch: dict[str, Any], format: str) -> dict[str, Any]:
    return get_formatter(format).recursive_tensorize(batch)


def recipe(stream: IterableDataset) -> object:
    """All that decides its rows, as far as can be told without reading them."""
    return (_recipe(stream._ex_iterable), repr(stream._distributed))


def _recipe(value: Any) -> object:
    if hasattr(value, "_init_state_dict"):
        fields = {
            name: each for name, each in vars(value).items() if not name.endswith(("state_dict", "_tasks"))
        }
        return (type(value).__name__, _recipe(fields))
    if isinstance(builder := getattr(value, "__self__", None), DatasetBuilder):
        return (builder.name, builder.config_id)  # which covers its options, and its files' versions
    if isinstance(value, dict):
        return {name: _recipe(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_recipe(each) for each in value]
    if isinstance(value, str | os.PathLike):
        return (str(value), os.stat(value).st_mtime_ns) if os.path.isfile(value) else str(value)
    return value


def has_shuffle_buffer(stream: IterableDataset) -> bool:
    """Its state leaves out the rows in that buffer."""
    steps = [stream._ex_iterable]
    for step in steps:
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps)


def decoder_feature(value: Any) -> Any:
    """The feature that made this lazy audio or video decoder. None for any other value."""
    if not type(value).__name__.endswith("Decoder") or not hasattr(value, "_hf_encoded"):
        return None
    if type(value).__name__ != "AudioDecoder":
        return datasets.Video()
    channels = len(value.get_samples_played_in_range(0, 0).data)
    mixed = {} if channels == value.metadata.num_channels else {"num_channels": channels}
    return datasets.Audio(sampling_rate=value._desired_sample_rate, **mixed)


def common_media(one: Any, other: Any) -> Any:
    """Clips that were decoded at different rates each keep their own."""
    return other if one == other else type(other)()


class _RowPickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) and (feature := decoder_feature(value)):  # it holds a raw pointer
            return feature.decode_example, (value._hf_encoded,)
        return super().reducer_override(value)


def pickled(row: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    _RowPickler(buffer).dump(row)
    return buffer.getvalue()
