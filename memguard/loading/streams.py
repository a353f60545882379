"""An IterableDataset as Arrow tables, with its features."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from datasets import IterableDataset

from memguard.loading import objects
from memguard.loading.reading import Reading
from memguard.tables import lazy_rows, streams

_ROWS_AT_ONCE = 128


def read_stream(stream: IterableDataset, reading: Reading) -> Iterator[pa.Table]:
    stream = stream.with_format(None)
    if features := stream.features:
        reading.types = {**copy.deepcopy(features), **reading.types}  # sampling_rate= changes them
        yield features.arrow_schema.empty_table()
    if streams.holds_tables(stream):
        yield from stream.with_format("arrow").iter(_ROWS_AT_ONCE)
    else:
        is_encoded = features and any(map(lazy_rows.needs_decoding, features.values()))
        rows = stream.decode(False) if is_encoded else stream
        yield from objects.read_rows((_with_media_noted(row, reading) for row in rows), reading)


def _with_media_noted(row: dict[str, Any], reading: Reading) -> dict[str, Any]:
    for name, value in row.items():
        if name not in reading.types and (kind := streams.decoder_feature(value)):
            reading.features[name] = streams.common_media(reading.features.get(name, kind), kind)
    return row
