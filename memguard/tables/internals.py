"""Every use of a name that datasets keeps private."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Sequence

from datasets import Dataset, Features
from datasets.table import Table


def select(dataset: Dataset, rows: Sequence[int]) -> Dataset:
    if dataset.list_indexes():
        dataset = copy.copy(dataset)
        dataset._indexes = {}  # a search index forbids select, and map drops it anyway
    return dataset.select(rows, keep_in_memory=True, new_fingerprint=uuid.uuid4().hex)


def rebuilt(source: Dataset, table: Table, features: Features, fingerprint: str) -> Dataset:
    """`table`, with the info, split and format that `source` passes on."""
    info = source.info.copy()
    info.features = features
    result = Dataset(table, info=info, split=source.split, fingerprint=fingerprint)
    # Set directly: set_format would hash a transform, with all that it captures.
    result._format_type, result._format_kwargs = source._format_type, source._format_kwargs
    result._output_all_columns = source._output_all_columns
    if source._format_columns is not None:
        hidden = set(source.column_names) - set(source._format_columns)
        result._format_columns = sorted(set(result.column_names) - hidden)
    return result
