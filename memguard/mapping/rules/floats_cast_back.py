"""Floats that replace a column of integers are stored as integers again.

`map` tries the old type first, and whole floats fit it. A loss that needs floats fails later.

Fix: `try_original_type=False` in a batched map, or else `features`.
"""

from __future__ import annotations

import ast
from dataclasses import replace
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Features, Value

from memguard.core.source.fixes import Advice, Difference, Fix
from memguard.mapping.rules._evidence import WRONG_RESULT, Evidence


def check(evidence: Evidence) -> Advice | None:
    call, observed = evidence.call, evidence.profile.observed
    if call.kind != "map" or call.arguments["features"] is not None or observed.stored is None:
        return None
    stored = observed.stored.features
    floats = dict.fromkeys(name for returned in observed.returned for name in returned.floats)
    if not (cast := {name: kind for name in floats if name in stored and (kind := _as_floats(stored[name]))}):
        return None
    names, difference = ", ".join(map(repr, cast)), Difference(types=True)
    why = f"{names} is stored as floats."
    features = Features({**stored, **cast})
    written = {"features": _code_for(features)}
    fixes = [Fix(why, difference, {"features": features}, written, helpers=("import datasets",))]
    if call.batched and "try_original_type" in call.arguments:
        fixes.insert(0, Fix(why, difference, {"try_original_type": False}))
    return Advice(
        f"The function returned floats in {names}, and they were stored as integers, the column's old type. "
        "try_original_type=False prevents that only in a batched map.",
        "Return the floats under a new name, or give features.",
        WRONG_RESULT,
        tuple(fixes),
    )


def _as_floats(feature: Any) -> Any:
    """Returns the feature with floats for its integers, or None if it holds none."""
    if isinstance(feature, Value | ClassLabel):
        return Value("float64") if pa.types.is_integer(feature.pa_type) else None
    inner = _as_floats(feature.feature) if hasattr(feature, "feature") else None
    return inner and replace(feature, feature=inner)


def _code_for(features: Features) -> str:
    tree = ast.parse(f"Features({dict(features)!r})", mode="eval")
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = f"datasets.{node.id}"
    return ast.unparse(tree)
