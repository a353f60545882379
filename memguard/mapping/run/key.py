"""The identity under which a split's chunks may be reused. It covers all that could change them."""

from __future__ import annotations

import xxhash
from datasets import Features

from memguard.core.arrow import identity
from memguard.mapping.call.map_call import DEFAULT_BATCH_SIZE, MapCall, Split

# Known to leave each row's values alone, or covered below. Any other argument counts, a future one too.
_NOT_IN_THE_KEY = frozenset(
    "keep_in_memory load_from_cache_file cache_file_name cache_file_names writer_batch_size suffix_template "
    "desc fn_kwargs features batch_size num_proc".split()
)


def split_key(call: MapCall, split: Split, function_key: str, *, portable: bool) -> str:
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
