"""Plain `datasets` will miss its cached result, and map again each time.

It hashes all that the function captures, and something there cannot be pickled or changes when used. memguard's own
cache is not affected.

Fix: name the fingerprint, and change the name with the function.
"""

from __future__ import annotations

import ast
from typing import Any

from memguard.core.source.fixes import Advice, Fix
from memguard.core.units import duration_text
from memguard.mapping.rules._evidence import Evidence

_CHANCE_OF_A_RERUN = 0.5  # a guess; only a rerun loses the time
_DIGITS = 8  # of the function's key: enough not to collide, and few enough to read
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
    return Advice(
        f"{duration_text(evidence.seconds)} is spent again on a rerun: {name} {why}, so datasets misses its own cache.",
        "Name the result with new_fingerprint.",
        _COST,
        _named(evidence),
    )


def _named(evidence: Evidence) -> tuple[Fix, ...]:
    """Returns a fix that names the fingerprint.

    The name follows the data, so that another split gets its own. In a loop or a helper the function may vary too.
    """
    call, site = evidence.call, evidence.call.site
    owner = None if site is None or site.through or site.is_shared else getattr(site.node.func, "value", None)
    if site is None or not isinstance(owner, ast.Name | ast.Subscript | ast.Attribute):
        return ()
    data, label = site.source.code(owner), evidence.profile.traits.key[:_DIGITS]
    if call.is_dict:
        files = f'{{name: f"./cache/{{split._fingerprint}}-{label}.arrow" for name, split in {data}.items()}}'
        written = {"cache_file_names": files}
        arguments: dict[str, Any] = {
            "cache_file_names": {s.name: f"./cache/{label}.arrow" for s in call.splits}
        }
    else:
        written = {"new_fingerprint": f'datasets.fingerprint.Hasher.hash([{data}._fingerprint, "{label}"])'}
        arguments = {"new_fingerprint": label}
    why = f"Change {label!r} whenever the function changes, or the old result comes back."
    helpers = () if call.is_dict else ("import datasets",)
    return (Fix(why, arguments=arguments, written=written, helpers=helpers, apart=True),)
