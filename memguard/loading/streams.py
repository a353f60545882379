"""An IterableDataset as Arrow tables, with its features."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from datasets import IterableDataset

from memguard.core.arrow import streams
from memguard.core.arrow.files import empty
from memguard.core.arrow.stream_values import Storable, common_media, decoder_feature
from memguard.loading import objects
from memguard.loading.reading import Reading

_ROWS_AT_ONCE = 128


def read_stream(stream: IterableDataset, reading: Reading) -> Iterator[pa.Table]:
    features, stream = stream.features, streams.where_it_stands(stream, None)
    if features:
        reading.types = {**copy.deepcopy(features), **reading.types}  # sampling_rate= changes them
        yield empty(features.arrow_schema)
    if streams.holds_tables(stream) and not streams.has_loaded_state(stream):  # a state counts single rows
        yield from streams.where_it_stands(stream, "arrow").iter(_ROWS_AT_ONCE)
    elif streams.yields_encoded_values(stream):
        yield from objects.read_rows(streams.undecoded(stream), reading)
    else:
        yield from objects.read_rows((_storable(row, reading) for row in stream), reading)


def _storable(row: dict[str, Any], reading: Reading) -> dict[str, Any]:
    for name, value in row.items():
        if name not in reading.types and (kind := decoder_feature(value)):
            reading.features[name] = common_media(reading.features.get(name, kind), kind)
    return {
        name: Storable(for_a_map=False).of(value, reading.types.get(name), name)
        for name, value in row.items()
    }
