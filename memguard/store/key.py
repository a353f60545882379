"""The identity under which a split's parts may be reused."""

from __future__ import annotations

import xxhash
from datasets import Features

from memguard.call import MapCall, Split

# These change what is written. The others only tune, or are settled part by part.
_KEY_ARGUMENTS = (
    "with_indices",
    "with_rank",
    "with_split",
    "input_columns",
    "batched",
    "remove_columns",
    "disable_nullable",
    "try_original_type",
    "on_mixed_types",
)


def job_key(call: MapCall, split: Split, function_key: str) -> str:
    features: Features | None = call.arguments.get("features")
    identity = (
        call.kind,
        function_key,
        split.fingerprint,
        split.dataset.format["type"],
        split.dataset.features.to_dict(),
        split.name if call.arguments.get("with_split") else None,
        features and features.to_dict(),
        [call.arguments.get(name) or None for name in _KEY_ARGUMENTS],
    )
    return xxhash.xxh3_128_hexdigest(repr(identity).encode())
