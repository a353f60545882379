"""Write a finished split where it is to stay: in the cache of `datasets`, in the store, or in an `output`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import pyarrow as pa
from datasets import Dataset

from memguard.core.arrow import files, internals
from memguard.core.errors import disk_full_error
from memguard.core.machine.disk import read_disk
from memguard.core.process.failure import Cause, Failure
from memguard.core.process.serve import Setup
from memguard.core.process.workers import request
from memguard.core.store.chunk import Chunk
from memguard.core.store.layout import Result
from memguard.core.store.store import Attempt
from memguard.mapping.run.assemble import chunk_files
from memguard.mapping.run.done_rows import DoneRows
from memguard.mapping.run.result_cache import Helper

ROWS_FILE = "rows.arrow"


def has_room(done_rows: DoneRows, folder: Path) -> bool:
    """On the disk of the chunks themselves, each can go as it is copied."""
    if not os.access(folder, os.W_OK):
        return False
    is_same_disk = folder.stat().st_dev == done_rows.attempt.folder.stat().st_dev
    return is_same_disk or read_disk(folder).free > sum(chunk.size for chunk in done_rows.chunks)


def join(done_rows: DoneRows, chunks: Sequence[Chunk], schema: pa.Schema, target: Path) -> None:
    """The chunks stay until the whole is there, unless the disk cannot hold both."""
    is_tight = read_disk(target.parent).free < 1.1 * sum(chunk.size for chunk in chunks)
    own = [file for file in chunk_files(chunks) if file.parent == done_rows.attempt.folder]
    files.join(
        chunk_files(chunks), schema, target, consumed=own if is_tight and done_rows.attempt.is_private else ()
    )


def standing_alone(result: Dataset, written: list[Path], attempt: Attempt, helper: Helper) -> Result:
    """For an output, with the files that hold its rows in order, and its audio and images as `save_to_disk` has them."""
    if written and not internals.is_reordered(result) and not files.names_media(result):
        return result, written
    # Outside the kernel, like all work that takes memory.
    saver = files.Saver(internals.unformatted(result))
    with closing(helper(saver, Setup(1, sealed=False))) as workers:
        value = workers.call(request(files.Saver.save, attempt.scratch)).value
    if isinstance(value, Failure):
        raise disk_full_error() if value.cause is Cause.DISK_FULL else value.exception("saving the result")
    return result, [value.replace(attempt.folder / ROWS_FILE)]
