"""Find the rows that are unlike the others, since rare behaviour hides there."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from memguard.core.arrow.sizes import column_sizes

_MOST_COLUMNS = 16  # looked at; a wide table has more than a check could use
_MOST_SEARCHED = 2**21  # items of lists
_MOST_COUNTED = 2**20  # bytes of text in which the rarest value is sought


def hollow_rows(table: pa.Table) -> list[int]:
    """Returns, for each column, a row that is null, one that is empty, and one that is or holds NaN."""
    found = (row for column in table.columns[:_MOST_COLUMNS] for row in _hollow(column))
    return list(dict.fromkeys(row for row in found if row >= 0))


def _hollow(column: pa.ChunkedArray) -> Iterator[int]:
    kind = column.type
    if column.null_count:
        yield pc.index(column.is_null(), True).as_py()
    if pa.types.is_floating(kind):
        yield pc.index(pc.is_nan(column.cast(pa.float64())), True).as_py()
    elif kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        yield pc.index(pc.binary_length(column), 0).as_py()
    elif pa.types.is_list(kind) or pa.types.is_large_list(kind):
        yield pc.index(pc.list_value_length(column), 0).as_py()
        yield from _with_hollow_item(column)
    elif pa.types.is_struct(kind):
        yield from (row for field in column.flatten() for row in _hollow(field))


def _with_hollow_item(column: pa.ChunkedArray) -> Iterator[int]:
    """Yields a row whose list holds null or NaN. Only a few MB are searched, since that reads the values."""
    start, unread = 0, _MOST_SEARCHED
    for lists in column.iterchunks():
        items = lists.flatten()[:unread]
        if items.null_count or pa.types.is_floating(items.type):
            marks = pc.is_null(
                items, nan_is_null=pa.types.is_floating(items.type) and items.type != pa.float16()
            )
            if (at := pc.index(marks, True).as_py()) >= 0:
                yield start + int(
                    np.searchsorted(np.cumsum(pc.list_value_length(lists).fill_null(0)), at, side="right")
                )
                return
        start, unread = start + len(lists), unread - len(items)
        if unread <= 0:
            return


def unusual_rows(table: pa.Table, most: int) -> list[int]:
    """Returns the rows with each column's largest, smallest or rarest value."""
    found: list[int] = []
    for column in table.columns[-_MOST_COLUMNS:]:
        kind = column.type
        if column.null_count not in (0, len(column)):
            found.append(pc.index(column.is_null(), 2 * column.null_count < len(column)).as_py())
        elif kind == pa.string() and not column.null_count and column.nbytes < _MOST_COUNTED:
            counts = column.value_counts()
            found.append(
                pc.index(column, counts.field("values")[int(np.argmin(counts.field("counts")))]).as_py()
            )
        elif not column.null_count:
            is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
            values = column.to_numpy() if is_number else column_sizes(column, boxed=False)
            if values.min() != values.max():
                found += [int(values.argmax()), int(values.argmin())]
    return list(dict.fromkeys(found))[:most]
