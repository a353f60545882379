"""Make datasets' row writer flush before its rows outgrow the RAM, with the types of its usual first write."""

from __future__ import annotations

import copy
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, Any

import pyarrow as pa
from datasets.arrow_writer import ArrowWriter

from memguard.core.patching import patched

_COPIES = 3.3  # of the rows that it holds, at the peak of a write
_PIECES = 2  # of a full buffer, since writing it whole would take all the room
_SIZING_SECONDS = 0.002  # quick rows are sized now and then, and taken to be alike


class HeldRows:
    """This counts the size of the rows that wait for a write."""

    def __init__(self, size_of: Callable[[Any], int]) -> None:
        self._size_of, self._sized_at = size_of, 0.0
        self.size = self._row_size = 0

    def add(self, row: Any) -> None:
        if time.perf_counter() - self._sized_at > _SIZING_SECONDS:
            self._row_size, self._sized_at = self._size_of(row), time.perf_counter()
        self.size += self._row_size

    def outgrows(self, room: float) -> bool:
        return _COPIES * self.size > room


class _Rows:
    """Holds one writer's rows. Until that has a schema, full buffers wait in a file."""

    def __init__(self, size_of: Callable[[Any], int]) -> None:
        self.held = HeldRows(size_of)
        self.spooled = self.pieces = 0
        self.can_spool = True
        self.file: IO[bytes] | None = None

    def spool(self, writer: Any) -> None:
        rows = writer.current_examples
        step = max(len(rows) // _PIECES, 1)
        try:
            packed = [pickle.dumps(rows[at : at + step], protocol=5) for at in range(0, len(rows), step)]
        except Exception:  # such rows wait in memory, as they would have
            self.can_spool = False
            return
        self.file = self.file or tempfile.TemporaryFile()  # noqa: SIM115
        self.file.writelines(packed)
        self.spooled, self.pieces = self.spooled + len(rows), self.pieces + len(packed)
        writer.current_examples = []

    def read(self, last: list[Any]) -> Iterator[list[Any]]:
        assert self.file is not None
        self.file.seek(0)
        yield from (pickle.load(self.file) for _ in range(self.pieces))
        yield from [last] if last else []


@contextmanager
def writing_within(room: float, size_of: Callable[[Any], int]) -> Iterator[None]:
    """Has writers flush early, but only if their rows would not fit: a generator may still change a yielded row."""

    def write(original: Any, writer: Any, example: Any, *args: Any, **kwargs: Any) -> None:
        if "_memguard_rows" not in vars(writer):
            writer._memguard_rows = _Rows(size_of)
        rows = writer._memguard_rows
        original(writer, example, *args, **kwargs)
        rows.held.add(example)
        is_due = rows.spooled and rows.spooled + len(writer.current_examples) >= (
            writer.writer_batch_size or 1e18
        )
        if is_full := rows.held.outgrows(room / _PIECES if "_memguard_is_large" in vars(writer) else room):
            writer._memguard_is_large = True
        if is_due or (is_full and writer.schema):
            writer.write_examples_on_file()
        elif is_full and rows.can_spool:
            rows.spool(writer)
            rows.held.size = 0

    def flush(original: Any, writer: Any) -> None:
        rows = vars(writer).pop("_memguard_rows", None)
        if rows is None or rows.file is None:
            return original(writer)
        with rows.file:
            last = writer.current_examples
            first, *others = (_schema_of(original, writer, piece) for piece in rows.read(last))
            is_alike = first is not None and all(_fits(other, first) for other in others)
            for piece in rows.read(last) if is_alike else [list(chain.from_iterable(rows.read(last)))]:
                writer.current_examples = piece
                original(writer)
        return None

    with patched(ArrowWriter, "write", write), patched(ArrowWriter, "write_examples_on_file", flush):
        yield


def _schema_of(flush: Any, writer: Any, piece: list[Any]) -> pa.Schema | None:
    trial = copy.copy(writer)
    trial.stream, trial.current_examples = pa.MockOutputStream(), piece
    try:
        flush(trial)
    except Exception:  # all the rows together will tell
        return None
    return trial.schema


def _fits(schema: pa.Schema | None, first: pa.Schema) -> bool:
    """Returns whether the schemas are the same, but for columns that hold only None."""
    if schema is None or schema.names != first.names:
        return False
    return all(kind in (wanted, pa.null()) for kind, wanted in zip(schema.types, first.types))
