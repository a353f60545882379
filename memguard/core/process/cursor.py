"""A cursor says where a child is in its work, in memory that its parent can still read after it dies."""

from __future__ import annotations

import mmap
from pathlib import Path

START, STOP = 0, 1  # the rows of the latest call of the function
INSIDE = 2  # 1 during that call
DONE = 3  # rows finished in this request
ALLOWED = 4  # milliseconds for that call, or 0 for no limit
HALT = 5  # set by the parent: hand back what is finished, and stop
PEAKS = slice(6, 8)  # set by the parent, for `memory.own_peak`; they outlast a request
_BYTES = 8 * PEAKS.stop


def open_cursor(path: Path | None = None) -> memoryview:
    if path is None:
        return memoryview(bytearray(_BYTES)).cast("q")
    if not path.exists():
        path.write_bytes(bytes(_BYTES))
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")


def clear(cursor: memoryview) -> None:
    for slot in range(PEAKS.start):
        cursor[slot] = 0
