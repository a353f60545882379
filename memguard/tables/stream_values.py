"""A stream's Python values, in a form that datasets' writer stores without loss."""

from __future__ import annotations

import datetime
import json
from dataclasses import replace
from typing import Any

import datasets
from datasets import Audio

from memguard.errors import MemGuardError
from memguard.libraries import is_instance

_MARK = "(decoded by) "  # begins a key that stands for a feature, since the writer infers none from a decoder
_KINDS: dict[type, str] = {str: "text", bytes: "bytes", list: "a list", tuple: "a list", dict: "a dict"}
_SCALARS = frozenset((int, float, bool, str, bytes, type(None)))


def decoder_feature(value: Any) -> Any:
    """The feature that made this lazy audio or video decoder. None for any other value."""
    if not type(value).__name__.endswith("Decoder") or not hasattr(value, "_hf_encoded"):
        return None
    if type(value).__name__ != "AudioDecoder":
        return datasets.Video()
    channels = len(value.get_samples_played_in_range(0, 0).data)
    mixed = {} if channels == value.metadata.num_channels else {"num_channels": channels}
    return Audio(sampling_rate=value._desired_sample_rate, **mixed)


def common_media(one: Any, other: Any) -> Any:
    """Clips that were decoded at different rates each keep their own."""
    return other if one == other else type(other)()


class Storable:
    """For the values of one write. It refuses the mixtures that Arrow would settle by altering some."""

    def __init__(self, *, for_a_map: bool) -> None:
        """`load` has its own ways with mixtures and decoders."""
        self._for_a_map = for_a_map
        self._kinds: dict[str, str] = {}

    def of(self, value: Any, feature: Any, place: str) -> Any:
        """`feature` is what the value was declared to be, if anything."""
        if value is None:
            return None
        if type(feature).__name__ == "Json":  # its own encoder rounds floats, and takes "12" for a number
            return json.dumps(value, ensure_ascii=False, default=lambda other: other.tolist())
        self._note(type(value), place)
        if type(value) in _SCALARS:
            return value
        if isinstance(value, datetime.date):
            self._note_kind(_time_kind(value), place)
        if type(value) in (list, tuple):
            return self.of_each(value, getattr(feature, "feature", None), f"{place}[...]")
        if type(value) is dict:
            fields = feature if isinstance(feature, dict) else {}
            return {key: self.of(each, fields.get(key), f"{place}[{key!r}]") for key, each in value.items()}
        if is_instance(value, "PIL.Image", "Image"):
            return value.copy()  # or it would be stored as the file that it came from, or as a JPEG once more
        if self._for_a_map and (kind := decoder_feature(value)):
            return {**value._hf_encoded, _MARK + json.dumps(datasets.Features(media=kind).to_dict()): True}
        return value

    def of_each(self, values: Any, feature: Any, place: str) -> Any:
        if type(values) not in (list, tuple):
            return values
        if (kinds := set(map(type, values))) <= _SCALARS and type(feature).__name__ != "Json":
            for kind in kinds:
                self._note(kind, place)
            return list(values)
        return [self.of(value, feature, place) for value in values]

    def _note(self, kind: type, place: str) -> None:
        if self._for_a_map and (name := _KINDS.get(kind)):
            advice = "Use one type, or give map features= for all columns, with datasets.Json() for this one."
            self._note_kind(name, place, advice)

    def _note_kind(self, name: str, place: str, advice: str = "Use one type.") -> None:
        if (first := self._kinds.setdefault(place, name)) != name:
            raise MemGuardError(
                f"In the stream's result, {place} is sometimes {first} and sometimes {name}. {advice}"
            )


def _time_kind(value: datetime.date) -> str:
    if not isinstance(value, datetime.datetime):
        return "a date"
    return "a time with no zone" if value.tzinfo is None else "a time with a zone"


def with_media(inferred: Any, declared: Any) -> Any:
    """`inferred`, with a feature in the place of each decoder's mark."""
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
