"""Read the lines of a text file, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from memguard.core.errors import MemGuardError
from memguard.loading.reading import Reading

LONGEST_LINE = 16_000_000  # characters: a file with no line breaks is refused before it fills the RAM
_BLOCK = 2**18  # characters: most rows end within one
_NUL = "it holds a NUL byte. If the file is text, name its encoding=."
_HEAD_BYTES = 2**20  # enough to meet the end of any usual first line
_QUOTED = 24  # characters: a word or two
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # the last three by their byte-order mark
# What Excel saves a plain CSV in. The same bytes are text in most of them, so only the user can choose.
_CODE_PAGES = {
    "cp1252": "Western European",
    "cp1250": "Central European",
    "cp1251": "Cyrillic",
    "cp1253": "Greek",
    "cp1254": "Turkish",
    "cp1255": "Hebrew",
    "cp1256": "Arabic",
    "cp1257": "Baltic",
    "cp1258": "Vietnamese",
    "cp874": "Thai",
    "cp932": "Japanese",
    "cp936": "Simplified Chinese",
    "cp949": "Korean",
    "cp950": "Traditional Chinese",
    "mac_roman": "Western, from a Mac",
    "cp850": "Western, from DOS",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}


class TextFile:
    """A text file may be gzipped, and can be read as numbered lines as often as needed."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading = path, reading
        with self._bytes() as file:
            start = file.read(_HEAD_BYTES)
        kind = next((kind for mark, kind in _NOT_TEXT.items() if start.startswith(mark)), None)
        if kind and reading.options.encoding is None:
            raise MemGuardError(
                f"{str(path)!r} is {kind}, not text. Save it as CSV, or give it its own ending."
            )
        self.encoding = reading.options.encoding or json.detect_encoding(start)
        head = start.decode(self.encoding, "ignore")
        # Where lines end in \n, a stray \r is part of its line.
        self._newline = "\r" if "\r" in head and "\n" not in head.rstrip("\n") else "\n"
        if reading.options.encoding is None and self.encoding not in _CERTAIN:
            self.note(
                f"read as {self.encoding.upper()}, so it starts with {head[:_QUOTED]!r}. "
                "If that is wrong, name its encoding=."
            )

    def error(self, line: int, text: str) -> MemGuardError:
        return MemGuardError(f"{str(self.path)!r}, line {line:,}: {text}")

    def note(self, text: str) -> None:
        self._reading.note(f"{self.path.name!r}: {text}")

    def lines(self, skip: int = 0) -> Iterator[tuple[int, str]]:
        """Yield each line with its number, and without its ending."""
        number = 0
        with self._text(lambda: number + 1) as text:
            while line := text.readline(LONGEST_LINE + 2):
                number += 1
                line = line.rstrip("\r\n")
                if len(line) > LONGEST_LINE:
                    raise self.error(
                        number,
                        f"it is longer than the limit of {LONGEST_LINE:,} characters. Put one row on a line.",
                    )
                if "\0" in line:
                    raise self.error(number, _NUL)
                if number > skip:
                    yield number, line.lstrip("\ufeff")

    def blocks(self, skip: int = 0) -> Iterator[str]:
        """Yield the text after `skip` lines, in pieces, however long its lines are. Each line ends in \\n."""
        number = 1
        with self._text(lambda: number) as text:
            while number <= skip and (line := text.readline(_BLOCK)):
                number += line.endswith(self._newline)
            block = text.read(_BLOCK).lstrip("\ufeff")
            while block:
                if block.endswith("\r"):
                    block += text.read(1)
                block = block.replace("\r\n", "\n").replace(self._newline, "\n")
                if "\0" in block:
                    raise self.error(number + block.count("\n", 0, block.index("\0")), _NUL)
                yield block
                number += block.count("\n")
                block = text.read(_BLOCK)

    @contextmanager
    def _text(self, line: Callable[[], int]) -> Iterator[io.TextIOWrapper]:
        with self._bytes() as file:
            try:
                yield io.TextIOWrapper(file, self.encoding, newline=self._newline)
            except UnicodeError as error:
                advice = "Name another encoding=."
                if self.encoding == "utf-8" and isinstance(error, UnicodeDecodeError):
                    advice = _choice_of_code_pages(error)
                raise self.error(
                    line(), f"here or soon after, it is not {self.encoding}. {advice}"
                ) from error

    @contextmanager
    def _bytes(self) -> Iterator[Any]:
        with self.path.open("rb") as file:
            try:
                yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise MemGuardError(
                    f"{str(self.path)!r} is a damaged or unfinished gzip file: {error}"
                ) from None


def _choice_of_code_pages(error: UnicodeDecodeError) -> str:
    """Show the words at which UTF-8 failed as each code page reads them."""
    before = error.object[max(error.start - _QUOTED, 0) : error.start]
    words = re.split(rb'[\s,;"]', before)[-1] + error.object[error.start :][:_QUOTED].splitlines()[0]
    lines = ['Save it as "CSV UTF-8", or name the encoding in which these words are right:']
    for page, name in _CODE_PAGES.items():
        with suppress(UnicodeDecodeError):
            text = codecs.getincrementaldecoder(page)().decode(words)  # they may end inside a character
            lines.append(f'    encoding="{page}" ({name}): {text!r}')
    return "\n".join(lines)
