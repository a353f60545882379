"""Tables that name their audio or images by id: a file's name with no ending."""

from __future__ import annotations

import functools
import re
from difflib import SequenceMatcher

from datasets import Audio, Image

from memguard.loading.finder import COMMON_VOICE, LJSPEECH, Finder
from memguard.loading.lines import TextFile
from memguard.loading.reading import QUOTED_CELL, Reading

Row = tuple[int, list[str]]

_TRIED_ROWS = 40  # each cell costs a look on disk for every ending
_ALIKE = 0.5  # a transcript shares at least this much with its normalized form, and a speaker's name far less


class Ids:
    """Ids are sought only under media_folder=, or in the layouts of Common Voice and LJSpeech."""

    def __init__(self, file: TextFile, reading: Reading) -> None:
        finder = Finder(file.path, reading)
        self._file, self._find = file, functools.cache(finder.find)
        self._beside = {folder.name for folder in finder.folders[1:]}
        typed = any(isinstance(kind, Audio | Image) for kind in reading.types.values())
        self._anywhere = reading.media_folder is not None and not typed

    def delimiter(self, lines: list[str], delimiters: str) -> str | None:
        """The one that follows an id at the start of a line."""
        marks = delimiters if self._anywhere else "|" if LJSPEECH in self._beside else ""
        starts = (line.partition(mark) for line in lines[:_TRIED_ROWS] for mark in marks)
        return next((mark for start, mark, _ in starts if mark and self._find(start)), None)

    def column(self, rows: list[Row], delimiter: str) -> int | None:
        rows = rows[:_TRIED_ROWS]
        if self._anywhere:
            columns = list(range(max(len(cells) for _, cells in rows)))
        elif LJSPEECH in self._beside and delimiter == "|":
            columns = [0]
        elif COMMON_VOICE in self._beside:
            columns = [cells.index("path") for _, cells in rows if "path" in cells][:1]
        else:
            return None
        files = {at: [self._find(cells[at]) for _, cells in rows if len(cells) > at] for at in columns}
        counts = {at: len(set(found) - {None}) for at, found in files.items()}
        best = [at for at in columns if counts[at] == max(counts.values()) > 0]
        if len(best) > 1 and files[best[0]] != files[best[1]]:
            raise self._file.error(
                rows[0][0],
                f"columns {best[0] + 1} and {best[1] + 1} both name files in media_folder. "
                "Choose with types=, giving the column datasets.Audio() or datasets.Image().",
            )
        return best[0] if best else None

    def as_paths(self, rows: list[Row], column: int) -> list[Row]:
        """The rows with a path for each id, so that a title and a header are told as in any manifest."""
        found = [len(cells) > column and self._find(cells[column]) for _, cells in rows[:_TRIED_ROWS]]
        first, path = next((at, path) for at, path in enumerate(found) if path)
        width = len(rows[first][1])

        def is_data(at: int, cells: list[str]) -> bool:
            # A first row whose file is missing must not pass for a header.
            return at >= first or (len(cells) >= width and bool(re.search(r"\d", cells[column])))

        return [
            (number, [*cells[:column], path, *cells[column + 1 :]] if is_data(at, cells) else cells)
            for at, (number, cells) in enumerate(rows)
        ]

    def names(self, rows: list[Row], column: int, width: int) -> list[str]:
        """LJSpeech's, for a table with no header."""
        texts = [[cell[:QUOTED_CELL].lower() for cell in cells] for _, cells in rows if len(cells) == 3]
        alike = (SequenceMatcher(None, cells[1], cells[2]).ratio() >= _ALIKE for cells in texts)
        if column == 0 and (width < 3 or (width == 3 and any(alike))):
            return ["id", "text", "normalized_text"][:width]
        raise self._file.error(
            rows[0][0], f"its {width} cells have no header. Give names=, with a name for each."
        )
