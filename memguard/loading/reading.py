"""Hold the options of one call of `load`, and what its readers learn on the way."""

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


@dataclasses.dataclass(frozen=True)
class LoadOptions:
    """These are the checked arguments of `load`, which documents them."""

    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    header: bool | None = None
    skip_lines: int | None = None
    quotes: bool | None = None
    keep_blank_lines: bool = False
    names: Sequence[str] | None = None
    types: Mapping[str, Any] | None = None
    sampling_rate: int | None = None
    field: str | None = None
    media_folder: str | os.PathLike[str] | None = None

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


class Reading:
    """A reading is the state that the readers of one source share with its writer."""

    def __init__(self, options: LoadOptions | None = None) -> None:
        self.options = options = options or LoadOptions()
        # The features that the caller asked for, and those that a reader found but an Arrow type does not tell.
        self.types = {name: _feature(name, kind) for name, kind in (options.types or {}).items()}
        self.features: dict[str, Any] = {}
        self.python_types: dict[str, dict[Place, set[type]]] = {}  # seen so far in each column
        self.json_columns: set[str] = set()  # they mix text and lists
        self.maybe_numbers: set[str] = set()  # columns of a delimited file, which the writer may parse
        self.decimal_comma = False
        self.unused_options = {
            name for name in ("field", "media_folder") if getattr(options, name) is not None
        }
        self.media_digest = xxhash.xxh3_128()  # of the files that the rows name
        self.notes: list[str] = []  # each becomes a warning once the load has succeeded

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def declare(self, name: str, feature: Any) -> None:
        if (known := self.features.setdefault(name, feature)) != feature and name not in self.types:
            raise MemGuardError(
                f"Column {name!r} is {known} in one file but {feature} in another. Load them apart."
            )

    def named(self, defaults: Sequence[str]) -> list[str]:
        """Return the caller's names for these columns, or else the defaults."""
        names = self.options.names
        if names is not None and len(names) != len(defaults):
            raise MemGuardError(f"names has {len(names)} entries, but the data has {len(defaults)} columns.")
        return list(names or defaults)


def _is_encoding(name: Any) -> bool:
    try:
        return bool(codecs.lookup(name)._is_text_encoding)
    except (LookupError, TypeError):
        return False


def _feature(name: str, kind: Any) -> Any:
    if isinstance(kind, type):
        kind = {str: "string", int: "int64", float: "float64", bool: "bool"}.get(kind)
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
