"""Plain `datasets` will not find its cached result, and maps again each time.

It hashes the function with everything that it captures. A value that cannot be pickled gives a random
hash, and one that changes when used gives a new hash after the first run.

Fix: name the fingerprint, and change that name whenever the function changes. memguard's own key does
not need this.
"""

from __future__ import annotations

from memguard.records.fixes import Advice, Fix
from memguard.rules._evidence import Evidence
from memguard.units import duration_text

_CHANCE_OF_A_RERUN = 0.5  # a guess; only a rerun loses the time
_COST = 0.1  # low, since this run loses nothing


def check(evidence: Evidence) -> Advice | None:
    call, profile = evidence.call, evidence.profile
    unstable = {
        name: why for name, why in profile.observed.unstable.items() if name not in profile.traits.state
    }
    named = call.arguments.get("new_fingerprint") or any(split.cache_file for split in call.splits)
    cached = call.arguments["load_from_cache_file"] is not False and not any(map(call.in_memory, call.splits))
    if not unstable or named or not cached or not evidence.is_slow(_CHANCE_OF_A_RERUN * evidence.seconds):
        return None
    name, why = next(iter(unstable.items()))
    label = f"{call.splits[0].fingerprint}-v1"
    files = {split.name: f"./cache/{label}-{n}.arrow" for n, split in enumerate(call.splits)}
    fix = Fix(
        "Change this name whenever the function or the data changes, or the old result comes back.",
        arguments={"cache_file_names": files} if call.is_dict else {"new_fingerprint": label},
        apart=True,
    )
    return Advice(
        f"{duration_text(evidence.seconds)} is spent again on a rerun: {name} {why}, so datasets misses its own cache.",
        "Name the result with new_fingerprint.",
        _COST,
        (fix,),
    )
