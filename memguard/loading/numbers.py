"""Which columns of a delimited file are numbers. One value that would not survive keeps its column text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from memguard.core.errors import MemGuardError
from memguard.loading.reading import QUOTED_VALUE, Reading

# No leading zero or plus sign, which mark codes; and few enough digits to be kept exactly.
_WHOLE = r"^(0|-?[1-9][0-9]{0,17})$"
_DECIMAL = r"^-?(0|[1-9][0-9]{0,14})(%s[0-9]{1,20}([eE][-+]?[0-9]{1,2})?|[eE][-+][0-9]{1,2})?$"
_GROUPED = r"^-?([1-9][0-9]{0,2}[.,][0-9]{3}|0|[1-9][0-9]*)$"
_ENOUGH_VALUES = 100  # with no number among them, the column is text and the rest is not read


def _given(column: Any) -> Any:
    trimmed = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(trimmed, ""), pa.scalar(None, pa.string()), trimmed)


def number_type(name: str, columns: Iterable[Any], reading: Reading) -> Any:
    """None for a column that stays text."""
    patterns = {"whole": _WHOLE, "point": _DECIMAL % r"\.", "comma": _DECIMAL % ",", "grouped": _GROUPED}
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
    if not total or counts["whole"] == total:
        return pa.int64() if total else None
    if reading.decimal_comma and counts["grouped"] == total:
        raise MemGuardError(
            f"In column {name!r}, the mark before the last three digits may be a decimal point or group thousands. "
            f'Use types={{"{name}": "float64"}} for decimals, or "string" to keep the text.'
        )
    if counts["point"] == total:
        return pa.float64()
    if reading.decimal_comma and counts["comma"] == total:
        reading.note(
            f'in column {name!r}, {odd!r} was read as a decimal. To keep the text, use types={{"{name}": "string"}}.'
        )
        return pa.float64()
    if 2 * max(counts.values()) >= total:
        reading.note(f"column {name!r} is mostly numbers, but stays text because of {odd!r:.{QUOTED_VALUE}}.")
    return None


def parsed(column: Any, kind: Any, reading: Reading) -> Any:
    values = _given(column)
    if reading.decimal_comma and pa.types.is_floating(kind):
        values = pc.replace_substring(values, ",", ".")
    return values.cast(kind)
