"""A chunk is a finished range of rows on disk."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Features
from numpy.typing import NDArray

from memguard.core.arrow.files import read_batches


@dataclass(frozen=True)
class Chunk:
    """A chunk holds the output of input rows `start` to `stop`."""

    start: int
    stop: int
    batch_size: int
    rows: int = 0
    file: Path | None = None  # None where there are no rows
    size: int = 0
    features: Features | None = None
    returned_none: bool = False
    widened: bool = False  # its values did not fit the types of the rows before it
    skipped: dict[int, str] = field(default_factory=dict)
    borrowed: tuple[str, ...] = ()  # only in release 0.2.0's chunks: columns that are not in the file
    wrote: dict[str, int] = field(default_factory=dict)  # the files that the function wrote, and their sizes
    # For a stream's segment, this says how to find and check its input.
    read: dict[str, str] = field(default_factory=dict)  # the settings that it read, and their digests
    source: dict[str, Any] = field(default_factory=dict)
    name: str = ""  # of its record, once it is in the store

    @property
    def has_a_row_for_each(self) -> bool:
        """Tell whether as many rows came out as went in, less those that were left out."""
        return self.rows == self.stop - self.start - len(self.skipped)


def table_of(chunk: Chunk) -> pa.Table:
    """Map a chunk's rows, without reading them into RAM."""
    assert chunk.file is not None
    return pa.concat_tables(read_batches(chunk.file))


def kept_places(chunk: Chunk) -> NDArray[np.int64]:
    """Read a filter's chunk, which says where the rows that passed lie in the input's stored table."""
    if chunk.file is None:
        return np.zeros(0, np.int64)
    return table_of(chunk)["indices"].to_numpy().astype(np.int64)
