"""Columns that hold text in some places and a list in others, as chats do. They are stored as JSON."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from typing import Any

import datasets
import pyarrow as pa

from memguard.core.errors import MemGuardError
from memguard.loading.reading import Place, Reading


class _Absent:
    """Among the types at a place: some dicts lack its key."""


def survey(values: list[Any], place: Place, seen: dict[Place, set[type]]) -> None:
    """Add the types that `values` hold, at every depth, to those seen before."""
    kinds = set(map(type, values))
    seen.setdefault(place, set()).update(kinds)
    if dict in kinds:
        dicts, members = [value for value in values if type(value) is dict], defaultdict(list)
        for value in dicts:
            for key, item in value.items():
                members[key].append(item)
        for key, items in members.items():
            survey(items, (*place, key), seen)
            if len(items) < len(dicts):
                seen[(*place, key)].add(_Absent)
    if kinds & {list, tuple}:
        lists = (value for value in values if type(value) in (list, tuple))
        survey(list(itertools.chain.from_iterable(lists)), (*place, None), seen)


def needs_json(name: str, reading: Reading) -> bool:
    """Arrow has no type for the mixture, and may silently split the text into a list of letters."""
    if name in reading.as_json:
        return True
    for place, kinds in reading.seen[name].items():
        if str in kinds and (kinds & {list, tuple} or (place and dict in kinds)):
            where = name + "".join("[...]" if key is None else f"[{key!r}]" for key in place)
            found = f"{where} is sometimes text and sometimes {'a dict' if dict in kinds else 'a list'}"
            if name in reading.features:
                raise MemGuardError(f"{found}, beside media or arrays. Use one type.")
            if not hasattr(datasets, "Json"):
                raise MemGuardError(
                    f"{found}, which datasets {datasets.__version__} cannot hold. "
                    "Use one type, or upgrade it: pip install --upgrade datasets"
                )
            reading.as_json.add(name)
            reading.features[name] = datasets.Json()
            return True
    return False


def as_json(name: str, values: list[Any], reading: Reading) -> Any:
    """datasets' own encoder would round floats, and take the text "12" for a number."""
    feature = reading.features[name]
    texts = [None if value is None else _dumps(value) for value in values]
    if any(text and _dumps(feature.decode_example(text)) != text for text in texts):
        reading.note(
            f"column {name!r} is stored as JSON, from which datasets reads a float's last digits wrong, and NaN as None."
        )
    return pa.array(texts, pa.string()).cast(feature.pa_type)


def stored_as_json(name: str, column: Any, reading: Reading) -> Any:
    """For the rows that were written before the mixture showed."""
    seen = reading.seen[name]

    def was_null(place: Place) -> bool:
        """Arrow gave each dict its neighbours' keys, with None."""
        kinds = seen.get(place, set())
        if {type(None), _Absent} <= kinds:
            reading.note(
                f"column {name!r} mixes text and lists only in later rows, so earlier dicts that lack "
                f"{place[-1]!r} may have it as None."
            )
        return type(None) in kinds

    def as_given(value: Any, place: Place) -> Any:
        if isinstance(value, list):
            return [as_given(item, (*place, None)) for item in value]
        if not isinstance(value, dict):
            return value
        return {
            key: as_given(item, (*place, key))
            for key, item in value.items()
            if item is not None or was_null((*place, key))
        }

    return as_json(name, [as_given(value, ()) for value in column.to_pylist()], reading)


_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
