"""Read the lines of a text file, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer

from memguard.core.errors import MemGuardError
from memguard.loading.reading import Reading

LONGEST_LINE = 16_000_000  # characters: a file with no line breaks is refused before it fills the RAM
_BLOCK = 2**18  # characters: most rows end within one
_NUL = "it holds a NUL byte. If the file is text, name its encoding=."
_NEWLINE_BYTES = 2**20  # enough to meet the end of any usual first line
_SAMPLE_BYTES = 4096  # small, so that a later stray byte is an error and does not sway the guess
_QUOTED = 12  # characters on each side: a word or two
_CERTAIN = ["utf-8", "utf-16", "utf-32"]  # the last two only by their byte-order mark
_NARROW = ["utf-8", "cp1252"]
# Nearly any bytes pass for UTF-16, so these are offered only for a file with a mark or a NUL byte.
_WIDE = [*_CERTAIN, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_UTF32_BYTES = 4
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # no character of UTF-8 starts with one
_HIGH_SURROGATES = frozenset(range(0xD8, 0xDC))  # these mark the first half of a pair in UTF-16
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"PAR1": "Parquet",
}


class TextFile:
    """A text file may be gzipped, and can be read as numbered lines as often as needed."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self.path, self._reading = path, reading
        self.encoding = reading.options.encoding or self._guess_encoding()
        with self._bytes() as file:
            head = file.read(_NEWLINE_BYTES).decode(self.encoding, "ignore")
        # Where lines end in \n, a stray \r is part of its line.
        self._newline = "\r" if "\r" in head and "\n" not in head.rstrip("\n") else "\n"
        if reading.options.encoding is None and self.encoding not in _CERTAIN:
            self._note_guess()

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
                raise self.error(
                    line(), f"here or soon after, it is not {self.encoding}. Name another encoding=."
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

    def _guess_encoding(self) -> str:
        with self._bytes() as file:
            head = file.read(_SAMPLE_BYTES)
            if kind := next((kind for start, kind in _NOT_TEXT.items() if head.startswith(start)), None):
                raise MemGuardError(
                    f"{str(self.path)!r} is {kind}, not text. Save it as CSV, or give it its own ending."
                )
            wide, sample = b"\0" in head or head.startswith(_UTF16_MARKS), head
            # ASCII reads the same in UTF-8 and Windows-1252, so the sample starts where it ends.
            while not wide and sample and sample.isascii():
                sample = file.read(_SAMPLE_BYTES)
            sample = _whole_characters(sample + file.read(_SAMPLE_BYTES), wide)
        # No threshold: tables, code and short lines all look like noise to it.
        matches = charset_normalizer.from_bytes(
            sample, cp_isolation=_WIDE if wide else _NARROW, threshold=math.inf, preemptive_behaviour=False
        )
        if not matches:
            raise MemGuardError(
                f"{str(self.path)!r} is not UTF-8, UTF-16, UTF-32 or Windows-1252. "
                'Name its encoding=, such as "cp1251", "cp1250", "shift_jis" or "gbk".'
            )
        return codecs.lookup(min(matches, key=_doubt).encoding).name

    def _note_guess(self) -> None:
        """Quote the text where a wrong guess shows: at its first character beyond ASCII."""
        narrow = self.encoding == "cp1252"
        number, line = next((pair for pair in self.lines() if not (narrow and pair[1].isascii())), (1, ""))
        at = next((at for at, character in enumerate(line) if not character.isascii()), 0)
        self.note(
            f"read as {'Windows-1252' if narrow else self.encoding.upper()}, so line {number:,} has "
            f"{line[max(at - _QUOTED, 0) : at + _QUOTED]!r}. If that is wrong, name its encoding=."
        )


def _doubt(match: charset_normalizer.CharsetMatch) -> tuple[bool, ...]:
    """Text has lines and no NUL, and is hardly ever valid UTF-8 by chance. Ties keep the library's order."""
    text = str(match)
    return "\n" not in text, "\0" in text, match.encoding != "utf_8"


def _whole_characters(sample: bytes, wide: bool) -> bytes:
    """The library rules out an encoding whose last character is cut in two."""
    if len(sample) < 2 * _SAMPLE_BYTES:  # it ends with the file
        return sample
    if not wide:
        return sample.rstrip(_CONTINUATIONS)[:-1]
    ends = range(len(sample), _SAMPLE_BYTES, -_UTF32_BYTES)
    return sample[: next((end for end in ends if _HIGH_SURROGATES.isdisjoint(sample[end - 2 : end])), -2)]
