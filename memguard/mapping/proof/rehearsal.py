"""Run a call and its fixed form on the same few rows, in plain datasets, and compare what they give."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, DatasetDict, dataset_dict
from datasets.table import InMemoryTable

from memguard.core.arrow.internals import rebuilt
from memguard.core.libraries import is_instance
from memguard.core.source import preprocessors, quote
from memguard.core.source.fixes import Correction, Difference, Fix
from memguard.mapping.call.compare import Dependence, compare_tables
from memguard.mapping.call.map_call import MapCall
from memguard.mapping.function.host import Host
from memguard.mapping.function.policy import Traits
from memguard.mapping.plan.snippet import arguments_of
from memguard.mapping.profile.observer import source_rates
from memguard.mapping.proof.applying import Fixed, applied, as_written, with_helpers

_SMALL_BATCH = 3  # rows; a sample is smaller than any real batch, so a fix that regroups is shown in these
_FLOAT32_ROUNDING = 1e-4
_IN_A_SAMPLE = {
    "keep_in_memory": True,
    "load_from_cache_file": False,
    "num_proc": None,
    "drop_last_batch": False,
}
_NOT_IN_A_SAMPLE = ("cache_file_name", "cache_file_names", "new_fingerprint")


@dataclass(frozen=True)
class Trial:
    """A trial is what the children of one proof share."""

    fixes: tuple[Fix, ...]
    rows: Mapping[int, Sequence[int]]  # by split
    traits: Traits
    folder: Path

    @property
    def difference(self) -> Difference:
        """Returns the sum of all that the fixes state."""
        stated = [vars(fix.difference) for fix in self.fixes]
        joined = {
            name: sum((each[name] for each in stated), usual) for name, usual in vars(Difference()).items()
        }
        return Difference(**joined)


class Rehearsal(Host):
    """A rehearsal runs a call and its fixed form.

    Each request gets a child of its own, since both change what the function can reach.
    """

    def __init__(self, call: MapCall, trial: Trial) -> None:
        super().__init__(call, folders=(trial.folder,))
        self.trial, self._difference = trial, trial.difference
        self._file = trial.folder / "reference"

    def reference(self, alone: bool) -> None:
        """Stores what the call gives as written, or with its preprocessors given what they should have had.

        That input is corrected by other means than the fix's, so that a wrong edit cannot agree with itself.
        """
        trial, difference = self.trial, self._difference
        results: dict[int, list[Dataset]] = {}
        with self.guard():
            fixed = with_helpers(self.call, trial.fixes) if difference.same_data else as_written(self.call)
            for number, rows in trial.rows.items():
                by_rate = any(each.keywords.get("sampling_rate") for each in difference.corrections)
                for group in [[row] for row in rows] if alone or by_rate else [rows]:
                    with self._corrected(number, group):
                        data = fixed.data(self._sample(number, group))
                        results.setdefault(number, []).append(self._mapped(fixed, fixed.function, data))
        self._file.write_bytes(
            pickle.dumps({number: list(map(_Rows.of, each)) for number, each in results.items()})
        )

    def problem(self, has_reference: bool) -> str:
        """Returns how the fixed call's output departs from what its fixes state, or "" if it does not."""
        trial = self.trial
        expected = pickle.loads(self._file.read_bytes()) if has_reference else {}
        with self.guard():
            fixed = applied(self.call, trial.fixes, list(trial.traits.captured))
            if {"batch_size", "num_proc"} & arguments_of(trial.fixes).keys() and self.call.batched:
                size = min(fixed.arguments.get("batch_size") or _SMALL_BATCH, _SMALL_BATCH)
                fixed = replace(fixed, arguments={**fixed.arguments, "batch_size": size})
            for number, rows in trial.rows.items():
                data = fixed.data(self._sample(number, rows))
                if (lazy := fixed.instead(data)) is not None:
                    found = self._lazy_problem(_only(fixed.result(lazy)), expected.get(number))
                else:
                    result = fixed.result(self._mapped(fixed, fixed.wrapped_function(), data))
                    found = self._stored_problem(_Rows.of(result), expected[number]) if expected else ""
                if found:
                    return found
        return ""

    def _sample(self, number: int, rows: Sequence[int]) -> Any:
        split = self.call.splits[number]
        stored = InMemoryTable(split.dataset.with_format("arrow")[list(rows)].combine_chunks())
        sample = rebuilt(split.dataset, stored, split.features, "sample")
        return DatasetDict({split.name: sample}) if self.call.is_dict else sample

    def _mapped(self, fixed: Fixed, function: Any, data: Any) -> Dataset:
        arguments = {name: value for name, value in fixed.arguments.items() if name not in _NOT_IN_A_SAMPLE}
        arguments |= {name: value for name, value in _IN_A_SAMPLE.items() if name in self.call.arguments}
        if arguments.pop("with_split", False):
            function = dataset_dict.bind(function, next(iter(data)))
        # Only a lone split takes a fingerprint. Without one, hashing a tokenizer can use up the proof's time.
        return getattr(_only(data), self.call.kind)(function, **arguments, new_fingerprint="proof")

    @contextmanager
    def _corrected(self, number: int, rows: Sequence[int]) -> Iterator[None]:
        corrections = self._difference.corrections
        rates = (
            source_rates(self.call.splits[number].dataset, rows) if any(c.clip for c in corrections) else {}
        )

        def on_call(
            _kind: str, _owner: Any, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]
        ) -> Any:
            spot = quote.calling_code(preprocessors.is_preprocessor)[2]
            for correction in (each for each in corrections if each.spot == spot):
                args, kwargs = _correct(correction, args, kwargs, rates)
            return call(*args, **kwargs)

        with preprocessors.watching_preprocessors(on_call):
            yield

    def _stored_problem(self, got: _Rows, expected: list[_Rows]) -> str:
        difference, count = self._difference, sum(len(each.table) for each in expected)
        if len(got.table) != count and not difference.rows:
            return f"it gave {len(got.table):,} rows in place of {count:,}"
        if difference.values:
            return ""
        if got.format != expected[0].format:
            return "the result has another format"
        names = [name for name in got.table.column_names if name not in difference.columns]
        wanted = [each.table for each in expected if len(each.table)]
        if any(set(table.column_names) != set(got.table.column_names) for table in wanted):
            return "the result has other columns"
        rounding = max(self.trial.traits.rounding, _FLOAT32_ROUNDING if difference.float_width else 0)
        wanted = [table.select(names) for table in wanted]
        found, columns = compare_tables(wanted, [got.table.select(names)], rounding, wanted)
        if found is Dependence.OTHER or (found is Dependence.PADDING and not difference.padding):
            return f"it changed {', '.join(map(repr, columns)) or 'the rows'}"
        if len(expected) > 1 or difference.types or difference.padding:
            return ""
        kinds = (
            {name: _kind(rows.features[name], difference) for name in names} for rows in (got, expected[0])
        )
        return "" if next(kinds) == next(kinds) else "it changed a column's type"

    def _lazy_problem(self, lazy: Dataset, expected: list[_Rows] | None) -> str:
        """Says what is wrong with a lazy result, if anything.

        Nothing is stored, so the rows are compared as they are read.
        """
        got = [lazy[row] for row in range(len(lazy))]
        wanted = [row for each in expected or () for row in _decoded(each)]
        return "" if expected is None or _same(got, wanted) else "it gave other rows"


@dataclass(frozen=True)
class _Rows:
    table: pa.Table
    features: Any
    format: Any

    @classmethod
    def of(cls, dataset: Dataset) -> _Rows:
        table = dataset.with_format("arrow")[:] if dataset.column_names else dataset.data.table
        return cls(table, dataset.features, dataset.format["type"])


def _decoded(rows: _Rows) -> Iterator[dict[str, Any]]:
    return (rows.features.decode_example(row) for row in rows.table.to_pylist())


def _only(result: Any) -> Dataset:
    return next(iter(result.values())) if isinstance(result, DatasetDict) else result


def _kind(feature: Any, difference: Difference) -> str:
    return repr(feature).replace("float64", "float32") if difference.float_width else repr(feature)


def _correct(
    correction: Correction, args: Any, kwargs: dict[str, Any], rates: Mapping[Any, int]
) -> tuple[Any, dict[str, Any]]:
    kwargs = {name: value for name, value in kwargs.items() if name not in correction.keywords}
    kwargs |= {name: value for name, value in correction.keywords.items() if value is not None}
    if (right := correction.clip) is None:
        return args, kwargs
    given = preprocessors.input_of(args, kwargs)
    clips = [right(clip, rates.get(len(clip))) for clip in (given if correction.is_batch else [given])]
    return preprocessors.with_input(args, kwargs, clips if correction.is_batch else clips[0])


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(_same(one[name], other[name]) for name in one)
    if any(hasattr(each, "shape") or is_instance(each, "PIL.Image", "Image") for each in (one, other)):
        one, other = np.asarray(one), np.asarray(other)
        return one.shape == other.shape and np.array_equal(one, other, equal_nan=one.dtype.kind == "f")
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return bool(one == other)
