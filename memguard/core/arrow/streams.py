"""Reach what an IterableDataset keeps private, and read its rows as bytes."""

from __future__ import annotations

import io
import os
from typing import Any

import cloudpickle
from datasets import Dataset, DatasetBuilder, Features, IterableDataset
from datasets.features.features import _visit
from datasets.formatting import get_formatter
from datasets.table import Table

from memguard.core.arrow.stream_values import decoder_feature

PICKLED = "(row)"  # the one column of a segment whose rows Arrow would alter


def format_of(stream: IterableDataset) -> str | None:
    return stream._formatting.format_type if stream._formatting else None


def holds_tables(stream: IterableDataset) -> bool:
    """Returns whether its rows come out of Arrow anyway, and so lose nothing by staying there."""
    return bool(
        yields_encoded_values(stream) and stream._ex_iterable.iter_arrow and format_of(stream) is None
    )


def yields_encoded_values(stream: IterableDataset) -> bool:
    """Returns whether its rows are encoded by its features on their way out, so that it is safe to leave them so."""
    return bool(stream.features) and not stream._ex_iterable.is_typed


def copied(stream: IterableDataset, format: str | None) -> IterableDataset:
    """Returns a copy at its start, as `map` would take it."""
    copy = stream.with_format(format)
    # In older releases, even no format sends rows through Arrow.
    copy._formatting = copy._formatting if format else None
    return copy


def where_it_stands(stream: IterableDataset, format: str | None) -> IterableDataset:
    """Returns a copy in another format, which unlike `with_format` keeps the epoch and a loaded state."""
    copy = copied(stream, format)
    copy.set_epoch(stream.epoch)
    copy.load_state_dict(stream._starting_state_dict)
    return copy


def undecoded(stream: IterableDataset) -> IterableDataset:
    """Changes `stream`, which must be a copy: `decode(False)` would lose its place."""
    _visit(
        stream.features,
        lambda feature: setattr(feature, "decode", False) if hasattr(feature, "decode") else None,
    )
    return stream


def has_loaded_state(stream: IterableDataset) -> bool:
    return stream._starting_state_dict is not None


def like(stream: IterableDataset, table: Table, features: Features, fingerprint: str) -> Dataset:
    """Returns `table` as a Dataset, with the stream's info, split and format."""
    info = stream.info.copy()
    info.features = features
    dataset = Dataset(table, info, stream.split, fingerprint=fingerprint)
    return dataset.with_format(format) if (format := format_of(stream)) else dataset


def stacked(batch: dict[str, Any], format: str) -> dict[str, Any]:
    return get_formatter(format).recursive_tensorize(batch)


def recipe(stream: IterableDataset) -> object:
    """Returns all that decides its rows, as far as can be told without reading them."""
    return (_recipe(stream._ex_iterable), repr(stream._distributed))


def _recipe(value: Any) -> object:
    if hasattr(value, "_init_state_dict"):
        fields = {
            name: each for name, each in vars(value).items() if not name.endswith(("state_dict", "_tasks"))
        }
        return (type(value).__name__, _recipe(fields))
    if isinstance(builder := getattr(value, "__self__", None), DatasetBuilder):
        # The id covers its options, and its files' versions.
        return (builder.name, builder.config_id, getattr(builder.config, "generator", None))
    if isinstance(value, dict):
        return {name: _recipe(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_recipe(each) for each in value]
    if isinstance(value, str | os.PathLike):
        return (str(value), os.stat(value).st_mtime_ns) if os.path.isfile(value) else str(value)
    return value


def has_shuffle_buffer(stream: IterableDataset) -> bool:
    """Returns whether it has one, whose rows its state leaves out."""
    steps = [stream._ex_iterable]
    for step in steps:
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
    return any(type(step).__name__ == "BufferShuffledExamplesIterable" for step in steps)


class _RowPickler(cloudpickle.Pickler):
    """Pickles a row, also one that holds an audio or video decoder."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) and (feature := decoder_feature(value)):  # it holds a raw pointer
            return feature.decode_example, (value._hf_encoded,)
        return super().reducer_override(value)


def pickled(row: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    _RowPickler(buffer).dump(row)
    return buffer.getvalue()
