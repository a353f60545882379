"""Choose each column's type as one serial write would, although chunks are written apart.

A serial `map` takes each type from its first write. The rows of that write may be in several chunks here, so their types
are joined as one write would infer them. No type comes from a probe.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features, Value

from memguard.core.errors import MemGuardError
from memguard.core.store.chunk import Chunk, table_of
from memguard.mapping.call.map_call import MapCall, Split
from memguard.mapping.call.shapes import mixed_columns_error


class _Conflict(Exception):
    """No type holds the values of both."""


def head_features(call: MapCall, split: Split, chunks: Sequence[Chunk]) -> Features | None:
    """Returns the types of a serial map's first write, once `chunks`, in order, cover its rows."""
    covered, end, head = 0, split.shards[-1].stop, []
    for chunk in chunks:
        past_dropped_rows = (
            split.shard_of(covered).stop == covered and split.shard_of(chunk.start).start == chunk.start
        )
        if covered >= end or not (chunk.start == covered or past_dropped_rows):
            break
        covered = chunk.stop
        if chunk.rows and chunk.features is not None:
            end = min(end, split.batch_at(chunk.start).stop)
            head.append(chunk)
    return promote(call, split, head) if head and covered >= end else None


def promote(call: MapCall, split: Split, chunks: Sequence[Chunk], *, across_shards: bool = False) -> Features:
    """Returns the types that one write of all these chunks would infer."""
    first = chunks[0]
    assert first.features is not None
    removed = set(call.columns("remove_columns") or ())
    for chunk in chunks:
        # A column that was to be removed follows the first row, as it does in one write.
        if names := (set(chunk.features or ()) ^ set(first.features)) - (removed - set(first.features)):
            raise mixed_columns_error(names, *(split.describe(p.start, p.stop) for p in (first, chunk)))
    # Across shards, datasets merges structs instead.
    use_json = call.arguments.get("on_mixed_types") == "use_json" and not across_shards
    promoted = {}
    for name in first.features:
        kinds = [chunk.features[name] for chunk in chunks if chunk.features is not None]
        kinds = _without_gaps(name, chunks, kinds)
        # A write tries a column's old type first, and gives it up if any value does not fit.
        fresh = [kind for kind in kinds if kind != split.features.get(name)] or kinds
        try:
            if call.stream is not None and any(
                mixes_times(*pair) for pair in itertools.combinations(fresh, 2)
            ):
                raise _Conflict
            promoted[name] = functools.reduce(lambda a, b: _join(a, b, use_json), fresh)
        except _Conflict:
            other = next(chunk for chunk, kind in zip(chunks, kinds) if kind != kinds[0])
            raise conflict_error(split, name, first, other) from None
    return Features(promoted)


def _without_gaps(name: str, chunks: Sequence[Chunk], kinds: list[Any]) -> list[Any]:
    """Counts a column of NaN as null beside text, as a write does. That is how pandas marks missing text."""
    if Value("string") not in kinds:
        return kinds
    return [Value("null") if is_all_nan(chunk, name) else kind for chunk, kind in zip(chunks, kinds)]


def is_all_nan(chunk: Chunk, name: str) -> bool:
    if chunk.file is None or (chunk.features or {}).get(name) != Value("float64"):
        return False
    column = table_of(chunk)[name]
    return pa.types.is_floating(column.type) and bool(pc.all(pc.is_null(column, nan_is_null=True)).as_py())


def conflict_error(split: Split, name: str, first: Chunk, other: Chunk) -> MemGuardError:
    one, two = (
        f"{(chunk.features or {})[name]} in {split.describe(chunk.start, chunk.stop)}"
        for chunk in (first, other)
    )
    return MemGuardError(f"Column {name!r} is {one} but {two}. Return one type, or name it with features=.")


def same(one: Features, other: Features) -> bool:
    return bool(one == other and one.arrow_schema.equals(other.arrow_schema))


def common_type(one: Any, other: Any) -> Any:
    """Returns a type that holds both, or None if there is none."""
    try:
        return _join(one, other, use_json=False)
    except _Conflict:
        return None


def mixes_times(one: Any, other: Any) -> bool:
    """Returns whether Arrow would make a date of a time, or drop a time's zone."""
    if hasattr(one, "feature") and hasattr(other, "feature"):
        return mixes_times(one.feature, other.feature)
    if isinstance(one, dict) and isinstance(other, dict):
        return any(mixes_times(one[key], other[key]) for key in one.keys() & other.keys())
    kinds = [each.pa_type for each in (one, other) if isinstance(each, Value)]
    moments = [kind for kind in kinds if pa.types.is_date(kind) or pa.types.is_timestamp(kind)]
    return len({(pa.types.is_date(kind), getattr(kind, "tz", None) is None) for kind in moments}) > 1


def lossy_columns(narrow: Features, wide: Features) -> list[str]:
    """Returns the columns that a plain cast may not turn into what the function returned."""
    return [name for name in wide if name not in narrow or not _widens(narrow[name], wide[name])]


def _widens(narrow: Any, wide: Any) -> bool:
    try:
        return bool(_join(narrow, wide, use_json=False, strict=True) == wide)
    except _Conflict:
        return False


def _join(one: Any, other: Any, use_json: bool, strict: bool = False) -> Any:
    if one == other or other == Value("null"):
        return one
    if one == Value("null"):
        return other
    if _is_number(one) and _is_number(other):
        return Value(np.promote_types(one.dtype, other.dtype).name)
    if isinstance(one, Value) and isinstance(other, Value) and (both := _inferred(one, other, strict)):
        return both
    if hasattr(one, "feature") and type(one) is type(other) and _length(one) == _length(other):
        return replace(one, feature=_join(one.feature, other.feature, use_json, strict))
    if isinstance(one, list) and isinstance(other, list):  # how datasets 3 writes a list of structs
        return [_join(one[0], other[0], use_json, strict)]
    if (
        isinstance(one, dict)
        and isinstance(other, dict)
        and (one.keys() == other.keys() or not (use_json or strict))
    ):
        null = Value("null")
        return {
            key: _join(one.get(key, null), other.get(key, null), use_json, strict) for key in {**one, **other}
        }
    for empty, full in ((one, other), (other, one)):
        if getattr(empty, "feature", None) == Value("null") and (
            isinstance(full, list) or hasattr(full, "feature")
        ):
            return full
    if use_json:
        return datasets.Json()
    raise _Conflict


def _inferred(one: Value, other: Value, lossless: bool) -> Any:
    """Returns what Arrow makes of a value of each type, one after the other, or None if it refuses them."""
    kinds = (one.pa_type, other.pa_type)
    if lossless and not (all(map(pa.types.is_decimal, kinds)) or kinds == (pa.string(), pa.binary())):
        return None
    try:
        kind = pa.array([_widest_value(kind) for kind in kinds]).type
    except (pa.ArrowException, TypeError):
        return None
    return Features.from_arrow_schema(pa.schema({"value": kind}))["value"]


def _widest_value(kind: pa.DataType) -> object:
    if pa.types.is_decimal(kind):
        return Decimal((0, (9,) * kind.precision, -kind.scale))
    is_text = kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    return False if pa.types.is_boolean(kind) else pa.scalar("0" if is_text else 0, kind).as_py()


def _length(feature: Any) -> int:
    return int(getattr(feature, "length", -1))


def _is_number(feature: Any) -> bool:
    return isinstance(feature, Value) and (
        pa.types.is_integer(feature.pa_type) or pa.types.is_floating(feature.pa_type)
    )
