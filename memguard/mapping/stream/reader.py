"""Read a stream one small segment at a time, and remember where it could be taken up again."""

from __future__ import annotations

import itertools
import json
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Features, IterableDataset, Value
from datasets.table import InMemoryTable

from memguard.core.arrow import files, internals, streams
from memguard.core.arrow.identity import ContentDigest
from memguard.core.arrow.streams import PICKLED
from memguard.core.errors import MemGuardError
from memguard.core.machine.disk import discard
from memguard.core.units import MB
from memguard.mapping.stream.source import OpenedFiles

# Of one step. Fewer rows would cost time, and more would be read ahead of a slow or heavy stream's need.
_STEP_ROWS, _STEP_BYTES, _STEP_SECONDS = 128, 1 * MB, 0.2
_MOST_OVERSHOOT = 1.25

Checkpoint = tuple[int, Any]  # the rows read, and the stream's own state after them
START: Checkpoint = (0, None)


@dataclass(frozen=True)
class Segment:
    """A segment is some consecutive rows of a stream, as a small Dataset."""

    start: int
    dataset: Dataset
    file: Path | None = None  # None where it is in RAM
    digest: str = ""
    checkpoint: Checkpoint = START  # at or before `start`
    columns: tuple[str, ...] = ()

    @property
    def stop(self) -> int:
        return self.start + len(self.dataset)

    def first(self, rows: int) -> Segment:
        return (
            self
            if rows >= len(self.dataset)
            else replace(self, dataset=internals.select(self.dataset, range(rows)))
        )

    def delete(self) -> None:
        if self.file is not None:
            discard(self.file)


class Reader:
    """Reads one stream. Rows that come out of Arrow stay there, and others are pickled."""

    def __init__(
        self, stream: IterableDataset, folder: Path, on_step: Callable[[], None], since: Checkpoint = START
    ) -> None:
        self._folder, self._on_step = folder, on_step
        in_tables = streams.holds_tables(stream)
        self._stream = streams.copied(stream, "arrow" if in_tables else streams.format_of(stream))
        if stream.features and not in_tables and streams.format_of(stream) is None:
            self._stream = self._stream.map()  # older releases round floats for a loop, but not for a map
        if since[1] is not None:
            self._stream.load_state_dict(since[1])
        self._steps = iter(self._stream.iter(_STEP_ROWS)) if in_tables else self._pickled_steps()
        self._features = stream.features if in_tables else Features({PICKLED: Value("large_binary")})
        self._columns: dict[str, None] = {}  # of the pickled rows
        self.opened = OpenedFiles()
        self._held: deque[pa.Table] = deque()
        self._read = self.position = since[0]
        self._checkpoints = deque([since])

    def _pickled_steps(self) -> Iterator[pa.Table]:
        """Yields pickled rows, since Arrow would hand the function a list for an array, or round a float."""
        rows: list[bytes] = []
        size, began = 0, time.monotonic()
        for row in self._stream:
            self._columns.update(dict.fromkeys(row))
            try:
                rows.append(streams.pickled(row))
            except Exception as error:
                raise MemGuardError(
                    f"Row {self._read + len(rows):,} of the stream cannot be sent to a worker: {error}. "
                    "Yield plain values, and make such objects inside the function."
                ) from error
            size += len(rows[-1])
            if len(rows) >= _STEP_ROWS or size > _STEP_BYTES or time.monotonic() - began > _STEP_SECONDS:
                yield pa.table({PICKLED: pa.array(rows, pa.large_binary())})
                rows, size, began = [], 0, time.monotonic()
        if rows:
            yield pa.table({PICKLED: pa.array(rows, pa.large_binary())})

    @property
    def has_ended(self) -> bool:
        """Returns whether the stream has ended, which may take reading a step."""
        if self._held:
            return False
        with self.opened.watching():
            step = next(self._steps, None)
        if step is not None:
            self._held.append(step.select(list(self._features)))
            self._read += len(step)
            self._on_step()
        return not self._held

    def _next(self, most: float) -> pa.Table:
        table = self._held.popleft()
        if len(table) > most:
            self._held.appendleft(table.slice(int(most)))
            table = table.slice(0, int(most))
        self.position += len(table)
        return table

    def skip_to(self, row: int) -> None:
        while self.position < row and not self.has_ended:
            self._next(row - self.position)

    def take(
        self,
        rows: float,
        unit: int = 1,
        size: float = math.inf,
        seconds: float = math.inf,
        *,
        in_ram: bool = False,
    ) -> Segment:
        """Reads whole units, and at least one. It ends at the first of the limits, or with the stream.

        With `in_ram` it goes to a file only if its units take it well past `size`.
        """
        start, digest, deadline = self.position, ContentDigest(), time.monotonic() + seconds
        checkpoint = self._checkpoint()

        def tables() -> Iterator[pa.Table]:
            wanted, room = max(rows // unit, 1) * unit, size
            while (taken := self.position - start) < wanted and not self.has_ended:
                fitting = room * len(self._held[0]) / max(self._held[0].nbytes, 1)
                if fitting < len(self._held[0]) or time.monotonic() > deadline:
                    last = taken + max(min(fitting, len(self._held[0])), 1)
                    wanted = min(wanted, math.ceil(last / unit) * unit)
                table = self._next(wanted - taken)
                room -= table.nbytes
                digest.add(table)
                yield table

        held, more, room = [], tables(), _MOST_OVERSHOOT * size
        for table in more if in_ram else ():
            held.append(table)
            if (room := room - table.nbytes) < 0:
                break
        if held and room >= 0:
            rows_held = InMemoryTable(pa.concat_tables(held))
            dataset = Dataset(rows_held, DatasetInfo(features=self._features), fingerprint=digest.text())
            return Segment(start, dataset, None, digest.text(), checkpoint, tuple(self._columns))
        file = files.write(itertools.chain(held, more), self._features.arrow_schema, self._folder)
        return Segment(
            start,
            internals.opened(file, self._features),
            file,
            digest.text(),
            checkpoint,
            tuple(self._columns),
        )

    def next_digest(self) -> str:
        """Returns the digest of the next row, which stays unread."""
        self.put_back(row := self.take(1))
        return row.digest

    def put_back(self, segment: Segment) -> None:
        self._held.extendleft(pa.Table.from_batches([b]) for b in reversed(segment.dataset.data.to_batches()))
        self.position = segment.start

    def _checkpoint(self) -> Checkpoint:
        """Returns the latest state at or before the position. The stream itself is ahead by the rows that are held."""
        if self._read > self._checkpoints[-1][0]:
            with suppress(TypeError):  # a state that JSON cannot hold
                self._checkpoints.append((self._read, json.loads(json.dumps(self._stream.state_dict()))))
        while len(self._checkpoints) > 1 and self._checkpoints[1][0] <= self.position:
            self._checkpoints.popleft()
        return self._checkpoints[0]
