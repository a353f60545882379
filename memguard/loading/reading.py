"""What the caller said about a source, and what the readers found in it."""

from __future__ import annotations

import codecs
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import xxhash
from datasets import Value

from memguard.core.errors import MemGuardError
from memguard.core.options import is_count

FORMATS = ("text", "csv", "jsonl", "parquet", "npy", "pt")
# The most characters that a message quotes: enough to find the place, and still fit a line or two.
QUOTED_VALUE, QUOTED_CELL, QUOTED_ROW, QUOTED_NAMES, QUOTED_PATH = 40, 60, 80, 100, 200

Place = tuple[Any, ...]  # within a column's values: the keys that lead there, with None for a list's items


@dataclasses.dataclass
class Reading:
    """One call of `load`: its checked options, then what its readers learn for the writer and the user."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    quotes: bool | None = None
    keep_blank_lines: bool = False
    names: Sequence[str] | None = None
    types: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sampling_rate: int | None = None
    field: str | None = None
    media_folder: str | os.PathLike[str] | None = None

    features: dict[str, Any] = dataclasses.field(
        default_factory=dict
    )  # those that an Arrow type does not tell
    untyped: set[str] = dataclasses.field(default_factory=set)  # columns of a file that has only text
    seen: dict[str, dict[Place, set[type]]] = dataclasses.field(default_factory=dict)  # by column
    as_json: set[str] = dataclasses.field(default_factory=set)  # columns that mix text and lists
    unused: set[str] = dataclasses.field(default_factory=set)  # options that no reader has needed yet
    decimal_comma: bool = False
    notes: list[str] = dataclasses.field(default_factory=list)  # each guess, for the caller to see
    outside: Any = dataclasses.field(
        default_factory=xxhash.xxh3_128
    )  # covers the media files that the rows name

    def __post_init__(self) -> None:
        names, delimiter = self.names, self.delimiter
        distinct = (
            isinstance(names, list | tuple)
            and len({n for n in names if isinstance(n, str)}) == len(names) > 0
        )
        rules = {
            "format": (self.format in FORMATS, f"one of: {', '.join(FORMATS)}"),
            "encoding": (_is_encoding(self.encoding), 'a name that Python knows, such as "cp1251"'),
            "delimiter": (
                isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n',
                "one character",
            ),
            "header": (isinstance(self.header, bool), "True or False"),
            "skip_lines": (is_count(self.skip_lines, 0), "a number of lines"),
            "quotes": (isinstance(self.quotes, bool), "True or False"),
            "names": (distinct, "a list of different column names"),
            "types": (isinstance(self.types, Mapping), 'a dict such as {"zip": "string"}'),
            "sampling_rate": (is_count(self.sampling_rate, 1), "samples a second, such as 16000"),
            "field": (isinstance(self.field, str), 'a key of the JSON object, such as "data"'),
            "media_folder": (isinstance(self.media_folder, str | os.PathLike), "a folder's path"),
        }
        for name, (valid, wanted) in rules.items():
            if getattr(self, name) is not None and not valid:
                raise MemGuardError(f"{name} is {getattr(self, name)!r}. Use {wanted}.")
        self.types = {name: _feature(name, kind) for name, kind in self.types.items()}
        self.unused = {name for name in ("field", "media_folder") if getattr(self, name) is not None}

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def declare(self, name: str, feature: Any) -> None:
        if (known := self.features.setdefault(name, feature)) != feature and name not in self.types:
            raise MemGuardError(
                f"Column {name!r} is {known} in one file but {feature} in another. Load them apart."
            )

    def named(self, defaults: Sequence[str]) -> list[str]:
        if self.names is not None and len(self.names) != len(defaults):
            raise MemGuardError(
                f"names has {len(self.names)} entries, but the data has {len(defaults)} columns."
            )
        return list(self.names or defaults)


def _is_encoding(name: Any) -> bool:
    try:
        return bool(codecs.lookup(name)._is_text_encoding)
    except (LookupError, TypeError):
        return False


def _feature(name: str, kind: Any) -> Any:
    kind = (
        {str: "string", int: "int64", float: "float64", bool: "bool"}.get(kind)
        if isinstance(kind, type)
        else kind
    )
    try:
        if isinstance(kind, str):
            return Value(kind)
        if hasattr(kind, "_type"):
            return kind
    except ValueError:
        pass
    raise MemGuardError(
        f'types[{name!r}] is no type. Use a name such as "string" or "int64", or a datasets feature.'
    )
