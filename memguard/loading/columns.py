"""Turn one batch of a column's Python values into an Arrow array, with no value silently altered."""

from __future__ import annotations

import itertools
import json
from collections import defaultdict
from collections.abc import Mapping
from datetime import date, time, timedelta
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from datasets import Features, Value

from memguard.core.arrow import lazy_rows
from memguard.core.arrow.stream_values import Storable, python_alters
from memguard.core.errors import MemGuardError
from memguard.loading.reading import QUOTED_VALUE, Place, Reading

_TYPE_NAMES: dict[str, tuple[type, ...]] = {
    "True or False": (bool, np.bool_),
    "a number": (int, float, np.number),
    "text": (str,),
    "a list": (list, tuple, np.ndarray),
}
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def to_arrow(name: str, values: list[Any], start: int, reading: Reading) -> Any:
    """Convert the values, of which the first is in row `start`."""
    wanted = reading.types.get(name)
    if wanted is None:
        seen = reading.python_types.setdefault(name, {})
        _survey(values, (), seen)
        if not _needs_json(name, reading):
            _check_one_type(name, values, start)
            if _arrow_may_alter(seen):
                storable = Storable(for_a_map=True)
                exact = storable.of_each(values, None, name)
                values = exact if storable.saw_nanoseconds else values
    try:
        if wanted is not None:
            return _as_wanted(name, values, wanted, reading)
        if name in reading.json_columns:
            return _as_json(name, values, reading)
        return _inferred(name, values, reading)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise MemGuardError(
            f"Column {name!r} cannot be stored, in rows {start:,} to {start + len(values) - 1:,}: {error}. "
            + _advice(name, error)
        ) from error


def _types_of(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def _as_wanted(name: str, values: list[Any], wanted: Any, reading: Reading) -> Any:
    """Convert a column that types= names. Whatever is left to cast, the writer casts."""
    kinds = _types_of(values)
    if wanted == Value("string"):
        texts = [None if value is None or value != value else str(value) for value in values]
        return pa.array(texts, pa.string())
    if python_alters(wanted) and not kinds & {str, float}:
        return pa.array(values, wanted.pa_type, from_pandas=True)
    if not isinstance(wanted, Value) and not kinds <= {str}:
        encoded = Features({name: wanted}).encode_column(values, name)
        return pa.array(lazy_rows.typed_sequence(encoded, wanted))
    return _inferred(name, values, reading)


def _inferred(name: str, values: list[Any], reading: Reading) -> Any:
    inner = [kinds for place, kinds in reading.python_types.get(name, {}).items() if place]
    if any(bool in kinds and kinds & {int, float} for kinds in inner):
        raise TypeError("it mixes True or False with numbers")  # Arrow would store True as 1.0
    if _types_of(values) <= {str}:
        return pa.array(values)
    if any(np.ndarray in kinds for kinds in inner):
        return _nested_array(values)
    sequence = lazy_rows.typed_sequence(values)
    array = pa.array(sequence)
    if lazy_rows.needs_decoding(feature := sequence.get_inferred_type()):
        reading.features[name] = feature
    return array


def _type_name(kind: type) -> str:
    for name, kinds in _TYPE_NAMES.items():
        if issubclass(kind, kinds):
            return name
    return "an image" if "Image" in kind.__name__ else f"a {kind.__name__}"


def _check_one_type(name: str, values: list[Any], start: int) -> None:
    if len(set(map(_type_name, _types_of(values)))) <= 1:
        return
    firsts: dict[str, str] = {}
    for row, value in enumerate(values, start):
        if value is not None and (kind := _type_name(type(value))) not in firsts:
            firsts[kind] = f"{kind} in row {row:,} ({value!r:.{QUOTED_VALUE}})"
    first, second, *_ = firsts.values()
    raise MemGuardError(
        f"Column {name!r} is {first} but {second}. "
        f'Use one type, with None for a gap; or types={{"{name}": "string"}}.'
    )


def _arrow_may_alter(seen: Mapping[Place, set[type]]) -> bool:
    """Tell whether a column is worth a walk through every value."""
    kinds = set().union(*seen.values())
    has_arrays_beside_lists = int in kinds and any({np.ndarray, list} <= here for here in seen.values())
    return (
        has_arrays_beside_lists
        or any({str, bytes} <= here for here in seen.values())
        or any(issubclass(kind, date | time | timedelta | np.float16) for kind in kinds)
    )


def _advice(name: str, error: Exception) -> str:
    if isinstance(error, UnicodeEncodeError):
        return "A text holds half of a character, as a cut emoji does. Mend or drop that row."
    if isinstance(error, OverflowError) and "int" in str(error):
        return f'A whole number does not fit int64; types={{"{name}": "string"}} keeps its digits, and "uint64" may hold it.'
    if hasattr(datasets, "Json"):
        return "Use one type, or name it with types=. datasets.Json() there holds any mixture."
    return "Use one type, or name it with types=."


class _Absent:
    """This stands among the types at a place when some dicts lack its key."""


def _survey(values: list[Any], place: Place, seen: dict[Place, set[type]]) -> None:
    """Add the types that `values` hold, at every depth, to those seen before."""
    kinds = set(map(type, values))
    seen.setdefault(place, set()).update(kinds)
    if dict in kinds:
        dicts, members = [value for value in values if type(value) is dict], defaultdict(list)
        for value in dicts:
            for key, item in value.items():
                members[key].append(item)
        for key, items in members.items():
            _survey(items, (*place, key), seen)
            if len(items) < len(dicts):
                seen[(*place, key)].add(_Absent)
    if kinds & {list, tuple}:
        lists = (value for value in values if type(value) in (list, tuple))
        _survey(list(itertools.chain.from_iterable(lists)), (*place, None), seen)


def _needs_json(name: str, reading: Reading) -> bool:
    """Tell whether a column holds text in some places and a list in others, as chats do.

    Arrow has no type for the mixture, and may silently split the text into a list of letters. Releases of
    datasets such as 3.6 and 4.0 have no Json feature to hold it.
    """
    if name in reading.json_columns:
        return True
    for place, kinds in reading.python_types[name].items():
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
            reading.json_columns.add(name)
            reading.features[name] = datasets.Json()
            return True
    return False


def _as_json(name: str, values: list[Any], reading: Reading) -> Any:
    """Encode the values as JSON. The encoder of datasets would round floats, and take the text "12" for a number."""
    feature = reading.features[name]
    texts = [None if value is None else _dumps(value) for value in values]
    if any(text and _dumps(feature.decode_example(text)) != text for text in texts):
        reading.note(
            f"column {name!r} is stored as JSON, from which datasets reads a float's last digits wrong, and NaN as None."
        )
    return pa.array(texts, pa.string()).cast(feature.pa_type)


def stored_as_json(name: str, column: Any, reading: Reading) -> Any:
    """Encode the batches that were written before the mixture showed.

    That happens when it first shows after about 8 MB or 20,000 rows.
    """
    seen = reading.python_types[name]

    def was_null(place: Place) -> bool:
        """Tell a None of the user's from one that Arrow added, as it gave each dict its neighbours' keys."""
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

    return _as_json(name, [as_given(value, ()) for value in column.to_pylist()], reading)


def _nested_array(values: list[Any]) -> Any:
    """Copy whole the arrays inside lists and dicts. datasets would make a Python list of each innermost run."""
    given = [value for value in values if value is not None]
    kinds, gaps = set(map(type, given)), pa.array([value is None for value in values], pa.bool_())
    if kinds == {np.ndarray}:
        forms = {(array.dtype, array.ndim) for array in given}
        if len(forms) == 1 and given[0].ndim and given[0].dtype.kind in "biuf" and given[0].dtype.isnative:
            return _joined(values, given, gaps)
    elif kinds == {dict}:
        keys = list(dict.fromkeys(itertools.chain.from_iterable(given)))
        if set(map(type, keys)) == {str}:
            keys = [field.name for field in pa.infer_type([dict.fromkeys(keys)])]  # some releases sort them
            fields = [_nested_array([value.get(key) if value else None for value in values]) for key in keys]
            return pa.StructArray.from_arrays(fields, keys, mask=gaps)
    elif given and all(type(value) in (list, tuple) or getattr(value, "ndim", 0) > 1 for value in given):
        items = _nested_array(list(itertools.chain.from_iterable(given)))
        return _lists([0 if value is None else len(value) for value in values], items, gaps)
    return pa.array(lazy_rows.typed_sequence([values])).flatten()


def _joined(values: list[Any], arrays: list[Any], gaps: Any) -> Any:
    """Join arrays of one dtype, which may differ in shape, into nested lists."""
    shapes = np.array([array.shape for array in arrays])
    items = pa.array(np.concatenate([array.reshape(-1) for array in arrays]))
    for axis in reversed(range(1, shapes.shape[1])):
        items = _lists(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1)), items)
    return _lists([0 if value is None else len(value) for value in values], items, gaps)


def _lists(lengths: Any, items: Any, gaps: Any = None) -> Any:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), items, mask=gaps)
