"""Write tables whose types may widen as they come, and end with one file of one schema."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Features, Value

from memguard.core.arrow import files, lazy_rows
from memguard.core.errors import MemGuardError
from memguard.loading.columns import stored_as_json
from memguard.loading.reading import QUOTED_VALUE, Reading

# Dates and booleans stay text, and a row of totals or units is a row like any other.
# No leading zero or plus sign, which mark codes; and few enough digits to be kept exactly.
_WHOLE = r"^(0|-?[1-9][0-9]{0,17})$"
_DECIMAL = r"^-?(0|[1-9][0-9]{0,14})(%s[0-9]{1,20}([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?$"
_INFINITE = r"^-?(inf|Inf|Infinity)$"  # as pandas, R and databases write it
_GROUPED = r"^-?([1-9][0-9]{0,2}[.,][0-9]{3}|0|[1-9][0-9]*)$"
# This is how R, Excel, pandas and databases write a missing number.
_GAPS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
_ENOUGH_VALUES = 100  # with no number among them, the column is text and the rest is not read


def write_tables(tables: Iterable[pa.Table], reading: Reading, folder: Path) -> tuple[Path, Features]:
    """Write a file for each run of tables with one schema, then convert them all if there is need."""
    written: list[Path] = []
    types: dict[str, Any] = {}
    rows = 0

    def counted(group: Iterable[pa.Table]) -> Iterator[pa.Table]:
        nonlocal rows
        for table in group:
            rows += len(table)
            yield table

    for schema, group in itertools.groupby(map(_without_dictionaries, tables), lambda table: table.schema):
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


def _without_dictionaries(table: pa.Table) -> pa.Table:
    """Decode Arrow's dictionary columns, for which datasets has no type."""
    columns = [c.cast(c.type.value_type) if pa.types.is_dictionary(c.type) else c for c in table.columns]
    return pa.table(columns, names=table.column_names)


def _widened(name: str, known: Any, kind: Any, row: int, reading: Reading) -> Any:
    if name in reading.types or name in reading.json_columns or known == kind:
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


def _features(types: dict[str, Any], stored: Callable[[], Iterator[pa.Table]], reading: Reading) -> Features:
    if unknown := reading.types.keys() - types.keys():
        raise MemGuardError(f"types names {unknown.pop()!r}, but the columns are {list(types)}.")
    if "field" in reading.unused_options:
        raise MemGuardError("field is given, but the source is not a JSON file.")
    if "media_folder" in reading.unused_options:
        raise MemGuardError(
            f"media_folder is given, but none of the columns {list(types)} was seen to name its files. In a CSV "
            "or JSON file, mark one with types=, as datasets.Audio() or datasets.Image()."
        )
    features = {}
    for name, kind in types.items():
        feature = reading.types.get(name) or reading.features.get(name)
        if feature is None and name in reading.maybe_numbers:
            columns = (table[name] for table in stored() if name in table.column_names)
            kind = _number_type(name, columns, reading) or kind
        try:
            features[name] = lazy_rows.feature_of(kind) if feature is None else feature
        except ValueError as error:
            raise MemGuardError(f"Column {name!r} is {kind}, which datasets cannot hold.") from error
    audio = [feature for feature in features.values() if hasattr(feature, "sampling_rate")]
    if reading.options.sampling_rate is not None:
        if not audio:
            raise MemGuardError(f"sampling_rate is given, but none of the columns {list(types)} is audio.")
        for feature in audio:
            feature.sampling_rate = reading.options.sampling_rate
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
    if name in reading.json_columns:
        return stored_as_json(name, column, reading)
    if isinstance(feature, Value):
        if pa.types.is_string(column.type) and "string" not in str(kind):
            return _parsed(name, column, kind, reading)
        return column.cast(kind)
    if name in reading.types or name in reading.features:
        return lazy_rows.cast_column(column, feature)
    return pa.array(column.to_pylist(), kind)  # a cast cannot add a struct's later fields in every version


def _given(column: Any, gaps: Sequence[str] = _GAPS) -> Any:
    """Trim the cells, and put None for each of `gaps`, in either case."""
    trimmed = pc.utf8_trim_whitespace(column)
    is_gap = pc.is_in(pc.ascii_lower(trimmed), pa.array(gaps))
    return pc.if_else(is_gap, pa.scalar(None, pa.string()), trimmed)


def _number_type(name: str, columns: Iterable[Any], reading: Reading) -> Any:
    """Choose a type for a column of a delimited file. One value that would not survive keeps it text: None."""
    point, comma = (f"{_DECIMAL % mark}|{_INFINITE}" for mark in (r"\.", ","))
    patterns = {"whole": _WHOLE, "point": point, "comma": comma, "grouped": _GROUPED, "infinite": _INFINITE}
    counts, total, odd = dict.fromkeys(patterns, 0), 0, None
    for column in columns:
        values = _given(column).drop_null()
        total += len(values)
        matches = {kind: pc.match_substring_regex(values, pattern) for kind, pattern in patterns.items()}
        for kind, mask in matches.items():
            counts[kind] += pc.sum(mask, min_count=0).as_py()
        others = values.filter(pc.invert(matches["point"]))
        odd = others[0].as_py() if odd is None and len(others) else odd
        if total > _ENOUGH_VALUES and not any(counts.values()):
            return None
    if counts["infinite"] == total:  # there is no value, or only a word
        return None
    if counts["whole"] == total:
        return pa.int64()
    if reading.decimal_comma and counts["grouped"] == total:
        raise MemGuardError(
            f"In column {name!r}, the mark before the last three digits may be a decimal point or group thousands. "
            f'Use types={{"{name}": "float64"}} for decimals, or "string" to keep the text.'
        )
    if counts["point"] == total:
        if counts["whole"] and counts["grouped"] == total:  # as in 980 beside 1.250
            reading.note(
                f"in column {name!r}, a point before three digits was read as a decimal point. "
                f'Use types={{"{name}": "float64"}} to confirm that, or "string" if it groups thousands.'
            )
        return pa.float64()
    if reading.decimal_comma and counts["comma"] == total:
        reading.note(
            f'in column {name!r}, {odd!r} was read as a decimal. To keep the text, use types={{"{name}": "string"}}.'
        )
        return pa.float64()
    if 2 * max(counts.values()) >= total:
        reading.note(f"column {name!r} is mostly numbers, but stays text because of {odd!r:.{QUOTED_VALUE}}.")
    return None


def _parsed(name: str, column: Any, kind: Any, reading: Reading) -> Any:
    gaps = list(_GAPS) if pa.types.is_integer(kind) or pa.types.is_floating(kind) else [""]
    if name in reading.types and pa.types.is_floating(kind):
        gaps.remove("nan")  # the caller asked for floats, and this is one
    values = _given(column, gaps)
    if reading.decimal_comma and pa.types.is_floating(kind):
        values = pc.replace_substring(values, ",", ".")
    return values.cast(kind)
