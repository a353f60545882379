"""Read the lines of a text file, however it was saved."""

from __future__ import annotations

import codecs
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
_WESTERN = "cp1252"
# Windows' other code pages. Which of them a file is in cannot be told reliably, so they only serve to refuse it.
_OTHER_PAGES = ["cp1250", "cp1251", "cp1253", "cp1255", "cp1256", "cp874", "cp932", "gb18030", "cp949"]
_WORD = re.compile(rb"[A-Za-z\x80-\xff]{4,}")
_CERTAIN = ("utf-8", "utf-8-sig", "utf-16", "utf-32")  # the last three by their byte-order mark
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
        """Take Unicode at its word, and ask charset-normalizer about anything else.

        It tells other scripts from Windows-1252 well. Turkish, much Central European text, and UTF-8 with a damaged
        byte in the sample may still pass for it, which is why the guess is quoted in a warning.
        """
        with self._bytes() as file:
            sample = file.read(_SAMPLE_BYTES)
            if kind := next((kind for start, kind in _NOT_TEXT.items() if sample.startswith(start)), None):
                raise MemGuardError(
                    f"{str(self.path)!r} is {kind}, not text. Save it as CSV, or give it its own ending."
                )
            if (encoding := json.detect_encoding(sample)) != "utf-8":
                # With no mark, a stray NUL passes for UTF-16 too, but then the line ends vanish.
                keeps_lines = b"\n" not in sample or "\n" in sample.decode(encoding, "ignore")
                return encoding if keeps_lines or encoding in _CERTAIN else "utf-8"
            while sample and sample.isascii():  # ASCII reads the same in all the rest
                sample = file.read(_SAMPLE_BYTES)
            sample += file.read(_SAMPLE_BYTES)
            with suppress(UnicodeDecodeError):
                codecs.getincrementaldecoder("utf-8")().decode(sample, final=not file.read(1))
                return "utf-8"
        words = b" ".join(_WORD.findall(sample))  # it takes figures, and signs such as £ and °, for noise
        if words.isascii():
            return _WESTERN
        matches = charset_normalizer.from_bytes(
            words, cp_isolation=[_WESTERN, *_OTHER_PAGES], threshold=math.inf, preemptive_behaviour=False
        )
        noise = {name: match.chaos for match in matches for name in match.could_be_from_charset}
        if _WESTERN in noise and noise[_WESTERN] == min(noise.values()):
            return _WESTERN
        raise MemGuardError(
            f"{str(self.path)!r} is not UTF-8, and does not look like Windows-1252. Name its encoding=, such as "
            '"cp1251" (Cyrillic), "cp1250" (Central European), "cp1252" (Western), "shift_jis" or "gbk". '
            'Excel can also save it as "CSV UTF-8".'
        )

    def _note_guess(self) -> None:
        """Quote the text where a wrong guess shows: at its first character beyond ASCII."""
        narrow = self.encoding == _WESTERN
        number, line = next((pair for pair in self.lines() if not (narrow and pair[1].isascii())), (1, ""))
        at = next((at for at, character in enumerate(line) if not character.isascii()), 0)
        self.note(
            f"read as {'Windows-1252' if narrow else self.encoding.upper()}, so line {number:,} has "
            f"{line[max(at - _QUOTED, 0) : at + _QUOTED]!r}. If that is wrong, name its encoding=."
        )
