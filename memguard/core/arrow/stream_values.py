"""Put a stream's Python values in a form that datasets' writer stores without loss."""

from __future__ import annotations

import datetime
import functools
import json
import numbers
from dataclasses import replace
from typing import Any

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from datasets import Audio

from memguard.core.errors import MemGuardError
from memguard.core.libraries import is_instance

_MARK = "(decoded by) "  # begins a key that stands for a feature, since the writer infers none from a decoder
_JSON_ADVICE = ", or give map features= for all columns, with datasets.Json() for this one"
_SCALARS = frozenset((int, float, bool, str, bytes, type(None)))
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


def decoder_feature(value: Any) -> Any:
    """Returns the feature that made this lazy audio or video decoder, or None for any other value."""
    if not type(value).__name__.endswith("Decoder") or not hasattr(value, "_hf_encoded"):
        return None
    if type(value).__name__ != "AudioDecoder":
        return datasets.Video()
    channels = len(value.get_samples_played_in_range(0, 0).data)
    mixed = {} if channels == value.metadata.num_channels else {"num_channels": channels}
    return Audio(sampling_rate=value._desired_sample_rate, **mixed)


def common_media(one: Any, other: Any) -> Any:
    """Returns a feature for both, in which clips that were decoded at different rates each keep their own."""
    return other if one == other else type(other)()


class Storable:
    """Converts the values of one write."""

    def __init__(self, *, for_a_map: bool, features_are_named: bool = False) -> None:
        """Set up for a map or for `load`, which has its own ways with mixtures and decoders."""
        self._for_a_map, self._features_are_named = for_a_map, features_are_named
        self._mixtures = Mixtures(_JSON_ADVICE)
        self.saw_nanoseconds = False

    def of(self, value: Any, feature: Any, place: str) -> Any:
        """Return the value in a form that can be stored.

        `feature` is what the value was declared to be, if anything.
        """
        if value is None or value is pd.NaT:
            return None
        if type(feature).__name__ == "Json":  # its own encoder rounds floats, and takes "12" for a number
            return json.dumps(value, ensure_ascii=False, default=lambda other: other.tolist())
        if self._for_a_map:
            self._mixtures.add(value, place)
        if type(value) in _SCALARS:
            return np.uint64(value) if type(value) is int and value >= 0 and _is_uint64(feature) else value
        if type(value) in (list, tuple):
            return self.of_each(value, getattr(feature, "feature", None), f"{place}[...]")
        if type(value) is dict:
            fields = feature if isinstance(feature, dict) else {}
            return {key: self.of(each, fields.get(key), f"{place}[{key!r}]") for key, each in value.items()}
        if is_instance(value, "PIL.Image", "Image"):
            self._check_mode(value, feature, place)
            return value.copy()  # or it would be stored as the file that it came from, or as a JPEG once more
        if not self._for_a_map:
            return value
        if isinstance(value, pd.Timestamp | pd.Timedelta) and getattr(value, "unit", "ns") == "ns":
            self.saw_nanoseconds |= value.value % 1000 != 0
            kind = pa.timestamp("ns", value.tz) if isinstance(value, pd.Timestamp) else pa.duration("ns")
            return pa.scalar(value, kind)  # datasets would cut it to microseconds
        if kind := decoder_feature(value):
            return {**value._hf_encoded, _MARK + json.dumps(datasets.Features(media=kind).to_dict()): True}
        return value

    def of_each(self, values: Any, feature: Any, place: str) -> Any:
        if type(values) not in (list, tuple):
            return values
        kinds = set(map(type, values))
        if kinds <= _SCALARS and type(feature).__name__ != "Json" and not _is_uint64(feature):
            for kind in kinds if self._for_a_map else ():
                self._mixtures.add_type(kind, place)
            return list(values)
        return [self.of(value, feature, place) for value in values]

    def _check_mode(self, image: Any, feature: Any, place: str) -> None:
        mode = getattr(feature, "mode", None)
        if self._for_a_map and not self._features_are_named and mode not in (None, image.mode):
            raise MemGuardError(
                f"{place} is an image of mode {image.mode!r}, but the stream's Image(mode={mode!r}) would convert "
                "it when it is read. Return it under another name, or give map features= for all columns."
            )


def _is_uint64(feature: Any) -> bool:
    """Returns whether it needs care, since Arrow reads Python's integers as signed ones."""
    return getattr(feature, "dtype", None) == "uint64"


def with_media(inferred: Any, declared: Any) -> Any:
    """Returns `inferred`, with a feature in the place of each decoder's mark."""
    if hasattr(inferred, "feature"):
        return replace(inferred, feature=with_media(inferred.feature, getattr(declared, "feature", None)))
    if not isinstance(inferred, dict):
        return inferred
    marks = [json.loads(key.removeprefix(_MARK)) for key in inferred if key.startswith(_MARK)]
    if not marks:
        fields = declared if isinstance(declared, dict) else {}
        return {key: with_media(each, fields.get(key)) for key, each in inferred.items()}
    kinds = [datasets.Features.from_dict(mark)["media"] for mark in marks]
    is_as_declared = type(declared) is type(kinds[0]) and getattr(declared, "sampling_rate", None) is None
    return declared if is_as_declared else kinds[0] if len(kinds) == 1 else type(kinds[0])()


def python_alters(feature: Any) -> bool:
    """Returns whether its values, as Python's objects, would overflow or be cut on their way back."""
    kind = getattr(feature, "pa_type", None)
    return kind is not None and (kind == pa.uint64() or getattr(kind, "unit", "") == "ns")


class Mixtures:
    """Refuses kinds of value that cannot share a column, since Arrow would alter one to fit the other."""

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
    # Arrow refuses those itself, but for NaN as a gap in text.
    return not (both & _NUMBERS and both & _OTHERS)
