"""Write tables whose types may widen as they come, and end with one file of one schema."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Features, Value

from memguard.core.arrow import files, lazy_rows
from memguard.core.errors import MemGuardError
from memguard.loading import mixed, numbers
from memguard.loading.reading import Reading


def spool(tables: Iterable[pa.Table], reading: Reading, folder: Path) -> tuple[Path, Features]:
    written: list[Path] = []
    types: dict[str, Any] = {}
    rows = 0

    def counted(group: Iterable[pa.Table]) -> Iterator[pa.Table]:
        nonlocal rows
        for table in group:
            rows += len(table)
            yield table

    for schema, group in itertools.groupby(map(_plain, tables), lambda table: table.schema):
        for field in schema:
            types[field.name] = _widened(
                field.name, types.get(field.name, pa.null()), field.type, rows, reading
            )
        written.append(files.write(counted(group), schema, folder))
    if not types:
        raise MemGuardError("The source is empty: it has no rows and names no columns.")

    def stored() -> Iterator[pa.Table]:
        return (table for file in written for table in files.read_batches(file))

    features = _features(types, stored, reading)
    if len(written) == 1 and schema == features.arrow_schema:
        return written[0], features
    converted = (_converted(table, features, reading) for table in stored())
    return files.write(converted, features.arrow_schema, folder), features


def _plain(table: pa.Table) -> pa.Table:
    """datasets has no dictionary type."""
    columns = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in table.columns]
    return pa.table(columns, names=table.column_names)


def _widened(name: str, known: Any, kind: Any, row: int, reading: Reading) -> Any:
    if name in reading.types or name in reading.as_json or known == kind:
        return kind
    try:
        wider = pa.unify_schemas(
            [pa.schema({name: one}) for one in (known, kind)], promote_options="permissive"
        )[0].type
        if not (pa.types.is_binary(wider) and pa.string() in (known, kind)):
            return wider
    except pa.ArrowException:
        pass
    raise MemGuardError(
        f"Column {name!r} is {known} at first, but {kind} from about row {row:,}. Use one type, or types=."
    )


def _features(types: dict[str, Any], stored: Any, reading: Reading) -> Features:
    if unknown := reading.types.keys() - types.keys():
        raise MemGuardError(f"types names {unknown.pop()!r}, but the columns are {list(types)}.")
    if "field" in reading.unused:
        raise MemGuardError("field is given, but the source is not a JSON file.")
    if "media_folder" in reading.unused:
        raise MemGuardError(
            f"media_folder is given, but none of the columns {list(types)} was seen to name its files. In a CSV "
            "or JSON file, mark one with types=, as datasets.Audio() or datasets.Image()."
        )
    features = {}
    for name, kind in types.items():
        feature = reading.types.get(name) or reading.features.get(name)
        if feature is None and name in reading.untyped:
            kind = (
                numbers.number_type(name, (t[name] for t in stored() if name in t.column_names), reading)
                or kind
            )
        try:
            features[name] = lazy_rows.feature_of(kind) if feature is None else feature
        except ValueError as error:
            raise MemGuardError(f"Column {name!r} is {kind}, which datasets cannot hold.") from error
    audio = [feature for feature in features.values() if hasattr(feature, "sampling_rate")]
    if reading.sampling_rate is not None:
        if not audio:
            raise MemGuardError(f"sampling_rate is given, but none of the columns {list(types)} is audio.")
        for feature in audio:
            feature.sampling_rate = reading.sampling_rate
    return Features(features)


def _converted(table: pa.Table, features: Features, reading: Reading) -> pa.Table:
    columns, schema = [], features.arrow_schema
    for (name, feature), kind in zip(features.items(), schema.types):
        column = table[name] if name in table.column_names else pa.nulls(len(table), kind)
        try:
            columns.append(column if column.type == kind else _cast(column, feature, kind, name, reading))
        except (pa.ArrowException, TypeError, ValueError) as error:
            raise MemGuardError(
                f'Column {name!r} cannot be {feature}: {error}. "string" in types= keeps the text.'
            ) from error
    return pa.table(columns, schema=schema)


def _cast(column: Any, feature: Any, kind: Any, name: str, reading: Reading) -> Any:
    if name in reading.as_json:
        return mixed.stored_as_json(name, column, reading)
    if isinstance(feature, Value):
        return (
            numbers.parsed(column, kind, reading)
            if pa.types.is_string(column.type) and "string" not in str(kind)
            else column.cast(kind)
        )
    if name in reading.types or name in reading.features:
        return lazy_rows.cast_column(column, feature)
    return pa.array(column.to_pylist(), kind)  # a cast cannot add a struct's later fields in every version
