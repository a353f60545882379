"""Read text and delimited files.

pyarrow's readers would turn text into dates, and let one stray quote swallow the rows after it.
"""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from memguard.core.errors import MemGuardError
from memguard.loading import media
from memguard.loading.delimited_layout import Layout, find_layout, is_prose
from memguard.loading.reading import QUOTED_NAMES, Reading
from memguard.loading.text_file import LONGEST_LINE, TextFile

_BATCH_CHARACTERS, _BATCH_CELLS = 4_000_000, 100_000  # either is a few megabytes of Python strings
_QUOTED = re.compile(r'"[^"]*(""[^"]*)*"')  # a cell as a CSV writer would quote it
_LITERAL = "If its quotation marks are part of the text, use quotes=False."


def read_text(file: TextFile, reading: Reading) -> Iterator[pa.Table]:
    def rows() -> Iterator[list[str]]:
        has_text = has_noted = False
        first_blank = None  # blank lines at the start or the end are not worth a note
        for number, line in file.lines(reading.options.skip_lines or 0):
            if not reading.options.keep_blank_lines and not line.strip():
                if has_text and first_blank is None:
                    first_blank = number
                continue
            if first_blank is not None and not has_noted:
                file.note(
                    f"blank lines, such as line {first_blank:,}, are not rows. To keep them, use keep_blank_lines=True."
                )
                has_noted = True
            has_text = True
            yield [line]

    return _tables(rows(), reading.named(["text"]))


def read_delimited(file: TextFile, reading: Reading) -> Iterator[pa.Table]:
    with _long_cells():
        layout = find_layout(file, reading)
        if not layout.names:
            return
        quoted = reading.options.quotes if reading.options.quotes is not None else _uses_quotes(file, layout)
        tables = _tables(_rows(file, layout, quoted, reading.options.quotes is None), layout.names)
        transcript = layout.names[-1] if layout.open_ended and layout.header is None else None
        reading.maybe_numbers |= {name for name in layout.names if not is_prose(name) and name != transcript}
        reading.decimal_comma |= layout.delimiter == ";"
        paths = [] if layout.media is None else layout.names[layout.media : layout.media + 1]
        if paths and paths[0] not in reading.types:  # a column typed as media is resolved later
            in_place = layout.header is None and not layout.by_id
            tables = media.with_media(tables, paths[0], file.path, reading, in_place=in_place)
        yield from tables


@contextmanager
def _long_cells() -> Iterator[None]:
    before = csv.field_size_limit(LONGEST_LINE)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _records(file: TextFile, layout: Layout, quoted: bool) -> Iterator[tuple[int, list[str], list[str]]]:
    """Yield each record's first line number, its cells, and the lines that it came from."""
    lines, delimiter = file.lines(layout.skip), layout.delimiter
    for number, line in lines:
        source = [line]
        if not quoted or '"' not in line:
            cells = line.split(delimiter)
            yield number, [cell.lstrip(" ") for cell in cells] if layout.spaced else cells, source
            continue

        def following(source: list[str] = source) -> Iterator[str]:
            for _, more in lines:
                source.append(more)
                yield more + "\n"

        try:
            text = itertools.chain([line + "\n"], following())
            yield (
                number,
                next(csv.reader(text, delimiter=delimiter, strict=True, skipinitialspace=layout.spaced)),
                source,
            )
        except csv.Error as error:
            raise file.error(number, f"a quoted cell does not end properly ({error}). {_LITERAL}") from error


def _uses_quotes(file: TextFile, layout: Layout) -> bool:
    """Manifests and TSV files are often written with no quoting. A broken quote, and no whole one, shows it."""
    if _has_literal_quotes(file, layout):
        return False
    if layout.delimiter != "\t" and not layout.open_ended:
        return True
    try:
        for _ in _records(file, layout, quoted=True):
            pass
    except MemGuardError as error:
        if not isinstance(error.__cause__, csv.Error):
            raise
        for _, line in file.lines(layout.skip):
            cells = line.split(layout.delimiter, len(layout.names) - 1)
            if any(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in cells):
                raise
        return False
    return True


def _has_literal_quotes(file: TextFile, layout: Layout) -> bool:
    """Tell whether transcripts' quotation marks are their own: one may open with a mark, close with one, or both.

    This is judged only for a table of media with tabs or bars, in which every line is a whole row. The marks are
    kept unless the whole file is quoted as a CSV writer would do it.
    """
    if layout.media is None or layout.delimiter not in "\t|":
        return False
    width = len(layout.names)
    stray = doubled = wrapped = 0  # the first line with each use of the mark
    # As (column, whether the cell has a comma), since Excel quotes a comma whatever the delimiter.
    with_quotes, without = set[tuple[int, bool]](), set[tuple[int, bool]]()
    for number, line in file.lines(layout.skip):
        cells = [cell.strip() for cell in line.split(layout.delimiter)]
        if not any(cells):
            continue
        if not width <= len(cells) <= width + layout.padding or '"' in "".join(
            cells[layout.media : layout.media + 1]
        ):
            return False
        for at, cell in enumerate(cells):
            if cell in ("", '""'):
                continue
            if '"' not in cell:
                without.add((at, "," in cell))
            elif not _QUOTED.fullmatch(cell):
                stray = stray or number
            elif '"' in cell[1:-1]:
                doubled = doubled or number
            else:
                wrapped = wrapped or number
                with_quotes.add((at, "," in cell))
    if stray:
        literal, doubtful = True, doubled
    elif doubled or not wrapped:
        return False
    else:
        is_corpus = layout.by_id or "client_id" in layout.names  # LJSpeech and Common Voice quote nothing
        uneven = any((at, True) in without or (at, comma) in without for at, comma in with_quotes)
        literal, doubtful = is_corpus or uneven, wrapped
    if doubtful:
        file.note(
            f"quotation marks, as on line {doubtful:,}, were {'kept' if literal else 'removed'}. "
            "Use quotes=False if they are part of the text, or quotes=True if they enclose cells."
        )
    return literal


def _rows(file: TextFile, layout: Layout, quoted: bool, guessing: bool) -> Iterator[list[str]]:
    width, delimiter = len(layout.names), layout.delimiter
    header = layout.header if width > 1 else None
    for number, cells, source in _records(file, layout, quoted):
        is_blank = not cells[0].strip() and not "".join(cells).strip()
        if is_blank and (width > 1 or '"' not in source[0]):  # a lone "" is an empty text
            continue
        if len(source) > 1 and guessing and _look_like_rows(source, layout):
            raise file.error(
                number,
                f"a quoted cell runs over {len(source)} lines that each look like a row. {_LITERAL} If not, quotes=True.",
            )
        if len(cells) > width and layout.open_ended and len(source) == 1:
            cells = _rejoined(file, layout, cells, source[0], quoted)
        if len(cells) < width or "".join(cells[width:]).strip():
            raise file.error(
                number,
                f"it has {len(cells)} cells, not {width} ({', '.join(layout.names)[:QUOTED_NAMES]}). "
                f"Put quotes around a cell that holds {delimiter!r}; or, if the layout was misread, name its "
                "delimiter=, skip_lines= or header=.",
            )
        if header is not None and cells[:width] == header:
            file.note("its header comes again among the rows, and was left out there.")
        else:
            yield [cell.rstrip(" ") for cell in cells[:width]] if layout.aligned else cells[:width]


def _look_like_rows(lines: list[str], layout: Layout) -> bool:
    marks = len(layout.names) - 1
    return marks > 0 and all(line.count(layout.delimiter) >= marks for line in lines if line.strip())


def _rejoined(file: TextFile, layout: Layout, cells: list[str], line: str, quoted: bool) -> list[str]:
    """Give the last column the rest of its line, if no quoted cell leaves that in doubt."""
    delimiter, width = layout.delimiter, len(layout.names)
    line = line.removesuffix(delimiter * layout.padding)
    *first, rest = line.split(delimiter, sum(cell.count(delimiter) + 1 for cell in cells[: width - 1]))
    rest = rest.lstrip(" ") if layout.spaced else rest
    if len(first) < width - 1 or (quoted and rest.startswith('"')):
        return cells
    doubtful = rest.count(delimiter)
    if layout.media is not None and delimiter in ",;" and not layout.spaced:
        doubtful -= rest.count(delimiter + " ")  # those are the transcript's own punctuation
    if doubtful:
        file.note(f"each {delimiter!r} past the last column was read as part of {layout.names[-1]!r}.")
    return [*cells[: width - 1], rest]


def _tables(rows: Iterable[list[str]], names: list[str]) -> Iterator[pa.Table]:
    batch: list[list[str]] = []
    size, most_rows = 0, _BATCH_CELLS // len(names)

    def table() -> pa.Table:
        columns = zip(*batch) if batch else [()] * len(names)
        return pa.table([pa.array(column, pa.string()) for column in columns], names=names)

    for row in rows:
        batch.append(row)
        size += sum(map(len, row))
        if size > _BATCH_CHARACTERS or len(batch) > most_rows:
            yield table()
            batch, size = [], 0
    yield table()
