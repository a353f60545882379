"""Kinds of value that cannot share a column, since Arrow would alter one to fit the other."""

from __future__ import annotations

import datetime
import functools
import numbers
from typing import Any

import numpy as np

from memguard.core.errors import MemGuardError
from memguard.core.libraries import is_instance

_WHOLE, _HALF, _NUMBER = "a whole number", "a float16", "a number"
_NUMBERS = {_WHOLE, _HALF, _NUMBER}
_JSON_KINDS = {"text", "a list", "a dict"}
_OTHERS = {*_JSON_KINDS, "bytes"}
_KINDS: tuple[tuple[Any, str], ...] = (
    (str, "text"),
    (bytes, "bytes"),
    (list | tuple, "a list"),
    (dict, "a dict"),
    (datetime.date, "a date"),
    (datetime.time, "a time of day"),
    (datetime.timedelta, "a duration"),
    (np.float16, _HALF),
    (bool | np.bool_, _NUMBER),
    (int, _WHOLE),
    (numbers.Number, _NUMBER),
)


class Mixtures:
    """The kinds seen so far at each place within some rows."""

    def __init__(self, json_advice: str = "") -> None:
        self._seen: dict[str, list[str]] = {}
        self._json_advice = json_advice

    def add(self, value: Any, place: str) -> None:
        if isinstance(value, datetime.datetime):
            self._add("a time with no zone" if value.tzinfo is None else "a time with a zone", place)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.size:
            self.add_type(value.dtype.type, place + "[...]" * value.ndim)
        elif is_instance(value, "torch", "Tensor") and value.numel():
            self._add(_HALF if str(value.dtype) == "torch.float16" else _NUMBER, place + "[...]" * value.ndim)
        else:
            self.add_type(type(value), place)

    def add_type(self, kind: type, place: str) -> None:
        if name := _name(kind):
            self._add(name, place)

    def _add(self, name: str, place: str) -> None:
        if name in (seen := self._seen.setdefault(place, [])):
            return
        for earlier in seen:
            if _clash(both := {earlier, name}):
                advice = self._json_advice if both <= _JSON_KINDS else ""
                raise MemGuardError(
                    f"{place} is sometimes {earlier} and sometimes {name}. Use one type{advice}."
                )
        seen.append(name)


@functools.cache
def _name(kind: type) -> str | None:
    return next((name for kinds, name in _KINDS if issubclass(kind, kinds)), None)


def _clash(both: set[str]) -> bool:
    if both <= _NUMBERS:
        return both == {_WHOLE, _HALF}  # Arrow takes a float16 for an integer
    return not (
        both & _NUMBERS and both & _OTHERS
    )  # Arrow refuses those itself, but for NaN as a gap in text
