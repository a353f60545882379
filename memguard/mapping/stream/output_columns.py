"""Settle the names and types of a mapped stream's columns, which no single write decides."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Audio, Dataset, Features, Value

from memguard.core.arrow import files, lazy_rows, stream_values
from memguard.core.errors import MemGuardError
from memguard.mapping.call.map_call import KEPT, RESULT
from memguard.mapping.run import schema

_FAMILIES = (
    (pa.types.is_integer,),
    (pa.types.is_string, pa.types.is_large_string),
    (pa.types.is_binary, pa.types.is_large_binary),
    (pa.types.is_decimal,),
    (pa.types.is_date,),
    (pa.types.is_time,),
    (pa.types.is_duration,),
)
_LISTS = pa.ListType | pa.LargeListType | pa.FixedSizeListType


def write_result(
    mapped: Dataset, source: Mapping[str, Any], folder: Path
) -> tuple[Path | None, int, Features]:
    """Writes a mapped segment as it is kept. A column has its type in `source` wherever that holds every value."""
    table, inferred = mapped.data.table, mapped.features
    names = {stored.removesuffix(RESULT): stored for stored in table.column_names if stored != KEPT}
    inferred = {
        stored: stream_values.with_media(kind, source.get(stored.removesuffix(RESULT)))
        for stored, kind in inferred.items()
    }
    features = Features(
        {
            name: source[name]
            if _holds(source.get(name), inferred[stored], table[stored])
            else inferred[stored]
            for name, stored in names.items()
        }
    )
    counts = []

    def kept() -> Iterator[pa.Table]:
        for batch in table.to_batches():
            rows = pa.Table.from_batches([batch.filter(batch[KEPT]) if KEPT in inferred else batch])
            counts.append(len(rows))
            yield rows.select(list(names.values())).rename_columns(list(names))

    file = files.write(files.recast(kept(), features), features.arrow_schema, folder)
    if not sum(counts):
        file.unlink()
    return file if sum(counts) else None, sum(counts), features


def _holds(wanted: Any, inferred: Any, column: pa.ChunkedArray) -> bool:
    if wanted is None or wanted == inferred:
        return wanted is not None
    kind = Features({"column": wanted}).arrow_schema.types[0]
    with suppress(ValueError, TypeError, pa.ArrowException):  # a number out of range, or an unknown label
        if all(_fits(chunk, kind) for chunk in column.chunks):
            for chunk in column.chunks:
                lazy_rows.cast_column(chunk, wanted)
            return True
    return False


def _fits(array: Any, kind: Any) -> bool:
    """Returns whether a cast that succeeds changes no value. It would turn "7" into 7, and round a float."""
    array = array.storage if isinstance(array, pa.ExtensionArray) else array
    if hasattr(kind, "shape") and not _has_shape(array, kind.shape):
        return False
    own, kind = array.type, getattr(kind, "storage_type", kind)
    if own == kind or pa.types.is_null(own):
        return True
    if isinstance(own, _LISTS) and isinstance(kind, _LISTS):
        return _fits(array.flatten(), kind.value_type)
    if pa.types.is_struct(own) and pa.types.is_struct(kind):
        fields = dict(zip((field.name for field in own), array.flatten()))
        return fields.keys() == {f.name for f in kind} and all(_fits(fields[f.name], f.type) for f in kind)
    if pa.types.is_floating(own) and pa.types.is_floating(kind):
        values = array.drop_null().to_numpy()
        with np.errstate(over="ignore"):
            return bool(np.array_equal(values, values.astype(kind.to_pandas_dtype()), equal_nan=True))
    if pa.types.is_timestamp(own) and pa.types.is_timestamp(kind):
        return bool(own.tz == kind.tz)
    return any(all(any(test(each) for test in family) for each in (own, kind)) for family in _FAMILIES)


def _has_shape(array: Any, shape: tuple[int | None, ...]) -> bool:
    for length in shape:
        if not isinstance(array.type, _LISTS):
            return pa.types.is_null(array.type)
        if length and set(array.value_lengths().drop_null().unique().to_pylist()) - {length}:
            return False
        array = array.flatten()
    return True


def joined(before: Features, now: Features, where: str) -> Features:
    """Returns types that hold the rows of both. `where` names the later ones."""
    found = {**before, **now}
    for name in before.keys() & now.keys():
        found[name] = common_type(kind := before[name], now[name])
        if found[name] is None:
            raise MemGuardError(
                f"Column {name!r} is {now[name]} in {where}, but {kind} before them. "
                "Return one type, or name it with features=."
            )
    return Features(found)


def with_all(table: pa.Table, features: Features) -> pa.Table:
    """Adds None for the columns that only other segments have."""
    return pa.table(
        {name: table[name] if name in table.column_names else pa.nulls(len(table)) for name in features}
    )


def common_type(one: Any, other: Any) -> Any:
    """Returns a type that holds both, or None if there is none."""
    if isinstance(one, Audio) and isinstance(other, Audio):
        return stream_values.common_media(one, other)
    if Value("binary") in (one, other) and Value("string") in (one, other):
        return None  # Arrow would make bytes of the text
    if schema.mixes_times(one, other):
        return None
    return schema.common_type(one, other) or schema.common_type(_bare(one), _bare(other))


def _bare(feature: Any) -> Any:
    """Drops labels and a fixed shape. Media and JSON keep their type, since that is what decodes them."""
    if lazy_rows.needs_decoding(feature):
        return feature
    kind = Features({"column": feature}).arrow_schema.types[0]
    kind = getattr(kind, "storage_type", kind)
    return lazy_rows.feature_of(pa.list_(kind.value_type) if isinstance(kind, _LISTS) else kind)
