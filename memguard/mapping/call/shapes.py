"""Stop where `Dataset.map` would silently lose what a function returns for only some rows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from datasets import Features

from memguard.core.arrow import lazy_rows
from memguard.core.errors import MemGuardError
from memguard.mapping.call.map_call import MapCall, Split


class Shapes:
    """Holds each result of one run of rows against the first."""

    def __init__(self, call: MapCall, split: Split) -> None:
        self._split, self._batched = split, call.batched
        self._removed = frozenset(call.columns("remove_columns") or ())
        self._old = frozenset(split.dataset.column_names)
        self._first_row: int | None = None
        self._columns: frozenset[str] | None = None
        self.returns_none = False
        # Of the removed columns:
        self.partial: set[str] = set()  # only some rows returned these, so they must not be stored
        self._opening: dict[str, int] = {}  # a row that opens a write, and returned it
        self._lacking: dict[str, int] = {}  # a row that did not

    def check(self, inputs: Any, result: Any, row: int, features: Features | None) -> Any:
        """Returns what to write in place of `result`."""
        if self._first_row is None:
            self._first_row, self.returns_none = row, result is None
        elif self.returns_none != (result is None):
            places = self._places(row)
            raise mixed_none_error(*(places if self.returns_none else places[::-1]))
        if self._batched or not isinstance(result, Mapping):
            return result
        # A removed column is kept by a fresh dict that holds it, and not by the lazy row.
        returned = frozenset(result) - self._removed if lazy_rows.is_lazy(result) else frozenset(result)
        columns = returned | ((frozenset(inputs) if lazy_rows.is_lazy(inputs) else self._old) - self._removed)
        if self._columns is None:
            self._columns = (
                columns if features is None else (columns - self._removed) | (self._removed & set(features))
            )
        if self._removed:
            self._check_removed(columns, row)
        if not (odd := columns ^ self._columns):
            return result
        if not odd <= self._removed:
            raise mixed_columns_error(odd - self._removed, *self._places(row))
        # A write takes its columns from its first row. It drops any other, and fails on one that is missing.
        is_settled = features is not None or self._first_row == self._split.shard_of(row).start
        fatal = odd if row == self._split.batch_at(row).start else odd - columns
        if fatal and is_settled:
            raise mixed_columns_error(fatal, *(self._split.describe(at, at + 1) for at in (0, row)))
        self.partial |= odd - columns
        given = {name: result[name] for name in result if name in self._columns and name in returned}
        return given | {name: result.get(name) for name in self._columns - columns}

    def _check_removed(self, columns: frozenset[str], row: int) -> None:
        """Raises for two rows that cannot both agree with the very first, whichever way that went."""
        self._lacking.update(dict.fromkeys(self._removed - columns, row))
        if (returned := self._removed & columns) and row == self._split.batch_at(row).start:
            self._opening.update(dict.fromkeys(returned, row))
        for name in self._opening.keys() & self._lacking.keys():
            rows = sorted((self._opening[name], self._lacking[name]))
            raise mixed_columns_error([name], *(self._split.describe(at, at + 1) for at in rows))

    def _places(self, row: int) -> tuple[str, str]:
        assert self._first_row is not None
        return self._split.describe(self._first_row, self._first_row + 1), self._split.describe(row, row + 1)


def mixed_none_error(without: str, with_values: str) -> MemGuardError:
    return MemGuardError(
        f"The function returned None for {without} but values for {with_values}. Dataset.map would silently "
        "lose rows or results. Return a dict for every row, and drop rows with filter."
    )


def mixed_columns_error(names: Iterable[str], first: str, second: str) -> MemGuardError:
    return MemGuardError(
        f"The function returned {', '.join(map(repr, sorted(names)))} for only one of {first} and {second}. "
        "Dataset.map would fail or silently lose those values. Return the same columns for every row, with "
        "None where there is no value."
    )
