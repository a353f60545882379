"""Show a function a segment's rows as their stream would, and make of its answer what the stream would.

A stream's `map` differs from a Dataset's: it hands over plain dicts, and never casts a result to its column's old type.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import xxhash
from datasets import Features

from memguard.core.arrow import lazy_rows, streams
from memguard.core.arrow.stream_values import Storable, python_alters
from memguard.core.arrow.streams import PICKLED
from memguard.core.errors import MemGuardError
from memguard.mapping.call.map_call import KEPT, StreamTerms, result_column


class StreamCall:
    """This makes one call, from a lazy row or batch of the segment to all the columns of the result."""

    def __init__(
        self, terms: StreamTerms, stored: Features, inputs: Any, storable: Storable, *, batched: bool
    ) -> None:
        self._store = storable.of_each if batched else storable.of
        self._terms, self._stored, self._inputs, self._batched = terms, stored, inputs, batched
        self._given = self._values()
        self._before = dict(self._given)
        self._signatures = {
            name: _signature(self._given[name])
            for name, feature in stored.items()
            if name not in terms.removed and (lazy_rows.needs_decoding(feature) or python_alters(feature))
        }

    def _values(self) -> dict[str, Any]:
        if PICKLED not in self._stored:
            return {name: self._inputs.format(name) for name in self._stored}
        if not self._batched:
            return dict(pickle.loads(self._inputs.format(PICKLED)))
        rows = list(map(pickle.loads, self._inputs.format(PICKLED)))
        batch = {
            name: [row.get(name) for row in rows] for name in {name: None for row in rows for name in row}
        }
        return batch if self._terms.format is None else streams.stacked(batch, self._terms.format)

    @property
    def arguments(self) -> list[Any]:
        names = self._terms.input_columns
        return [self._given] if names is None else [self._given[name] for name in names]

    def result(self, answer: Any) -> dict[str, Any]:
        terms = self._terms
        values = self._before if terms.is_filter else self._merged(answer)
        if terms.is_filter:
            values = self._with_answers(values, answer)
        if terms.features is not None:
            values = self._encoded(values, terms.features)
        else:
            absent = [None] * len(next(iter(values.values()), ())) if self._batched else None
            sparse = (
                name for name in terms.seen_columns if name not in self._before and name not in terms.removed
            )
            values = {**values, **{name: absent for name in sparse if name not in values}}
            values = {name: self._storable(name, value) for name, value in values.items()}
        return {result_column(name, self._stored): value for name, value in values.items()}

    def _merged(self, answer: Any) -> dict[str, Any]:
        if not isinstance(answer, Mapping):
            raise MemGuardError(
                f"The function returned {type(answer).__name__}. A stream's map needs a dict."
            )
        removed = self._terms.removed
        if answer is self._given:
            answer = {name: value for name, value in answer.items() if name not in removed}
        merged = {**{name: value for name, value in self._before.items() if name not in removed}, **answer}
        if self._batched:
            _check_lengths(merged)
        return merged

    def _storable(self, name: str, value: Any) -> Any:
        before = self._signatures.get(name)
        if before is not None and (self._terms.is_filter or _signature(value) == before):
            column = self._inputs.pa_table[name]
            stored = list(column) if python_alters(self._stored[name]) else column.to_pylist()
            if not self._batched:
                return None if value is None else stored[0]
            return [None if now is None else each for now, each in zip(value, stored)]
        kinds = self._terms.features or self._terms.declared or {}
        return self._store(value, kinds.get(name), name)

    def _encoded(self, values: dict[str, Any], features: Features) -> dict[str, Any]:
        if unnamed := [name for name in values if name not in features]:
            raise MemGuardError(f"The result has the column {unnamed[0]!r}, which features= does not name.")
        missing = [None] * len(next(iter(values.values()), ())) if self._batched else None
        filled = {
            name: self._storable(name, values[name]) if name in values else missing for name in features
        }
        # The writer casts numbers and arrays itself, far faster.
        odd = Features({name: kind for name, kind in features.items() if not _is_plain(kind)})
        encode = odd.encode_batch if self._batched else odd.encode_example
        return {**filled, **encode({name: filled[name] for name in odd})}

    def _with_answers(self, values: dict[str, Any], answer: Any) -> dict[str, Any]:
        """Adds a filter's answers. A row that goes is left empty, since it may be one that no column can hold."""
        if not self._batched:
            return {**(values if answer else dict.fromkeys(values)), KEPT: bool(answer)}
        kept, rows = list(map(bool, answer)), len(self._inputs.pa_table)
        if len(kept) != rows:
            raise MemGuardError(f"The filter gave {len(kept):,} answers for {rows:,} rows. Return one a row.")
        emptied = {
            name: [value if is_kept else None for value, is_kept in zip(column, kept)]
            for name, column in values.items()
        }
        return {**emptied, KEPT: kept}


def _check_lengths(batch: Mapping[str, Any]) -> None:
    by_length = {len(column): name for name, column in batch.items() if isinstance(column, list)}
    if len(by_length) > 1:
        shorter, longer = by_length[min(by_length)], by_length[max(by_length)]
        raise ValueError(
            f"Column {longer!r} of the function's batch is longer than {shorter!r}. A function that changes "
            "the number of rows needs the old columns in remove_columns=."
        )


def _is_plain(feature: Any) -> bool:
    return (
        _is_plain(feature.feature)
        if hasattr(feature, "feature")
        else hasattr(feature, "dtype")
        and not (hasattr(feature, "names") or lazy_rows.needs_decoding(feature))
    )


def _signature(value: Any) -> object:
    """Returns a value that stays equal only while this is the same object, with the same content."""
    if isinstance(value, list):
        return list(map(_signature, value))
    if isinstance(value, dict):
        return {key: _signature(each) for key, each in value.items()}
    content = xxhash.xxh3_64_intdigest(value.tobytes()) if hasattr(value, "tobytes") else None
    return (id(value), content)
