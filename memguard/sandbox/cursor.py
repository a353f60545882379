"""Where a child is in its work, in memory that its parent can still read after it dies."""

from __future__ import annotations

import mmap
from pathlib import Path

START, STOP, INSIDE, DONE = range(4)
_BYTES = 4 * 8


def open_cursor(path: Path | None = None) -> memoryview:
    """START and STOP are the rows of the latest call of the function, INSIDE is 1 during it."""
    if path is None:
        return memoryview(bytearray(_BYTES)).cast("q")
    if not path.exists():
        path.write_bytes(bytes(_BYTES))
    with path.open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), _BYTES)).cast("q")


def clear(cursor: memoryview) -> None:
    for slot in (START, STOP, INSIDE, DONE):
        cursor[slot] = 0
