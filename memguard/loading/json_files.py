"""Read JSON Lines, and JSON documents of any size, a row at a time.

Python's decoder reads every value, so both forms take the same ones. ijson would refuse the NaN that json.dump
writes, and turn half of a surrogate pair into another character.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import pyarrow as pa

from memguard.core.errors import MemGuardError
from memguard.loading import python_objects
from memguard.loading.reading import QUOTED_NAMES, QUOTED_VALUE, Reading
from memguard.loading.text_file import LONGEST_LINE, TextFile

# Characters: a number, an escape or -Infinity this near a block's end may go on in the next.
_LONGEST_WORD = 16
_SPACE = re.compile(r"[ \t\r\n]*")


class _Holds(Enum):
    """A member of an object holds one of these."""

    RECORDS = auto()  # a list of objects
    LIST = auto()
    RECORD = auto()  # an object whose values differ in kind, as a frame's column does not
    OBJECT = auto()
    PLAIN = auto()


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return record


_LISTS, _OBJECTS = {_Holds.RECORDS, _Holds.LIST}, {_Holds.RECORD, _Holds.OBJECT}
_DECODER = json.JSONDecoder(object_pairs_hook=_unique, strict=False)


def read_json(file: TextFile, reading: Reading) -> Iterator[pa.Table]:
    reading.unused_options.discard("field")
    is_named_json = ".json" in map(str.lower, file.path.suffixes)
    is_document = is_named_json or reading.options.field is not None or _is_misnamed(file, reading)
    return python_objects.read_rows((_document if is_document else _lines)(file, reading), reading)


def _is_misnamed(file: TextFile, reading: Reading) -> bool:
    """Tell a document that was saved under the name of JSON Lines from a file with a row on each line."""
    cursor = _Cursor(file, reading)
    opening, first_line = cursor.peek(), cursor.line
    try:
        members = _unique_members(cursor) if opening == "{" else {"": cursor.skip()}
    except MemGuardError:
        return opening == "["  # the reader of that form names the damage best
    is_one_line = cursor.line == first_line
    if cursor.peek() or (is_one_line and reading.options.format == "jsonl"):
        return False
    if is_one_line and opening == "[":
        file.note(
            'its one line is an array, whose items were taken for the rows. If it is one row, use format="jsonl".'
        )
    if opening == "[" or not is_one_line:
        return True
    # A last shard may hold one row, with the columns of the shards before it.
    return _may_be_a_table(members) and not members.keys() <= reading.python_types.keys()


def _lines(file: TextFile, reading: Reading) -> Iterator[Any]:
    for number, line in file.lines(reading.options.skip_lines or 0):
        try:
            if line.strip():
                yield _DECODER.decode(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)
            raise file.error(
                number,
                f"it is not one JSON value ({reason}). Put one record on a line, or all of them in one array.",
            ) from None


def _document(file: TextFile, reading: Reading) -> Iterator[Any]:
    cursor = _Cursor(file, reading)
    opening = cursor.peek()
    if opening == "[" and reading.options.field is None:
        yield from cursor.items()
        if cursor.peek():
            raise cursor.error(
                "more follows the array. If each line is a row, end the file's name in .jsonl."
            )
        return
    members = _unique_members(cursor) if opening == "{" else None
    if members is None or cursor.peek():
        if reading.options.field is not None:
            raise MemGuardError(f"field is given, but {str(file.path)!r} is not one JSON object.")
        yield from _lines(file, reading)
        return
    field, taken, cursor = _choose_field(file, members, reading), cursor.id_fields, _Cursor(file, reading)
    if field == "*" and members.get(field) not in _LISTS:
        column = "id"
        while column in taken:
            column = f"_{column}"
        for key in cursor.members():
            row = cursor.value()
            yield {column: key, **(row if isinstance(row, dict) else {"value": row})}
        return
    if field is None:
        yield cursor.value()
        return
    for key in cursor.members():
        if key == field:
            yield from cursor.items()
            return
        cursor.skip()


def _unique_members(cursor: _Cursor) -> dict[str, _Holds]:
    """Survey the outer object. Its keys are held, but not its values."""
    members = {}
    for key in cursor.members():
        if key in members:
            raise cursor.error(f"an object has the same key twice ({key!r:.{QUOTED_VALUE}}).")
        members[key] = cursor.skip()
    return members


def _may_be_a_table(members: dict[str, _Holds]) -> bool:
    """Tell whether an object may be a whole table: records by id, or a frame or a Series that pandas saved."""
    if set(members.values()) <= _OBJECTS or all(map(str.isdigit, members)):
        return bool(members)
    return list(members) in (["columns", "index", "data"], ["columns", "data"], ["schema", "data"])


def _choose_field(file: TextFile, members: dict[str, _Holds], reading: Reading) -> str | None:
    """Return the key of the list of rows, "*" where each value is a row, or None where the object is the row."""
    field, kinds = reading.options.field, set(members.values())
    lists = [key for key, kind in members.items() if kind in _LISTS]
    if field in lists or field == "*":
        return field
    if field == "" or (field is None and kinds <= {_Holds.PLAIN} and not _may_be_a_table(members)):
        return None
    # Names alone cannot tell ids from columns: pandas saves the columns s1 and s2 in the same shape.
    ids = sum(kind is _Holds.RECORD and any(map(str.isdigit, key)) for key, kind in members.items())
    if field is None and kinds <= _OBJECTS and 2 * ids > len(members):
        reading.note(
            'each record is a row, with its key for an id. Use field="*" to confirm that, or field="" if the '
            "whole object is one row."
        )
        return "*"
    if field is None and len(lists) == 1 and members[lists[0]] == _Holds.RECORDS:
        others = [key for key in members if key not in lists]
        without = f", without {str(others)[1:-1]:.{QUOTED_NAMES}}" if others else ""
        reading.note(  # with no file's name, since a folder may hold thousands that are alike
            f"the rows are those in {lists[0]!r}{without}. "
            f'Use field={lists[0]!r} to confirm that, or field="" if the whole object is one row.'
        )
        return lists[0]
    cause = f"has no list named {field!r}"
    if field is None:
        cause = (
            f"is one object, whose keys ({str(list(members))[1:-1]:.{QUOTED_VALUE}}) may name rows or columns"
        )
    named = f"field= to name the list of rows, one of {str(lists)[1:-1]:.{QUOTED_NAMES}}; " if lists else ""
    raise MemGuardError(
        f'{str(file.path)!r} {cause}. Use {named}field="*" if each key is the id of a row; or field="" if the '
        "whole object is one row. If it holds a frame's columns, pass pandas.read_json(path), with any orient= "
        "that saved it."
    )


class _Cursor:
    """A cursor steps over a document's outer brackets and commas, and holds only the value at hand."""

    def __init__(self, file: TextFile, reading: Reading) -> None:
        skip = reading.options.skip_lines or 0
        self._file, self._blocks = file, file.blocks(skip)
        self._text, self._at = "", 0
        self._start = (skip + 1, 1)  # the line and column at which the held text starts
        self.id_fields: set[str] = set()  # id, _id and so on, in the objects that `skip` has passed

    @property
    def line(self) -> int:
        return self._place()[0]

    def peek(self) -> str:
        """Return the next character that is not space, or "" at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                open_text = error.msg.startswith("Unterminated")
                if (open_text or self._near_end(error.pos)) and self._read_more():
                    continue
                self._at = error.pos
                raise self._damaged(error.msg.removesuffix(" at"), open_text) from None
            except (ValueError, RecursionError) as error:
                raise self.error(f"the value that starts here cannot be read: {error}.") from None
            if not (self._near_end(end) and self._read_more()):
                self._at = end
                return value

    def items(self) -> Iterator[Any]:
        return (self.value() for _ in self._entries("[", "]"))

    def members(self) -> Iterator[str]:
        """Yield each key. The caller reads or skips its value."""
        for _ in self._entries("{", "}"):
            if self.peek() != '"':
                raise self._damaged("Expecting a key in double quotes")
            key = self.value()
            self._take(":")
            yield key

    def skip(self, outermost: bool = True) -> _Holds:
        """Pass a value that may be too large to hold, and tell its kind."""
        opening = self.peek()
        if opening == "[":
            return _Holds.RECORDS if set(map(type, self.items())) == {dict} else _Holds.LIST
        if opening != "{" or not outermost:
            self.value()
            return _Holds.PLAIN
        starts = set()
        for key in self.members():
            if key.lstrip("_") == "id":
                self.id_fields.add(key)
            if (start := self.peek()) not in "nN":  # null and NaN are gaps in any column
                starts.add(start if start in '"[{' else "0")
            self.skip(outermost=False)
        return _Holds.RECORD if len(starts) > 1 else _Holds.OBJECT

    def error(self, text: str) -> MemGuardError:
        line, column = self._place()
        return self._file.error(line, f"at character {column:,}, {text}")

    def _entries(self, opening: str, closing: str) -> Iterator[None]:
        self._take(opening)
        if self.peek() != closing:
            yield
            while self.peek() != closing:
                self._take(",")
                yield
        self._take(closing)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._damaged(f"Expecting {mark!r}")
        self._at += 1

    def _damaged(self, reason: str, open_text: bool = False) -> MemGuardError:
        rest = self._text[self._at :]
        if open_text or not (re.search(r"[\]}]", rest) or next(self._blocks, "")):
            return self.error("the JSON stops before it is complete. The file may have been cut off.")
        return self.error(f"it is not JSON ({reason}): {rest[:QUOTED_VALUE]!r}.")

    def _near_end(self, at: int) -> bool:
        return at + _LONGEST_WORD > len(self._text)

    def _place(self) -> tuple[int, int]:
        (line, column), last = self._start, self._text.rfind("\n", 0, self._at)
        return line + self._text.count("\n", 0, self._at), self._at + (column if last < 0 else -last)

    def _read_more(self) -> bool:
        if not (block := next(self._blocks, "")):
            return False
        if len(self._text) - self._at > LONGEST_LINE:
            raise self.error(f"a row starts that is longer than the limit of {LONGEST_LINE:,} characters.")
        self._start = self._place()
        self._text, self._at = self._text[self._at :] + block, 0
        return True
