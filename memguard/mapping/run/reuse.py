"""Decide when stored work may stand for rows: by the key of its call, and then by how each chunk was made."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash
from datasets import Features, is_caching_enabled

from memguard.core.arrow import identity
from memguard.core.store.chunk import Chunk
from memguard.mapping.call.compare import Dependence
from memguard.mapping.call.map_call import DEFAULT_BATCH_SIZE, MapCall, Split
from memguard.mapping.function import reads
from memguard.mapping.plan.schedule import Schedule

# Known to leave each row's values alone, or covered below. Any other argument counts, a future one too.
# So a call with another small writer_batch_size may get the types that an earlier first write gave.
_NOT_IN_THE_KEY = frozenset(
    "keep_in_memory load_from_cache_file cache_file_name cache_file_names writer_batch_size suffix_template "
    "desc fn_kwargs features batch_size num_proc".split()
)


def is_wanted(call: MapCall) -> bool:
    asked = call.arguments["load_from_cache_file"]
    return is_caching_enabled() if asked is None else bool(asked)


def outlives_its_run(call: MapCall, split: Split) -> bool:
    """Returns whether a finished run may be reused. Files and services change, so that is only where `map` would."""
    return is_caching_enabled() and not call.in_memory(split) and not split.cache_file


def why_not(chunk: Chunk, call: MapCall, split: Split, schedule: Schedule) -> str | None:
    if chunk.skipped:
        return "it left rows out, and those are tried again"
    if chunk.borrowed:
        return "it lacks the columns that it left in the input's files"
    if not call.batched or is_as_written(chunk, split):
        return None
    if chunk.stop > split.shard_of(chunk.start).stop:
        return "its batches cross from one shard to the next"
    smaller_now = schedule.dependence is Dependence.PADDING and not schedule.keeps_batches(
        schedule.batch_size
    )
    if schedule.regroups_freely or (smaller_now and chunk.batch_size <= split.batch_size):
        return None
    return "its batches were not the call's"


def is_as_written(chunk: Chunk, split: Split) -> bool:
    first, last = split.batch_at(chunk.start), split.batch_at(chunk.stop - 1)
    same_shard = chunk.stop <= split.shard_of(chunk.start).stop
    return (
        (first.start, last.stop) == (chunk.start, chunk.stop)
        and chunk.batch_size == split.batch_size
        and same_shard
    )


def has_good_rows(chunk: Chunk, call: MapCall, split: Split) -> bool:
    """Returns whether the rows that it did not leave out can be told apart, and so be kept."""
    if not chunk.skipped or call.batched or chunk.borrowed:
        return False
    if call.kind == "filter":  # it holds places in the stored table, and two rows may share one
        return len(np.unique(split.places(chunk.start, chunk.stop))) == chunk.stop - chunk.start
    return chunk.returned_none or (chunk.has_a_row_for_each and chunk.rows > 0)


def what_changed(chunks: Sequence[Chunk]) -> str | None:
    """Says why these rows cannot be skipped, if what they wrote has gone, or what they read has changed."""
    written = [pair for chunk in chunks for pair in chunk.wrote.items()]
    if any(size_of(path) < size for path, size in written):
        return (
            "Files that the function wrote for stored rows have gone or shrunk, so those rows are done again."
        )
    if name := reads.first_changed((chunk.read for chunk in chunks), (path for path, _ in written)):
        return f"{name} has changed since the function read it for stored rows, so those rows are done again."
    return None


def reads_and_writes(chunks: Sequence[Chunk]) -> dict[str, Any]:
    """Returns the fields `read` and `wrote` for a chunk that takes the place of these."""
    return {
        "read": {name: stamp for chunk in chunks for name, stamp in chunk.read.items()},
        "wrote": {path: size for chunk in chunks for path, size in chunk.wrote.items()},
    }


def size_of(path: str) -> int:
    """Returns a file's size, 0 for a folder, and -1 where there is nothing."""
    try:
        return 0 if os.path.isdir(path) else os.path.getsize(path)
    except OSError:
        return -1


def split_key(call: MapCall, split: Split, function_key: str, *, portable: bool) -> str:
    """Returns the identity under which a split's chunks may be reused. It covers all that could change them."""
    features: Features | None = call.arguments.get("features")
    arguments = {name: value or None for name, value in call.arguments.items() if name not in _NOT_IN_THE_KEY}
    arguments.update({name: call.columns(name) for name in ("input_columns", "remove_columns")})
    arguments["remove_columns"] = sorted(arguments["remove_columns"] or ())
    covered = (
        call.kind,
        function_key,
        identity.rows_of(split.dataset, portable),
        split.dataset.format["type"],
        split.dataset.features.to_dict(),
        split.name if call.arguments.get("with_split") else None,
        features and features.to_dict(),
        sorted((name, value) for name, value in arguments.items() if value is not None),
        call.batched and ("auto" if call.auto_batch else split.batch_size),
        (call.batched or call.arguments["with_rank"]) and split.shards,
        # The first write sets the types, and a larger one is how people mend those.
        not (call.batched or features) and max(min(split.batch_size, split.rows), DEFAULT_BATCH_SIZE),
    )
    return xxhash.xxh3_128_hexdigest(repr(covered).encode())
