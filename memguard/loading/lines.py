"""The lines of a text file, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from memguard.errors import MemGuardError
from memguard.loading.reading import Reading

LONGEST_LINE = 16_000_000  # characters
_BLOCK = 2**20
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}
# Western words have few accents in a row, and no symbol or unassigned byte inside them.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]|[\xc0-\xffA-Za-z][\x80\x82-\x84\x86-\x89\xa1-\xac\xaf\xb1-\xb3\xb9\xbc-\xbf][\xc0-\xffa-z]"
    rb"|\xc3[\x80-\xbf]|\xe2\x80[\x90-\xbf]"
)


class TextFile:
    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading = path, reading
        self.encoding = reading.encoding or self._guess_encoding()
        with self._bytes() as file:
            head = file.read(_BLOCK).decode(self.encoding, "ignore")
        # Where lines end in \n, a stray \r is part of its line.
        self._newline = "\r" if "\r" in head and "\n" not in head.rstrip("\n") else "\n"

    def error(self, line: int, text: str) -> MemGuardError:
        return MemGuardError(f"{str(self.path)!r}, line {line:,}: {text}")

    def note(self, text: str) -> None:
        self._reading.note(f"{self.path.name!r}: {text}")

    def lines(self, skip: int = 0) -> Iterator[tuple[int, str]]:
        """Each with its number, and without its ending."""
        number = 0
        with self._bytes() as file:
            text = io.TextIOWrapper(file, self.encoding, newline=self._newline)
            try:
                while line := text.readline(LONGEST_LINE + 2):
                    number += 1
                    line = line.rstrip("\r\n")
                    if len(line) > LONGEST_LINE:
                        raise self.too_long(number)
                    if "\0" in line:
                        raise self.error(
                            number, "it holds a NUL byte. If the file is text, name its encoding=."
                        )
                    if number > skip:
                        yield number, line.lstrip("\ufeff")
            except UnicodeError as error:
                raise self.error(
                    number + 1, f"here or soon after, it is not {self.encoding}. Name another encoding=."
                ) from error

    def too_long(self, line: int) -> MemGuardError:
        return self.error(
            line, f"it is longer than the limit of {LONGEST_LINE:,} characters. Put one row on a line."
        )

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise MemGuardError(
                    f"{str(self.path)!r} is a damaged or unfinished gzip file: {error}"
                ) from None

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        """Whole lines, with the number of the first."""
        line = 1
        with self._bytes() as file:
            while block := file.read(_BLOCK):
                block += (
                    file.readline(4 * LONGEST_LINE)
                    if b"\n" in block or b"\r" not in block
                    else _to_return(file)
                )
                if len(block) > 4 * LONGEST_LINE:
                    raise self.too_long(line + block.count(b"\n"))
                yield line, block
                line += block.count(b"\n") or block.count(b"\r")

    def _guess_encoding(self) -> str:
        with self._bytes() as file:
            head = file.read(4096)
        if kind := _NOT_TEXT.get(head[:4]):
            raise MemGuardError(
                f"{str(self.path)!r} is {kind}, not text. Save it as CSV, or give it its own ending."
            )
        for mark, encoding in _MARKS:
            if head.startswith(mark):
                return encoding
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(len(head) // 8, 8 * min(even, odd)):
            return "utf-16-le" if odd > even else "utf-16-be"
        for line, block in self._blocks():
            try:
                block.decode("utf-8")
            except UnicodeDecodeError as error:
                return self._windows_encoding(line + block.count(b"\n", 0, error.start), block, error.start)
        return "utf-8"

    def _windows_encoding(self, line: int, block: bytes, at: int) -> str:
        if any(_NOT_WESTERN.search(other) for _, other in self._blocks() if not other.isascii()):
            raise self.error(
                line,
                "it is not UTF-8, and the file does not read as Western European text either. "
                'Name its encoding=, such as "cp1251", "cp1250", "shift_jis" or "gbk".',
            )
        example = block[max(at - 12, 0) : at + 12].decode("cp1252")
        self.note(
            f"read as Windows-1252, so line {line:,} has {example!r}. If that is wrong, name its encoding=."
        )
        return "cp1252"


def _to_return(file: Any) -> bytes:
    """Up to the next carriage return, so that no character is cut in two."""
    rest = bytearray()
    while len(rest) <= _BLOCK and (byte := file.read(1)) not in (b"", b"\r"):
        rest += byte
    return bytes(rest + b"\r")
